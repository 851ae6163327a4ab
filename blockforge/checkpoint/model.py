"""A model that is opened once: its names, its config, and the layers that the config describes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from blockforge.checkpoint.metadata import Saved
from blockforge.checkpoint.mismatches import errors_about
from blockforge.errors import BlockforgeError, listed, shown
from blockforge.families.choosing import Layer
from blockforge.families.layers import ModelLayer, stacks_of
from blockforge.formats.quantized.settings import require_readable, settings_in
from blockforge.layouts.catalog import float_ffn
from blockforge.layouts.location import best_locations
from blockforge.layouts.names import TensorNames, paths_to
from blockforge.layouts.prefixes import ffn_prefixes, wrapper_prefixes
from blockforge.sources.adapter_files import named_adapters_advice
from blockforge.sources.model_config import ModelConfig
from blockforge.sources.tensors import Tensors
from blockforge.spec import ResidualSpec, Spec


class OpenModel:
    """Each property reads what it needs on first use, and is then kept for all blocks."""

    def __init__(self, checkpoint: Tensors) -> None:
        self.checkpoint, self.label = checkpoint, checkpoint.label

    @cached_property
    def names(self) -> TensorNames:
        return TensorNames(self.checkpoint.names)

    @cached_property
    def ffn_prefixes(self) -> list[str]:
        return ffn_prefixes(self.checkpoint.names)

    @cached_property
    def wrappers(self) -> list[str]:
        return wrapper_prefixes(self.names)

    @cached_property
    def saved(self) -> Saved | None:
        """The spec and the location in the metadata, if `save` wrote this file."""
        return Saved.from_metadata(self.checkpoint.metadata, self.label)

    @property
    def config(self) -> Mapping[str, Any]:
        return self.checkpoint.config.data if self.checkpoint.config else {}

    @property
    def has_weights(self) -> bool:
        return self.checkpoint.has_weights

    def require_config(self) -> ModelConfig:
        if config := self.checkpoint.config:
            return config
        folder = self.checkpoint.folder
        why = named_adapters_advice(folder) + folder.why_incomplete if folder else ""
        raise BlockforgeError(f"{self.label} has no config.json or params.json{why}")

    @cached_property
    def table_stacks(self) -> dict[str | None, list[ModelLayer]]:
        """The layers of each stack. Raises if there is no config, or it is of no known family."""
        config = self.require_config()
        with errors_about(config.label):
            return stacks_of(config.data)

    @cached_property
    def stacks(self) -> Mapping[str | None, Sequence[Layer]]:
        """All the stacks that are known. A subclass may know more than the table does."""
        return self.table_stacks

    @cached_property
    def known_layers(self) -> dict[str, list[ModelLayer]]:
        """The layers by their number, as it is written in a prefix. Empty without a family."""
        layers: dict[str, list[ModelLayer]] = {}
        config = {} if self.saved else self.config
        with suppress(BlockforgeError):  # a spec that was written by hand needs no family
            for stack in self.table_stacks.values() if config else ():
                for layer in stack:
                    layers.setdefault(str(layer.number), []).append(layer)
        return layers

    def stored_layers(self) -> list[tuple[str | None, Layer]]:
        """Each layer that has an FFN, with its stack's name. A T5 may lack its whole decoder."""
        stacks = {name: [one for one in all_ if one.has_ffn] for name, all_ in self.stacks.items()}
        present = [
            name for name in stacks if self.has_weights and any(map(self.prefixes_of, stacks[name]))
        ]
        if not (layers := [(name, one) for name in present or stacks for one in stacks[name]]):
            raise BlockforgeError(f"{self.label}: no layer of this model has an FFN")
        return layers

    def layers_near(self, prefix: str) -> Sequence[Layer]:
        """The layers whose number is in a prefix."""
        numbers = dict.fromkeys(prefix.split("."))
        return [layer for number in numbers for layer in self.known_layers.get(number, ())]

    def prefixes_of(self, layer: Layer) -> list[str]:
        """Those of a family's prefixes for this layer's FFN under which there are tensors."""
        prefixes = dict.fromkeys(location.prefix for location in layer.locations(self.wrappers))
        return [prefix for prefix in prefixes if self.names.under(prefix)]

    def likeliest_prefix(self, layer: Layer) -> str:
        """For a layer that is absent, the prefix that starts most like the stored names."""
        prefixes = dict.fromkeys(location.prefix for location in layer.locations(self.wrappers))
        return max(prefixes, key=lambda one: sum(bool(self.names.under(p)) for p in paths_to(one)))

    def prefix_of(self, layer: Layer, spec: Spec) -> str:
        """The prefix of a layer's FFN."""
        prefixes = self.prefixes_of(layer)
        if len(prefixes) > 1:
            found = best_locations(spec, layer.locations(self.wrappers), self.names)
            prefixes = sorted({location.prefix for location in found})
        if len(prefixes) == 1:
            return prefixes[0]
        with errors_about(self.label):
            if not prefixes:
                raise self.nothing_at(spec, self.likeliest_prefix(layer))
            raise BlockforgeError(
                f"the layer is stored more than once ({listed(prefixes)}); "
                "choose one with load_weights and prefix="
            )

    def spec_of(self, layer: Layer, residual: bool) -> Spec:
        """The config's spec for a layer, with the norm offset that these weights need."""
        with errors_about(self.require_config().label):
            spec = layer.spec(residual)
            require_readable(settings_in(self.config))
        if not (isinstance(spec, ResidualSpec) and spec.norm.offset):
            return spec
        if self.has_offset_stored is None:
            kernel = self.known_layers["0"][0].entry["offset_stored_with_conv"]
            raise BlockforgeError(
                f"{self.label}: cannot tell whether mlx-lm has added 1 to the norm's weight, "
                f"because no {kernel} shows it; give the whole "
                "checkpoint, or write the spec with the right `norm.offset` and use load_weights"
            )
        return spec.replace(norm={"offset": 0}) if self.has_offset_stored else spec

    @cached_property
    def has_offset_stored(self) -> bool | None:
        """Whether mlx-lm has added each norm's offset to its weight. None if nothing shows it."""
        if not (layers := self.known_layers.get("0")):
            return False
        return layers[0].has_offset_stored(self.names, lambda n: self.checkpoint.entry(n).shape)

    def nothing_at(self, spec: Spec, prefix: str) -> BlockforgeError:
        """The error for a prefix that holds none of the block's tensors."""
        ffn = float_ffn(spec)
        where = f"under the prefix {shown(prefix)}" if prefix else "without a prefix"
        start = f"found none of this {ffn.type} block's tensors ({listed(ffn.tensors())}) {where}"
        if self.ffn_prefixes and prefix not in self.ffn_prefixes:
            return BlockforgeError(
                f"{start}; the FFN prefixes here are {listed(self.ffn_prefixes)}"
            )
        if there := self.names.under(prefix):
            advice = "check the spec's type, or name the tensors with key_map="
            return BlockforgeError(f"{start}, which has {listed(there)}; {advice}")
        everything = listed(self.names.under("")) or "nothing"
        return BlockforgeError(f"{start}; the checkpoint has {everything}")
