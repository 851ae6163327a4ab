"""What `save` records beside the tensors: the format's version, the spec and where it lies."""

import json
from collections.abc import Mapping
from typing import NamedTuple, Self

from pydantic import TypeAdapter, ValidationError

from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError, shown
from blockforge.families.layouts import find_layout
from blockforge.families.sites import Site
from blockforge.sources.model_config import parse_json
from blockforge.spec import Spec

FORMAT_VERSION = 1

VERSION_KEY = "blockforge.format_version"
_SPEC_KEY = "blockforge.spec"
_SITE_KEY = "blockforge.site"


class _StoredSite(NamedTuple):
    prefix: str
    layout: str
    norms: tuple[str, ...]


class Saved(NamedTuple):
    spec: Spec
    site: Site

    def stored_names(self) -> set[str]:
        return {name for slot in self.site.slots(self.spec).values() for name in slot.names}

    def to_metadata(self) -> dict[str, str]:
        site = _StoredSite(self.site.prefix, self.site.layout.name, self.site.norms)
        return {
            "format": "mlx",
            VERSION_KEY: str(FORMAT_VERSION),
            _SPEC_KEY: json.dumps(self.spec.to_dict()),
            _SITE_KEY: json.dumps(site._asdict()),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], label: str) -> Self | None:
        """None for a file that `save` did not write."""
        if (version := metadata.get(VERSION_KEY)) is None:
            return None
        if version != str(FORMAT_VERSION):
            raise BlockforgeError(
                f"{label} has format version {shown(version)}, and this blockforge reads version "
                f"{FORMAT_VERSION}; upgrade blockforge"
            )
        try:
            spec = parse_spec(parse_json(metadata.get(_SPEC_KEY, ""), _SPEC_KEY))
            spec.require_dim()
            site = TypeAdapter(_StoredSite).validate_json(metadata.get(_SITE_KEY, ""))
            return cls(spec, Site(site.prefix, find_layout(site.layout), site.norms))
        except (BlockforgeError, ValidationError) as error:
            cause = f"{_SITE_KEY} is malformed" if isinstance(error, ValidationError) else error
            raise BlockforgeError(f"{label} has damaged metadata: {cause}") from None
