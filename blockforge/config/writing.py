"""YAML that reads back as what was written, and is safe to print to a CI log."""

import sys
from typing import Any

import yaml

from blockforge.errors import printable
from blockforge.spec.modulation import MODULATIONS


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only within double quotes does YAML undo the escapes that `printable` adds.
        style = None if printable(data) == data else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        is_short = all(isinstance(item, int) or item in MODULATIONS for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_short)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(data: object, *comments: str) -> str:
    """Plain data as YAML, under some lines of comment. Both may hold anyone's text."""
    # PyYAML writes 1e-05 as 1.0e-05, the one spelling that every YAML reader takes for a float.
    lines = yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=sys.maxsize).splitlines()
    return "".join(f"{printable(line)}\n" for line in [*(f"# {one}" for one in comments), *lines])
