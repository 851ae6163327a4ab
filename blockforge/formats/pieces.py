"""Computing a large weight a few rows at a time."""

from collections.abc import Callable, Iterable, Sequence

from blockforge.backend import mx

# Weights in a piece. Its float32 steps then stay in the cache, and take little memory.
PIECE = 2**18


def row_pieces(rows: int, width: int) -> list[range]:
    """The rows of each piece. `width` is the number of weights that one row holds."""
    step = max(PIECE // width, 1)
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def in_pieces(compute: Callable[..., mx.array], arrays: Sequence[mx.array], width: int) -> mx.array:
    """`compute(*arrays)`, lazily. Each row of the result comes from that row of each array."""
    pieces: list[mx.array] = []
    for rows in row_pieces(len(arrays[0]), width):
        some = [array[rows.start : rows.stop] for array in arrays]
        # Without this order, MLX may begin many pieces before it finishes one.
        pieces.append(compute(*(mx.depends(some, pieces[-1:]) if pieces else some)))
    return mx.concatenate(pieces)


def join_rows(pieces: Iterable[mx.array], rows: int, dtype: str) -> mx.array:
    """For NumPy's work, which is not lazy. Each piece is written in place, and then freed."""
    whole, done = None, 0
    for piece in pieces:
        if whole is None:
            whole = mx.zeros((rows, piece.shape[1]), getattr(mx, dtype))
        whole[done : done + len(piece)] = piece.astype(whole.dtype)
        mx.eval(whole)
        done += len(piece)
    assert whole is not None
    return whole
