"""The FFNs of released models, kept as YAML data beside this file."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from blockforge.errors import Problem, SpecError, closest, shown


class Preset(NamedTuple):
    name: str
    family: str
    layers: int
    source: str  # where the figures come from
    spec: dict[str, Any]


@cache
def all_presets() -> dict[str, Preset]:
    return {
        name: Preset(name, file.stem, **entry)
        for file in sorted(Path(__file__).parent.glob("*.yaml"))
        for name, entry in yaml.load(file.read_bytes(), yaml.CSafeLoader).items()
    }


def list_presets() -> list[str]:
    """The names of all presets.

    Example:
        >>> assert "llama-2-7b" in bf.list_presets()
    """
    return list(all_presets())


def find_preset(name: object) -> Preset:
    presets = all_presets()
    if isinstance(name, str) and (found := presets.get(name.strip().lower())):
        return found
    # A Hub id such as meta-llama/Llama-2-7b-hf holds its preset's name.
    within = [one for one in presets if isinstance(name, str) and one in name.lower()]
    near = closest(name, presets) or max(within, key=len, default=None)
    advice = f"did you mean {near!r}?" if near else "`blockforge presets` lists them"
    raise SpecError(Problem((), "unknown-preset", f"no preset {shown(name)}; {advice}"))
