"""Run mlx_lm.lora, with the model on the CPU kernels. `mlx_lm.lora --help` lists the options."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from blockforge.cli.terminal import note
from blockforge.errors import BlockforgeError, UsageError

EXAMPLES = """\
blockforge lora --model HuggingFaceTB/SmolLM2-135M-Instruct --train --data data/
blockforge lora --config lora.yaml"""
PASSES_ON_ARGUMENTS = True


def add_arguments(parser: ArgumentParser) -> None:
    """It has none of its own."""


def run(args: Namespace) -> int:
    from blockforge.backend import mx
    from blockforge.cpu.choice import why_kernels_are_off
    from blockforge.patching.swapping import patch

    try:
        from mlx_lm import lora
    except ImportError:
        raise UsageError("this command needs mlx-lm: pip install mlx-lm") from None
    load, load_dataset = lora.load, lora.load_dataset

    def load_patched(*arguments: Any, **options: Any) -> Any:
        with _attempt("load the model"):
            model, *others = load(*arguments, **options)
        if reason := why_kernels_are_off():
            note(f"the model stays as it is, because {reason}")
        else:
            note(str(patch(model, linears=True)))
            mx.disable_compile()  # the trainer compiles its step, which would shut the kernels out
        return model, *others

    def load_data(options: Any, tokenizer: Any) -> Any:
        if getattr(options, "hf_dataset", None):
            task = "load its hf_dataset"
        elif Path(options.data).exists():
            task = f"read the data in {options.data!r}"
        else:
            task = f"fetch {options.data!r}, which is no folder here"
        with _attempt(task):
            return load_dataset(options, tokenizer)

    # mlx_lm.lora loads the model itself, and has no hook to change it.
    steps = {"load": load_patched, "load_dataset": load_data, "run": _attempt("run")(lora.run)}
    with (
        mock.patch.multiple(lora, **steps),
        mock.patch.object(sys, "argv", ["blockforge lora", *args.passed_on]),
        _attempt("read its --config file"),  # the only step outside `lora.run`
    ):
        try:
            lora.main()
        except SystemExit as stop:  # how argparse ends a wrong call
            return int(stop.code or 0)
        finally:
            mx.enable_compile()
    return 0


@contextmanager
def _attempt(task: str) -> Iterator[None]:
    """Say which step failed. mlx_lm.lora checks little, so bad input can raise anything."""
    try:
        yield
    except (BlockforgeError, OSError, MemoryError):
        raise
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise BlockforgeError(f"mlx_lm.lora could not {task}: {cause}") from None
