"""The shift, scale and gate that a call is given: what their shapes mean, and their arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from blockforge.backend import mx
from blockforge.errors import BlockforgeError
from blockforge.nn.norm import at_least_float32
from blockforge.spec.base import Shape
from blockforge.spec.modulation import missing_axes


class _Float32Step:
    """An elementwise step that works in float32 and rounds once, at its end."""

    @property
    def is_worth_fusing(self) -> bool:
        # On a CPU the step is quick beside the FFN, and fusing it would wait for a C++ compiler.
        return mx.default_device() != mx.cpu


@dataclass(frozen=True)
class ModulateStep(_Float32Step):
    """`normed * (1 + scale) + shift`, with those of the two that are named."""

    names: tuple[str, ...]
    dtype: mx.Dtype

    def __call__(self, _functions: Any, normed: mx.array, *arrays: mx.array) -> mx.array:
        given = {name: a.astype(normed.dtype) for name, a in zip(self.names, arrays, strict=True)}
        if "scale" in given:
            normed = normed * (1 + given["scale"])
        if "shift" in given:
            normed = normed + given["shift"]
        return normed.astype(self.dtype)


@dataclass(frozen=True)
class AddBranchStep(_Float32Step):
    """`x + scale * branch`, with the branch multiplied by a layer scale, a gate or both."""

    scale: float

    def __call__(
        self, _functions: Any, x: mx.array, branch: mx.array, *factors: mx.array
    ) -> mx.array:
        dtype, branch = mx.result_type(x, branch), at_least_float32(branch)
        for factor in factors:
            branch = branch * factor.astype(branch.dtype)
        return (x + (branch if self.scale == 1 else self.scale * branch)).astype(dtype)


def checked_modulation(
    listed: Sequence[str], given: Mapping[str, Any], shape: Shape, optional: Sequence[str] = ()
) -> dict[str, mx.array]:
    """The arrays that a spec lists, each with the axes of an x of this shape. None is not given."""
    given = {name: array for name, array in given.items() if array is not None}
    if unlisted := [f"{name}=" for name in given if name not in listed]:
        raise BlockforgeError(f"the block takes no {' or '.join(unlisted)}, {_as_in_spec(listed)}")
    if missing := [f"{name}=" for name in listed if name not in given and name not in optional]:
        raise BlockforgeError(f"the block needs {' and '.join(missing)}, {_as_in_spec(listed)}")
    return {name: aligned(name, array, shape) for name, array in given.items()}


def _as_in_spec(listed: Sequence[str]) -> str:
    field = f"`modulation: [{', '.join(listed)}]`" if listed else "no `modulation`"
    return f"as its spec has {field}"


def aligned(name: str, array: Any, shape: Shape) -> mx.array:
    """The array with as many axes as an x of this shape, and no larger than x along any."""
    if not isinstance(array, mx.array):
        raise BlockforgeError(f"{name}= must be an mx.array, not {type(array).__name__}")
    if array.dtype == mx.complex64:
        raise BlockforgeError(f"{name}= is complex; a block takes real numbers")
    axes = missing_axes(f"{name}=", array.shape, shape)
    return mx.expand_dims(array, axes) if axes else array
