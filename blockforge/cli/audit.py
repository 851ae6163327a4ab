"""Check every FFN of an MLX port against upstream's, and name what differs."""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from math import isfinite
from pkgutil import resolve_name
from typing import Any

from blockforge.cli.arguments import add_adapter_argument
from blockforge.cli.terminal import emit, emit_json, progress
from blockforge.errors import BlockforgeError, UsageError, shown

EXAMPLES = """\
blockforge audit HuggingFaceTB/SmolLM2-135M-Instruct
blockforge audit upstream/ converted/ --format json
blockforge audit google/flan-t5-small my_port:load --only "encoder.*"
"""
_FUNCTION = re.compile(r"[\w.]+:[\w.]+")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("upstream", metavar="UPSTREAM", help="a checkpoint folder or a Hub id")
    parser.add_argument(
        "port",
        nargs="?",
        metavar="PORT",
        help="a folder or Hub id that mlx-lm loads, or module:function for a function that "
        "returns the model (default: UPSTREAM)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="check just upstream's FFNs at such paths; may be repeated",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with a model"
    )
    add_adapter_argument(parser, into="UPSTREAM")
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(args: Namespace) -> int:
    from blockforge.auditing.whole_model import audit
    from blockforge.upstream.blocks import load_blocks

    is_trusted = args.trust_remote_code
    # First, as the port may take minutes to load.
    upstream = load_blocks(args.upstream, adapter=args.adapter, trust_remote_code=is_trusted)
    source = args.upstream if args.port is None else args.port
    with redirect_stdout(sys.stderr):  # what the port prints is no part of the result
        is_function = _FUNCTION.fullmatch(source) and not os.path.exists(source)
        port = _from_function(source) if is_function else _from_mlx_lm(source, is_trusted)
        report = audit(port, upstream, only=args.only)
    if args.format == "json":
        rows = [
            row._replace(error=row.error if isfinite(row.error or 0) else None)._asdict()
            for row in report.rows
        ]
        emit_json({"passed": bool(report), "rows": rows})
    else:
        verdict, _, table = str(report).partition("\n")
        emit(verdict, "good" if report else "error")
        emit(table)
    return 0 if report else 1


def _from_function(name: str) -> Any:
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        function = resolve_name(name)
    except Exception as error:
        raise UsageError(f"cannot import {shown(name)}: {error!r}") from None
    try:
        return function()
    except Exception as error:
        raise BlockforgeError(f"{name}() raised {error!r}") from None


def _from_mlx_lm(source: str, is_trusted: bool) -> Any:
    from blockforge.formats.gguf.files import is_gguf
    from blockforge.sources.folders import find_folder

    if is_gguf(folder := find_folder(source)):
        raise UsageError(
            f"mlx-lm does not load GGUF, which {folder.label_of(folder.chosen)} is; "
            "give as PORT a folder that it loads, or module:function"
        )
    try:
        from mlx_lm.utils import load_model
    except ImportError:
        raise UsageError(
            f"loading {folder.label} needs mlx-lm (pip install mlx-lm); "
            "for another port, give module:function"
        ) from None
    if "config.json" not in folder.names:
        raise BlockforgeError(f"{folder.label} has no config.json, which mlx-lm needs")
    with progress("loading the port"):
        for name in folder.names:
            if re.fullmatch(r"model.*\.safetensors|hf_quant_config\.json|\w+\.py", name):
                folder.fetch(name)
        path = folder.fetch("config.json").parent
        try:
            return load_model(path, trust_remote_code=is_trusted)[0]
        except Exception as error:  # its models raise all kinds on a config that they can't read
            raise BlockforgeError(f"mlx-lm cannot load {folder.label}: {error}") from None
