"""Computing a large weight a few rows at a time, lazily."""

from collections.abc import Callable, Sequence

from blockforge.backend import mx

# Weights in a piece. Its float32 steps then stay in the cache, and take little memory.
PIECE = 2**18


def in_pieces(compute: Callable[..., mx.array], arrays: Sequence[mx.array], width: int) -> mx.array:
    """`compute(*arrays)`, where each row of the result comes from that row of each array.

    `width` is the number of weights that one row holds.
    """
    step, pieces = max(PIECE // width, 1), list[mx.array]()
    for start in range(0, len(arrays[0]), step):
        rows = [array[start : start + step] for array in arrays]
        # Without this order, MLX may begin many pieces before it finishes one.
        pieces.append(compute(*(mx.depends(rows, pieces[-1:]) if pieces else rows)))
    return mx.concatenate(pieces)
