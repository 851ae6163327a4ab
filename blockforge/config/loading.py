"""From any source that users name to its specs."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from blockforge.config.checking import ConfigFile, listed_keys
from blockforge.config.diagnostics import ConfigError
from blockforge.config.finding import at_key
from blockforge.config.parse import parse_spec
from blockforge.config.source import SUFFIXES, Source
from blockforge.errors import BlockforgeError, SpecError, UsageError, dotted, printable, shown
from blockforge.presets import find_preset
from blockforge.spec import Spec

StrPath = str | os.PathLike[str]


def load_specs(path: StrPath, key: str | None = None) -> dict[str, Spec]:
    """Every spec of a YAML or JSON file, by its dotted path. A file that is one spec has ""."""
    return _checked(_open(path, key), {})


def load_spec(path: StrPath, /, key: str | None = None, **overrides: Any) -> Spec:
    """The one spec of a YAML or JSON file, or the one at `key`, with keywords laid over it."""
    file = _open(path, key)
    names = file.names
    _refuse_several(file.source.file, names)
    return _checked(file, overrides)[names[0] if names else ""]


def resolve_spec(source: Any, /, key: str | None = None, **overrides: Any) -> Spec:
    """The spec for a preset name, a path, a mapping or a spec, with keywords laid over it."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _names_a_file(source)):
        return load_spec(source, key, **overrides)
    if not key:
        return parse_spec(source, **overrides)
    if not isinstance(source, Mapping):
        raise UsageError(f"a key picks a spec in a file or a mapping, not in {shown(source)}")
    found = list(at_key(source, str(key)))
    if not found:
        raise BlockforgeError(f"no spec at {shown(key)} in this mapping")
    _refuse_several("this mapping", [dotted(path) for path, _ in found])
    path, data = found[0]
    try:
        return parse_spec(data, **overrides)
    except SpecError as error:
        raise SpecError(*(problem.under(*path) for problem in error.problems)) from None


def _refuse_several(holder: str, names: list[str]) -> None:
    if len(names) > 1:
        message = f"{holder} has {len(names):,} specs; pick one with key= or --key"
        raise UsageError(printable(f"{message}: {listed_keys(names)}"))


def _names_a_file(text: str) -> bool:
    """A preset wins over a file or folder of its name, such as a download of that model."""
    if text.lower().endswith(SUFFIXES) or os.sep in text:
        return True
    try:
        find_preset(text)
    except SpecError as error:
        if os.path.exists(text):
            return True
        raise UsageError(str(error)) from None
    return False


def _open(path: StrPath, key: str | None) -> ConfigFile:
    if not isinstance(path, str | os.PathLike) or not isinstance(key, str | None):
        raise UsageError(f"expected a path and a dotted key, not {shown(path)} and {shown(key)}")
    file = os.path.expanduser(os.fsdecode(path))
    if os.path.isdir(file):
        advice = "name a YAML or JSON file, or for a model's folder, use `blockforge import`"
        raise UsageError(f"{file!r} is a folder; {advice}")
    if not os.path.exists(file):
        is_hub_id = file.count("/") == 1 and not file.lower().endswith(SUFFIXES)
        advice = "; for a model on the Hub, use `blockforge import` or from_pretrained"
        raise UsageError(f"no file {file!r}{advice if is_hub_id else ''}")
    if file.endswith(".safetensors"):
        raise UsageError(f"{file!r} holds weights, not a spec; pass it as --weights, or to load()")
    return ConfigFile(Source(file), key)


def _checked(file: ConfigFile, overrides: Mapping[str, Any]) -> dict[str, Spec]:
    specs, diagnostics = file.check(**overrides)
    if not file.names:
        diagnostics.append(file.no_spec())
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise ConfigError(*diagnostics)
    for diagnostic in diagnostics:
        warnings.warn(str(diagnostic), stacklevel=3)
    return specs
