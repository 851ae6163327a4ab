"""What one GGUF file holds, from its header alone.

gguf's own reader needs the whole file on disk, takes ten seconds over a real vocabulary, and
believes every count and offset.
"""

import struct
from math import prod
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from blockforge.errors import BlockforgeError, listed, shown
from blockforge.sources.headers import IS_LFS_POINTER, LFS_POINTER, ReadBytes

MAX_HEADER_BYTES = 128 * 2**20
MAX_ENTRIES = 2**16  # of tensors, and of metadata keys
MAX_STRINGS = 2**22  # in all arrays; a large vocabulary with its merges has under a million
MAX_AXES = 8  # llama.cpp has 4, and ComfyUI's video models have 5

_FIRST_BYTES, _MOST_BYTES_AHEAD = 2**17, 2**23
_LONGEST_NAME = 2**16 - 1
_LONGEST_ARRAY_KEPT = 1024  # enough for one value a layer
_MOST_VALUES_KEPT = 2**18
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_NUMBERS: dict[int, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}
_OLDER_FORMATS = (b"lmgg", b"fmgg", b"tjgg")


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    type_number: int
    offset: int  # of its first byte in the file

    @property
    def type(self) -> GGMLQuantizationType | None:
        """None for a type that is newer than the gguf package, withdrawn, or a fork's own."""
        is_known = self.type_number in GGML_QUANT_SIZES
        return GGMLQuantizationType(self.type_number) if is_known else None


class GGUFHeader(NamedTuple):
    metadata: dict[str, Any]  # None stands for a long array, or one of strings
    tensors: dict[str, TensorInfo]


def parse_gguf_header(label: str, size: int, read: ReadBytes) -> GGUFHeader:
    """The header of a file of `size` bytes. Raises BlockforgeError unless the file is whole."""
    _check_start(label, read(0, len(LFS_POINTER)))
    try:
        return _Parser(size, read).header()
    except EOFError:
        raise BlockforgeError(
            f"{label} is truncated, or its header states more than the file holds; fetch it again"
        ) from None
    except ValueError as error:
        raise BlockforgeError(f"{label} has a damaged header: {error}") from None


def _check_start(label: str, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise BlockforgeError(f"{label} {IS_LFS_POINTER}")
    if start.startswith(_OLDER_FORMATS):
        raise BlockforgeError(f"{label} is in a GGML format from before GGUF; convert it again")
    if start[8:10] == b'{"' and not start.startswith(b"GGUF"):
        raise BlockforgeError(f"{label} is not a GGUF file; rename it to end in .safetensors")
    if not b"GGUF".startswith(start[:4]):
        raise BlockforgeError(f"{label} is not a GGUF file: it starts with {shown(start[:8])}")
    if len(start) < 8:
        raise BlockforgeError(f"{label} is truncated: it has {len(start)} bytes; fetch it again")
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        raise BlockforgeError(f"{label} is big-endian; convert it with gguf-convert-endian")
    if (version := _U32.unpack_from(start, 4)[0]) not in (2, 3):
        raise BlockforgeError(f"{label} is GGUF version {version}; versions 2 and 3 are read")


class _Parser:
    """Raises EOFError for what lies beyond the file's end, and ValueError for any other flaw."""

    def __init__(self, size: int, read: ReadBytes) -> None:
        self._size, self._read = size, read
        self._buffer, self._position = bytearray(), 8
        self._strings_seen = self._values_kept = 0

    def header(self) -> GGUFHeader:
        tensor_count, key_count = self._count("tensors"), self._count("metadata keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name(metadata)
            metadata[key] = self._value(key)
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name)

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"general.alignment must be a power of 2, not {shown(alignment)}")
        start = self._position + -self._position % alignment
        if tensors:
            self._check_end(start + _data_length(tensors, alignment), tensors)
        placed = {name: one._replace(offset=start + one.offset) for name, one in tensors.items()}
        return GGUFHeader(metadata, placed)

    def _check_end(self, end: int, tensors: dict[str, TensorInfo]) -> None:
        """Only padding may follow. A transfer as text adds bytes, and shifts all later values."""
        if end > self._size:
            raise EOFError
        is_end_known = max(tensors.values(), key=lambda one: one.offset).type is not None
        if is_end_known and end < self._size and any(self._read(end, _FIRST_BYTES)):
            raise ValueError("the file goes on after its last tensor; fetch it again")

    def _count(self, what: str) -> int:
        if (count := self._number(_U64)) > MAX_ENTRIES:
            raise ValueError(f"it states {count:,} {what}; the limit is {MAX_ENTRIES:,}")
        return count

    def _new_name(self, earlier: dict[str, Any]) -> str:
        if (length := self._number(_U64)) > _LONGEST_NAME:
            raise ValueError(f"it states a name of {length:,} bytes")
        if (name := self._bytes(length).decode()) in earlier:
            raise ValueError(f"{shown(name)} is there twice")
        return name

    def _tensor(self, name: str) -> TensorInfo:
        if (axes := self._number(_U32)) > MAX_AXES:
            raise ValueError(f"{shown(name)} has {axes:,} axes; the limit is {MAX_AXES}")
        shape = tuple(self._number(_U64) for _ in range(axes))[::-1]
        if not all(0 < size < 2**31 for size in shape):
            raise ValueError(f"{shown(name)} cannot have the shape {shape}")
        return TensorInfo(shape, self._number(_U32), self._number(_U64))

    def _value(self, key: str) -> Any:
        kind = self._number(_U32)
        if kind == GGUFValueType.STRING:
            return self._bytes(self._number(_U64)).decode(errors="replace")
        if kind != GGUFValueType.ARRAY:
            return self._numbers(self._dtype(kind, key), 1)[0]
        kind, count = self._number(_U32), self._number(_U64)
        if kind == GGUFValueType.STRING:
            self._skip_strings(count)
            return None
        dtype = self._dtype(kind, key)
        if count > _LONGEST_ARRAY_KEPT:
            self._advance(count * dtype.itemsize)
            return None
        self._values_kept += count
        if self._values_kept > _MOST_VALUES_KEPT:
            raise ValueError(f"its short arrays have more than {_MOST_VALUES_KEPT:,} values")
        return self._numbers(dtype, count)

    @staticmethod
    def _dtype(kind: int, key: str) -> np.dtype[Any]:
        if kind == GGUFValueType.ARRAY:
            raise ValueError(f"{shown(key)} is an array of arrays, which llama.cpp refuses too")
        if kind not in _NUMBERS:
            raise ValueError(f"{shown(key)} has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _numbers(self, dtype: np.dtype[Any], count: int) -> list[Any]:
        values = np.frombuffer(self._bytes(count * dtype.itemsize), dtype)
        # The shortest decimal of a float32 is what the converter was given, such as 1e-5.
        return [float(str(one)) for one in values] if dtype.kind == "f" else list(values.tolist())

    def _skip_strings(self, count: int) -> None:
        self._strings_seen += count
        if self._strings_seen > MAX_STRINGS:
            raise ValueError(
                f"it states {self._strings_seen:,} strings; the limit is {MAX_STRINGS:,}"
            )
        # This loop runs for each token of a vocabulary, so it makes no other calls of ours.
        buffer, position, length_at = self._buffer, self._position, _U64.unpack_from
        for _ in range(count):
            if position + 8 > len(buffer):
                self._read_to(position + 8)
            position += 8 + length_at(buffer, position)[0]
        self._advance(position - self._position)

    def _number(self, layout: struct.Struct) -> int:
        return int(layout.unpack(self._bytes(layout.size))[0])

    def _bytes(self, count: int) -> bytes:
        self._advance(count)
        return bytes(self._buffer[self._position - count : self._position])

    def _advance(self, count: int) -> None:
        self._position += count
        if self._position > len(self._buffer):
            self._read_to(self._position)

    def _read_to(self, end: int) -> None:
        if end > self._size:
            raise EOFError
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it is longer than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        # On the Hub each read is a request, so each goes further ahead than the last.
        held = len(self._buffer)
        ahead = min(max(3 * held, _FIRST_BYTES), _MOST_BYTES_AHEAD)
        self._buffer += self._read(held, min(max(end, held + ahead), MAX_HEADER_BYTES) - held)
        if end > len(self._buffer):
            raise EOFError


def _data_length(tensors: dict[str, TensorInfo], alignment: int) -> int:
    """Where the last tensor ends. Raises ValueError unless each has its own, aligned place."""
    end, last = 0, ""
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset % alignment:
            raise ValueError(f"{shown(name)} does not start at a multiple of {alignment} bytes")
        if tensor.offset < end:
            raise ValueError(f"two tensors overlap: {listed([last, name])}")
        end, last = tensor.offset + _stored_bytes(name, tensor), name
    return end


def _stored_bytes(name: str, tensor: TensorInfo) -> int:
    if tensor.type is None:  # it is refused only if a block needs it
        return 1
    values, size = GGML_QUANT_SIZES[tensor.type]
    if prod(tensor.shape[-1:]) % values:
        raise ValueError(
            f"{shown(name)} has shape {tensor.shape}, "
            f"but a row of {tensor.type.name} is a multiple of {values}"
        )
    return prod(tensor.shape) // values * size
