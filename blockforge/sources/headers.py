"""What one safetensors file holds, from its header alone."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from blockforge.errors import BlockforgeError, shown
from blockforge.sources.pinned_file import PinnedFile

MAX_HEADER_BYTES = 32 * 2**20

ReadBytes = Callable[[int, int], bytes]  # up to so many bytes of a file: read(offset, count)

CONVERT_PICKLE = (
    "Unpickling can run code, so it is never done here. Convert it with PyTorch: "
    "safetensors.torch.save_file({name: tensor.contiguous().clone() for name, tensor in "
    "torch.load(PATH, map_location='cpu', weights_only=True).items()}, 'model.safetensors')"
)
LFS_POINTER = b"version https://git-lfs"
IS_LFS_POINTER = "is a Git LFS pointer, not the file itself; run `git lfs pull`"

# How other kinds of file begin.
_IMPOSTORS = {
    LFS_POINTER: IS_LFS_POINTER,
    b"PK\x03\x04": f"is a zip archive, such as an .npz or a PyTorch pickle. {CONVERT_PICKLE}",
    b"\x80": f"is a pickle, not a safetensors file. {CONVERT_PICKLE}",
    b"GGUF": (
        "is a GGUF file, not a safetensors file. From GGUF, only a model's weights are read, by "
        "from_pretrained or load_weights, and the file's name must not end in .safetensors"
    ),
    b"\x93NUMPY": "is a NumPy .npy file, not a safetensors file",
}

# Each of the format's dtypes, with MLX's name for it (else the format's own) and its bits.
_DTYPES = {
    "BOOL": ("bool", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{name: (name, 8) for name in ("F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ")},
    **{name: (name, 6) for name in ("F6_E2M3", "F6_E3M2")},
    "F4": ("F4", 4),
}
MLX_FLOATS = ("float32", "float16", "bfloat16")
FLOATS = ("float64", *MLX_FLOATS)


class Entry(NamedTuple):
    """One stored tensor."""

    shape: tuple[int, ...]
    dtype: str  # MLX's name where it has one, else the format's own, such as F8_E4M3
    offset: int  # of its first byte in the file


@dataclass(frozen=True, eq=False)
class Header:
    entries: dict[str, Entry]
    metadata: dict[str, str]


@dataclass(frozen=True, eq=False)
class LocalHeader(Header):
    """The header of a file on disk, with the very file that it was read from."""

    file: PinnedFile


def loaded_dtype(stored: str) -> str:
    """A block holds float64 as float32, since a GPU has none."""
    return "float32" if stored == "float64" else stored


def read_header(path: Path, keep_open: bool = True) -> LocalHeader:
    """The header of a file on disk. Raises BlockforgeError unless the file is whole."""
    file = PinnedFile(path, keep_open)
    header = parse_header(str(path), file.size, file.read)
    return LocalHeader(header.entries, header.metadata, file)


def parse_header(label: str, size: int, read: ReadBytes) -> Header:
    """The header of a file of `size` bytes, which `read` gives parts of.

    The safetensors library checks only files on disk, so its checks are made here.
    """
    start = read(0, len(LFS_POINTER))
    length = int.from_bytes(start[:8], "little")
    _check_start(label, start, length)
    if size >= 8 + length:
        text = read(8, length)
        try:
            stored = json.loads(text.decode())
            metadata = _metadata(stored.pop("__metadata__", None))
            entries, end = _entries(stored, 8 + length)
        except (ValueError, RecursionError) as error:
            raise BlockforgeError(f"{label} has a damaged header: {error}") from None
        if size == end:
            return Header(entries, metadata)
    raise BlockforgeError(
        f"{label} is truncated, or not the size that its header states; fetch it again"
    )


def _metadata(stored: object) -> dict[str, str]:
    if stored is None:
        return {}
    if not isinstance(stored, dict) or not all(isinstance(v, str) for v in stored.values()):
        raise ValueError(f"its metadata must be text, not {shown(stored)}")
    return stored


def _entries(stored: dict[str, Any], data_start: int) -> tuple[dict[str, Entry], int]:
    """The tensors, and the offset at which the last one ends."""
    entries, spans = {}, []
    for name, tensor in stored.items():
        try:
            shape, dtype, bits = _array_type(tensor["dtype"], *tensor["shape"])
            begin, end = span = tensor["data_offsets"]
            is_sound = type(begin) is type(end) is int and 8 * (end - begin) == bits
        except (KeyError, TypeError, ValueError):
            is_sound = False
        if not is_sound or type(tensor["shape"]) is not list:
            raise ValueError(f"{shown(name)} cannot be {shown(tensor)}")
        entries[name] = Entry(shape, dtype, data_start + begin)
        spans.append(span)
    covered = 0
    for begin, end in sorted(spans):
        if begin != covered:
            raise ValueError(f"its tensors overlap or leave a gap at byte {covered:,}")
        covered = end
    return entries, data_start + covered


@lru_cache(maxsize=256, typed=True)  # a large file has 100,000 tensors of a few types
def _array_type(stored_dtype: str, *shape: int) -> tuple[tuple[int, ...], str, int]:
    """A tensor's shape, dtype and size in bits."""
    if len(shape) > 64 or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError("not a shape")
    dtype, bits = _DTYPES[stored_dtype]
    return shape, dtype, bits * prod(shape)


def _check_start(label: str, start: bytes, length: int) -> None:
    if start[8:9] == b"{" and length <= MAX_HEADER_BYTES:
        return
    for magic, cause in _IMPOSTORS.items():
        if start.startswith(magic) and start[8:10] != b'{"':
            raise BlockforgeError(f"{label} {cause}")
    if len(start) <= 8:
        raise BlockforgeError(f"{label} is truncated: it has {len(start)} bytes; fetch it again")
    if start[8:9] != b"{":
        raise BlockforgeError(f"{label} is not a safetensors file")
    raise BlockforgeError(
        f"{label} states a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES >> 20} MiB"
    )
