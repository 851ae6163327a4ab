"""Every FFN of a model, each loaded when it is looked up."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from blockforge.checkpoint.loading import build_planned
from blockforge.checkpoint.model import OpenModel
from blockforge.checkpoint.plan import plan_block
from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.nn.block import Block
from blockforge.sources.checkpoint import Checkpoint
from blockforge.sources.folders import ModelSource
from blockforge.spec import Spec


def load_blocks(source: ModelSource, residual: bool = False, dtype: Any = None) -> "Blocks":
    """Open a model once, for all the FFNs of all its stacks.

    Args:
        source: A folder, a safetensors file with a config beside or inside it, or a Hub id.
        residual: Whether each block has its layer's norm and skip connection.
        dtype: What to cast the weights to. By default they keep the checkpoint's.

    Returns:
        A read-only mapping from each FFN's prefix to its block, in the order of the layers. Each
        look-up loads a new block, and none is kept. `left` has the FFNs that no spec expresses.

    Raises:
        BlockforgeError: If the family is not supported, or a layer's weights are absent. A
            look-up raises it if the tensors don't fit, or the FFN is one of those in `left`.

    Example:
        >>> blocks = bf.load_blocks("google/flan-t5-small")
        >>> ffn = blocks["decoder.block.3.layer.2.DenseReluDense"]
    """
    model, specs, refused = OpenModel(Checkpoint(source)), {}, {}
    for layer in model.stored_layers():
        try:
            spec = model.spec_of(layer, residual)
        except BlockforgeError as error:
            prefixes = model.prefixes_of(layer) or [next(layer.locations()).prefix]
            refused[max(prefixes, key=lambda prefix: prefix in model.ffn_prefixes)] = str(error)
        else:
            specs[model.prefix_of(layer, spec)] = parse_spec(spec, dtype=dtype) if dtype else spec
    if not specs:
        raise BlockforgeError(next(iter(refused.values())))
    return Blocks(model, specs, refused)


class NoSuchBlock(BlockforgeError, KeyError):
    """A KeyError too, as a mapping must raise."""

    __str__ = BlockforgeError.__str__  # KeyError would put the message in quotes


class Blocks(Mapping[str, Block]):
    """What `load_blocks` returns."""

    def __init__(self, model: OpenModel, specs: dict[str, Spec], refused: dict[str, str]) -> None:
        self._model, self._specs, self._refused = model, specs, refused

    @cached_property
    def left(self) -> dict[str, str]:
        """By prefix, why each other FFN of the checkpoint is not in the mapping."""
        known = {*self._specs, *self._refused}
        reason = (
            "the model's config, as far as it is read, describes no FFN here; write its spec by "
            "hand, and use load_weights"
        )
        return self._refused | {
            prefix: f"{self._model.label}: {prefix}: {reason}"
            for prefix in self._model.ffn_prefixes
            if prefix not in known and prefix.rpartition(".")[0] not in known
        }

    def __getitem__(self, prefix: str) -> Block:
        if prefix in self._specs:
            return build_planned(plan_block(self._model, self._specs[prefix], prefix))
        if prefix in self.left:
            raise BlockforgeError(self.left[prefix])
        raise NoSuchBlock(f"no FFN at {shown(prefix)}; the prefixes are {listed(self._specs)}")

    def __contains__(self, prefix: object) -> bool:
        return prefix in self._specs  # Mapping's own would load the block

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def __repr__(self) -> str:
        return f"<{len(self)} blocks of {self._model.label}, {len(self.left)} left>"
