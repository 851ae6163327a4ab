"""The entries of the table, as data."""

import pytest
from families.entry_schema import FamilyEntry
from pydantic import ValidationError

from blockforge.families.catalog import all_families, merged
from blockforge.families.unread_fields import fields_read_by

FAMILIES = [family for family in all_families().values() if "defaults" in family]


def test_every_entry_is_valid():
    for family in all_families().values():
        FamilyEntry.model_validate(family)


def test_the_fields_that_formulas_read_are_those_with_defaults():
    read, with_default = set(), set()
    for family in FAMILIES:
        aliases = family.get("aliases", {})
        fields = {name for name in fields_read_by({**family, "aliases": {}}) if "." not in name}
        assert fields | set(aliases) <= set(family["defaults"]), family["name"]
        read |= fields
        with_default |= set(family["defaults"])
    assert with_default == read


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"no_residuel": "why"}, "no_residuel"),
        ({"ffn": {"activaton": "relu"}}, "activaton"),
        ({"residual": {"norm": {"ofset": 1}}}, "ofset"),
        ({"when": {"=layer > 99": {"refused": "why"}}}, "refused"),
        ({"when": {"=layer > 99": {"moe": {"groups": {"cont": 2}}}}}, "cont"),
        ({"when": {"layer > 99": {"refuse": "why"}}}, "layer > 99"),
        ({"stacks": {"encoder": {"layer": "=2"}}}, "layer"),
        ({"sparse": {"layuot": "jamba"}}, "layuot"),
        ({"moe": {"shared": {"inner": 4}}}, "inner"),
        ({"roots": {"bert": {"blocks": "h.{layer}"}}}, "blocks"),
    ],
)
def test_a_misspelt_key_makes_an_entry_invalid(changes, key):
    with pytest.raises(ValidationError) as caught:
        FamilyEntry.model_validate(merged(all_families()["mixtral"], changes))
    assert key in caught.value.errors()[0]["loc"]
