"""Tensor parallelism: each rank keeps a slice of the hidden width of every FFN in a block."""

import warnings
import zlib
from collections.abc import Iterable, Iterator
from math import gcd
from typing import TypeVar

from blockforge.backend import mx, nn, parameters_of, tree_unflatten
from blockforge.errors import BlockforgeError
from blockforge.nn.block import Block
from blockforge.nn.ffn import FFN
from blockforge.nn.layers import input_width, packing_of
from blockforge.sharding.layers import (
    SHARDABLE,
    Group,
    ShardedDropout,
    group_of,
    refuse_after_sharding,
    sharded,
)
from blockforge.sharding.ranks import from_rank_zero, ranks_that_differ

AnyBlock = TypeVar("AnyBlock", bound=Block)


def shard(block: AnyBlock, group: Group | None = None) -> AnyBlock:
    """Split a block over the processes of `mx.distributed`, in place, and return it.

    Every rank must call this, and then call the block with the same input and modulation.
    Norms, layer scales, routers and output biases stay whole on each rank. Ranks whose weights
    differ take rank 0's.
    In a single process, or for a block that is already sharded, nothing changes.

    Args:
        block: The block, with its weights loaded and any quantization done.
        group: The ranks to split it over. By default, all.

    Raises:
        BlockforgeError: If the ranks don't divide the hidden width or hold different specs, or
            the block has LoRA layers, a callable activation or an `inner_norm`. The block then
            stays as it was.

    Example:
        >>> ffn = bf.shard(bf.from_pretrained("ckpt", layer=3))
    """
    if not isinstance(block, Block):
        raise BlockforgeError(
            f"shard() takes a blockforge block, not {type(block).__name__}; "
            "in a larger model, call it on each block"
        )
    group = group or mx.distributed.init()
    if group.size() == 1:
        return block
    if not (ffns := _whole_ffns(block, group)):
        return block
    differed = [_agree(module, group) for module in _replicated(block)]
    for ffn in ffns:
        for name in ffn.layer_names:
            differed.append(_agree(ffn[name], group))
            # Nothing else refers to the whole layer, so it is freed before the next one is read.
            _split(ffn, name, group)
            mx.eval(ffn[name].parameters())
    _finish(block, ffns, any(differed), group)
    return block


def shard_from_parts(block: Block, parts: Iterable[dict[str, list[mx.array]]]) -> None:
    """Shard a block whose weights are still unread, holding one stored tensor at a time.

    Each of `parts` has what one stored tensor gives: by key, a weight or its next experts.
    It is emptied, to free what was read.
    """
    group = mx.distributed.init()
    ffns, differed = _whole_ffns(block, group), False
    for ffn in ffns:
        for name in ffn.layer_names:
            _split(ffn, name, group)
    wanted = parameters_of(block)
    shares: dict[str, list[mx.array]] = {key: [] for key in wanted}
    for unread in parts:
        for key in unread:
            while unread[key]:
                whole = from_rank_zero(unread[key][0], group)
                differed |= whole is not unread[key].pop(0)
                shares[key].append(_share(whole, wanted[key], group))
                del whole
        for key in unread:
            is_one_expert = shares[key][0].ndim < wanted[key].ndim
            if not is_one_expert or len(shares[key]) == len(wanted[key]):
                mx.eval(share := mx.stack(shares.pop(key)) if is_one_expert else shares.pop(key)[0])
                block.update(tree_unflatten([(key, share)]))
    assert not shares
    _finish(block, ffns, differed, group)


def _share(whole: mx.array, wanted: mx.array, group: Group) -> mx.array:
    """This rank's slice, evaluated, with the last axes and the dtype of `wanted`."""
    for axis in range(-whole.ndim, 0):
        if whole.shape[axis] != wanted.shape[axis]:
            whole = mx.split(whole, group.size(), axis)[group.rank()]
    share = mx.contiguous(whole.astype(wanted.dtype))
    mx.eval(share)
    return share


def _whole_ffns(block: Block, group: Group) -> list[FFN]:
    """The FFNs that are still to be split, provided that all of them can be."""
    _require_same_block(block, group)
    whole = {
        path: module
        for path, module in nn.Module.named_modules(block)
        if isinstance(module, FFN) and not _is_sharded(module, group)
    }
    if problems := [line for path, ffn in whole.items() for line in _problems(path, ffn, group)]:
        raise BlockforgeError(f"cannot shard over {group.size()} ranks: {'; '.join(problems)}")
    return list(whole.values())


def _finish(block: Block, ffns: list[FFN], differed: bool, group: Group) -> None:
    for ffn in ffns:
        if "dropout" in ffn:
            ffn.dropout = ShardedDropout(ffn.dropout, group)
    for module in block.modules():
        if isinstance(module, Block | FFN):  # each rank would draw its own weights
            module.__dict__["reset_parameters"] = refuse_after_sharding
    if differed:
        warnings.warn(
            "the ranks held different weights, and now all use rank 0's; "
            "give them the same mx.random.seed() or the same checkpoint",
            stacklevel=3,
        )


def _require_same_block(block: Block, group: Group) -> None:
    tensors = sorted((key, a.shape, str(a.dtype)) for key, a in parameters_of(block).items())
    description = f"{block.weights_spec.to_dict()} {tensors}"
    if others := ranks_that_differ(zlib.crc32(description.encode()), group):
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
    if not ffn.activation_step.is_named:
        yield "the activation is a Python callable, which may need the whole hidden width"
    if "inner_norm" in ffn.roles:
        yield f"{prefix}inner_norm needs the whole hidden width, of which a rank would hold a part"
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


def _split(ffn: FFN, name: str, group: Group) -> None:
    """Replace one layer by this rank's part of it, not yet evaluated."""
    *inputs, output = ffn.layer_names
    if name == output:
        ffn[name] = sharded(ffn[name], "sharded-to-all", 1, group)
    else:
        is_fused = ffn.activation_step.gated and len(inputs) == 1
        ffn[name] = sharded(ffn[name], "all-to-sharded", 1 + is_fused, group)
