"""Making sure that all ranks hold the same thing, at the cost of a checksum where they do."""

import zlib
from typing import cast

import numpy as np

from blockforge.backend import mx
from blockforge.sharding.layers import Group

_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


def ranks_that_differ(checksum: int, group: Group) -> list[int]:
    """The ranks whose checksum is not rank 0's. Every rank must call this."""
    gathered = mx.distributed.all_gather(mx.array([checksum], mx.uint32), group=group)
    checksums = cast(list[int], gathered.tolist())
    return [rank for rank, other in enumerate(checksums) if other != checksums[0]]


def from_rank_zero(tensor: mx.array, group: Group) -> mx.array:
    """Rank 0's tensor, evaluated. It is `tensor` itself if all ranks have the same."""
    bits = tensor.view(_UNSIGNED[tensor.itemsize])
    mx.eval(tensor, bits)
    if not ranks_that_differ(_checksum(bits), group):
        return tensor
    # MLX has no broadcast. A sum of bytes with zeros is one, and exact. NCCL has no uint16.
    data = bits.flatten().view(mx.uint8)
    mine = data if group.rank() == 0 else mx.zeros_like(data)
    received = mx.distributed.all_sum(mine, group=group).view(tensor.dtype).reshape(tensor.shape)
    mx.eval(received)
    return received


def _checksum(bits: mx.array) -> int:
    # In pieces, so that a transposed tensor is not copied whole.
    pieces = np.nditer(np.asarray(bits), flags=["external_loop", "buffered"], order="C")
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(np.asarray(piece).tobytes(), checksum)
    return checksum
