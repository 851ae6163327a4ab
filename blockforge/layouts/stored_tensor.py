"""How one tensor of a block is named and arranged in a checkpoint."""

from functools import lru_cache
from typing import NamedTuple

from blockforge.spec.base import Shape

EXPERT = "{expert}"


class StoredTensor(NamedTuple):
    """The stored form of one tensor of a block.

    To read it, undo `unit_axes`, `leading_axes`, `flat`, `byte_blocks` and `transposed`, take
    the `half`, and stack the experts. To write it, go the other way.
    """

    names: tuple[str, ...]  # one, or with `per_expert` one for each expert
    per_expert: bool = False
    transposed: bool = False  # the last two axes are swapped
    half: int | None = None  # which half of a fused tensor, along `axis`
    interleaved: bool = False  # the halves alternate, rather than follow one another
    axis: int = -2  # the axis of the outputs, once any transposition is undone
    leading_axes: int = 0  # axes of length 1 at the start
    flat: int = 0  # the number of experts, if their axis is merged with the next
    byte_blocks: bool = False  # each 4 uint32 are stored as a last axis of 16 uint8
    unit_axes: int = 0  # axes of length 1 at the end, as a pointwise convolution has

    def stored_shape(self, shape: Shape) -> Shape:
        """The shape of each named tensor, for the block's tensor of this shape."""
        sizes = list(shape[1:] if self.per_expert else shape)
        if self.half is not None:
            sizes[self.axis] *= 2
        if self.transposed:
            sizes[-2:] = sizes[-1], sizes[-2]
        if self.byte_blocks:
            sizes[-1:] = sizes[-1] // 4, 16
        if self.flat:
            sizes[:2] = [sizes[0] * sizes[1]]
        return (*[1] * self.leading_axes, *sizes, *[1] * self.unit_axes)


@lru_cache(1024)
def numbered(name: str, experts: int) -> tuple[str, ...]:
    """One name for each expert if the name holds `{expert}`, or else the name alone."""
    if EXPERT not in name:
        return (name,)
    return tuple(name.replace(EXPERT, str(number)) for number in range(experts))
