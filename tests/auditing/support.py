"""Small ports that hold our own blocks, and the blocks that stand for their upstream."""

import copy

import mlx.core as mx
import mlx.nn as nn

import blockforge as bf

GATED = {"type": "gated", "activation": "silu", "dim": 64, "inner_dim": 128}
EXPERT = {"type": "gated", "activation": "silu", "inner_dim": 64}
MOE = {"type": "moe", "dim": 64, "num_experts": 8, "top_k": 2, "expert": EXPERT, "shared": EXPERT}
MOE |= {"score": "softmax", "renormalize": True}


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)


def blocks_of(spec, count=3, stack="model.layers"):
    return {f"{stack}.{number}.mlp": bf.build(spec) for number in range(count)}


def layers_of(blocks, **changes):
    """A layer with a copy of each block, whose spec may be changed."""
    layers = []
    for block in blocks.values():
        changed = bf.build(block.spec.replace(**changes))
        kept = [item for item in block.weights().items() if item[0] in changed.spec.tensors()]
        layers.append(Holder(ff=changed.load_weights(copy.deepcopy(kept), strict=False)))
    return layers


def port_of(blocks, **changes):
    return Holder(blocks=layers_of(blocks, **changes))


def swap(first, second):
    """Exchange the parameters of two modules."""
    ours, theirs = first.parameters(), second.parameters()
    first.update(theirs)
    second.update(ours)


def causes(report):
    return [row.cause for row in report.rows]


def statuses(report):
    return [row.status for row in report.rows]


def noisy(array, share):
    return array + share * array.std() * mx.random.normal(array.shape).astype(array.dtype)
