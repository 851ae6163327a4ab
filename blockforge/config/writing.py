"""YAML that reads back as what was written, and is safe to print to a CI log."""

import sys

import yaml

from blockforge.errors import printable
from blockforge.spec import Spec


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only within double quotes does YAML undo the escapes that `printable` adds.
        style = None if printable(data) == data else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(data: object, comment: str = "") -> str:
    """Plain data as YAML, under one line of comment. Both may hold anyone's text."""
    # PyYAML writes 1e-05 as 1.0e-05, the one spelling that every YAML reader takes for a float.
    lines = yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=sys.maxsize).splitlines()
    return "".join(f"{printable(line)}\n" for line in [f"# {comment}"] * bool(comment) + lines)


def spec_to_yaml(spec: Spec, comment: str = "") -> str:
    return to_yaml(spec.to_dict(), comment)
