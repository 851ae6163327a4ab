"""The tensors of one safetensors file, as MLX arrays."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from math import prod
from typing import cast

import numpy as np

from blockforge.backend import mx
from blockforge.errors import BlockforgeError, listed
from blockforge.sources.headers import LocalHeader

# A caller may ask this often for each tensor of each block, at the cost of as many parses in all.
_PARSES_KEPT = 4
# On macOS, opening /dev/fd/N shares that descriptor's position, so only one thread may parse.
_PARSING = threading.Lock()


class _Unread(threading.local):
    """Lazy arrays not yet handed out. Only the thread that made one can evaluate it."""

    def __init__(self) -> None:
        self.parses: deque[dict[str, mx.array]] = deque(maxlen=_PARSES_KEPT)


class TensorFile:
    """Gives each tensor as an array that is read only when it is evaluated.

    MLX parses the whole header to make lazy arrays, one for each tensor. Each is handed out once
    and then forgotten, so its memory is freed when the caller is done with it.
    """

    def __init__(self, header: LocalHeader) -> None:
        self._header = header
        self._unread = _Unread()
        self._suits_mlx = True

    def __getitem__(self, name: str) -> mx.array:
        parses = self._unread.parses
        with self._header.file.opened() as descriptor:
            arrays = next((arrays for arrays in parses if name in arrays), None)
            if arrays is None:
                arrays = self._parse(descriptor)
        if name not in arrays:
            return self.read_now([name])[0]
        if not any(arrays is kept for kept in parses):  # kept only once the file proved unchanged
            parses.append(arrays)
        return arrays.pop(name)

    def _parse(self, descriptor: int) -> dict[str, mx.array]:
        """MLX's lazy arrays, or none where it cannot open the file."""
        if not self._suits_mlx:
            return {}
        try:
            with _PARSING:
                os.lseek(descriptor, 0, os.SEEK_SET)
                # The path may by now lead to another file, and MLX reads a file object at once.
                arrays = mx.load(f"/dev/fd/{descriptor}", format="safetensors")
        except RuntimeError:  # one tensor has a dtype that MLX lacks, or too many files are open
            self._suits_mlx = False
            return {}
        return cast(dict[str, mx.array], arrays)

    def read_now(self, names: Sequence[str]) -> mx.array:
        """Tensors of one shape and dtype, read at once and stacked along a new first axis."""
        file, entries = self._header.file, self._header.entries
        shape, dtype, _ = entries[names[0]]
        if dtype == "F4" and shape and shape[-1] % 2 == 0:
            shape, dtype = (*shape[:-1], shape[-1] // 2), "uint8"
        # NumPy has neither bfloat16 nor FP8. MLX, too, gives FP8 as its bytes.
        as_numpy = "uint8" if dtype.startswith("F8") else dtype.replace("bfloat", "uint")
        if as_numpy.isupper():
            raise BlockforgeError(f"{file.path}: {listed(names)} is {dtype}, which MLX lacks")
        size = prod(shape) * np.dtype(as_numpy).itemsize
        content = file.read_each([entries[name].offset for name in names], size)
        values = np.frombuffer(content, as_numpy).reshape(len(names), *shape)
        array = mx.array(values)  # float64 becomes float32
        return array.view(mx.bfloat16) if dtype == "bfloat16" else array
