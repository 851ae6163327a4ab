"""What `save` records beside the tensors: the format's version, the spec and where it lies."""

import json
from collections.abc import Mapping
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError, shown
from blockforge.layouts.catalog import find_layout, float_ffn
from blockforge.layouts.location import Location
from blockforge.presets import all_presets
from blockforge.sources.model_config import parse_json
from blockforge.spec import DenseSpec, Spec

FORMAT_VERSION = 2

_VERSION_KEY = "blockforge.format_version"
_SPEC_KEY = "blockforge.spec"
_LOCATION_KEY = "blockforge.site"


class _StoredLocation(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    prefix: str
    layout: str
    norms: tuple[str, ...]
    key_map: dict[str, str] = {}
    layer_scale: str = ""


class Saved(NamedTuple):
    spec: Spec
    location: Location

    def to_metadata(self) -> dict[str, str]:
        at = _StoredLocation(
            prefix=self.location.prefix,
            layout=self.location.layout.name,
            norms=self.location.norms,
            key_map=dict(self.location.renamed),
            layer_scale=self.location.layer_scale,
        )
        return {
            "format": "mlx",
            _VERSION_KEY: str(FORMAT_VERSION),
            _SPEC_KEY: json.dumps(self.spec.to_dict()),
            _LOCATION_KEY: at.model_dump_json(exclude_defaults=True),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], label: str) -> Self | None:
        """None for a file that `save` did not write."""
        if (version := metadata.get(_VERSION_KEY)) is None:
            return None
        if version not in ("1", str(FORMAT_VERSION)):
            raise BlockforgeError(
                f"{label} has format version {shown(version)}, and this blockforge reads up to "
                f"version {FORMAT_VERSION}; upgrade blockforge"
            )
        try:
            spec = _as_saved(parse_spec(parse_json(metadata.get(_SPEC_KEY, ""), _SPEC_KEY)))
            spec.require_dim()
            at = _StoredLocation.model_validate_json(metadata.get(_LOCATION_KEY, ""))
            location = Location(
                at.prefix, find_layout(at.layout), at.norms, at.key_map, layer_scale=at.layer_scale
            )
        except (BlockforgeError, ValidationError) as error:
            cause = f"{_LOCATION_KEY} is malformed" if isinstance(error, ValidationError) else error
            raise BlockforgeError(f"{label} has damaged metadata: {cause}") from None
        return cls(_from_version_1(spec, location) if version == "1" else spec, location)


def _as_saved(spec: Spec) -> Spec:
    """An override of `ffn` once hid a later `experts` or `shared`. `save` now writes it last."""
    names = list(spec.quantization.overrides) if spec.quantization else []
    if "ffn" not in names:
        return spec
    data = spec.to_dict()
    for hidden in {"experts", "shared"}.intersection(names[names.index("ffn") :]):
        del data["quantization"]["overrides"][hidden]
    return parse_spec(data)


def _from_version_1(spec: Spec, location: Location) -> Spec:
    """Version 1 had no `overflows_float16`. T5 is recognised by its names, or as a preset."""
    ffn = float_ffn(spec)
    if not isinstance(ffn, DenseSpec):
        return spec
    as_t5 = ffn.replace(dtype=None, dropout=None).to_dict() | {"overflows_float16": True}
    is_preset = any(preset.spec == as_t5 for preset in all_presets().values())
    is_t5 = is_preset or location.layout.overflows_float16
    return spec.replace_in_ffn(overflows_float16=True) if is_t5 else spec
