"""Whether a block computes what upstream computes and, if not, what would make it."""

from collections.abc import Callable
from functools import partial
from math import inf, isfinite
from typing import Any

import numpy as np

from blockforge.backend import dtype_name, mx, nn, parameters_of
from blockforge.errors import BlockforgeError, listed
from blockforge.identify.finding import is_torch_module
from blockforge.nn.block import Block
from blockforge.nn.finite import is_finite
from blockforge.nn.modulation import checked_modulation
from blockforge.nn.requirements import require_block, require_own_layers
from blockforge.plain_mlx.copies import with_parameters
from blockforge.spec import ResidualSpec
from blockforge.verification import notes
from blockforge.verification.branch_factors import find_branch_factors
from blockforge.verification.capture import (
    PRECISIONS,
    Capture,
    Floats,
    Precision,
    as_array,
    as_rows,
)
from blockforge.verification.foreign import (
    equivalent_of,
    other_outputs,
    run_in_float32,
    unused_arguments,
)
from blockforge.verification.modulation_slips import Arrays
from blockforge.verification.report import Match, Report
from blockforge.verification.runner import VariantRunner
from blockforge.verification.search import MOST_TIED, Search


def verify(
    block: Callable[..., Any],
    x: Any,
    expected: Any,
    *,
    shift: Any = None,
    scale: Any = None,
    gate: Any = None,
    exact: Block | None = None,
) -> Report:
    """Compare a block, module or function with upstream's output, and name what differs.

    A block or module runs in float32 and in eval mode, so that the only rounding is the capture's.
    It is left as it was.

    Args:
        block: One of our blocks, or any MLX module, whatever its layers are called. Of a plain
            function, only slips in the modulation or the layer scale are named.
        x: The input that upstream was given, as an MLX, NumPy or PyTorch array.
        expected: Upstream's output for it.
        shift, scale, gate: The modulation that upstream used, in any of those kinds of array. The
            block, module or function is called with the same keywords.
        exact: If the block's `dtype` or `quantization` has rounded its weights, the same block
            with the weights as they are stored. It tells that rounding from a real difference.

    Returns:
        A report that is true on a pass, and that prints the verdict with its cause.

    Raises:
        BlockforgeError: If the input or the output doesn't have the block's shape, or the
            modulation is not what the block takes.

    Example:
        >>> report = bf.verify(ffn, io["input"], io["output"])
        >>> assert report, report
    """
    if not callable(block) or is_torch_module(block):
        raise BlockforgeError(
            f"cannot verify a {type(block).__name__}: it is no MLX module or function"
        )
    # A GPU may round float32 products to TF32.
    with mx.stream(mx.cpu):
        x = as_array(x, "input")
        keywords = {"shift": shift, "scale": scale, "gate": gate}
        given = {name: as_array(a, name) for name, a in keywords.items() if a is not None}
        if not isinstance(block, Block):
            widened = {name: array.astype(mx.float32) for name, array in given.items()}
            return _verify_foreign(block, x, expected, widened)
        spec = block.weights_spec
        if x.ndim == 0 or x.shape[-1] != spec.dim:
            raise BlockforgeError(
                f"the input has shape {x.shape}; its last axis must be {spec.dim}"
            )
        given = checked_modulation(spec.modulation_names, given, x.shape)
        capture = Capture.of(x, expected, (*x.shape[:-1], spec.dim_out or 0))
        capture = capture.with_modulation(given, x.shape)
        report = _in_likeliest_precision(block, capture)
        if exact is None:
            return report
        require_block(exact, "verify against")
        return _with_exact_weights(report, block, exact, capture)


def _verify_foreign(
    function: Callable[..., Any], x: mx.array, expected: Any, given: Arrays
) -> Report:
    result = run_in_float32(function, x, given)
    capture, output = Capture.of(x, expected, result.shape), as_rows(result)
    own = next((one for one in PRECISIONS if one.name == dtype_name(result.dtype)), PRECISIONS[-1])
    if is_coarser := own.tolerance > capture.tolerance:
        capture = capture._replace(precision=own)
    # Whatever the function is, it may have a skip connection.
    has_skip = result.shape == x.shape and capture.is_finite
    by_branch = capture.without(capture.x, is_normed=False) if has_skip else capture
    equivalent, why = None, []
    try:
        if isinstance(function, nn.Module):
            capture = capture.with_modulation(given, x.shape)
            equivalent = equivalent_of(function, given)
    except BlockforgeError as error:
        why = [f"no variants were tried, as no spec expresses this module: {error}"]
    if equivalent:
        report = _report(equivalent.block, capture, output)
        if report.matches and equivalent.layers:
            names = ", ".join(f"{role} is {name}" for role, name in equivalent.layers.items())
            report.notes.append(f"in this module, {names}")
    else:
        if not capture.is_finite:
            why = [notes.NAN_IN_CAPTURE]
        elif not np.isfinite(output).all():
            why.append("its output holds NaN or inf")
        report = _blank_report(capture)
        _verdict_alone(report, by_branch, output, why)
        if report and has_skip and not capture.shows_branch(capture.x, is_normed=False):
            report.passed = False
            report.notes.append(notes.on_lost_branch(capture))
    if _is_unexplained(report):
        _name_modulation_slips(report, by_branch, function, x, given, result)
    if _is_unexplained(report) and has_skip:
        _name_branch_factors(report, by_branch, output, "a layer scale on the branch")
    if is_coarser:
        report.notes.append(f"its own result is {own.name}, so it is judged no closer than that")
    return report


def _is_unexplained(report: Report) -> bool:
    return report.tolerance < report.error < inf and not report.matches


def _name_modulation_slips(
    report: Report,
    capture: Capture,
    function: Callable[..., Any],
    x: mx.array,
    given: Arrays,
    result: mx.array,
) -> None:
    for text, other in other_outputs(function, x, given, result):
        if (error := float(capture.token_errors(as_rows(other)).max())) <= capture.tolerance:
            report.matches.append(Match(text, error))
    if report.matches:
        report.notes = _blank_report(capture).notes
    if unused := unused_arguments(function, x, given, result):
        report.notes.append(f"its result does not depend on the {' or the '.join(unused)}")


def _name_branch_factors(report: Report, capture: Capture, output: Floats, change: str) -> None:
    """`change` is what to call one vector for all tokens."""
    if factors := find_branch_factors(capture, output):
        change = "a gate for each sample" if factors.is_per_sample else change
        report.matches = [Match(change, factors.error)]
        report.notes = [*_blank_report(capture).notes, notes.on_branch_factors(factors)]


def _blank_report(capture: Capture) -> Report:
    report = Report(False, inf, capture.tolerance, capture.precision.name, len(capture.x))
    if capture.was_widened:
        report.notes.append(f"the output was computed in {report.dtype}, and widened later")
    return report


def _verdict_alone(report: Report, capture: Capture, output: Floats, why: list[str]) -> None:
    report.error = float(capture.token_errors(output).max())
    report.passed = report.error <= capture.tolerance
    report.notes += [] if report.passed else why


def _in_likeliest_precision(block: Block, capture: Capture) -> Report:
    """T5 in 16 bits has a float32 output and skip connection, which hide how upstream computed."""
    report = _report(block, capture)
    inner = _narrow_inside(block) if capture.precision.name == "float32" else None
    if inner is None or report.error <= report.tolerance or report.matches:
        return report
    coarse = _report(block, capture._replace(precision=inner))
    if coarse.error > coarse.tolerance and not coarse.matches:
        return report
    coarse.notes.insert(
        0,
        f"the capture is float32, but fits only as {inner.name}, which the block's weights are; "
        "that is right if upstream ran in that dtype too",
    )
    return coarse


def _narrow_inside(block: Block) -> Precision | None:
    """The precision of a block that has 16-bit weights but a float32 output."""
    if not block.weights_spec.has_float32_result:
        return None
    dtypes = {dtype_name(array.dtype) for array in parameters_of(block).values()}
    return next((one for one in PRECISIONS[:-1] if one.name in dtypes), None)


def _with_exact_weights(report: Report, block: Block, exact: Block, capture: Capture) -> Report:
    """The report again, where rounded weights may have hidden a slip or caused the failure."""
    if report and report.dtype != capture.precision.name:  # it passed only at a coarser tolerance
        closer = _in_likeliest_precision(exact, capture)
        return closer if closer.matches else report
    if report.matches or report.error <= report.tolerance:
        return report
    ours, stored = block.weights_spec, exact.weights_spec
    fields = [name for name in ("dtype", "quantization") if getattr(ours, name)]
    if fields := [name for name in fields if getattr(ours, name) != getattr(stored, name)]:
        closer, change = _in_likeliest_precision(exact, capture), f"no {' and no '.join(fields)}"
        found = [Match(f"{change} and {match.change}", match.error) for match in closer.matches]
        if found := [Match(change, closer.error)] if closer else found:
            report.matches = found
            report.notes = [f"the spec's {' and '.join(fields)} rounds the stored weights"]
    return report


def _report(block: Block, capture: Capture, output: Floats | None = None) -> Report:
    """`output` is that of a module which the block stands for."""
    report, weights = _blank_report(capture), parameters_of(block)
    if not capture.is_finite:
        report.notes.append(notes.NAN_IN_CAPTURE)
    elif broken := [name for name, array in weights.items() if not is_finite(array, name)]:
        report.notes.append(f"the block's weights hold NaN or inf: {listed(broken)}")
    else:
        copy = with_parameters(block, {})
        copy.eval()
        ours = as_rows(copy(mx.array(capture.x), **capture.keywords)) if output is None else output
        if isinstance(spec := block.weights_spec, ResidualSpec):
            _judge_by_branch(copy, spec, capture, ours, report, is_own_output=output is None)
        else:
            _judge(copy, capture, ours, report)
    return report


def _judge_by_branch(
    block: Block,
    spec: ResidualSpec,
    capture: Capture,
    output: Floats,
    report: Report,
    is_own_output: bool,
) -> None:
    """With errors relative to what the FFN adds."""
    is_post = spec.placement == "post"
    skip = as_rows(block["norm"](mx.array(capture.x))) if is_post else capture.x
    capture = capture.without(skip, is_normed=is_post)
    _judge(block, capture, output, report)
    if report and not capture.shows_branch(skip, is_normed=is_post):
        # A gate or a layer scale starts at or near 0, where a pass would hide any slip. Without
        # them, it is the spec's own `scale` or the user's input that makes the branch so small.
        report.passed = not (spec.layer_scale or "gate" in spec.modulation_names)
        report.notes = [*_blank_report(capture).notes, notes.on_lost_branch(capture)]
    elif _is_unexplained(report) and is_own_output and not is_post:
        change = "other values in layer_scale.weight" if spec.layer_scale else "layer_scale: true"
        _name_branch_factors(report, capture, output, change)


def _judge(block: Block, capture: Capture, output: Floats, report: Report) -> None:
    try:
        runner = _runner_for(block, capture, output)
    except BlockforgeError as error:
        _verdict_alone(report, capture, output, [str(error)])
    else:
        _search(runner, capture, output, report)
    if isfinite(report.error) and _overflows_float16(block, capture):
        report.passed = False
        report.notes.append(
            "in float16 the block overflows on this input; set out_dtype: float32, or use bfloat16"
        )


def _runner_for(block: Block, capture: Capture, output: Floats) -> VariantRunner:
    """Raises unless the block's spec and weights give its output: a match would be false."""
    if not np.isfinite(output).all():
        raise BlockforgeError("the block's output holds NaN or inf, though its weights do not")
    require_own_layers(block, "try variants of")
    runner, few = VariantRunner(block), capture.sample(output, 8, expecting=output)
    # The median, since rounding may send a token near a tie to other experts.
    if np.median(few.token_errors(runner.run(runner.base, few))) > capture.tolerance:
        raise BlockforgeError("no variants were tried: the block's output is not its spec's")
    return runner


def _search(runner: VariantRunner, capture: Capture, output: Floats, report: Report) -> None:
    fit = capture.fit(output, partial(runner.is_tied, runner.base), MOST_TIED)
    search, is_close = Search(runner, capture, output), fit.error <= capture.tolerance
    findings = search.better() if is_close else search.matches()
    report.error, report.passed = fit.error, is_close and not findings
    report.matches = [Match(str(variant), fit.error) for variant, fit in findings]
    if findings:
        report.notes += notes.on_matches(findings, capture, is_close)
    elif is_close:
        report.notes += notes.on_pass(search.lookalikes(), capture, fit)
    else:
        report.notes += notes.on_failure(runner.spec, search.closest(), capture, output, fit)


def _overflows_float16(block: Block, capture: Capture) -> bool:
    if all(array.dtype != mx.float16 for array in parameters_of(block).values()):
        return False
    x = mx.array(capture.x).astype(mx.float16)
    if block.weights_spec.has_float32_result and not mx.isfinite(x).all():
        return False  # it comes from the layer before, whose result is float32 as well
    return not mx.isfinite(block(x, **capture.keywords)).all()
