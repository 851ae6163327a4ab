"""Whether a block computes what upstream computes and, if not, what would make it."""

<<<<<<< Updated upstream
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from math import inf, isfinite
from typing import Any, NamedTuple
=======
from functools import partial
from math import inf, isfinite
from typing import Any
>>>>>>> Stashed changes

import numpy as np

from blockforge.backend import dtype_name, mx, parameters_of
<<<<<<< Updated upstream
from blockforge.checkpoint.capture import PRECISIONS, Capture, Fit, Floats, Precision, as_rows
from blockforge.checkpoint.loading import require_block, require_own_layers
from blockforge.checkpoint.search import MOST_TIED, Finding, Search
from blockforge.checkpoint.trials import Trials
from blockforge.checkpoint.variants import SWAPPED, Variant
from blockforge.errors import BlockforgeError
from blockforge.nn.block import Block
from blockforge.nn.copies import with_parameters
from blockforge.spec import MoESpec, Spec
from blockforge.spec.ffn import out_dtype_of


class Match(NamedTuple):
    """A change to the spec or the layout with which the block passes."""

    change: str
    error: float


@dataclass
class Report:
    """True if the block passed. Errors are relative to the largest output, outliers apart."""

    passed: bool
    error: float
    tolerance: float
    dtype: str  # of the capture
    tokens: int
    matches: list[Match] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        side = "within" if self.error <= self.tolerance else "above"
        tokens = f"{self.tokens:,} token{'s' * (self.tokens != 1)}"
        verdict = (
            f"{'pass' if self.passed else 'FAIL'}: error {_rounded(self.error, 1)} is {side} the "
            f"tolerance of {_rounded(self.tolerance, 1)} ({self.dtype} capture, {tokens})"
        )
        matches = [
            f"matches with {change} (error {_rounded(error)}, was {_rounded(self.error)})"
            for change, error in self.matches
        ]
        return "\n".join([verdict, *matches, *(f"note: {note}" for note in self.notes)])


def verify(block: Block, x: Any, expected: Any) -> Report:
    """Compare a block with upstream's output for the input x, and name what differs.

    Both may be MLX, NumPy or PyTorch arrays. The block runs in float32 and in eval mode, so that
    the only rounding is the capture's. It is left as it was.
=======
from blockforge.checkpoint.loading import require_block, require_own_layers
from blockforge.errors import BlockforgeError, listed
from blockforge.nn.block import Block
from blockforge.nn.copies import with_parameters
from blockforge.nn.finite import is_finite
from blockforge.spec import ResidualSpec
from blockforge.spec.ffn import out_dtype_of
from blockforge.verification import notes
from blockforge.verification.capture import PRECISIONS, Capture, Floats, Precision, as_rows
from blockforge.verification.report import Match, Report
from blockforge.verification.runner import VariantRunner
from blockforge.verification.search import MOST_TIED, Search


def verify(block: Block, x: Any, expected: Any, *, exact: Block | None = None) -> Report:
    """Compare a block with upstream's output for one input, and name what differs.

    The block runs in float32 and in eval mode, so that the only rounding is the capture's. It is
    left as it was.

    Args:
        block: The block to check.
        x: The input that upstream was given, as an MLX, NumPy or PyTorch array.
        expected: Upstream's output for it.
        exact: If the block's `dtype` or `quantization` has rounded its weights, the same block
            with the weights as they are stored. It tells that rounding from a real difference.

    Returns:
        A report that is true on a pass, and that prints the verdict with its cause.

    Raises:
        BlockforgeError: If the input or the output doesn't have the block's shape.

    Example:
        >>> report = bf.verify(ffn, io["input"], io["output"])
        >>> assert report, report
>>>>>>> Stashed changes
    """
    require_block(block, "verify")
    # A GPU may round float32 products to TF32.
    with mx.stream(mx.cpu):
        capture = Capture.of(block.weights_spec, x, expected)
<<<<<<< Updated upstream
        report = _report(block, capture)
        # T5 in 16 bits has a float32 output and skip connection, which hide how it computed.
        inner = _narrow_inside(block) if capture.precision.name == "float32" else None
        if inner and report.error > report.tolerance and not report.matches:
            coarse = _report(block, capture._replace(precision=inner))
            if coarse.error <= coarse.tolerance or coarse.matches:
                coarse.notes.insert(
                    0,
                    f"the capture is float32, but fits only as {inner.name}, which the block's "
                    "weights are; that is right if upstream ran in that dtype too",
                )
                return coarse
    return report
=======
        report = _in_likeliest_precision(block, capture)
        if exact is None:
            return report
        require_block(exact, "verify against")
        return _with_exact_weights(report, block, exact, capture)


def _in_likeliest_precision(block: Block, capture: Capture) -> Report:
    """T5 in 16 bits has a float32 output and skip connection, which hide how upstream computed."""
    report = _report(block, capture)
    inner = _narrow_inside(block) if capture.precision.name == "float32" else None
    if inner is None or report.error <= report.tolerance or report.matches:
        return report
    coarse = _report(block, capture._replace(precision=inner))
    if coarse.error > coarse.tolerance and not coarse.matches:
        return report
    coarse.notes.insert(
        0,
        f"the capture is float32, but fits only as {inner.name}, which the block's weights are; "
        "that is right if upstream ran in that dtype too",
    )
    return coarse
>>>>>>> Stashed changes


def _narrow_inside(block: Block) -> Precision | None:
    """The precision of a block that has 16-bit weights but a float32 output."""
    if not out_dtype_of(block.weights_spec):
        return None
    dtypes = {dtype_name(array.dtype) for array in parameters_of(block).values()}
    return next((one for one in PRECISIONS[:-1] if one.name in dtypes), None)


<<<<<<< Updated upstream
=======
def _with_exact_weights(report: Report, block: Block, exact: Block, capture: Capture) -> Report:
    """The report again, where rounded weights may have hidden a slip or caused the failure."""
    if report and report.dtype != capture.precision.name:  # it passed only at a coarser tolerance
        closer = _in_likeliest_precision(exact, capture)
        return closer if closer.matches else report
    if report.matches or report.error <= report.tolerance:
        return report
    ours, stored = block.weights_spec, exact.weights_spec
    fields = [name for name in ("dtype", "quantization") if getattr(ours, name)]
    if fields := [name for name in fields if getattr(ours, name) != getattr(stored, name)]:
        closer, change = _in_likeliest_precision(exact, capture), f"no {' and no '.join(fields)}"
        found = [Match(f"{change} and {match.change}", match.error) for match in closer.matches]
        if found := [Match(change, closer.error)] if closer else found:
            report.matches = found
            report.notes = [f"the spec's {' and '.join(fields)} rounds the stored weights"]
    return report


>>>>>>> Stashed changes
def _report(block: Block, capture: Capture) -> Report:
    report = Report(False, inf, capture.tolerance, capture.precision.name, len(capture.x))
    if capture.was_widened:
        report.notes.append(f"the output was computed in {report.dtype}, and widened later")
<<<<<<< Updated upstream
    if np.isfinite(capture.x).all() and np.isfinite(capture.y).all():
        copy = with_parameters(block, {})
        copy.eval()
        _judge(copy, capture, report)
    else:
        report.notes.append("the capture holds NaN or inf; capture again in float32")
    return report


def _judge(block: Block, capture: Capture, report: Report) -> None:
    output = as_rows(block(mx.array(capture.x)))
    try:
        require_own_layers(block, "try variants of")
=======
    weights = parameters_of(block)
    if not (np.isfinite(capture.x).all() and np.isfinite(capture.y).all()):
        report.notes.append("the capture holds NaN or inf; capture again in float32")
    elif broken := [name for name, array in weights.items() if not is_finite(array, name)]:
        report.notes.append(f"the block's weights hold NaN or inf: {listed(broken)}")
    else:
        copy = with_parameters(block, {})
        copy.eval()
        _judge(copy, _by_branch(copy, capture), report)
    return report


def _by_branch(block: Block, capture: Capture) -> Capture:
    """The capture of a residual block, with errors relative to what the FFN adds."""
    spec = block.weights_spec
    if not isinstance(spec, ResidualSpec):
        return capture
    is_post = spec.placement == "post"
    skip = as_rows(block["norm"](mx.array(capture.x))) if is_post else capture.x
    return capture.without(skip, is_normed=is_post)


def _judge(block: Block, capture: Capture, report: Report) -> None:
    output = as_rows(block(mx.array(capture.x)))
    try:
        runner = _runner_for(block, capture, output)
>>>>>>> Stashed changes
    except BlockforgeError as error:
        report.error = float(capture.token_errors(output).max())
        report.passed = report.error <= capture.tolerance
        report.notes += [] if report.passed else [str(error)]
<<<<<<< Updated upstream
        return
    trials = Trials(block)
    fit = capture.fit(output, partial(trials.is_tied, trials.base, capture.precision), MOST_TIED)
    report.error = fit.error
    if not isfinite(fit.error):
        report.notes.append("the block's output holds NaN or inf; look for them in its weights")
        return
    search = Search(trials, capture, output)
    is_close = fit.error <= capture.tolerance
    findings = search.better() if is_close else search.matches()
    report.matches = [Match(str(variant), fit.error) for variant, fit in findings]
    report.passed = is_close and not findings
    if findings:
        report.notes += _on_matches(findings, capture, is_close)
    elif is_close:
        report.notes += _on_pass(search.lookalikes(), capture, fit)
    else:
        report.notes += _on_failure(block.weights_spec, search.closest(), capture, output, fit)
    if _overflows_float16(block, capture):
=======
    else:
        _search(runner, capture, output, report)
    if isfinite(report.error) and _overflows_float16(block, capture):
>>>>>>> Stashed changes
        report.passed = False
        report.notes.append(
            "in float16 the block overflows on this input; set out_dtype: float32, or use bfloat16"
        )


<<<<<<< Updated upstream
def _overflows_float16(block: Block, capture: Capture) -> bool:
    if all(array.dtype != mx.float16 for array in parameters_of(block).values()):
        return False
    return not mx.isfinite(block(mx.array(capture.x).astype(mx.float16))).all()


def _on_matches(findings: list[Finding], capture: Capture, is_close: bool) -> Iterator[str]:
    if is_close:
        yield "the error is small, but it is not rounding: that change removes most of it"
    if any(order == SWAPPED for variant, _ in findings for _, order in variant.orders):
        yield "if gate and up come from one fused tensor, its halves are reversed"
    if any(variant.orders for variant, _ in findings):
        yield "the layouts phi3 (gate first), up-first and interleaved read a fused tensor"
    if len(findings) > 1:
        yield _cannot_tell(capture, "these changes apart")


def _on_pass(lookalikes: list[Variant], capture: Capture, fit: Fit) -> Iterator[str]:
    if fit.tied_tokens:
        yield (
            f"{fit.tied_tokens} of the tokens were left out: their best experts are so near a tie "
            f"that {capture.precision.name} may choose others"
        )
    if not capture.y.any() or not capture.x.any():
        yield "the capture is all zeros, which proves little; use a random input"
    if lookalikes:
        # One other eps stands for all of them.
        names = {"another norm.eps" if ".eps" in str(one) else str(one): 0 for one in lookalikes}
        yield _cannot_tell(capture, f"this block from one with {', or '.join(names)}")


def _cannot_tell(capture: Capture, what: str) -> str:
    if capture.precision.name == "float32":
        return f"this input cannot tell {what}; try a smaller or a larger one"
    return f"a {capture.precision.name} capture is too coarse to tell {what}; capture in float32"


def _on_failure(
    spec: Spec, closest: Finding | None, capture: Capture, output: Floats, fit: Fit
) -> Iterator[str]:
    tokens, difference = len(output), output - capture.y
    yield "no near variant matches" + (
        f"; the closest is {closest.variant} (error {_rounded(closest.fit.error)})"
        if closest
        else ""
    )
    spread = capture.token_errors(output - difference.mean(axis=0)).max()
    if (
        tokens > 1
        and spread <= min(capture.tolerance, fit.error / 3)
        and np.ptp(capture.x, 0).any()
    ):
        yield "every token is off by the same vector: the last bias is missing or differs"
    elif isinstance(Variant(spec).ffn, MoESpec) and fit.wrong_tokens < tokens:
        yield (
            f"{tokens - fit.wrong_tokens} of {tokens} tokens match, so the others probably go to "
            "other experts upstream: check selection_bias, its values, and groups"
            + ("" if capture.precision.name == "float32" else ", with a capture in float32")
        )
    elif spec.quantization:
        yield "the block is quantized; against float weights, verify it before quantizing"
    elif fit.error <= PRECISIONS[0].tolerance:
        yield (
            "an error this small may be rounding: of a model that is partly in 16 bits, or of "
            "TF32 on a GPU; load both sides in float32 and capture on the CPU"
        )
    elif not closest:
        yield "check the prefix and the layer's number, and that upstream ran in eval mode"


def _rounded(number: float, decimals: int = 0) -> str:
    if not isfinite(number) or number >= 0.1 or number == 0:
        return f"{number:.2g}"
    return f"{number:.{decimals}e}".replace("e-0", "e-").replace(".0e", "e")
=======
def _runner_for(block: Block, capture: Capture, output: Floats) -> VariantRunner:
    """Raises unless the block's spec and weights give its output: a match would be false."""
    if not np.isfinite(output).all():
        raise BlockforgeError("the block's output holds NaN or inf, though its weights do not")
    require_own_layers(block, "try variants of")
    runner, few = VariantRunner(block), capture.sample(output, 8, expecting=output)
    # The median, since rounding may send a token near a tie to other experts.
    if np.median(few.token_errors(runner.run(runner.base, few.x))) > capture.tolerance:
        raise BlockforgeError("no variants were tried: the block's output is not its spec's")
    return runner


def _search(runner: VariantRunner, capture: Capture, output: Floats, report: Report) -> None:
    fit = capture.fit(output, partial(runner.is_tied, runner.base, capture.precision), MOST_TIED)
    search, is_close = Search(runner, capture, output), fit.error <= capture.tolerance
    findings = search.better() if is_close else search.matches()
    report.error, report.passed = fit.error, is_close and not findings
    report.matches = [Match(str(variant), fit.error) for variant, fit in findings]
    if findings:
        report.notes += notes.on_matches(findings, capture, is_close)
    elif is_close:
        report.notes += notes.on_pass(search.lookalikes(), capture, fit)
    else:
        report.notes += notes.on_failure(runner.spec, search.closest(), capture, output, fit)


def _overflows_float16(block: Block, capture: Capture) -> bool:
    if all(array.dtype != mx.float16 for array in parameters_of(block).values()):
        return False
    x = mx.array(capture.x).astype(mx.float16)
    if out_dtype_of(block.weights_spec) and not mx.isfinite(x).all():
        return False  # it comes from the layer before, whose result is float32 as well
    return not mx.isfinite(block(x)).all()
>>>>>>> Stashed changes
