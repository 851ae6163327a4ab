"""The command line: one module a command, imported only when that command is called.

A command's module has a docstring (its description), `EXAMPLES`, `add_arguments(parser)` and
`run(args)`, which returns the exit status. It imports MLX inside `run`, so that --help needs none.
With `PASSES_ON_ARGUMENTS`, it gets them unparsed, as `args.passed_on`.
"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from blockforge import __version__
from blockforge.cli.terminal import complain
from blockforge.errors import BlockforgeError, UsageError, printable, suggestion

COMMANDS = {
    "validate": ("validate", "check the specs in files and folders"),
    "presets": ("presets", "list the presets"),
    "show": ("show", "print a spec with its formula, shapes and costs"),
    "run": ("run", "build a block and run it"),
    "import": ("import_model", "print the spec of a released model's FFN"),
    "verify": ("verify", "compare a block with an output captured from upstream"),
    "audit": ("audit", "check every FFN of an MLX port against upstream"),
    "lora": ("lora", "run mlx_lm.lora with the model on the CPU kernels"),
    "schema": ("schema", "print the JSON Schema, for editors"),
}
_EXAMPLES = """\
blockforge validate configs/
blockforge show llama-2-7b
blockforge run --help"""
_EXIT_STATUS = "exit status: 0 good, 1 a problem in what was checked, 2 a wrong call"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(str(message), "warning")
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except BlockforgeError as error:
        complain(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        complain("out of memory")
        return 1
    except OSError as error:
        complain(str(error))
        return 2
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        complain(f"unexpected {error!r}; PYTHONDEVMODE=1 shows where, for a bug report")
        return 2
    finally:
        _settle_stdout()
    return status


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None, examples: str) -> None:
        indented = "\n".join(f"  {line}" for line in examples.splitlines())
        super().__init__(
            prog=prog,
            description=description,
            epilog=f"examples:\n{indented}\n\n{_EXIT_STATUS}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _dispatch(argv: list[str]) -> int:
    try:
        if not argv or argv[0] not in COMMANDS:
            _without_command(argv)
        name = argv[0]
        command = import_module(f"{__name__}.{COMMANDS[name][0]}")
        parser = _Parser(f"blockforge {name}", command.__doc__, command.EXAMPLES)
        command.add_arguments(parser)
        if getattr(command, "PASSES_ON_ARGUMENTS", False):
            args = argparse.Namespace(passed_on=parser.parse_known_args(argv[1:])[1])
        else:
            args = parser.parse_intermixed_args(argv[1:])
    except SystemExit as stop:  # how argparse ends --help and wrong calls
        return int(stop.code or 0)
    return int(command.run(args))


def _without_command(argv: list[str]) -> NoReturn:
    """Answer --help or --version, or say which commands there are."""
    listing = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    about = "Feed-forward blocks for MLX: declared in YAML, validated, loaded and verified."
    parser = _Parser("blockforge", f"{about}\n\ncommands:\n{listing}", _EXAMPLES)
    parser.usage = "blockforge [--help] [--version] COMMAND ..."
    parser.add_argument("--version", action="version", version=f"blockforge {__version__}")
    parser.parse_known_args(argv[:1])
    if not argv:
        parser.exit(2, parser.format_help())
    parser.error(f"no command {argv[0]!r}; {suggestion(argv[0], COMMANDS)}")


def _settle_stdout() -> None:
    """Drop output that can't be written, or Python reports the failure again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
