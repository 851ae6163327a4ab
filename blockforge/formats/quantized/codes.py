"""One description of a quantized weight for all formats, and the checks that lead to it."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from blockforge.errors import BlockforgeError, listed
from blockforge.formats.quantized.parts import Parts
from blockforge.formats.quantized.settings import Settings
from blockforge.sources.headers import MLX_FLOATS, Entry
from blockforge.sources.tensors import Tensors
from blockforge.spec import Packing
from blockforge.spec.base import Shape
from blockforge.spec.quantization import MODES

# The roles of NVFP4's second scale. For it, mlx-lm stores the matrix's largest absolute value.
GLOBAL_SCALES = ("global_factor", "global_divisor", "global_largest")


class Codes(NamedTuple):
    """The weight is `(code - zero) * scale`, with a scale and a zero for each block."""

    parts: Parts  # its `codes` is the tensor that holds them
    shape: Shape  # of the weight, with the axis that the codes are packed along last
    dtype: str  # that it gets unless another is asked for
    number: str  # what a code is: F8_E4M3, F8_E5M2, F4, int8, or unsigned
    bits: int
    block: tuple[int, int] = (1, 1)  # rows and columns that share a scale; the last may be cut off
    grid: Shape = ()  # the scale's shape, with as many axes as the weight
    scale_number: str = "float"  # or F8_E4M3 or F8_E8M0
    order: Literal["rows", "gptq", "awq"] = "rows"  # how the codes lie in their tensor
    zero_offset: int | None = 0  # added to the stored zeros. None if only their values can tell
    is_reordered: bool = False  # the config says that the columns are not in their groups' order
    is_transposed: bool = False  # the weight, its codes and its scale are stored inputs first

    @property
    def shown_shape(self) -> Shape:
        return swapped(self.shape) if self.is_transposed else self.shape

    @property
    def packing(self) -> Packing | None:
        """MLX's form for the same codes, as far as the shapes tell."""
        width, (rows, columns) = self.shape[-1], self.block
        if self.is_transposed or self.parts.keys() & {"input_factors", "input_divisors"}:
            return None
        if self.number in ("int8", "unsigned"):
            # A larger group becomes several of MLX's, which repeat its scale.
            sizes = [n for n in MODES["affine"].group_size if width % n == columns % n == 0]
            return Packing(max(sizes), self.bits, "affine") if sizes else None
        mode = _FLOAT_MODES.get((self.number, self.scale_number, columns))
        return Packing(columns, self.bits, mode) if mode and rows == 1 and width % 32 == 0 else None


_FLOAT_MODES = {
    ("F4", "F8_E4M3", 16): "nvfp4",
    ("F4", "F8_E8M0", 32): "mxfp4",
    ("F8_E4M3", "F8_E8M0", 32): "mxfp8",
}


class StoredWeight(NamedTuple):
    """The tensors of one weight, as a decoder sees them. Each error names a tensor."""

    name: str  # that the decoded weight has
    parts: Parts
    checkpoint: Tensors
    settings: Settings

    def entry(self, role: str, dtypes: Collection[str] = ()) -> Entry:
        entry = self.checkpoint.entry(self.parts[role])
        if dtypes and entry.dtype not in dtypes:
            raise self.error(role, f"is {entry.dtype}, but this format has {' or '.join(dtypes)}")
        return entry

    def error(self, role: str, cause: str) -> BlockforgeError:
        name = self.parts[role]
        return BlockforgeError(f"{self.checkpoint.label_of(name)}: {listed([name])} {cause}")

    def require(self, beside: str, role: str, ending: str) -> None:
        """Refuse a weight that lacks a part. `ending` is that part's usual name."""
        if role not in self.parts:
            is_stack = not self.name.endswith("weight")
            start = f"{self.name}_" if is_stack else self.name.removesuffix("weight")
            raise self.error(beside, f"cannot be decoded: {listed([start + ending])} is missing")

    def require_shape(self, role: str, wanted: Shape, dtypes: Collection[str] = ()) -> None:
        if (shape := self.entry(role, dtypes).shape) != wanted:
            raise self.error(role, f"has shape {shape}, but the weight's codes need {wanted}")

    def require_matrices(self, role: str) -> None:
        """Refuse codes that are neither a matrix nor a stack of them."""
        if len(shape := self.entry(role).shape) < 2 or 0 in shape:
            raise self.error(role, f"has shape {shape}, but must be a matrix")

    def used(self, codes: str, *roles: str) -> Parts:
        """The parts for `Codes`. Any with another role is left over, and so an error."""
        for role in self.parts.keys() - {codes, *roles}:
            raise self.error(role, f"is left over: {listed([self.parts[codes]])} has no use for it")
        return self.parts | {"codes": self.parts[codes]}

    @property
    def usual_dtype(self) -> str:
        """The model's own float type, for codes whose scales don't show it."""
        config, bias = self.checkpoint.config, f"{self.name.removesuffix('weight')}bias"
        if config and config.dtype:
            return config.dtype
        of_bias = self.checkpoint.entry(bias).dtype if bias in self.checkpoint.names else ""
        return of_bias if of_bias in MLX_FLOATS else "bfloat16"


def swapped(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[:-3:-1])


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)
