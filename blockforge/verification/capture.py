"""An input and output captured from upstream, and how far another output is from it."""

from collections.abc import Callable, Mapping
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from blockforge.backend import dtype_name, mx
from blockforge.errors import BlockforgeError, listed
from blockforge.nn.modulation import aligned
from blockforge.sources.headers import FLOATS, read_header
from blockforge.sources.tensor_file import TensorFile
from blockforge.spec.modulation import MODULATIONS

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]


class Precision(NamedTuple):
    name: str
    rounding: float  # of one operation, relative
    tolerance: float  # of a whole block, relative to its largest output


# Coarsest first. A right block in 16 bits is off by up to about three roundings.
PRECISIONS = (
    Precision("bfloat16", 2**-8, 2e-2),
    Precision("float16", 2**-11, 2.5e-3),
    Precision("float32", 2**-24, 1e-5),
)
# Fewer values than this may fit a narrow dtype, or one variant best, by chance.
ENOUGH_VALUES = 32
_OUTLIER_RATIO = 10
_ROUNDINGS_OF_SUM = _ROUNDINGS_OF_NORM = 4
_LEAST_SHOWN = 0.2  # the share of a token's values in which the branch must outweigh the rounding


class CaptureFit(NamedTuple):
    """How far an output is from the capture's, relative to the size of the capture's."""

    error: float  # the largest difference
    rms: float
    wrong_tokens: int
    tied_tokens: int = 0  # left out, as rounding alone may have sent them to other experts
    inexact: int = 0  # the values of a float32 capture that differ in any bit


class Capture(NamedTuple):
    x: Floats  # (tokens, dim)
    y: Floats  # (tokens, dim_out)
    precision: Precision
    scales: Floats  # what each error is relative to: (tokens, 1), or like y
    was_widened: bool  # stored in a wider dtype than it was computed in
    samples: int  # the length of the input's batch axis, or 1
    modulation: Mapping[str, Floats]  # each like x

    @classmethod
    def of(cls, x: mx.array, expected: Any, result_shape: tuple[int, ...]) -> Self:
        expected = as_array(expected, "output")
        if expected.shape != result_shape:
            raise BlockforgeError(
                f"the output has shape {expected.shape}, but for this input the block gives "
                f"{result_shape}"
            )
        if x.shape[:-1] != expected.shape[:-1]:
            raise BlockforgeError(
                f"an input of shape {x.shape} and its output differ in their tokens"
            )
        if x.ndim == 0 or x.size == 0 or expected.size == 0:
            raise BlockforgeError("the capture has no tokens, so it proves nothing")
        stored = {dtype_name(x.dtype), dtype_name(expected.dtype), "float32"}
        computed = stored | _narrowest_holder(expected)
        precision = next(one for one in PRECISIONS if one.name in computed)
        y = as_rows(expected)
        was_widened, samples = precision.name not in stored, len(x) if x.ndim > 2 else 1
        return cls(as_rows(x), y, precision, _scales(y), was_widened, samples, {})

    def with_modulation(self, given: Mapping[str, mx.array], shape: tuple[int, ...]) -> Self:
        """With the arrays that went with an input of this shape."""
        full = {name: mx.broadcast_to(aligned(name, a, shape), shape) for name, a in given.items()}
        return self._replace(modulation={name: as_rows(array) for name, array in full.items()})

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(rows).all() for rows in (self.x, self.y, *self.modulation.values()))

    @property
    def keywords(self) -> dict[str, mx.array]:
        """The modulation, as a block takes it."""
        return {name: mx.array(rows) for name, rows in self.modulation.items()}

    def tokens(self, which: Any) -> Self:
        """Only these tokens: a slice, their numbers or a flag for each."""
        modulation = {name: rows[which] for name, rows in self.modulation.items()}
        x, y, scales = self.x[which], self.y[which], self.scales[which]
        return self._replace(x=x, y=y, scales=scales, samples=1, modulation=modulation)

    def without(self, skip: Floats, is_normed: bool) -> Self:
        """With errors relative to `y - skip`, so that a large skip connection can't hide them.

        The sum was rounded at its own size, and a norm after it at the size of the whole token.
        That much is still allowed.
        """
        allowed = self._rounding_of_sum(is_normed) / self.tolerance
        return self._replace(scales=np.minimum(self.scales, _scales(self.y - skip) + allowed))

    def shows_branch(self, skip: Floats, is_normed: bool) -> bool:
        """False where `y - skip` is lost in the rounding of y, so that any FFN would fit."""
        is_shown = np.abs(self.y - skip) > self._rounding_of_sum(is_normed)
        return bool(is_shown.mean(axis=-1).max() >= _LEAST_SHOWN)

    def _rounding_of_sum(self, is_normed: bool) -> Floats:
        size = np.abs(self.y)
        if is_normed:
            size = _ROUNDINGS_OF_NORM * (size + size.mean(axis=-1, keepdims=True))
        return np.float32(_ROUNDINGS_OF_SUM * self.precision.rounding) * size

    @property
    def tolerance(self) -> float:
        return self.precision.tolerance

    def difference(self, output: Floats) -> Floats:
        return (output - self.y) / self.scales

    def token_errors(self, output: Floats) -> Floats:
        with np.errstate(all="ignore"):
            errors: Floats = np.abs(self.difference(output)).max(axis=-1)
        return np.where(np.isnan(errors), np.float32(inf), errors)

    def fit(self, output: Floats, is_tied: Callable[[Self], Flags], most_tied: float) -> CaptureFit:
        """`is_tied` says which tokens are near a tie in routing; a share of them is excused."""
        errors = self.token_errors(output)
        if not np.isfinite(errors).all():
            return CaptureFit(inf, inf, int((errors > self.tolerance).sum()))
        wrong = errors > self.tolerance
        counted = np.ones(len(errors), bool)
        if 0 < wrong.sum() <= most_tied * len(errors) and is_tied(self.tokens(wrong)).all():
            counted = ~wrong
        squares = np.square(self.difference(output)[counted], dtype=np.float64)
        rms = float(np.sqrt(squares.mean()))
        inexact = int((output != self.y)[counted].sum()) if self.precision.name == "float32" else 0
        error, tied = float(errors[counted].max()), int((~counted).sum())
        return CaptureFit(error, rms, int(wrong.sum()), tied, inexact)

    def sample(self, output: Floats, count: int, expecting: Floats | None = None) -> Self:
        """A few tokens: half spread evenly, half those where `output` is most wrong.

        `expecting` takes the place of upstream's output.
        """
        whole = self if expecting is None else self._replace(y=expecting)
        if len(self.x) <= count:
            return whole
        spread = np.linspace(0, len(self.x) - 1, count - count // 2).astype(int)
        rows = np.union1d(spread, np.argsort(self.token_errors(output))[-(count // 2) :])
        return whole.tokens(rows)


def read_capture(path: Path) -> tuple[mx.array, mx.array, dict[str, mx.array]]:
    """A safetensors file's `input` and `output`, and any of `shift`, `scale` and `gate`."""
    header = read_header(path)
    for name in ("input", "output"):
        if name not in header.entries:
            held = listed(header.entries) or "nothing"
            raise BlockforgeError(f"{path} must hold `input` and `output`, but holds {held}")
        if (dtype := header.entries[name].dtype) not in FLOATS:
            raise BlockforgeError(f"{path}: `{name}` is {dtype}; capture in float32")
    file = TensorFile(header)
    modulation = {name: file[name] for name in MODULATIONS if name in header.entries}
    return file["input"], file["output"], modulation


def as_rows(array: mx.array) -> Floats:
    return np.asarray(array.astype(mx.float32).reshape(-1, array.shape[-1]))


def _scales(y: Floats) -> Floats:
    """The largest output, unless that is an outlier.

    In real models a few tokens have outputs a thousand times the rest, and would hide any slip.
    """
    largest: Floats = np.abs(y).max(axis=-1, keepdims=True)
    if not (largest > 0).any():
        return np.ones_like(largest)
    usual = np.median(largest[largest > 0])
    scales: Floats = np.minimum(largest.max(), _OUTLIER_RATIO * np.maximum(largest, usual))
    return scales


def as_array(value: Any, role: str) -> mx.array:
    """From MLX, NumPy, PyTorch or nested lists."""
    try:
        return value if isinstance(value, mx.array) else mx.array(value)
    except (TypeError, ValueError, RuntimeError):
        kind = type(value).__name__
        raise BlockforgeError(f"the {role} must be an array on the CPU, not {kind}") from None


def _narrowest_holder(output: mx.array) -> set[str]:
    """The 16-bit dtype that an output went through, as one that was saved after `.float()`."""
    values = as_rows(output).ravel()[: 2**16]
    if len(np.unique(values[values != np.round(values * 16) / 16])) < ENOUGH_VALUES:
        return set()  # round numbers fit any dtype
    wide = mx.array(values)
    dtypes = (mx.bfloat16, mx.float16)
    return {
        dtype_name(d) for d in dtypes if mx.array_equal(wide.astype(d).astype(wide.dtype), wide)
    }
