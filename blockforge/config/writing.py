"""From a spec to YAML that reads back as that spec."""

import yaml

from blockforge.errors import printable
from blockforge.spec import Spec


def spec_to_yaml(spec: Spec, comment: str = "") -> str:
    """The spec as YAML, under one line of comment, which may hold anyone's text."""
    # PyYAML writes 1e-05 as 1.0e-05, the one spelling that every YAML reader takes for a float.
    body = yaml.safe_dump(spec.to_dict(), sort_keys=False)
    return f"# {printable(comment)}\n{body}" if comment else body
