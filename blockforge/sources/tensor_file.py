"""The tensors of one safetensors file, as MLX arrays."""

from math import prod

import numpy as np

from blockforge.backend import mx
from blockforge.errors import BlockforgeError
from blockforge.sources.headers import Header


class TensorFile:
    """Gives each tensor as an array that is read only when it is evaluated."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._unread: dict[str, mx.array] = {}
        self._suits_mlx = True

    def __getitem__(self, name: str) -> mx.array:
        if self._suits_mlx and name not in self._unread:
            try:
                arrays = mx.load(str(self._header.path), format="safetensors")
                self._unread = arrays if isinstance(arrays, dict) else {}
            except RuntimeError:  # one tensor of a dtype that MLX lacks fails the whole file
                self._suits_mlx = False
        if name in self._unread:
            return self._unread.pop(name)  # if kept, its memory would outlive the caller's use
        path, (shape, dtype, offset) = self._header.path, self._header.entries[name]
        try:
            values = np.fromfile(path, dtype.replace("bfloat", "uint"), prod(shape), offset=offset)
            array = mx.array(values.reshape(shape))  # float64 becomes float32
        except (OSError, ValueError) as error:
            raise BlockforgeError(f"cannot read {path}: {error}") from None
        return array.view(mx.bfloat16) if dtype == "bfloat16" else array
