"""The keys that an entry of the table may have, so that a misspelt one is an error.

The table's README says what they mean. Every key is optional, and null removes an inherited one.
"""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from blockforge.spec import GatedSpec, GroupsSpec, MoESpec, NormSpec, PlainSpec, ResidualSpec


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


def _keys_of(*specs: type[BaseModel], **nested: Any) -> Any:
    """A model with the keys of these specs. Values may be formulas, so they are checked later."""
    keys = [field.alias or name for spec in specs for name, field in spec.model_fields.items()]
    fields: dict[str, Any] = {
        key: (nested[key] | None if key in nested else Any, None) for key in keys
    }
    return create_model(specs[0].__name__, __base__=_Strict, **fields)


_Ffn: Any = _keys_of(PlainSpec, GatedSpec, inner_norm=_keys_of(NormSpec))
_Moe: Any = _keys_of(MoESpec, expert=_Ffn, shared=_Ffn, groups=_keys_of(GroupsSpec))
_Residual: Any = _keys_of(ResidualSpec, norm=_keys_of(NormSpec))
_Formula = Annotated[str, Field(pattern="^=")]


class _Location(_Strict):
    """Where a checkpoint keeps the block."""

    block: str | list[str] | None = None
    module: str | list[str] | None = None
    norms: list[str] | None = None
    old_norms: list[str] | None = None
    layer_scale: str | None = None
    layout: str | list[str] | None = None


class _Block(_Location):
    """What may differ from layer to layer."""

    dim: _Formula | None = None
    ffn: _Ffn | None = None
    moe: _Moe | None = None
    residual: _Residual | None = None
    other_names: list[_Location] | None = None
    has_ffn: bool | None = None
    refuse: str | None = None
    no_residual: str | None = None


class _Sparse(_Block):
    condition: _Formula | bool = Field(alias="if")


class _Stack(_Block):
    layers: _Formula | None = None
    ignores: dict[str, str] | None = None
    sparse: _Sparse | None = None
    when: dict[_Formula, _Block | None] | None = None
    roots: dict[str, _Location] | None = None


class _TowerChanges(_Stack):
    defaults: dict[str, Any] | None = None


class _Tower(_Strict):
    family: str | None = None
    any_family: bool = False
    config: str | list[str] | None = None
    under: str | list[str] | None = None
    changes: _TowerChanges | None = None
    refuse: str | None = None


class FamilyEntry(_Stack):
    """An entry, with what it inherits through `like`."""

    name: str
    kind: str
    like: str | None = None
    recognise: list[list[str]]
    classes: list[str]
    family_by_class: dict[str, str] | None = None
    defaults: dict[str, Any] | None = None
    aliases: dict[str, str | list[str]] | None = None
    stacks: dict[str, _Stack | None] | None = None
    default_stack: str | None = None
    stack_aliases: dict[str, str | None] = {}
    offset_stored_with: str | None = None
    offset_stored_with_conv: str | None = None
    wraps: str | None = None
    towers: dict[str, _Tower] | None = None
    without_text_config: str | None = None
    may_be_flat: bool = False
    changes: _Block | None = None
