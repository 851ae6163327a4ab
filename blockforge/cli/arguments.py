"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from blockforge.config.loading import resolve_spec
from blockforge.errors import shown
from blockforge.spec import Spec


def add_spec_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="a preset name, or a YAML or JSON file")
    parser.add_argument("--key", metavar="K", help="which spec of the file, such as encoder.ffn")
    parser.add_argument("--dim", type=positive, metavar="N", help="input width, if SPEC has none")


def spec_from(args: Namespace) -> Spec:
    return resolve_spec(args.spec, args.key, **({"dim": args.dim} if args.dim else {}))


def add_weights_arguments(parser: ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--weights",
        type=existing_path,
        required=required,
        metavar="W",
        help="a safetensors file, or a checkpoint folder",
    )
    add_naming_arguments(parser)


def add_naming_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--prefix", default="", metavar="P", help="where the block is, such as model.layers.0.mlp"
    )
    parser.add_argument(
        "--layout", metavar="L", help="how tensors are stored, where their names don't settle it"
    )


def existing_path(text: str) -> Path:
    path = Path(text).expanduser()
    if not text or not path.exists():
        raise ArgumentTypeError(f"no file or folder {text!r}")
    return path


def positive(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19 and int(text) > 0):
        raise ArgumentTypeError(f"expected a positive whole number, not {shown(text)}")
    return int(text)
