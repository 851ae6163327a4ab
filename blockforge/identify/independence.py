"""Whether a token's result depends on its position, or on how many tokens there are."""

from blockforge.backend import mx
from blockforge.identify.norms import TOLERANCE
from blockforge.identify.trials import Bench, NotExpressible, Trial, repeated_values

DEPENDENT = (
    "a token's result depends on its position or on the other tokens, as with a limit on an "
    "expert's capacity"
)
_VALUES = 2**21  # in the long trial, whose length follows from the module's widths
_FEWEST_TOKENS, _FEWEST_FOR_MIXTURES, _MOST_TOKENS = 8, 128, 2048


def require_independent_tokens(bench: Bench) -> None:
    """One token, many times over, must give what it gives alone.

    The copies all go to the same experts, so they also fill any limit on an expert's tokens.
    """
    if all(matrix.experts for matrix in bench.matrices):
        return  # stacked experts that are given their indices
    alone = bench.run(1, repeated_values())
    values = sum(call.x.size + call.result.size for call in alone.calls.values())
    fewest = _FEWEST_FOR_MIXTURES if any(one.experts for one in bench.matrices) else _FEWEST_TOKENS
    tokens = min(max(_VALUES // values, fewest), _MOST_TOKENS)
    long = bench.run(tokens | 1, repeated_values())  # an odd number makes one sequence
    if alone.calls.keys() != long.calls.keys() or not all(
        (mx.abs(many - one) <= TOLERANCE * mx.abs(one).max()).all()
        for one, many in zip(_by_token(alone), _by_token(long), strict=True)
    ):
        raise NotExpressible(DEPENDENT)


def _by_token(trial: Trial) -> list[mx.array]:
    return [trial.result, *(call.x for matrix, call in trial.calls.items() if not matrix.experts)]
