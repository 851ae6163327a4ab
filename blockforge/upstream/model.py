"""An open model that turns to upstream's code for the layers that the table doesn't describe."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from blockforge.checkpoint.mismatches import errors_about
from blockforge.checkpoint.model import OpenModel
from blockforge.errors import BlockforgeError, shown
from blockforge.families.catalog import UnknownFamily, find_family, find_model
from blockforge.families.choosing import Layer, choose_among
from blockforge.families.layers import layers_of, stack_names
from blockforge.formats.opening import open_tensors
from blockforge.sources.folders import ModelSource
from blockforge.upstream.building import build_on_meta
from blockforge.upstream.quiet import quietly

if TYPE_CHECKING:
    from blockforge.upstream.layers import UpstreamLayer

_BY_HAND = (
    "Nothing is guessed: write the spec by hand, load it with load_weights, and check it with "
    "verify"
)
_IN_TOWER = re.compile("vision|visual|audio|projector")


class UpstreamModel(OpenModel):
    """PyTorch is imported only when such a layer is asked for."""

    def __init__(
        self,
        source: ModelSource,
        trust_remote_code: bool = False,
        adapter: ModelSource | None = None,
    ) -> None:
        if not isinstance(trust_remote_code, bool):  # the text "false" must not count as a yes
            raise BlockforgeError(
                f"trust_remote_code must be True or False, not {shown(trust_remote_code)}"
            )
        super().__init__(open_tensors(source, adapter))
        self._is_trusted = trust_remote_code
        self._read_off_code: dict[str, list[UpstreamLayer]] = {}  # by prefix
        self.model_class = ""  # the one whose code has been read, if any has
        self.why_no_towers = ""

    @cached_property
    def stacks(self) -> Mapping[str | None, Sequence[Layer]]:
        """The table's stacks and a multimodal model's other FFNs, or else upstream's."""
        if self._unknown_family:
            return dict(self._upstream_stacks.items())
        stacks: dict[str | None, Sequence[Layer]] = dict(self.table_stacks.items())
        if self._is_multimodal and self.has_weights and any(map(_IN_TOWER.search, self.names)):
            try:
                stacks |= self._upstream_stacks.items()
            except BlockforgeError as error:  # the table's stacks need no PyTorch
                self.why_no_towers = f"{self._why_not_in_table}, and {error}"
        return stacks

    def choose(self, number: int | None, stack: str | None, residual: bool) -> Layer:
        """One layer. Its number may be left out where all are alike."""
        config = self.require_config()
        if self._unknown_family:
            stacks = self._upstream_stacks
            with errors_about(config.label):
                return choose_among(_chosen_stack(stacks, stack), number, residual)
        layers = self._table_or_tower(stack)
        with errors_about(config.label):
            return choose_among(layers, number, residual)

    def _table_or_tower(self, stack: str | None) -> Sequence[Layer]:
        """Upstream's code may have what the table lacks: a projector, or a tower of a new kind."""
        label = self.require_config().label
        try:
            return layers_of(self.config, stack)
        except BlockforgeError as error:
            is_tower = stack in ["text", *find_model(self.config).get("towers", ())]
            is_lacking = isinstance(error, UnknownFamily) or not is_tower
            if stack is None or not (is_lacking and self._is_multimodal):
                with errors_about(label):
                    raise
            lack = str(error)
        try:
            stacks = self._upstream_stacks
        except BlockforgeError as error:
            with errors_about(label):
                raise BlockforgeError(f"{lack}; beyond the table, {error}") from None
        with errors_about(label):
            return _chosen_stack(stacks, stack, [str(name) for name in self.table_stacks])

    def layers_near(self, prefix: str) -> Sequence[Layer]:
        return self._read_off_code.get(prefix) or super().layers_near(prefix)

    @cached_property
    def _unknown_family(self) -> UnknownFamily | None:
        config = self.require_config()
        with errors_about(config.label):
            try:
                find_family(config.data)
            except UnknownFamily as error:
                return error
        return None

    @cached_property
    def _is_multimodal(self) -> bool:
        return "wraps" in find_model(self.config)

    @property
    def _why_not_in_table(self) -> str:
        for name in stack_names(self.config):
            try:
                layers_of(self.config, name)
            except BlockforgeError as error:
                return f"in its {name} stack, {error}"
        return "the table describes no FFN here"

    @cached_property
    def _upstream_stacks(self) -> "dict[str, list[UpstreamLayer]]":
        """Those that the table lacks. Errors name the config unless the family is in the table."""
        config, unknown = self.require_config(), self._unknown_family
        assert self.checkpoint.folder
        with errors_about(config.label) if unknown else nullcontext(), quietly():
            try:
                module = build_on_meta(config.data, self.checkpoint.folder, self._is_trusted)
            except BlockforgeError as error:
                cause = f"{unknown}, and {error}" if unknown else error
                raise BlockforgeError(f"{cause}. {_BY_HAND}") from None
            from blockforge.upstream.layers import upstream_stacks  # imports PyTorch

            if not (stacks := upstream_stacks(module, self)):
                raise BlockforgeError(f"found no FFN in upstream's {type(module).__name__}")
        if not unknown:
            stacks = self._beyond_table(stacks)
        self.model_class = type(module).__name__ if stacks else ""
        self._read_off_code = {one.prefix: [one] for stack in stacks.values() for one in stack}
        return stacks

    def _beyond_table(
        self, stacks: "dict[str, list[UpstreamLayer]]"
    ) -> "dict[str, list[UpstreamLayer]]":
        """The language model and the table's towers stay the table's, with its refusals."""
        known = {
            location.prefix
            for layers in self.table_stacks.values()
            for location in layers[0].locations(self.wrappers if self.has_weights else [""])
        }
        return {
            name if name not in self.table_stacks else layers[0].stack_path: layers
            for name, layers in stacks.items()
            if _IN_TOWER.search(layers[0].stack_path) and layers[0].prefix not in known
        }


def _chosen_stack(
    stacks: "Mapping[str, list[UpstreamLayer]]", name: str | None, others: Sequence[str] = ()
) -> Sequence[Layer]:
    """By its name or its path. An FFN outside the layers, such as a head, is never the default."""
    numbered = [layers for layers in stacks.values() if layers[0].is_numbered]
    if name is None and len(choices := numbered or list(stacks.values())) == 1:
        return choices[0]
    for short_name, layers in stacks.items():
        if name in (short_name, layers[0].stack_path):
            return layers
    problem = "this model has several stacks" if name is None else f"no stack {shown(name)}"
    names = ", ".join([*others, *stacks])
    raise BlockforgeError(f"{problem}; with --stack or stack=, choose from {names}")
