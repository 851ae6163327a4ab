"""Tensor parallelism: each rank keeps a slice of the hidden width of every FFN in a block."""

import warnings
import zlib
from collections.abc import Iterator
from math import gcd
from typing import TypeVar

from blockforge.backend import mx, nn, parameters_of
from blockforge.errors import BlockforgeError
from blockforge.integrations.ranks import dissenters, from_rank_zero
from blockforge.integrations.sharded_layers import (
    SHARDABLE,
    Group,
    ShardedDropout,
    Sharding,
    group_of,
    sharded,
    too_late,
)
from blockforge.nn.block import Block
from blockforge.nn.ffn import FFN
from blockforge.nn.layers import input_width, packing_of

AnyBlock = TypeVar("AnyBlock", bound=Block)


def shard(block: AnyBlock, group: Group | None = None) -> AnyBlock:
    """Split a block over the processes of `group` (by default all), in place, and return it.

    Every rank must call this, and then call the block with the same input. Norms, routers and
    output biases stay whole on each rank. Ranks whose weights differ take rank 0's.
    In a single process, or for a block that is already sharded, nothing changes.
    """
    if not isinstance(block, Block):
        raise BlockforgeError(
            f"shard() takes a blockforge block, not {type(block).__name__}; "
            "in a larger model, call it on each block"
        )
    group = group or mx.distributed.init()
    if group.size() == 1:
        return block
    _require_same_block(block, group)
    modules = {
        path: module
        for path, module in nn.Module.named_modules(block)
        if isinstance(module, Block | FFN)
    }
    ffns = {path: module for path, module in modules.items() if isinstance(module, FFN)}
    whole = {path: ffn for path, ffn in ffns.items() if not _is_sharded(ffn, group)}
    if not whole:
        return block
    if problems := [line for path, ffn in whole.items() for line in _problems(path, ffn, group)]:
        raise BlockforgeError(f"cannot shard over {group.size()} ranks: {'; '.join(problems)}")

    differed = [_agree(module, group) for module in _replicated(block)]
    differed += [_split(ffn, group) for ffn in whole.values()]
    for module in modules.values():
        module.__dict__["reset_parameters"] = too_late  # each rank would draw its own
    if any(differed):
        warnings.warn(
            "the ranks held different weights, and now all use rank 0's; "
            "give them the same mx.random.seed() or the same checkpoint",
            stacklevel=2,
        )
    return block


def _require_same_block(block: Block, group: Group) -> None:
    tensors = sorted((key, a.shape, str(a.dtype)) for key, a in parameters_of(block).items())
    description = f"{block.weights_spec.to_dict()} {tensors}"
    if others := dissenters(zlib.crc32(description.encode()), group):
        raise BlockforgeError(
            f"cannot shard: the block on rank {others[0]} has another spec or dtype than on rank 0"
        )


def _is_sharded(ffn: FFN, group: Group) -> bool:
    groups = [group_of(ffn[name]) for name in ffn.layer_names]
    return all(g and (g.rank(), g.size()) == (group.rank(), group.size()) for g in groups)


def _problems(path: str, ffn: FFN, group: Group) -> Iterator[str]:
    prefix = f"{path}." if path else ""
    for name in ffn.layer_names:
        if group_of(ffn[name]):
            yield f"{prefix}{name} is already sharded in another way"
            return
        if type(ffn[name]) not in SHARDABLE:
            kind = type(ffn[name]).__name__
            yield f"{prefix}{name} is a {kind}, not a plain or quantized layer (fuse LoRA first)"
            return
    if not ffn.hidden.is_named:
        yield "the activation is a Python callable, which may need the whole hidden width"
    name = ffn.layer_names[-1]
    width, packing = input_width(ffn[name]), packing_of(ffn[name])
    if width % group.size():
        fewer = gcd(width, group.size())
        advice = f", but {fewer} ranks would do" if fewer > 1 else ""
        yield f"the hidden width {width} of {prefix}{name} is not divisible by that{advice}"
    elif packing and (misfit := packing.misfit(width // group.size())):
        yield f"{prefix}{name} has a width of {width}, and on each rank {misfit}"


def _replicated(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that each rank keeps whole: all outside the FFNs."""
    if not isinstance(module, FFN):
        yield module
        for child in module.values():
            if isinstance(child, nn.Module):
                yield from _replicated(child)


def _agree(module: nn.Module, group: Group) -> bool:
    """Give a module's own tensors rank 0's values, and say whether any rank had others."""
    differed = False
    for name in sorted(name for name, value in module.items() if isinstance(value, mx.array)):
        tensor = from_rank_zero(module[name], group)
        differed |= tensor is not module[name]
        module[name] = tensor
    return differed


def _split(ffn: FFN, group: Group) -> bool:
    """Shard an FFN's layers, and say whether any rank had other weights than rank 0."""
    *inputs, output = ffn.layer_names
    segments = 2 if ffn.hidden.gated and len(inputs) == 1 else 1
    differed = False
    for name in ffn.layer_names:
        sharding: Sharding = "sharded-to-all" if name == output else "all-to-sharded"
        differed |= _agree(ffn[name], group)
        # Nothing else refers to the whole layer, so it is freed before the next one is read.
        ffn[name] = sharded(ffn[name], sharding, 1 if name == output else segments, group)
        mx.eval(ffn[name].parameters())
    if "dropout" in ffn:
        ffn.dropout = ShardedDropout(ffn.dropout, group)
    return differed
