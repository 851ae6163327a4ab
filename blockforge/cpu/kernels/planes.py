"""Arranging a token so that it meets packed weights as `Stored.in_planes` gives them."""

from functools import cache
from typing import Any, NamedTuple, Self

from blockforge.cpu.kernels.compiler import HALF_WIDTH, compiled
from blockforge.cpu.kernels.vectors import FLOAT32, read, write
from blockforge.cpu.kernels.weights import Format


class Arrangement(NamedTuple):
    """A token goes in stretches: its values by plane, and then a vector of their sums.

    The sums are for the offsets, so a whole stretch's offsets cost one product. Over a longer way,
    the codes' and the offsets' parts could grow until they no longer cancel in float32.
    """

    step: int  # weights that are read before the next scales are
    stretch: int

    @classmethod
    def of(cls, format: Format) -> Self | None:
        if not format.planes:
            return None
        step = max(format.planes * HALF_WIDTH, min(format.group_size, 8 * HALF_WIDTH))
        is_affine = format.mode == "affine"
        return cls(step, min(format.group_size * HALF_WIDTH, 512) if is_affine else step)

    def floats(self, depth: int) -> int:
        """The size of an arranged token. What is left after whole stretches is not arranged."""
        return depth // self.stretch * (self.stretch + HALF_WIDTH)


@cache
def arrange_kernel() -> Any:
    """A task for each token. With `bits`, each plane makes up for codes that come too large."""

    def arrange(job: Any, token: int) -> None:
        depth, stretch, planes, bits = job[3], job[4], job[5], job[6]
        stretches, per_lane = depth // stretch, stretch // HALF_WIDTH
        for index in range(stretches):
            x = job[0] + 4 * (token * job[1] + index * stretch)
            to = job[2] + 4 * (token * stretches + index) * (stretch + HALF_WIDTH)
            for vector in range(per_lane):
                place = vector & planes - 1
                factor = 1 / (1 << bits * place) if place < planes - 1 else 1
                for lane in range(HALF_WIDTH):
                    value = read(FLOAT32, x, (vector - place) * HALF_WIDTH + lane * planes + place)
                    write(FLOAT32, to, vector * HALF_WIDTH + lane, value * factor)
            for lane in range(HALF_WIDTH):
                lane_sum = 0.0
                for k in range(lane * per_lane, (lane + 1) * per_lane):
                    lane_sum += read(FLOAT32, x, k)
                write(FLOAT32, to, stretch + lane, lane_sum)

    return compiled(arrange)
