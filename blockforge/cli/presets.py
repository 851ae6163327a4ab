"""List the presets: the FFNs of released models. Parameters are those of one block."""

from argparse import ArgumentParser, Namespace
from fnmatch import fnmatchcase
from typing import Any

from blockforge.cli.terminal import emit_json, readable_count, table
from blockforge.config.parse import preset
from blockforge.errors import BlockforgeError, closest, shown
from blockforge.presets import Preset, all_presets

EXAMPLES = """\
blockforge presets
blockforge presets llama-3
blockforge presets '*t5*xxl' --json"""

_HEADER = "preset type dim inner_dim activation bias experts layers parameters"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("pattern", nargs="?", default="", metavar="PATTERN", help="part of a name, or a glob")
    add("--json", action="store_true", help="print JSON, with each preset's spec and source")


def run(args: Namespace) -> int:
    pattern = args.pattern.strip().lower()
    found = [
        one for name, one in all_presets().items() if pattern in name or fnmatchcase(name, pattern)
    ]
    if args.json:
        emit_json([_record(one) for one in found])
    if not found:
        near = closest(pattern, [*all_presets(), *(one.family for one in all_presets().values())])
        advice = f"; did you mean {near!r}?" if near else ""
        raise BlockforgeError(f"no preset matches {shown(args.pattern)}{advice}")
    if not args.json:
        table(map(_row, found), "<<>><<>>>", _HEADER.split())
    return 0


def _record(entry: Preset) -> dict[str, Any]:
    spec = preset(entry.name)
    return entry._asdict() | {"spec": spec.to_dict(), "num_parameters": spec.num_parameters}


def _row(entry: Preset) -> list[object]:
    spec: Any = preset(entry.name)
    dense = spec.expert if spec.type == "moe" else spec
    experts = f"{spec.top_k} of {spec.num_experts}" if spec.type == "moe" else "-"
    bias, count = "yes" if dense.bias else "no", readable_count(spec.num_parameters)
    sizes = [spec.dim, dense.inner_dim]
    return [entry.name, spec.type, *sizes, dense.activation, bias, experts, entry.layers, count]
