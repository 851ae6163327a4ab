"""From any source that users name to its specs."""

from typing import Any

from blockforge.config.parse import parse_spec
from blockforge.spec import Spec


def resolve_spec(source: Any, key: str | None = None, **overrides: Any) -> Spec:
    """The spec for a preset name, a path, a mapping or a spec, with keywords laid over it."""
    return parse_spec(source, **overrides)
