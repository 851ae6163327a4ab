"""From any source that users name to its specs."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from blockforge.config.checking import ConfigFile
from blockforge.config.diagnostics import ConfigError
from blockforge.config.finding import at_key
from blockforge.config.one_line import is_one_line_spec
from blockforge.config.parse import parse_spec
from blockforge.config.parsed_file import SUFFIXES, advice_for_weights
from blockforge.errors import (
    BlockforgeError,
    SpecError,
    UsageError,
    dotted,
    listed,
    printable,
    shown,
)
from blockforge.presets import find_preset
from blockforge.spec import Spec

StrPath = str | os.PathLike[str]


def load_specs(path: StrPath, key: str | None = None) -> dict[str, Spec]:
    """Every spec of a YAML or JSON file, by its dotted path, which is "" for a whole file.

    Args:
        path: A spec file, or a model config with specs under `ffn` and `*_ffn` keys.
        key: Where to look instead, such as "layers.*.mlp". `*` stands for any one key or index.

    Raises:
        BlockforgeError: If the file can't be read, holds no spec, or has a mistake in one. The
            message lists every problem with its line.

    Example:
        >>> list(bf.load_specs("configs/t5.yaml"))
        ['encoder.ffn', 'decoder.ffn']
    """
    return checked_specs(open_config(path, key), {})


def load_spec(path: StrPath, /, key: str | None = None, **overrides: Any) -> Spec:
    """The one spec of a YAML or JSON file.

    Args:
        path: A spec file, or a model config with a spec under an `ffn` or `*_ffn` key.
        key: The spec's dotted path, if the file has several or keeps it under another key.
        **overrides: Fields that replace the file's, such as `dim=4096`.

    Raises:
        BlockforgeError: If the file can't be read, holds no spec or several, or the spec has
            mistakes. The message lists every problem with its line.

    Example:
        >>> bf.load_spec("configs/t5.yaml", key="encoder.ffn", dropout=0.1).inner_dim
        1024
    """
    file = open_config(path, key)
    names = file.names
    _refuse_several(file.parsed.file, names)
    return checked_specs(file, overrides)[names[0] if names else ""]


def resolve_spec(source: Any, /, key: str | None = None, **overrides: Any) -> Spec:
    """The spec for a preset name, a one-line spec, a path, a mapping or a spec, with overrides."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_file(source)):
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
        raise UsageError(printable(f"{message}: {listed([*map(repr, names)], 12)}"))


def names_a_file(text: str) -> bool:
    """A preset wins over a file or folder of its name, such as a download of that model."""
    if text.lower().endswith(SUFFIXES):
        return True
    if is_one_line_spec(text):
        return os.path.exists(text)
    if os.sep in text:
        return True
    try:
        find_preset(text)
    except SpecError as error:
        if os.path.exists(text):
            return True
        raise UsageError(str(error)) from None
    return False


def open_config(path: StrPath, key: str | None) -> ConfigFile:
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
    if refusal := advice_for_weights(file):
        raise UsageError(f"{file!r} {refusal}")
    return ConfigFile(file, key)


def checked_specs(file: ConfigFile, overrides: Mapping[str, Any]) -> dict[str, Spec]:
    specs, diagnostics = file.check(**overrides)
    if not file.names:
        diagnostics.append(file.no_spec_error())
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise ConfigError(*diagnostics)
    for diagnostic in diagnostics:
        warnings.warn(str(diagnostic), stacklevel=3)
    return specs
