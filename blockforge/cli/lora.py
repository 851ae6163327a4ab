"""Run mlx_lm.lora, with the model on the CPU kernels. It takes mlx_lm.lora's own options."""

import sys
from argparse import ArgumentParser, Namespace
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
    load = lora.load

    def load_patched(*arguments: Any, **options: Any) -> Any:
        model, *others = load(*arguments, **options)
        if reason := why_kernels_are_off():
            note(f"the model stays as it is, because {reason}")
        else:
            note(str(patch(model, linears=True)))
            mx.disable_compile()  # the trainer compiles its step, which would shut the kernels out
        return model, *others

    # mlx_lm.lora loads the model itself, and has no hook to change it.
    with (
        mock.patch.object(lora, "load", load_patched),
        mock.patch.object(sys, "argv", ["blockforge lora", *args.passed_on]),
    ):
        try:
            lora.main()
        except ValueError as error:  # how it refuses its options and data
            raise BlockforgeError(f"mlx_lm.lora: {error}") from None
        finally:
            mx.enable_compile()
    return 0
