"""Build a block, run it once in eval mode, and print the shapes, the time and the peak memory."""

import os
import sys
import time
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from blockforge.cli.arguments import (
    add_spec_arguments,
    add_weights_arguments,
    existing_path,
    positive,
    spec_from,
)
from blockforge.cli.memory import free_memory, peak_memory
from blockforge.cli.npy import Array, check_output, is_stdout, read_array, read_input, write_output
from blockforge.cli.terminal import progress, readable_bytes, readable_count, table
from blockforge.errors import BlockforgeError, UsageError
from blockforge.spec import Spec
from blockforge.spec.modulation import MODULATIONS, missing_axes

if TYPE_CHECKING:
    from blockforge.checkpoint.plan import Plan

EXAMPLES = """\
blockforge run t5-small
blockforge run model.yaml --weights ckpt/ --prefix layers.0.mlp --input x.npy --output y.npy
blockforge run modulated.yaml --input x.npy --shift shift.npy --scale scale.npy --gate gate.npy"""

_DEFAULT_TOKENS = 16
_WARM_UP_TOKENS = 64
_LIBRARY_BYTES = 256 * 2**20  # what MLX, the kernels and their compiler take beside the arrays
_COPIES_OF_TOKENS = 3  # how many float32 copies of the input and output are held at once


def add_arguments(parser: ArgumentParser) -> None:
    add_spec_arguments(parser)
    add_weights_arguments(parser, required=False)
    add = parser.add_argument
    add("--input", type=existing_path, metavar="X", help="a .npy file whose last axis is dim")
    for name in MODULATIONS:
        text = f"a .npy file with a modulated block's {name} (default: seeded)"
        add(f"--{name}", type=existing_path, metavar="M", help=text)
    add("--output", type=_output_path, metavar="Y", help="write the result to this .npy file")
    add("--tokens", type=positive, metavar="N", help="rows of the seeded input (default: 16)")
    add("--seed", type=_seed, default=0, metavar="N", help="for fresh weights and seeded arrays")
    add(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="cast the weights and the input"
    )


def run(args: Namespace) -> int:
    if args.weights is None and (args.prefix or args.layout or args.adapter):
        raise UsageError("--prefix, --layout and --adapter need --weights")
    if args.input and args.tokens:
        raise UsageError("--tokens sizes the seeded input, so it can't go with --input")
    files = {name: path for name in MODULATIONS if (path := getattr(args, name))}
    if args.output:
        check_output(args.output, filter(None, [args.input, *files.values()]))
    spec = spec_from(args)
    if unlisted := [name for name in files if name not in spec.modulation_names]:
        raise UsageError(f"--{unlisted[0]} needs a spec whose `modulation` lists {unlisted[0]}")
    spec = spec.replace(dtype=args.dtype) if args.dtype else spec
    dim = spec.require_dim()
    given = read_input(args.input, dim) if args.input else None
    shape = (1, args.tokens or _DEFAULT_TOKENS, dim) if given is None else given.shape
    modulation = _modulation(spec, files, shape, args)
    plan = None if args.weights is None else _plan(spec, args)
    _require_memory(_as_loaded(plan) if plan else spec, prod(shape[:-1]), plan is None, modulation)
    try:
        return _run(spec, plan, given, shape, modulation, args)
    except RuntimeError as error:
        if "alloc" not in str(error):
            raise
        raise BlockforgeError(f"the block does not fit in memory: {error}") from None


def _modulation(
    spec: Spec, files: dict[str, Path], shape: tuple[int, ...], args: Namespace
) -> dict[str, Array]:
    """Each array that the spec lists, with x's axes: from its file, or else one seeded vector."""
    seeded = [name for name in spec.modulation_names if name not in files]
    if seeded and args.input:
        options = ", ".join(f"--{name}" for name in seeded)
        warnings.warn(f"the modulation is random where no file gives it: {options}", stacklevel=1)
    found = {}
    for name in spec.modulation_names:
        random = np.random.default_rng([args.seed, 1 + MODULATIONS.index(name)])
        array = read_array(files[name]) if name in files else random.standard_normal(shape[-1])
        found[name] = np.expand_dims(array, missing_axes(f"--{name}", array.shape, shape))
    return found


def _run(
    spec: Spec,
    plan: "Plan | None",
    given: Array | None,
    shape: tuple[int, ...],
    modulation: dict[str, Array],
    args: Namespace,
) -> int:
    from blockforge.backend import dtype_name, mx

    block = _ready_block(spec, plan, args.seed)
    if given is None:
        given = np.random.default_rng(args.seed).standard_normal(shape, np.float32)
    values: Any = np.array(given, np.float16 if given.dtype.char == "e" else np.float32, order="C")
    x = mx.array(values)
    # An input file keeps its dtype unless --dtype is given. The seeded input gets the spec's.
    if dtype := args.dtype or (args.input is None and spec.dtype):
        x = x.astype(getattr(mx, dtype))
    keywords = {name: mx.array(np.array(a, np.float32)) for name, a in modulation.items()}
    with progress("running"):
        # A first call, so that compiling is not timed.
        ones = {name: mx.ones(shape[-1]) for name in keywords}
        mx.eval(x, keywords, block(x.reshape(-1, shape[-1])[:_WARM_UP_TOKENS], **ones))
        start = time.perf_counter()
        y = block(x, **keywords)
        mx.eval(y)
        seconds = time.perf_counter() - start
    if not mx.isfinite(y).all():
        warnings.warn("the output has NaN or infinite values", stacklevel=1)
    if args.output:
        write_output(args.output, np.array(y.astype(mx.float32) if y.dtype == mx.bfloat16 else y))
    seeded = f"seed {args.seed}"
    rows = [
        ("block", f"{spec.type}, {readable_count(spec.num_parameters)} parameters"),
        ("weights", args.weights or f"random, {seeded}"),
        ("input", f"{x.shape} {dtype_name(x.dtype)}, {args.input or seeded}"),
        *((name, f"{a.shape}, {getattr(args, name) or seeded}") for name, a in keywords.items()),
        ("output", f"{y.shape} {dtype_name(y.dtype)}" + f", {args.output}" * bool(args.output)),
        ("time", f"{seconds * 1000:,.1f} ms on {mx.default_device().type.name}"),
        ("peak memory", readable_bytes(max(peak_memory(), mx.get_peak_memory()))),
    ]
    with redirect_stdout(sys.stderr if args.output and is_stdout(args.output) else sys.stdout):
        table(rows, "<<")
    return 0


def _ready_block(spec: Spec, plan: "Plan | None", seed: int) -> Any:
    from blockforge.backend import mx, parameters_of
    from blockforge.factory import build

    if plan:
        from blockforge.checkpoint.loading import build_planned

        return build_planned(plan)
    mx.random.seed(seed)
    block = build(spec)
    block.eval()
    with progress("drawing weights"):
        for array in parameters_of(block).values():  # one at a time, to bound the temporaries
            mx.eval(array)
            mx.clear_cache()
    return block


def _plan(spec: Spec, args: Namespace) -> "Plan":
    from blockforge.checkpoint.model import OpenModel
    from blockforge.checkpoint.plan import plan_block
    from blockforge.formats.opening import open_tensors

    model = OpenModel(open_tensors(args.weights, args.adapter))
    return plan_block(model, spec, args.prefix, args.layout)


def _as_loaded(plan: "Plan") -> Spec:
    """The plan's spec with the dtype that its checkpoint will give it."""
    dtypes = {dtype for layer in plan.layers.values() for dtype in layer.dtypes.values()}
    return plan.spec.replace(dtype=min(dtypes & {"bfloat16", "float16"}, default="float32"))


def _require_memory(spec: Spec, tokens: int, is_drawn: bool, modulation: dict[str, Array]) -> None:
    """Refuse a run that the system would kill for lack of memory."""
    weights = spec.num_bytes
    # One tensor at a time is held twice: as it is drawn in float32, or as it is read.
    largest = max(4 * prod(p.stack) * p.inputs * p.outputs for p in spec.projections().values())
    working = largest if is_drawn else min(largest, weights) // 2
    uses = max(projection.uses for projection in spec.projections().values())
    rows = 4 * _COPIES_OF_TOKENS * tokens * uses * (spec.require_dim() + (spec.dim_out or 0))
    rows += 4 * sum(array.size for array in modulation.values())
    needed, (free, where) = weights + max(working, rows) + _LIBRARY_BYTES, free_memory()
    if needed > free:
        raise BlockforgeError(
            f"the block does not fit in memory: its weights take {readable_bytes(weights)} and "
            f"the run needs about {readable_bytes(needed)}, but {readable_bytes(free)} is free "
            f"{where}. `blockforge show` gives its shapes and costs without building it"
        )


def _output_path(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path


def _seed(text: str) -> int:
    return 0 if text == "0" else positive(text)
