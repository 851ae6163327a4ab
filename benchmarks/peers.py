"""LLaMA-sized blocks whose weights come from memory, beside the fastest peer for each dtype."""

import sys
from importlib.util import find_spec
from statistics import geometric_mean

from benchmarks import contenders, llama_cpp_peer
from benchmarks.contenders import BLOCKS_IN_TURN, TOLERANCES, Case
from benchmarks.harness import Row, in_process_of, side_by_side, spread

PRESETS = ["llama-3.2-1b", "llama-3.2-3b"]
TOKENS = [1, 4, 16, 128, 512]
# Our weights, llama.cpp's nearest type, and the target.
QUANTIZED = [
    ("4 bits", "Q4_0", 1),
    ("8 bits", "Q8_0", 1.5),
    ("mxfp4", "MXFP4", 0.8),
    ("nvfp4", "MXFP4", 0.8),
    ("mxfp8", "Q8_0", 0.8),
]


def _cases(dtype, presets=PRESETS):
    return [Case(preset, dtype, n, blocks=BLOCKS_IN_TURN) for preset in presets for n in TOKENS]


def _row(what, beside, target, ratios):
    by_tokens = (
        f"{n}: {geometric_mean(r for case, r in ratios.items() if case.tokens == n):.2f}x"
        for n in TOKENS
    )
    measured = f"{spread(list(ratios.values()))}; by tokens, {', '.join(by_tokens)}"
    return Row(what, beside, f"{target}x", measured, geometric_mean(ratios.values()) >= target)


def floats(_most_products):
    for dtype, target in {"float32": 1.2, "bfloat16": 1.4, "float16": 1}.items():
        ratios = {}
        for case in _cases(dtype):
            libraries = ["blockforge", "PyTorch"]
            seconds = side_by_side(libraries, contenders.forward_seconds, case, TOLERANCES[dtype])
            ratios[case] = seconds["PyTorch"] / seconds["blockforge"]
        yield _row(dtype, "PyTorch", target, ratios)


def quantized(_most_products):
    if find_spec("llama_cpp") is None:
        print("llama-cpp-python is not installed; see docs/performance.md", file=sys.stderr)
        return
    for dtype, kind, target in QUANTIZED:
        ratios = {}
        for case in _cases(dtype):
            ours, _ = in_process_of("blockforge", contenders.forward_seconds, case)
            theirs = in_process_of(
                "llama.cpp", llama_cpp_peer.forward_seconds, case.spec, kind, case.tokens
            )
            print(case, f"blockforge {ours:.3g} llama.cpp {theirs:.3g}", file=sys.stderr)
            ratios[case] = theirs / ours
        yield _row(dtype, f"llama.cpp's {kind}", target, ratios)


def training(_most_products):
    """Forward and backward, in PyTorch and with mlx-lm's LoRA of rank 8 on each projection."""
    for dtype in ("float32", "bfloat16"):
        beside_torch, of_lora = {}, {}
        for case in _cases(dtype, PRESETS[:1]):
            case = case._replace(blocks=1)  # its gradients alone overflow the caches
            # PyTorch's bfloat16 gradients take minutes on a CPU without instructions for them.
            libraries = ["blockforge", *(["PyTorch"] if dtype == "float32" else [])]
            seconds = side_by_side(libraries, contenders.gradient_seconds, case, TOLERANCES[dtype])
            with_lora = case._replace(lora=True)
            lora, _ = in_process_of("blockforge", contenders.gradient_seconds, with_lora)
            print(with_lora, f"blockforge {lora:.3g}", file=sys.stderr)
            of_lora[case] = seconds["blockforge"] / lora
            if "PyTorch" in seconds:
                beside_torch[case] = seconds["PyTorch"] / seconds["blockforge"]
        if beside_torch:
            yield _row(f"a training step, {dtype}", "PyTorch", 1, beside_torch)
        yield _row(f"a LoRA step, {dtype}", "our step with all weights trained", 1, of_lora)
