"""A checkpoint in which each quantized weight is shown as floats."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from blockforge.errors import BlockforgeError, shown
from blockforge.formats.quantized.codes import Codes, StoredWeight
from blockforge.formats.quantized.compressed import packed_integer_codes
from blockforge.formats.quantized.gptq import gptq_or_awq_codes
from blockforge.formats.quantized.parts import UNREAD_FORMATS, Parts, find_parts
from blockforge.formats.quantized.scaled import FP8, scaled_codes
from blockforge.formats.quantized.settings import (
    FORMAT_ADVICE,
    Settings,
    find_settings,
    mapping_at,
    require_readable,
)
from blockforge.formats.view import Changes, View
from blockforge.sources.headers import FLOATS, Entry
from blockforge.sources.model_config import parse_json
from blockforge.sources.tensors import Encoding, Tensors

if TYPE_CHECKING:
    from blockforge.backend import mx
    from blockforge.formats.quantized.arithmetic import Decoder

_SHOW_A_WEIGHT = {"weight", "qweight", "qzeros", "packed", "unread"}  # a scale alone does not


class Decoded(View):
    """A weight's tensors are checked when that weight is first asked about."""

    def __init__(self, stored: Tensors) -> None:
        super().__init__(stored)
        self._parts: dict[str, Parts] = {}
        self._for_activations: dict[str, list[str]] = {}
        self._codes: dict[str, Codes] = {}

    def find_changes(self) -> Changes:
        found, self._for_activations = find_parts(self.stored.names)
        for name, parts in found.items():
            if (scale := parts.pop("doubtful_scale", None)) and self._is_scale_of(name):
                parts["spare" if "scale" in parts else "scale"] = scale
            if parts.keys() & _SHOW_A_WEIGHT and parts != {"weight": name}:
                self._parts[name] = parts
        computed = {name: next(iter(parts.values())) for name, parts in self._parts.items()}
        used_up = {part for parts in self._parts.values() for part in parts.values()}
        return Changes(computed, used_up.union(*self._for_activations.values()) if used_up else ())

    def _is_scale_of(self, name: str) -> bool:
        is_deepseek = self._settings.get("quant_method") == "fp8"
        return is_deepseek or self.stored.entry(name).dtype not in FLOATS

    def is_computed(self, name: str) -> bool:
        # Only a tensor's header shows that it is FP8 with no scale.
        return super().is_computed(name) or self.stored.entry(name).dtype in FP8

    def entry(self, name: str) -> Entry:
        # As a view's, but with one look at the header: a model may have 100,000 tensors.
        if name in self.changes.computed or (entry := self.stored.entry(name)).dtype in FP8:
            return self.computed_entry(name)
        return entry

    def computed_entry(self, name: str) -> Entry:
        codes = self._codes_of(name)
        return Entry(codes.shown_shape, codes.dtype, offset=0)

    def computed_tensor(self, name: str, dtype: str) -> "mx.array":
        return self._decoder(name).floats(dtype)

    def stack_if_small(self, names: Sequence[str]) -> "mx.array | None":
        # The stored tensors are stacked only if they are of one dtype, so the first speaks for all.
        return None if self.is_computed(names[0]) else super().stack_if_small(names)

    def encoding_of(self, name: str) -> Encoding | None:
        if name not in self.changes.computed:
            return None
        codes = self._codes_of(name)
        return Encoding(
            codes.packing,
            lambda: self._decoder(name).packed(),
            lambda: self._decoder(name).fits_packing(),
            is_likely_exact=not codes.is_reordered and codes.scale_number != "F8_E4M3",
            is_outputs_first=codes.order != "rows",
            may_have_zero_bias=codes.order == "gptq",
            sources=tuple(self._parts[name].values()),
        )

    def as_stored(self, name: str) -> dict[str, "mx.array"] | None:
        if name not in self.changes.computed:
            return None
        names = [*self._parts[name].values(), *self._for_activations.get(name, ())]
        if any(self.stored.entry(one).dtype.startswith("F") for one in names):
            return None  # MLX would take FP8 for integers
        return {one: self.stored.tensor(one) for one in names}

    def unused_scales(self, names: Collection[str]) -> dict[str, "mx.array"]:
        used_up = self.changes.used_up
        scales = (name for some in self._for_activations.values() for name in some)
        return {
            name: self.stored.tensor(name)
            for name in scales
            if name in names and name in used_up and self.stored.entry(name).dtype in FLOATS
        }

    def _decoder(self, name: str) -> "Decoder":
        from blockforge.formats.quantized.arithmetic import Decoder  # imports MLX

        weight, codes = self._weight(name), self._codes_of(name)
        if "comfy" in codes.parts:
            text = bytes(self.stored.tensor(codes.parts["comfy"]))
            _require_comfy_fp8(weight, parse_json(text, codes.parts["comfy"]))
        return Decoder(codes, weight)

    def _weight(self, name: str) -> StoredWeight:
        parts = self._parts.get(name, {"weight": name})
        return StoredWeight(name, parts, self.stored, self._settings)

    def _codes_of(self, name: str) -> Codes:
        if name not in self._codes:
            self._codes[name] = self._describe(self._weight(name))
        return self._codes[name]

    def _describe(self, weight: StoredWeight) -> Codes:
        if mark := weight.parts.get("unread"):
            library = UNREAD_FORMATS[mark.rpartition(".")[2]]
            raise weight.error("unread", f"is from {library}, which is not read; {FORMAT_ADVICE}")
        self._require_readable()
        if weight.parts.keys() & {"qweight", "qzeros"}:
            return gptq_or_awq_codes(weight)
        if "packed" in weight.parts and weight.entry("packed").dtype == "int32":
            return packed_integer_codes(weight)
        if (comfy := self._comfy_settings(weight.name)) is not None or "comfy" in weight.parts:
            _require_comfy_fp8(weight, comfy or {})
        if len(weight.parts) == 1 and "weight" in weight.parts and self._needs_no_scale(weight):
            entry = weight.entry("weight")
            return Codes(weight.used("weight"), entry.shape, weight.usual_dtype, entry.dtype, 8)
        return scaled_codes(weight)

    def _needs_no_scale(self, weight: StoredWeight) -> bool:
        """Whether the checkpoint shows that this FP8 tensor was cast, and not scaled."""
        if len(weight.entry("weight").shape) < 2:  # biases and norms never have one
            return True
        if self._comfy_layers:
            return self._comfy_settings(weight.name) is None
        return not (self._settings or self._parts or self._has_comfy_mark)

    @cached_property
    def _has_comfy_mark(self) -> bool:
        return any(name.endswith("scaled_fp8") for name in self.stored.names)

    @cached_property
    def _settings(self) -> Settings:
        return find_settings(self.stored)

    def _require_readable(self) -> None:
        try:
            require_readable(self._settings)
        except BlockforgeError as error:
            raise BlockforgeError(f"{self.label}: {error}") from None

    @cached_property
    def _comfy_layers(self) -> Mapping[str, Any]:
        """The quantized layers, where the file lists them as ComfyUI reads them."""
        text = self.stored.metadata.get("_quantization_metadata")
        label = f"{self.label}: its `_quantization_metadata`"
        return mapping_at(parse_json(text, label), "layers") if text else {}

    def _comfy_settings(self, name: str) -> Settings | None:
        """A layer may be listed without the start of its path."""
        path = name.removesuffix(".weight").split(".")
        for start in range(len(path) if self._comfy_layers else 0):
            if (found := self._comfy_layers.get(".".join(path[start:]))) is not None:
                return found if isinstance(found, Mapping) else {"format": found}
        return None


def _require_comfy_fp8(weight: StoredWeight, settings: Settings) -> None:
    """ComfyUI's other formats have the usual names, but reorder or rotate what is in them."""
    role = "weight" if "weight" in weight.parts else next(iter(weight.parts))
    dtype, name = weight.entry(role).dtype, settings.get("format")
    if name is None:
        is_fp8 = dtype in FP8 or weight.checkpoint.folder is None
        name = "float8" if is_fp8 else "nvfp4" if "global_factor" in weight.parts else dtype
    if "scale" in weight.parts and weight.entry("scale").dtype in ("uint8", "F8_E8M0"):
        name = "nvfp4" if "global_factor" in weight.parts else "mxfp8"
    if settings.get("convrot") or not str(name).startswith(("float8", "fp8")):
        raise weight.error(
            role, f"is in ComfyUI's format {shown(name)}, which is not read; {FORMAT_ADVICE}"
        )
