"""An open model that turns to upstream's code for the layers that the table doesn't describe."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from blockforge.checkpoint.mismatches import errors_about
from blockforge.checkpoint.model import OpenModel
from blockforge.errors import BlockforgeError, shown
from blockforge.families.catalog import WRAPPER, UnknownFamily, find_family
from blockforge.families.choosing import Layer, choose_among, choose_layer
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
        """The table's stacks and a multimodal model's other towers, or else upstream's."""
        if self._unknown_family:
            return dict(self._upstream_stacks.items())
        if self._is_multimodal and self.has_weights and any(map(_IN_TOWER.search, self.names)):
            text = self.table_stacks[None]
            try:
                return dict([("text", text), *self._upstream_stacks.items()])
            except BlockforgeError as error:  # the language model needs no PyTorch
                self.why_no_towers = str(error)
        return self.table_stacks

    def choose(self, number: int | None, stack: str | None, residual: bool) -> Layer:
        """One layer. Its number may be left out where all are alike."""
        config = self.require_config()
        if self._unknown_family or (self._is_multimodal and stack not in (None, "text")):
            stacks = self._upstream_stacks
            with errors_about(config.label):
                return choose_among(_chosen_stack(stacks, stack), number, residual)
        with errors_about(config.label):
            return choose_layer(
                config.data, number, None if self._is_multimodal else stack, residual
            )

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
        return WRAPPER in find_family(self.config)[1]

    @cached_property
    def _upstream_stacks(self) -> "dict[str, list[UpstreamLayer]]":
        config = self.require_config()
        assert self.checkpoint.folder
        with errors_about(config.label), quietly():
            try:
                module = build_on_meta(config.data, self.checkpoint.folder, self._is_trusted)
            except BlockforgeError as error:
                absent = self._unknown_family or "only its language model is in the table"
                raise BlockforgeError(f"{absent}, and {error}. {_BY_HAND}") from None
            from blockforge.upstream.layers import upstream_stacks  # imports PyTorch

            if not (stacks := upstream_stacks(module, self)):
                raise BlockforgeError(f"found no FFN in upstream's {type(module).__name__}")
        self.model_class = type(module).__name__
        if not self._unknown_family:  # the language model stays the table's, with its refusals
            stacks = {n: one for n, one in stacks.items() if _IN_TOWER.search(one[0].stack_path)}
        self._read_off_code = {one.prefix: [one] for stack in stacks.values() for one in stack}
        return stacks


def _chosen_stack(stacks: "Mapping[str, list[UpstreamLayer]]", name: str | None) -> Sequence[Layer]:
    """By its name or its path. An FFN outside the layers, such as a head, is never the default."""
    numbered = [layers for layers in stacks.values() if layers[0].is_numbered]
    if name is None and len(choices := numbered or list(stacks.values())) == 1:
        return choices[0]
    for short_name, layers in stacks.items():
        if name in (short_name, layers[0].stack_path):
            return layers
    problem = "this model has several stacks" if name is None else f"no stack {shown(name)}"
    raise BlockforgeError(f"{problem}; with --stack or stack=, choose from {', '.join(stacks)}")
