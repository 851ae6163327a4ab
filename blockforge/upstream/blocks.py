"""Every FFN of a model, each loaded when it is looked up."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from blockforge.backend import mx
from blockforge.checkpoint.loading import build_planned
from blockforge.checkpoint.plan import plan_block
from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.identify.blocks import block_of
from blockforge.identify.finding import is_torch_module
from blockforge.identify.identifying import Identified
from blockforge.layouts.names import paths_to
from blockforge.nn.block import Block
from blockforge.sources.folders import ModelSource
from blockforge.spec import Spec
from blockforge.upstream.model import UpstreamModel


def load_blocks(
    source: ModelSource | Any,
    residual: bool = False,
    dtype: Any = None,
    *,
    adapter: ModelSource | None = None,
    trust_remote_code: bool = False,
) -> "Blocks":
    """Open a model once, for all the FFNs of all its stacks.

    A family that is not in the table is read off its code in transformers or diffusers, which
    needs the extra `[torch]`.

    Args:
        source: A folder, a GGUF file, a safetensors file with a config beside or inside it, or a
            Hub id. Or a PyTorch model, whose module paths are then the keys.
        residual: Whether each block has its layer's norm and skip connection.
        dtype: What to cast the weights to. By default they keep the checkpoint's.
        adapter: A PEFT, mlx-lm or diffusers LoRA to merge: a folder, a file or a Hub id.
        trust_remote_code: Whether to run the Python files that the config's `auto_map` names.

    Returns:
        A read-only mapping from each FFN's prefix to its block, in the order of the layers. Each
        look-up loads a new block, and none is kept. `left` has the FFNs that no spec expresses.

    Raises:
        BlockforgeError: If the family is unknown, or a layer's weights are absent. A
            look-up raises it if the tensors don't fit, or the FFN is one of those in `left`.

    Example:
        >>> blocks = bf.load_blocks("google/flan-t5-small")
        >>> ffn = blocks["decoder.block.3.layer.2.DenseReluDense"]
    """
    if is_torch_module(source):
        if adapter is not None:
            raise BlockforgeError(
                "adapter= needs a checkpoint; merge it into a PyTorch model first"
            )
        return _blocks_of_module(source, residual, dtype)
    return _blocks_of_checkpoint(UpstreamModel(source, trust_remote_code, adapter), residual, dtype)


def _blocks_of_checkpoint(model: UpstreamModel, residual: bool, dtype: Any) -> "Blocks":
    loaders: dict[str, Callable[[], Block]] = {}
    refused: dict[str, str] = {}

    def load(spec: Spec, prefix: str) -> Block:
        return build_planned(plan_block(model, spec, prefix))

    def left() -> dict[str, str]:
        """The refused layers, and tensors named like an FFN's that no layer accounts for."""
        known = {*loaders, *refused}
        around = {"", *(path for prefix in known for path in paths_to(prefix))}
        reason = model.why_no_towers or (
            "the model's config or code, as far as it is read, describes no FFN here; write its "
            "spec by hand, and use load_weights"
        )
        return refused | {
            prefix: f"{model.label}: {prefix}: {reason}"
            for prefix in model.ffn_prefixes
            if known.isdisjoint(paths_to(prefix)) and prefix not in around
        }

    for _, layer in model.stored_layers():
        try:
            spec = model.spec_of(layer, residual)
        except BlockforgeError as error:
            prefixes = model.prefixes_of(layer) or [model.likeliest_prefix(layer)]
            refused[max(prefixes, key=lambda prefix: prefix in model.ffn_prefixes)] = str(error)
        else:
            prefix = model.prefix_of(layer, spec)
            loaders[prefix] = partial(
                load, parse_spec(spec, dtype=dtype) if dtype else spec, prefix
            )
    if not loaders:
        raise BlockforgeError(next(iter(refused.values())))
    return Blocks(model.label, loaders, left)


def _blocks_of_module(module: Any, residual: bool, dtype: Any) -> "Blocks":
    from blockforge.upstream.running import NO_RESIDUAL, ffns_of  # imports PyTorch

    def load(identified: Identified, spec: Spec) -> Block:
        block = block_of(identified, module)
        if spec.dtype:
            block.set_dtype(getattr(mx, spec.dtype))
        return block

    if residual:
        raise BlockforgeError(NO_RESIDUAL)
    label, found = f"this {type(module).__name__}", ffns_of(module)
    if not found:
        raise BlockforgeError(f"found no FFN in {label}")
    loaders: dict[str, Callable[[], Block]] = {
        path: partial(load, identified, parse_spec(identified.spec, dtype=dtype))
        for path, identified, _ in found
        if identified
    }
    return Blocks(label, loaders, lambda: {one.path: one.reason for one in found if one.reason})


class NoSuchBlock(BlockforgeError, KeyError):
    """A KeyError too, as a mapping must raise."""

    __str__ = BlockforgeError.__str__  # KeyError would put the message in quotes


class Blocks(Mapping[str, Block]):
    """What `load_blocks` returns."""

    def __init__(
        self,
        label: str,
        loaders: Mapping[str, Callable[[], Block]],
        find_left: Callable[[], dict[str, str]],
    ) -> None:
        self._label, self._loaders, self._find_left = label, loaders, find_left

    @cached_property
    def left(self) -> dict[str, str]:
        """By prefix, why each other FFN of the model is not in the mapping."""
        return self._find_left()

    def __getitem__(self, prefix: str) -> Block:
        if prefix in self._loaders:
            return self._loaders[prefix]()
        if prefix in self.left:
            raise BlockforgeError(self.left[prefix])
        raise NoSuchBlock(f"no FFN at {shown(prefix)}; the prefixes are {listed(self._loaders)}")

    def __contains__(self, prefix: object) -> bool:
        return prefix in self._loaders  # Mapping's own would load the block

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __repr__(self) -> str:
        return f"<{len(self)} blocks of {self._label}, {len(self.left)} left>"
