"""What one safetensors file holds, from its header alone."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from blockforge.errors import BlockforgeError

MAX_HEADER_BYTES = 32 * 2**20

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
    b"GGUF": "is a GGUF file; use the model's safetensors release",
    b"\x93NUMPY": "is a NumPy .npy file, not a safetensors file",
}

_DTYPE_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
FLOATS = ("float64", "float32", "float16", "bfloat16")


class Entry(NamedTuple):
    """One stored tensor."""

    shape: tuple[int, ...]
    dtype: str  # MLX's name where it has one, else the format's own, such as F8_E4M3
    offset: int  # of its first byte in the file


class Header(NamedTuple):
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """The header of a file that is whole and well formed."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
            length = int.from_bytes(start[:8], "little")
            _check_start(path, start, length)
            # The library checks the header against the file, but keeps the offsets to itself.
            with safe_open(path, "numpy"):
                file.seek(8)
                header = json.loads(file.read(length))
    except SafetensorError as error:
        is_cut = "not fully covered" in str(error) or path.stat().st_size < 8 + length
        cause = "is truncated, or not the size that its header states; fetch it again"
        raise BlockforgeError(
            f"{path} {cause if is_cut else f'has a damaged header ({str(error)[:200]!r})'}"
        ) from None
    except OSError as error:
        raise BlockforgeError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError:
        raise BlockforgeError(f"cannot map {path}: the address space is limited") from None
    metadata = header.pop("__metadata__", None) or {}
    entries = {name: _entry(stored, 8 + length) for name, stored in header.items()}
    return Header(path, entries, metadata)


def _entry(stored: dict[str, Any], data_start: int) -> Entry:
    dtype = _DTYPE_NAMES.get(stored["dtype"], stored["dtype"])
    return Entry(tuple(stored["shape"]), dtype, data_start + stored["data_offsets"][0])


def _check_start(path: Path, start: bytes, length: int) -> None:
    if start[8:9] == b"{" and length <= MAX_HEADER_BYTES:
        return
    for magic, cause in _IMPOSTORS.items():
        if start.startswith(magic) and start[8:10] != b'{"':
            raise BlockforgeError(f"{path} {cause}")
    if len(start) <= 8:
        raise BlockforgeError(f"{path} is truncated: it has {len(start)} bytes; fetch it again")
    if start[8:9] != b"{":
        raise BlockforgeError(f"{path} is not a safetensors file")
    raise BlockforgeError(
        f"{path} states a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES >> 20} MiB"
    )
