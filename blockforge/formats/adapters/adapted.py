"""A checkpoint with its adapter merged: the one that is asked for, or else the one beside it."""

import re
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from blockforge.errors import BlockforgeError, listed, printable
from blockforge.formats.adapters.adapter import Adapter, read_adapter, unknown_scale
from blockforge.formats.adapters.choosing import AdapterFiles, attention_targets
from blockforge.formats.adapters.lora import TWO_ADAPTERS, Lora, configure
from blockforge.formats.adapters.merging import Merged
from blockforge.formats.adapters.names import is_outside_ffn
from blockforge.formats.adapters.replacing import Replaced
from blockforge.formats.adapters.settings import read_settings
from blockforge.formats.adapters.wrappers import Unwrapped, wrapped_loras
from blockforge.formats.view import Changes, View
from blockforge.sources.adapter_files import adapter_config
from blockforge.sources.headers import Entry
from blockforge.sources.model_config import ModelConfig
from blockforge.sources.tensors import Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx

_INPUT_EMBEDDING = re.compile(r"\.(embed_tokens|wte|word_embeddings|embed_in|shared)\.")


class NoFFNChangedWarning(UserWarning):
    """An adapter that was asked for leaves every FFN as it is."""


class Adapted(View):
    """It reads the adapter when a name is first asked for.

    What cannot be merged is an error at once if it may be an FFN's. Otherwise it is shown as a
    tensor that raises when it is read, so that the FFNs load and the whole model does not.
    """

    def __init__(self, base: Tensors, files: AdapterFiles | None) -> None:
        self.label, self.folder = base.label, base.folder
        self._base, self.files = base, files
        self._refusals: dict[str, str] = {}

    @cached_property
    def stored(self) -> Tensors:  # type: ignore[override]
        if loras := wrapped_loras(self._base):
            return self._with_own_loras(loras)
        if not (files := self.files):
            return self._base
        try:
            return self._with_file(files)
        except BlockforgeError as error:
            if files.is_requested:
                raise
            message = f"{error}. For the weights without the adapter, name their file or index"
            if not (may_change := attention_targets(files)):
                raise BlockforgeError(message) from None
            self._refusals = dict.fromkeys(filter(may_change.search, self._base.names), message)
            return self._base

    def _with_file(self, files: AdapterFiles) -> Tensors:
        if not (source := files.open()):
            raise BlockforgeError(
                f"{files.label} has an adapter's config, but not its adapter_model.safetensors or "
                f"adapters.safetensors; name the folder or the file that holds the tensors"
                + files.folder.why_incomplete
            )
        adapter = read_adapter(source, files.config, self._base)
        try:
            replaced = Replaced(self._base, adapter)
            merged = Merged(replaced, adapter.loras)
        except BlockforgeError as error:
            raise BlockforgeError(f"{source.label} does not fit {self.label}: {error}") from None
        names = [*(lora.name for lora in adapter.loras), *adapter.whole]
        unmatched = [*replaced.unmatched, *merged.unmatched]
        self._refuse(source, unmatched)
        self._refuse_untying(adapter, merged, names)
        if files.is_requested and all(map(is_outside_ffn, names)):
            message = f"{source.label} changes no FFN, only tensors such as {listed(names[:1])}"
            warnings.warn(printable(message), NoFFNChangedWarning, stacklevel=2)
        return merged

    def _with_own_loras(self, loras: list[Lora]) -> Tensors:
        files, folder = self.files, self._base.folder
        config = files.config if files else folder and adapter_config(folder)
        if not config:
            # A port may have LoRA layers of its own around attention.
            if not (unmerged := [lora for lora in loras if not is_outside_ffn(lora.name)]):
                return self._base
            message = str(unknown_scale(f"{self.label}: {listed([unmerged[0].name])}"))
            unwrapped = Unwrapped(self._base, unmerged)
            layers = tuple(f"{lora.module}." for lora in unmerged)
            self._refusals = {name: message for name in unwrapped.names if name.startswith(layers)}
            return unwrapped
        configure(loras, read_settings(config))
        if files and (source := files.open()):
            twins = {one.path: one for one in read_adapter(source, config, self._base).loras}
            if odd := sorted(twins.keys() ^ {lora.path for lora in loras}):
                raise BlockforgeError(
                    f"only one of {self.label} and {source.label} has a LoRA for {listed(odd)}; "
                    + TWO_ADAPTERS
                )
            for lora in loras:
                lora.twin = twins[lora.path]
        merged = Merged(Unwrapped(self._base, loras), loras)
        self._refuse(self._base, merged.unmatched)
        return merged

    def _refuse(self, source: Tensors, unmatched: list[str]) -> None:
        def message(names: list[str]) -> str:
            return (
                f"{source.label}: found nothing in {self.label} for {listed(names, 3)}; the "
                "adapter is for another model, or for one whose tensors have other names"
            )

        if urgent := [name for name in unmatched if not is_outside_ffn(name)]:
            raise BlockforgeError(message(urgent))
        self._refusals |= dict.fromkeys(unmatched, message(unmatched))

    def _refuse_untying(self, adapter: Adapter, merged: Tensors, names: list[str]) -> None:
        """PEFT changes an embedding, and not the output layer that shared its weight."""
        if not (peft := adapter.settings and adapter.settings.peft):
            return
        config = self.config.data if self.config else {}
        is_tied = config.get("tie_word_embeddings", (peft.task_type or "").endswith("_LM"))
        if is_tied and not any(name.endswith("lm_head.weight") for name in merged.names):
            for name in filter(_INPUT_EMBEDDING.search, names):
                self._refusals[name] = (
                    f"{adapter.source.label}: {listed([name])} changes the embedding but not the "
                    "output layer, and the checkpoint has one tensor for both"
                )

    def find_changes(self) -> Changes:
        _ = self.stored  # reading the adapter finds what to refuse
        return Changes({name: name for name in self._refusals}, ())

    def computed_entry(self, name: str) -> Entry:
        if is_outside_ffn(name) and name in self.stored.names:
            return self.stored.entry(name)
        raise BlockforgeError(self._refusals[name])

    def computed_tensor(self, name: str, dtype: str) -> "mx.array":
        raise BlockforgeError(self._refusals[name])

    def label_of(self, name: str) -> str:
        return self.label if name in self.changes.computed else super().label_of(name)

    @property
    def config(self) -> ModelConfig | None:
        return self._base.config

    @property
    def metadata(self) -> Mapping[str, str]:
        return self._base.metadata

    @property
    def has_weights(self) -> bool:
        return self._base.has_weights
