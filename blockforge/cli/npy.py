"""The input and output files of `run`."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from blockforge.errors import BlockforgeError, UsageError
from blockforge.sources.atomic import is_stream, replacing, require_replaceable

Array = np.ndarray[Any, Any]


def read_input(path: Path, dim: int) -> Array:
    x = read_array(path)
    if x.ndim == 0 or x.shape[-1] != dim:
        raise BlockforgeError(f"{path} has shape {x.shape}; its last axis must be dim, {dim}")
    return x


def read_array(path: Path) -> Array:
    """The array, memory-mapped so that its size can be checked before it is read."""
    try:
        x: Array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser lets several kinds through
        message = f"{path} is not a whole .npy file of numbers, as numpy.save writes"
        raise BlockforgeError(f"{message}: {error}") from None
    # NumPy has no bfloat16, so people store its bits as uint16, which would read as large integers.
    if x.dtype.kind not in "fiu" or x.dtype.name == "uint16":
        raise BlockforgeError(f"{path} holds {x.dtype}; save real numbers, such as float32")
    return x


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path where writing would fail, or would destroy anything but an earlier result."""
    with _naming_errors(path):
        if path.is_file() and any(map(path.samefile, inputs)):
            raise UsageError(f"cannot write {path}: it is the input; name another file")
        if path.is_file() and path.stat().st_size and not _is_npy(path):
            raise UsageError(
                f"cannot write {path}: it exists and is not a .npy file, so its contents would "
                "be lost; remove it, or name another file"
            )
        if not is_stream(path):
            require_replaceable(path)


def write_output(path: Path, y: Array) -> None:
    """Write a .npy file under exactly this name, or into a device or a pipe."""
    check_output(path)  # again, as a file may have appeared during the run
    y = np.ascontiguousarray(y)
    with _naming_errors(path), path.open("wb") if is_stream(path) else replacing(path) as file:
        # np.save fails on a pipe, and hides the cause when a write fails.
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(y))
        file.write(y.data)


def is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:  # the path is new, or stdout is not a file
        return False


def _is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


@contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has left, which is no failure of ours
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
