"""Computing a large weight a few rows at a time, at once. For NumPy's work, which is not lazy."""

from collections.abc import Iterable

from blockforge.backend import mx
from blockforge.formats import pieces


def row_pieces(rows: int, width: int) -> list[range]:
    step = max(pieces.PIECE // width, 1)
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def join_rows(some_rows: Iterable[mx.array], rows: int, dtype: str) -> mx.array:
    """Each piece is cast and written in place, so that the result is held only once."""
    whole, done = None, 0
    for piece in some_rows:
        if whole is None:
            whole = mx.zeros((rows, piece.shape[1]), getattr(mx, dtype))
        whole[done : done + len(piece)] = piece.astype(whole.dtype)
        mx.eval(whole)
        done += len(piece)
    assert whole is not None
    return whole
