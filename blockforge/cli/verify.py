"""Compare a block with an input and output captured from upstream, and name what differs."""

from argparse import ArgumentParser, Namespace

from blockforge.cli.arguments import (
    add_spec_arguments,
    add_weights_arguments,
    existing_path,
    spec_from,
)
from blockforge.cli.terminal import emit, progress
from blockforge.config.parse import parse_spec
from blockforge.spec import Spec

EXAMPLES = """\
blockforge verify model.yaml --weights ckpt/ --prefix model.layers.3.mlp --io io.safetensors
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_spec_arguments(parser)
    add_weights_arguments(parser, required=True)
    parser.add_argument(
        "--io",
        type=existing_path,
        required=True,
        metavar="IO",
        help="a safetensors file with upstream's tensors `input` and `output`",
    )


def run(args: Namespace) -> int:
    from blockforge.backend import dtype_name
    from blockforge.checkpoint.capture import read_capture
    from blockforge.checkpoint.loading import load_weights
    from blockforge.checkpoint.verification import Match, Report, verify
    from blockforge.factory import build

    spec = spec_from(args)
    x, expected = read_capture(args.io)
    if spec.dim is None and x.ndim:
        spec = parse_spec(spec, dim=x.shape[-1])

    def verified(spec: Spec) -> Report:
        block = load_weights(build(spec), args.weights, args.prefix, layout=args.layout)
        with progress("verifying"):
            return verify(block, x, expected)

    report = verified(spec)
    # The spec may round the weights on their way in, and only the checkpoint can undo that.
    narrowing = [field for field in ("dtype", "quantization") if getattr(spec, field)]
    unrounded = spec.replace(**dict.fromkeys(narrowing))
    if narrowing and report and report.dtype != dtype_name(expected.dtype):
        # It passed at a coarser tolerance than the capture's, which the exact weights may allow.
        exact = verified(unrounded)
        report = exact if exact.matches else report
    elif narrowing and not report and not report.matches and report.error > report.tolerance:
        exact = verified(unrounded)
        change = f"no {' and no '.join(narrowing)}"
        found = [Match(f"{change} and {match.change}", match.error) for match in exact.matches]
        if found := [Match(change, exact.error)] if exact else found:
            report.matches = found
            report.notes = [f"the spec's {' and '.join(narrowing)} rounds the stored weights"]
    verdict, *lines = str(report).split("\n")
    emit(verdict, "good" if report else "error")
    for line in lines:
        emit(line, "bold" if line.startswith("matches") else None)
    return 0 if report else 1
