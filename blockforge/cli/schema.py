"""Print the JSON Schema of specs and of model configs that hold them, for editors."""

import json
from argparse import ArgumentParser, Namespace

from blockforge.config.schema import file_schema

EXAMPLES = "blockforge schema > blockforge.schema.json"


def add_arguments(parser: ArgumentParser) -> None:
    """There are none."""


def run(args: Namespace) -> int:
    print(json.dumps(file_schema(), indent=2))
    return 0
