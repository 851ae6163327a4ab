"""The advice that goes with a verdict."""

import re
from collections.abc import Iterator

import numpy as np

from blockforge.spec import MoESpec, Spec
from blockforge.verification.branch_factors import BranchFactors
from blockforge.verification.capture import PRECISIONS, Capture, CaptureFit, Floats
from blockforge.verification.modulation_slips import PLAIN_SCALE
from blockforge.verification.report import rounded
from blockforge.verification.search import Finding
from blockforge.verification.variants import SWAPPED, Variant

NAN_IN_CAPTURE = "the capture holds NaN or inf; capture again in float32"


def on_matches(findings: list[Finding], capture: Capture, is_close: bool) -> Iterator[str]:
    if is_close:
        yield "the error is small, but it is not rounding: that change removes most of it"
    if any(order == SWAPPED for variant, _ in findings for _, order in variant.orders):
        yield "if gate and up come from one fused tensor, its halves are reversed"
    if any(variant.orders for variant, _ in findings):
        yield "the layouts phi3 (gate first), up-first and interleaved read a fused tensor"
    if any(PLAIN_SCALE in variant.modulation_slips for variant, _ in findings):
        yield "the block adds 1 to its scale, and upstream's has it already: pass scale - 1"
    if len(findings) > 1:
        yield _cannot_tell(capture, "these changes apart")


def on_pass(lookalikes: list[Variant], capture: Capture, fit: CaptureFit) -> Iterator[str]:
    if fit.tied_tokens:
        yield (
            f"{fit.tied_tokens} of the tokens were left out: their best experts are so near a tie "
            f"that {capture.precision.name} may choose others"
        )
    if not capture.y.any() or not capture.x.any():
        yield "the capture is all zeros, which proves little; use a random input"
    if lookalikes:
        # One other eps stands for all of them.
        names = {re.sub(r"(\w+\.eps): \S+", r"another \1", str(one)): 0 for one in lookalikes}
        yield _cannot_tell(capture, f"this block from one with {', or '.join(names)}")


def on_lost_branch(capture: Capture) -> str:
    advice = "" if capture.precision.name == "float32" else "in float32, and "
    return (
        "the capture proves nothing about the FFN: what it adds is lost in the rounding of the "
        f"skip connection; capture {advice}with a smaller input, or a larger gate or layer scale"
    )


def on_branch_factors(factors: BranchFactors) -> str:
    cause = (
        ", for each sample: a gate is missing or differs"
        if factors.is_per_sample
        else ": a layer scale, a gate or the weight of a norm after the FFN is missing or differs"
    )
    size = rounded(factors.typical)
    return f"upstream's branch is this one's times a factor for each channel, about {size}{cause}"


def _cannot_tell(capture: Capture, what: str) -> str:
    if capture.precision.name == "float32":
        return f"this input cannot tell {what}; try a smaller or a larger one"
    return f"a {capture.precision.name} capture is too coarse to tell {what}; capture in float32"


def on_failure(
    spec: Spec, closest: Finding | None, capture: Capture, output: Floats, fit: CaptureFit
) -> Iterator[str]:
    tokens, difference = len(output), output - capture.y
    yield "no near variant matches" + (
        f"; the closest is {closest.variant} (error {rounded(closest.fit.error)})"
        if closest
        else ""
    )
    spread = capture.token_errors(output - difference.mean(axis=0)).max()
    if (
        tokens > 1
        and spread <= min(capture.tolerance, fit.error / 3)
        and np.ptp(capture.x, 0).any()
    ):
        yield "every token is off by the same vector: the last bias is missing or differs"
    elif isinstance(spec.ffn_spec, MoESpec) and fit.wrong_tokens < tokens:
        yield (
            f"{tokens - fit.wrong_tokens} of {tokens} tokens match, so the others probably go to "
            "other experts upstream: check selection_bias, its values, and groups"
            + ("" if capture.precision.name == "float32" else ", with a capture in float32")
        )
    elif spec.quantization:
        yield "the block is quantized; against float weights, verify it before quantizing"
    elif fit.error <= PRECISIONS[0].tolerance:
        yield (
            "an error this small may be rounding: of a model that is partly in 16 bits, or of "
            "TF32 on a GPU; load both sides in float32 and capture on the CPU"
        )
    elif not closest:
        yield "check the prefix and the layer's number, and that upstream ran in eval mode"
