"""Plain and gated blocks: forward, gradients, tiny sizes and memory."""

from statistics import geometric_mean

from benchmarks import contenders
from benchmarks.contenders import TOLERANCES, Case
from benchmarks.harness import Row, in_process_of, side_by_side, spread

PRESETS = ["t5-small", "ernie-3.0-base", "flan-t5-base", "llama-3.2-1b", "llama-2-7b"]
TOKENS = [1, 4, 16, 128, 2048]
FLOATS = ["float32", "bfloat16", "float16"]


def _compare(others, function, case):
    return side_by_side(["blockforge", *others], function, case, TOLERANCES[case.dtype])


def _cases(dtypes, tokens, most_products):
    grid = (Case(preset, dtype, n) for preset in PRESETS for dtype in dtypes for n in tokens)
    return [case for case in grid if case.tokens * case.spec.num_parameters <= most_products]


def forward(most_products):
    ratios = {}
    for case in _cases([*FLOATS, "4 bits in float16"], TOKENS, most_products):
        # mlx-lm's block is LLaMA's.
        others = ["mlx-arsenal", *(["mlx-lm"] if case.spec.activation == "silu" else [])]
        seconds = _compare(others, contenders.forward_seconds, case)
        ratios[case] = min(seconds[name] for name in others) / seconds["blockforge"]
    floats = [ratio for case, ratio in ratios.items() if case.dtype in FLOATS]
    for what, found in {"forward": list(ratios.values()), "forward, float types": floats}.items():
        met = geometric_mean(found) >= 30 and min(found) >= 8
        what, beside = f"{what}, {len(found)} cases", "the faster of mlx-arsenal and mlx-lm"
        yield Row(what, beside, "30x; none under 8x", spread(found), met)


def pytorch(most_products):
    ratios, at_limit = {}, {}
    for case in _cases(FLOATS, TOKENS, 30 * most_products):
        seconds = _compare(["PyTorch"], contenders.forward_seconds, case)
        ratios[case] = seconds["PyTorch"] / seconds["blockforge"]
        if case.tokens == 1:
            size = case.spec.replace(dtype=case.dtype).num_bytes
            reading = in_process_of("PyTorch", contenders.reading_seconds, size)
            if reading > seconds["PyTorch"] / 2:  # twice PyTorch's speed would outrun the memory
                at_limit[case] = reading / seconds["blockforge"]
    for what, target, chosen in [
        ("forward, float types", 1, list(ratios.values())),
        ("forward, float32", 1.2, [r for case, r in ratios.items() if case.dtype == "float32"]),
    ]:
        met = geometric_mean(chosen) > target
        yield Row(f"{what}, {len(chosen)} cases", "PyTorch", f"{target}x", spread(chosen), met)
    single = {case: ratio for case, ratio in ratios.items() if case.tokens == 1}
    good = sum(ratio >= 2 or at_limit.get(case, 0) >= 0.8 for case, ratio in single.items())
    yield Row(
        f"one token, {len(single)} cases",
        "PyTorch",
        "2x, or 80% of the bandwidth where that forbids it",
        f"{spread(list(single.values()))}; {good} of {len(single)} meet it",
        good == len(single),
    )


def gradients(most_products):
    ratios = []
    for case in _cases(FLOATS[:2], [128, 512], 0.7 * most_products):
        seconds = _compare(["mlx-arsenal"], contenders.gradient_seconds, case)
        ratios.append(seconds["mlx-arsenal"] / seconds["blockforge"])
    what = f"forward and backward, {len(ratios)} cases"
    yield Row(what, "mlx-arsenal", "10x", spread(ratios), min(ratios) >= 10)


def frozen_gradients(most_products):
    """What a block costs below a LoRA layer: the gradient of its input alone."""
    for dtype, weights in {"float32": "frozen", "4 bits in float16": "4-bit"}.items():
        cases = [c._replace(frozen=True) for c in _cases([dtype], [128, 512], 0.7 * most_products)]
        times = [_compare(["mlx-arsenal"], contenders.gradient_seconds, case) for case in cases]
        ratios = [seconds["mlx-arsenal"] / seconds["blockforge"] for seconds in times]
        what = f"the input's gradient, {weights} weights, {len(ratios)} cases"
        yield Row(what, "mlx-arsenal", "10x", spread(ratios), min(ratios) >= 10)


def tiny(_most_products):
    shrunk = [Case(p, "float32", n, dim) for p in PRESETS[::3] for dim in (16, 64) for n in (1, 8)]
    in_compile = [*shrunk, Case("flan-t5-small", "float32", 4)]
    for what, cases in {
        "tiny blocks": shrunk,
        "inside `mx.compile`": [case._replace(compiled=True) for case in in_compile],
    }.items():
        times = [_compare(["mlx-arsenal"], contenders.forward_seconds, case) for case in cases]
        pairs = [(seconds["blockforge"], seconds["mlx-arsenal"]) for seconds in times]
        ours, theirs = max(pairs, key=lambda p: min(p[0] - p[1] - 15e-6, p[0] - 1.1 * p[1]))
        yield Row(
            f"{what}, {len(cases)} cases",
            "mlx-arsenal",
            "at most 10% or 15 µs slower",
            f"worst: {ours * 1e6:.0f} µs beside {theirs * 1e6:.0f} µs",
            ours <= max(1.1 * theirs, theirs + 15e-6),
        )


def memory(_most_products):
    # Each hidden tensor is 105 MB: just past where the target starts, which is its hardest point.
    cases = [Case("t5-small", "float32", 12_800), Case("flan-t5-small", "float32", 25_600)]
    for what, function, target in [
        ("inference", contenders.working_bytes, 0.25),
        ("with gradients", contenders.gradient_working_bytes, 0.5),
    ]:
        peaks = [_compare(["mlx-arsenal"], function, case) for case in cases]
        ratios = [peak["blockforge"] / peak["mlx-arsenal"] for peak in peaks]
        measured = " and ".join(f"{ratio:.2f}x" for ratio in ratios)
        yield Row(
            f"peak memory, {what}", "mlx-arsenal", f"{target}x", measured, max(ratios) <= target
        )


def llama_memory(_most_products):
    """With gradients, on 4,096 tokens. MLX takes some minutes for each case."""
    whole = Case("llama-3.2-1b", "bfloat16", 4096)
    for case in (whole._replace(dtype="float32"), whole, whole._replace(lora=True)):
        peaks = _compare(["mlx-lm"], contenders.gradient_working_bytes, case)
        ours, theirs = peaks["blockforge"] / 2**20, peaks["mlx-lm"] / 2**20
        measured = f"{ours / theirs:.2f}x ({ours:.0f} MiB beside {theirs:.0f})"
        yield Row(
            f"peak memory with gradients, {case}", "mlx-lm", "0.25x", measured, ours <= theirs / 4
        )
