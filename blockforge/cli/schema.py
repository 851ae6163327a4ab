"""Print the JSON Schema of specs and of model configs that hold them, for editors."""

from argparse import ArgumentParser, Namespace

from blockforge.cli.terminal import emit_json
from blockforge.config.schema import file_schema

EXAMPLES = "blockforge schema > blockforge.schema.json"


def add_arguments(parser: ArgumentParser) -> None:
    """There are none."""


def run(args: Namespace) -> int:
    emit_json(file_schema())
    return 0
