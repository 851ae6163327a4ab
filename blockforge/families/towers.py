"""The towers of a model: the stacks that have a config of their own inside the model's."""

from collections.abc import Mapping
from typing import Any

from blockforge.errors import BlockforgeError, shown
from blockforge.families.catalog import WRAPPER, Family, UnknownFamily, find_model, merged
from blockforge.families.expressions import as_list


def tower_names(model: Family, config: Mapping[str, Any]) -> list[str]:
    """The towers that a config describes, after the language model if there is one."""
    towers = model.get("towers") or {}
    described = [name for name in towers if _config_of(model, name, config) is not None]
    return ["text"] * ("wraps" in model) + described


def find_tower(
    model: Family, name: str, config: Mapping[str, Any]
) -> tuple[Family, Mapping[str, Any]]:
    """A tower's family, with the paths under which this model keeps it, and its config."""
    tower, inner = model["towers"][name], _config_of(model, name, config)
    if reason := tower.get("refuse"):
        raise BlockforgeError(f"{model['name']}: its {name} stack cannot be imported: {reason}")
    field = as_list(tower["config"])[-1]
    if inner is None:
        raise BlockforgeError(f"this {model['name']} config has no `{field}`")
    if not isinstance(inner, Mapping):
        raise BlockforgeError(f"`{field}` must be a mapping, not {shown(inner)}")
    stated = inner.get("model_type") if tower.get("any_family") else None
    family = find_model({"model_type": stated or tower["family"]})
    if "wraps" in family or "towers" in family:
        raise UnknownFamily(f"the `{field}` names no tower of the table, but {shown(stated)}")
    # The model's classes show whether it is a fork. Its other fields are about its other parts.
    outer = {key: config[key] for key in ("architectures", "auto_map") if key in config}
    changes = {**tower.get("changes", {}), "under": as_list(tower["under"])}
    return merged(family, changes), {**inner, WRAPPER: outer | {"model_type": model["name"]}}


def _config_of(model: Family, name: str, config: Mapping[str, Any]) -> Any:
    """None if the model lacks the tower, as a language model may. Others then use its defaults."""
    fields = as_list(model["towers"][name].get("config", []))
    given = (config[field] for field in fields if config.get(field) is not None)
    return next(given, None if "wraps" in model else {})
