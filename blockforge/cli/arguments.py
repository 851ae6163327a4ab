"""Arguments that several commands share."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from blockforge.config.loading import resolve_spec
from blockforge.errors import shown
from blockforge.spec import Spec


def add_spec_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "spec", metavar="SPEC", help="a preset, a YAML or JSON file, or 'type: gated, ...'"
    )
    parser.add_argument("--key", metavar="K", help="which spec of the file, such as encoder.ffn")
    parser.add_argument(
        "--dim", type=positive, metavar="N", help="the input width, in place of SPEC's"
    )


def overrides_from(args: Namespace) -> dict[str, int]:
    return {"dim": args.dim} if args.dim else {}


def spec_from(args: Namespace) -> Spec:
    return resolve_spec(args.spec, args.key, **overrides_from(args))


def add_weights_arguments(parser: ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--weights",
        required=required,
        metavar="W",
        help="a safetensors or GGUF file, a checkpoint folder or a Hub id",
    )
    add_naming_arguments(parser)


def add_naming_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--prefix",
        type=lambda text: text.rstrip("."),
        default="",
        metavar="P",
        help="where the block is, such as model.layers.0.mlp",
    )
    parser.add_argument(
        "--layout", metavar="L", help="how tensors are stored, where their names don't settle it"
    )
    add_adapter_argument(parser, into="the weights")


def add_adapter_argument(parser: ArgumentParser, into: str) -> None:
    parser.add_argument(
        "--adapter", metavar="A", help=f"a PEFT, mlx-lm or diffusers LoRA to merge into {into}"
    )


def existing_path(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if not text or not os.path.exists(path):
        raise ArgumentTypeError(f"no file or folder {text!r}")
    return path


def positive(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19 and int(text) > 0):
        raise ArgumentTypeError(f"expected a positive whole number, not {shown(text)}")
    return int(text)
