"""One rank's part of a layer: MLX's own sharded layers, and those that it lacks."""

import copy
from typing import Any, Literal, NoReturn

from mlx.nn.layers import distributed

from blockforge.backend import mx, nn
from blockforge.errors import BlockforgeError
from blockforge.nn.layers import ExpertLinear, packing_of

Sharding = Literal["all-to-sharded", "sharded-to-all"]
Group = mx.distributed.Group

# Exact types: a subclass has a `__call__` of its own, which a sharded layer would lose.
SHARDABLE = (nn.Linear, nn.QuantizedLinear, ExpertLinear)


class ShardedExpertLinear(ExpertLinear):
    """A slice of every expert, so that the load is even however tokens are routed."""

    def __init__(self, whole: ExpertLinear, sharding: Sharding, group: Group) -> None:
        nn.Module.__init__(self)
        for name, array in whole.items():
            self[name] = array
        if packing := packing_of(whole):
            self.group_size, self.bits, self.mode = packing
        self.sharding, self.group = sharding, group
        distributed.shard_inplace(self, sharding, group=group)

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if self.sharding == "all-to-sharded":
            x = distributed.sum_gradients(self.group)(x)
            return super().__call__(x, indices, sorted_indices)
        unbiased = copy.copy(self)
        bias = unbiased.pop("bias", None)
        part = ExpertLinear.__call__(unbiased, x, indices, sorted_indices)
        y = mx.distributed.all_sum(part, group=self.group)
        return y if bias is None else y + bias[indices][..., None, :]


class ShardedDropout(nn.Dropout):
    """This rank's slice of the whole mask. Ranks seeded alike would otherwise drop in step."""

    def __init__(self, whole: nn.Dropout, group: Group) -> None:
        super().__init__(1 - whole._p_1)
        self.group = group
        self.train(whole.training)

    def __call__(self, x: mx.array) -> mx.array:
        if not self.training:
            return x
        ranks = self.group.size()
        mask = super().__call__(mx.ones((*x.shape[:-1], x.shape[-1] * ranks), x.dtype))
        return x * mx.split(mask, ranks, axis=-1)[self.group.rank()]


def group_of(layer: nn.Module) -> Group | None:
    """The processes that a layer is split over, if it is."""
    group = getattr(layer, "group", None)
    return group if isinstance(group, Group) else None


def sharded(whole: nn.Module, sharding: Sharding, segments: int, group: Group) -> nn.Module:
    """This rank's part of a layer, not yet evaluated. `segments` is 2 for a fused gate and up."""
    part: nn.Module
    if isinstance(whole, ExpertLinear):
        part = ShardedExpertLinear(whole, sharding, group)
    else:
        part = distributed.shard_linear(whole, sharding, segments=segments, group=group)
    part._no_grad = set(whole._no_grad)
    part.train(whole.training)
    if packing_of(whole) is None:
        # Without this, `nn.quantize` would silently skip the layer.
        part.to_quantized = refuse_after_sharding
    return part


def refuse_after_sharding(*_: Any, **__: Any) -> NoReturn:
    raise BlockforgeError("the block is sharded; quantize it or draw fresh weights before shard()")
