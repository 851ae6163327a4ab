"""The layers of a model as upstream's code has them, each with its spec and its location."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from blockforge.checkpoint.model import OpenModel
from blockforge.errors import BlockforgeError
from blockforge.identify.finding import FoundFFN, common_path
from blockforge.layouts.catalog import OWN_LAYOUT, find_layout
from blockforge.layouts.location import Location
from blockforge.layouts.names import TensorNames, parent_of, start_of
from blockforge.sources.in_memory import InMemoryCheckpoint
from blockforge.spec import Spec
from blockforge.upstream.building import upstreams_errors
from blockforge.upstream.conversions import Conversions, as_saved
from blockforge.upstream.key_maps import location_of
from blockforge.upstream.running import NO_RESIDUAL, ffns_of
from blockforge.upstream.stacks import stacks_among


class StoredModel:
    """A PyTorch model beside the tensors that it would be loaded from."""

    def __init__(self, module: Any, opened: OpenModel) -> None:
        with upstreams_errors("say how its tensors are stored"):
            # With a config alone, these are the tensors that upstream would write.
            source = (
                opened.checkpoint if opened.has_weights else InMemoryCheckpoint(as_saved(module))
            )
            self.conversions = Conversions(module, source.names, lambda n: source.entry(n).shape)
        self.opened, self.parameters = OpenModel(source), TensorNames(module.state_dict())

    def prefixes_of(self, ffns: Iterable[FoundFFN]) -> dict[str, str]:
        """By path, what the checkpoint calls each FFN's module. No two FFNs get the same."""
        prefixes: dict[str, str] = {}
        taken: dict[str, list[str]] = {}
        for ffn in ffns:
            parameters = self.parameters.under(ffn.path)
            if ffn.identified:
                parameters = [name for one in ffn.identified.tensors.values() for name in one.names]
            names = [name for one in parameters for name in self.conversions.names_of(one)]
            inner = common_path([name.removeprefix(start_of(ffn.path)) for name in parameters])
            # It is `ff`, even if all of it lies in `ff.net`.
            prefix = common_path(names).removesuffix(f".{inner}") if names else ffn.path
            if taken.setdefault(prefix, names) != names:  # both are stored directly in one layer
                prefix = parent_of(names[0]) if names else ffn.path
            prefixes[ffn.path] = prefix
        return prefixes


@dataclass
class UpstreamLayer:
    found: FoundFFN
    model: StoredModel
    prefix: str
    number: int
    stack_path: str
    is_numbered: bool

    has_ffn = True

    def spec(self, residual: bool) -> Spec:
        if residual:
            raise BlockforgeError(NO_RESIDUAL)
        if isinstance(self._read, str):
            raise BlockforgeError(self._read)
        return self._read[0]

    def locations(self, wrappers: Sequence[str] = ("",)) -> Iterator[Location]:
        yield self.usual_location()  # it was found among the checkpoint's own names

    def usual_location(self) -> Location:
        if isinstance(self._read, str):
            return Location(self.prefix, find_layout(OWN_LAYOUT))
        return self._read[1]

    @cached_property
    def _read(self) -> tuple[Spec, Location] | str:
        """The block and where it lies, or why there is none."""
        if (identified := self.found.identified) is None:
            return str(self.found.reason)
        opened, conversions = self.model.opened, self.model.conversions
        try:
            tensors = {key: conversions.stored(one) for key, one in identified.tensors.items()}
            at = location_of(opened, identified.spec, tensors, self.prefix, conversions.used)
        except BlockforgeError as error:
            return str(error)
        if at.layout.overflows_float16:
            return identified.spec.replace_in_ffn(overflows_float16=True), at
        return identified.spec, at


def upstream_stacks(module: Any, opened: OpenModel) -> dict[str, list[UpstreamLayer]]:
    found, model = {one.path: one for one in ffns_of(module)}, StoredModel(module, opened)
    prefixes = model.prefixes_of(found.values())
    return {
        name: [
            UpstreamLayer(found[path], model, prefixes[path], number, stack.path, stack.is_numbered)
            for number, path in stack.ffns.items()
        ]
        for name, stack in stacks_among(list(found)).items()
    }
