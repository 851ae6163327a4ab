"""The input and output files of `run`."""

from pathlib import Path
from typing import Any

import numpy as np

from blockforge.errors import BlockforgeError
from blockforge.sources.atomic import replacing

Array = np.ndarray[Any, Any]


def read_input(path: Path, dim: int) -> Array:
    """Mapped and not yet read, so that its size can be checked first."""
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
    if x.ndim == 0 or x.shape[-1] != dim:
        raise BlockforgeError(f"{path} has shape {x.shape}; its last axis must be dim, {dim}")
    return x


def write_output(path: Path, y: Array) -> None:
    """Under exactly this name, and through a link or into a device as a shell would."""
    is_device = path.exists() and not path.is_file()
    with path.open("wb") if is_device else replacing(path.resolve()) as file:
        np.save(file, y)
