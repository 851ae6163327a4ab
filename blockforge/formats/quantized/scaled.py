"""FP8, FP4 and INT8: one or two codes to a byte, with a scale for each tensor, row or block."""

from math import prod

from blockforge.formats.quantized.codes import (
    GLOBAL_SCALES,
    Codes,
    StoredWeight,
    ceil_div,
    swapped,
)
from blockforge.formats.quantized.compressed import (
    is_reordered,
    scale_block_of,
    schemes_for,
    sizes_of,
)
from blockforge.sources.headers import FLOATS
from blockforge.spec.base import Shape

FP8 = ("F8_E4M3", "F8_E5M2")

_EXPONENTS = ("F8_E8M0", "uint8")  # a scale of one byte that is a power of two
_CODES_IN_ELEMENT = {"F4": 1, "uint32": 8}  # FP4 codes in an element. A byte has two
_POWERS_OF_TWO = [2**n for n in range(2, 13)]


def scaled_codes(weight: StoredWeight) -> Codes:
    role = "packed" if "packed" in weight.parts else "weight"
    codes = weight.entry(role)
    if codes.dtype in FLOATS:
        other = next(one for one in weight.parts if one != role)
        raise weight.error(other, f"is left over: the weight beside it is {codes.dtype} already")
    is_deepseek = weight.settings.get("quant_method") == "fp8"
    weight.require(role, "scale", "weight_scale_inv" if is_deepseek else "weight_scale")
    weight.require_matrices(role)
    found = _fp4_codes(weight, role) if _is_fp4(weight, role) else _byte_codes(weight, role)
    if "input_factors" in weight.parts:
        weight.require_shape("input_factors", found.shape[-1:], FLOATS)
    return found


def _is_fp4(weight: StoredWeight, role: str) -> bool:
    codes, scale = weight.entry(role), weight.entry("scale")
    if codes.dtype == "int8":  # DeepSeek-V4's experts. Real integers have a `weight_scale`
        return not weight.parts["scale"].endswith("weight_scale")
    if codes.dtype != "uint8":
        return codes.dtype == "F4" or (codes.dtype == "uint32" and "global_largest" in weight.parts)
    # `mx.load` gives FP8 as bytes too. Its blocks are never as narrow as those of FP4.
    has_narrow_blocks = 16 * (scale.shape or (0,))[-1] >= codes.shape[-1] > 16
    is_marked = role == "packed" or any(one in weight.parts for one in GLOBAL_SCALES)
    return is_marked or (has_narrow_blocks and scale.dtype not in FLOATS)


def _fp4_codes(weight: StoredWeight, role: str) -> Codes:
    """NVFP4, with E4M3 scales for 16 codes and a global one, or MXFP4, with exponents for 32."""
    codes, scale = weight.entry(role), weight.entry("scale")
    # ModelOpt keeps the stacked experts of Llama 4 and gpt-oss with their inputs first.
    is_transposed = len(codes.shape) == 3 and scale.shape[-1:] == codes.shape[-1:]
    *rows, columns = swapped(codes.shape) if is_transposed else codes.shape
    columns *= _CODES_IN_ELEMENT.get(codes.dtype, 2)
    # If there are two, the one that is foreign to this format is reported as left over.
    likeliest_first = GLOBAL_SCALES[:: -1 if role == "packed" else 1]
    scales = [one for one in likeliest_first if one in weight.parts][:1]
    if not scales and (scale.dtype == "F8_E4M3" or scale.shape[-1:] == (columns // 16,)):
        ending = "weight_global_scale" if role == "packed" else "weight_scale_2"
        weight.require(role, "global_factor", ending)
    size = 16 if scales else 32
    grid = (*rows, ceil_div(columns, size))
    dtypes = ("F8_E4M3", "uint8") if scales else (*_EXPONENTS, *FLOATS)
    weight.require_shape("scale", swapped(grid) if is_transposed else grid, dtypes)
    for one in scales:
        if prod(shape := weight.entry(one, FLOATS).shape) != 1 and shape != tuple(rows[:-1]):
            raise weight.error(one, f"has shape {shape}, but must be one number for each matrix")
    return Codes(
        weight.used(role, "scale", *scales, "input_factors"),
        (*rows, columns),
        weight.usual_dtype,
        "F4",
        4,
        (1, size),
        grid,
        "F8_E4M3" if scales else _scale_number(scale.dtype),
        is_transposed=is_transposed,
    )


def _byte_codes(weight: StoredWeight, role: str) -> Codes:
    codes, scale = weight.entry(role), weight.entry("scale", (*FLOATS, *_EXPONENTS))
    # `mx.load` gives E4M3 as bytes, and refuses the other kinds of FP8.
    may_be_bytes = weight.checkpoint.folder is None or scale.dtype in _EXPONENTS
    number = "F8_E4M3" if codes.dtype == "uint8" and may_be_bytes else codes.dtype
    if number not in (*FP8, "int8"):
        raise weight.error(
            role, f"is {number} with a scale, which is not read; only {FP8} and int8"
        )
    is_integer = number == "int8"
    schemes = schemes_for(weight, "int" if is_integer else "float")
    stated = [scale_block_of(scheme, *codes.shape[-2:]) for scheme in schemes]
    stated.append(sizes_of(weight.settings.get("weight_block_size")))
    grid = _grid(codes.shape, scale.shape)
    if len(grid) == 3 and weight.settings.get("quant_method") == "fbgemm_fp8":
        grid = (grid[0], 1, grid[1] * grid[2])  # for each column, whichever axis they are on
    block = _block(weight, codes.shape, grid, [one for one in stated if one])
    if "zeros" in weight.parts:
        weight.require_shape("zeros", scale.shape, ["int8" if is_integer else codes.dtype])
    if "groups" in weight.parts:
        weight.require_shape("groups", codes.shape[-1:], ("int32", "int64"))
    return Codes(
        weight.used(role, "scale", "zeros", "groups", "input_factors", "comfy"),
        codes.shape,
        weight.usual_dtype,
        number,
        8,
        block,
        grid,
        _scale_number(scale.dtype),
        is_reordered=is_reordered(weight, schemes),
    )


def _scale_number(dtype: str) -> str:
    return "F8_E8M0" if dtype in _EXPONENTS else "float"


def _grid(shape: Shape, scale: Shape) -> Shape:
    """A scale's shape with one axis for each of the weight's, where a library left some out."""
    stack, (rows, columns) = shape[:-2], shape[-2:]
    if prod(scale) == 1:
        return (1,) * len(shape)
    if scale == stack:
        return (*stack, 1, 1)
    if stack and rows == columns:  # experts may be transposed, so a vector may be for either axis
        return scale
    if scale == (*stack, rows):
        return (*scale, 1)
    if stack and scale == (*stack, columns):
        return (*stack, 1, columns)
    if len(scale) == 4 and not stack and scale[1::2] == (1, 1):  # ModelOpt's blocks
        return scale[::2]
    return scale


def _block(
    weight: StoredWeight, shape: Shape, grid: Shape, stated: list[tuple[int, int]]
) -> tuple[int, int]:
    """The config's block, or else the only usual one that gives this grid of scales."""
    stack, (rows, columns) = shape[:-2], shape[-2:]

    def grid_of(block: tuple[int, int]) -> Shape:
        return (*stack, ceil_div(rows, block[0]), ceil_div(columns, block[1]))

    usual = [(rows, columns), (1, columns), *([(rows, 1)] if stack else [])]
    usual += [block for size in _POWERS_OF_TWO for block in ((size, size), (1, size))]
    counts = (*stack, 1, 1) if prod(grid) == 1 else grid
    block = next((block for block in stated or usual if grid_of(block) == counts), None)
    found = f"has shape {weight.entry('scale').shape}"
    if block is None and stated:
        raise weight.error(
            "scale", f"{found}, but {shape} in blocks of {stated[0]} needs {grid_of(stated[0])}"
        )
    if block is None:
        raise weight.error("scale", f"{found}, which fits no tensor, row or block of {shape}")
    even = rows / grid[-2], columns / grid[-1]
    if not stated and even != block and even[0] == even[1] and even[0].is_integer():
        raise weight.error(
            "scale",
            f"{found}, which fits blocks of {block[1]} and of {even[1]:g}; give the folder "
            "whose config.json has the `weight_block_size`",
        )
    return block
