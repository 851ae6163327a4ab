"""One tensor of a GGUF file: as floats, or with its codes in MLX's packing."""

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from blockforge.errors import BlockforgeError, listed
from blockforge.formats.gguf.floats import to_floats
from blockforge.formats.gguf.header import TensorInfo
from blockforge.formats.gguf.packed import PACKED_TYPES, Array, BlockDecoder, PackedType
from blockforge.sources.folders import Folder
from blockforge.sources.headers import FLOATS, Entry, loaded_dtype
from blockforge.sources.tensors import Encoding

if TYPE_CHECKING:
    from blockforge.backend import mx

_UNQUANTIZED = {
    Type.BF16: "bfloat16",
    **{Type[f"F{bits}"]: f"float{bits}" for bits in (16, 32, 64)},
    **{Type[f"I{bits}"]: f"int{bits}" for bits in (8, 16, 32, 64)},
}
_NOT_FOR_WEIGHTS = (Type.Q8_1, Type.Q8_K)  # ggml rounds a layer's input to these
_FLOAT16_MAX = 65504


class GGUFTensor(NamedTuple):
    """Each array is decoded when it is asked for, a few rows at a time."""

    name: str
    folder: Folder
    file: str
    info: TensorInfo
    shape: tuple[int, ...]  # the model's, which may not be the stored one
    factor: "GGUFTensor | None" = None  # multiplies the whole tensor, or each expert

    @property
    def entry(self) -> Entry:
        return Entry(self.shape, self._usual_dtype, self.info.offset)

    @property
    def encoding(self) -> Encoding | None:
        """None unless this is a layer's weight, and MLX can hold its codes."""
        packed = PACKED_TYPES.get(self._type)
        is_matrix = self.name.endswith(".weight") and len(self.shape) in (2, 3)
        if not (packed and is_matrix) or self.shape[-1] % max(packed.packing.group_size, 32):
            return None
        if self.factor and not packed.biases:  # only the affine mode has scales that can take it
            return None
        return Encoding(packed.packing, lambda: self._packed_arrays(packed))

    def values(self, dtype: str | None = None) -> "mx.array":
        """Floats are worked out in float32, and rounded once."""
        from blockforge.backend import mx
        from blockforge.formats.pieces import join_rows

        kind, usual = self._type, self._usual_dtype
        dtype = (dtype or loaded_dtype(usual)) if usual in FLOATS else usual
        pieces: Iterator[mx.array]
        if kind == Type.BF16 and not self.factor:  # NumPy has no bfloat16
            pieces = (mx.array(one).view(mx.bfloat16) for one in self._pieces(np.asarray))
        elif kind in _UNQUANTIZED and kind != Type.BF16:
            pieces = self._arrays(lambda bytes_: bytes_.view(_UNQUANTIZED[kind]), dtype)
        else:
            pieces = self._arrays(lambda blocks: to_floats(blocks, kind), dtype)
        return join_rows(pieces, self._rows, dtype).reshape(self.shape)

    def _packed_arrays(self, packed: PackedType) -> "dict[str, mx.array]":
        from blockforge.backend import mx
        from blockforge.formats.pieces import join_rows

        words = (mx.array(codes.view("<u4")) for codes in self._pieces(packed.weight))
        arrays = {"weight": join_rows(words, self._rows, "uint32")}
        dtype = "float32" if packed.biases else "uint8"
        for name, decode in {"scales": packed.scales, "biases": packed.biases}.items():
            if decode:
                arrays[name] = join_rows(self._arrays(decode, dtype), self._rows, dtype)
        return {name: array.reshape(*self.shape[:-1], -1) for name, array in arrays.items()}

    def _arrays(self, decode: BlockDecoder, dtype: str) -> "Iterator[mx.array]":
        """The decoded pieces, times any factor, provided that `dtype` can hold them."""
        from blockforge.backend import mx

        row_factors, done = None, 0
        if self.factor:
            factors = np.array(self.factor.values("float32"))
            row_factors = factors.repeat(self._rows // factors.size)[:, None]
        for values in self._pieces(decode):
            if row_factors is not None:
                with np.errstate(all="ignore"):
                    values = values * row_factors[done : done + len(values)]
                done += len(values)
            may_overflow = dtype == "float16" and values.itemsize > 2
            if may_overflow and _FLOAT16_MAX < max(values.max(), -values.min()) < np.inf:
                raise BlockforgeError(
                    f"{self._label} has values too large for float16; use bfloat16 or float32"
                )
            yield mx.array(values)

    def _pieces(self, decode: BlockDecoder) -> Iterator[Array]:
        from blockforge.formats.pieces import row_pieces

        file, width = self.folder.local_file(self.file), prod(self.info.shape[-1:])
        values_per_block, block_size = GGML_QUANT_SIZES[self._type]
        row_size = width // values_per_block * block_size
        for rows in row_pieces(self._rows, width):
            content = file.read(self.info.offset + rows.start * row_size, len(rows) * row_size)
            if len(content) < len(rows) * row_size:
                raise BlockforgeError(f"{self._label} is cut short; fetch the file again")
            with np.errstate(all="ignore"):  # a NaN or inf is reported later, with its tensor
                decoded = decode(np.frombuffer(content, np.uint8).reshape(-1, block_size))
            yield decoded.reshape(len(rows), -1)

    @property
    def _rows(self) -> int:
        return prod(self.info.shape[:-1])

    @property
    def _type(self) -> Type:
        if (kind := self.info.type) is None or kind in _NOT_FOR_WEIGHTS:
            name = self.info.type_number if kind is None else kind.name
            raise BlockforgeError(
                f"{self._label} has the GGML type {name}, which the gguf package cannot decode; "
                "use another quantization of the model"
            )
        return kind

    @property
    def _usual_dtype(self) -> str:
        """float16 holds the small multiples of a float16 scale. Others need bfloat16's range."""
        if self._type in _UNQUANTIZED:
            return "float32" if self.factor else _UNQUANTIZED[self._type]
        return "bfloat16" if self.factor or self._type in (Type.MXFP4, Type.NVFP4) else "float16"

    @property
    def _label(self) -> str:
        return f"{self.folder.label_of(self.file)}: {listed([self.name])}"
