"""Compare a block with an input and output captured from upstream, and name what differs."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from blockforge.cli.arguments import (
    add_spec_arguments,
    add_weights_arguments,
    existing_path,
    spec_from,
)
from blockforge.cli.terminal import emit, progress
from blockforge.config.parse import parse_spec
from blockforge.errors import BlockforgeError
from blockforge.spec import Spec

if TYPE_CHECKING:
    from blockforge.checkpoint.plan import Plan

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
        help="a safetensors file with upstream's `input`, `output` and any modulation",
    )


def run(args: Namespace) -> int:
    from blockforge.checkpoint.loading import build_planned
    from blockforge.checkpoint.model import OpenModel
    from blockforge.checkpoint.plan import plan_block
    from blockforge.formats.opening import open_tensors
    from blockforge.verification.capture import read_capture
    from blockforge.verification.verdict import verify

    spec = spec_from(args)
    x, expected, held = read_capture(args.io)
    if missing := [f"`{name}`" for name in spec.modulation_names if name not in held]:
        raise BlockforgeError(
            f"{args.io} must also hold {' and '.join(missing)}, which the spec's modulation lists"
        )
    modulation = {name: held.pop(name) for name in spec.modulation_names}
    if spec.dim is None and x.ndim:
        spec = parse_spec(spec, dim=x.shape[-1])
    spec.require_dim()
    model = OpenModel(open_tensors(args.weights, args.adapter))

    def planned(one: Spec) -> "Plan":
        return plan_block(model, one, args.prefix, args.layout)

    plan = planned(spec)
    unrounded = spec.replace(dtype="float32" if _is_rounded(plan) else None, quantization=None)
    judged = spec if spec.dtype else spec.replace(dtype=unrounded.dtype)
    block, *exact = (build_planned(planned(one)) for one in dict.fromkeys([judged, unrounded]))
    with progress("verifying"):
        report = verify(block, x, expected, **modulation, exact=exact[0] if exact else None)
        if judged != spec and (report or report.matches):
            report.notes.append("the weights were decoded to float32, as with dtype: float32")
        elif judged != spec:  # upstream may have rounded them, as a block does by default
            rounded = verify(build_planned(plan), x, expected, **modulation, exact=None)
            report = rounded if rounded or rounded.matches else report
    if held and spec.norm_names and not report:
        names = " and ".join(f"`{name}`" for name in held)
        report.notes.append(f"the capture holds {names}, which the spec's modulation does not list")
    verdict, *lines = str(report).split("\n")
    emit(verdict, "good" if report else "error")
    for line in lines:
        emit(line, "bold" if line.startswith("matches") else None)
    return 0 if report else 1


def _is_rounded(plan: "Plan") -> bool:
    """Whether any tensor is decoded or adapted, and by default then rounded to 16 bits."""
    from blockforge.backend import mx

    checkpoint = plan.model.checkpoint
    # Only a computed tensor comes in the dtype that is asked for.
    return any(
        checkpoint.entry(name).dtype in ("float16", "bfloat16")
        and checkpoint.tensor(name, "float32").dtype == mx.float32
        for stored in plan.tensors.values()
        for name in stored.names
    )
