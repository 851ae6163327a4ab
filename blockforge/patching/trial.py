"""Running a host's FFN on stand-in layers, to see what it does around and between them.

A stand-in returns numbers of our choosing and notes what it was given. No weight is read and no
matrix multiplied, so a trial is as quick and as exact for a quantized 70B model as for a toy.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mlx.utils import tree_flatten

from blockforge.backend import mx, nn
from blockforge.patching.host_layers import HostLayer
from blockforge.plain_mlx.copies import with_parameters
from blockforge.plain_mlx.random_state import current_key, draws_replace_the_key, rewind_to

# The values for the input (None) or for a layer's output (its name), in a given shape.
Values = Callable[[str | None, tuple[int, ...]], mx.array]

TOP_K = 2


class Differs(Exception):
    """Why a host module is not one of our blocks."""


class Call(NamedTuple):
    x: mx.array
    indices: mx.array | None
    result: mx.array


class Trial(NamedTuple):
    whole: Call
    layers: dict[str, Call]  # in the order of the calls


class _StandIn(nn.Module):
    def __init__(self, respond: Callable[..., mx.array]) -> None:
        nn.Module.__init__(self)
        self.respond = respond

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        result: mx.array = self.respond(*args, **kwargs)
        return result


def run_trial(
    host: nn.Module,
    layers: Mapping[str, HostLayer],
    shape: tuple[int, ...],
    values: Values,
    training: bool = False,
) -> Trial:
    """Call a copy of `host` on an input of this shape. The host itself is not touched."""
    calls: list[tuple[str, Call]] = []

    def stand_in(name: str) -> _StandIn:
        def respond(
            x: mx.array, indices: mx.array | None = None, sorted_indices: bool = False
        ) -> mx.array:
            rows = x.shape[:-1] if indices is None else (*indices.shape, 1)
            calls.append((name, Call(x, indices, values(name, (*rows, layers[name].outputs)))))
            return calls[-1][1].result

        return _StandIn(respond)

    twin = with_parameters(host, {})  # deepcopy fails on a compiled activation
    twin.update_modules({name: stand_in(name) for name in layers}).train(training)
    x, indices = values(None, shape), None
    if any(layer.stacked for layer in layers.values()):
        indices = mx.arange(x.size // shape[-1] * TOP_K).reshape(*shape[:-1], TOP_K) % 3
    result = _call(twin, x) if indices is None else _call(twin, x, indices)
    if sorted(name for name, _ in calls) != sorted(layers):
        raise Differs("it does not call each of its layers once")
    return Trial(Call(x, indices, result), dict(calls))


def _call(twin: nn.Module, *arguments: mx.array) -> mx.array:
    if not draws_replace_the_key():
        raise Differs("with this release of MLX, we can't tell whether it draws random numbers")
    before, key = _state(twin), current_key()
    try:
        result = twin(*arguments)
    except Exception as error:  # the host's code, which may raise anything
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Differs(f"it needs more than its layers' results ({problem})") from None
    finally:
        draws = current_key() is not key
        rewind_to(key)
    after = _state(twin)
    if draws:
        raise Differs("it draws random numbers, as dropout does")
    if len(after) != len(before) or any(a is not b for a, b in zip(after, before, strict=True)):
        raise Differs("it keeps state from one call to the next")
    if not isinstance(result, mx.array):
        raise Differs(f"it returns a {type(result).__name__}, not one array")
    return result


def _state(module: nn.Module) -> list[Any]:
    return list(dict(tree_flatten([module, *map(vars, module.modules())])).values())
