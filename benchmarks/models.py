"""Beside mlx-lm: a mixture of experts, and a whole model before and after `patch`."""

from functools import lru_cache

import numpy as np

import blockforge as bf
from benchmarks.contenders import TOLERANCES, mlx_dtype, random_values
from benchmarks.harness import Row, seconds_per_call, side_by_side, spread

# The experts of Qwen3-30B-A3B, with a quarter of their number.
MOE = {
    "type": "moe",
    "dim": 2048,
    "num_experts": 32,
    "top_k": 8,
    "expert": {"type": "gated", "activation": "silu", "inner_dim": 768},
    "score": "softmax",
    "renormalize": True,
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@lru_cache(1)
def _moe(library, dtype):
    import mlx.core as mx
    import mlx.nn as nn

    mx.random.seed(0)
    block = bf.build(MOE, dtype=mlx_dtype(dtype), quantization={} if dtype == "4-bit" else None)
    mx.eval(block.state)
    if library == "blockforge":
        return block
    from mlx_lm.models.switch_layers import SwitchGLU

    experts = SwitchGLU(MOE["dim"], MOE["expert"]["inner_dim"], MOE["num_experts"])
    if dtype == "4-bit":
        nn.quantize(experts)
    experts.update(block.experts.parameters())

    def call(x):
        scores = mx.softmax(x.astype(mx.float32) @ block.router.weight.T, axis=-1)
        chosen = mx.argpartition(-scores, MOE["top_k"], axis=-1)[..., : MOE["top_k"]]
        weights = mx.take_along_axis(scores, chosen, axis=-1)
        weights = (weights / weights.sum(axis=-1, keepdims=True)).astype(x.dtype)
        return (experts(x, chosen) * weights[..., None]).sum(axis=-2)

    return call


def _moe_seconds(library, case):
    import mlx.core as mx

    dtype, tokens = case
    block = _moe(library, dtype)
    x = mx.array(random_values((tokens, MOE["dim"]), 99), mlx_dtype(dtype))
    seconds, y = seconds_per_call(lambda: np.asarray(block(x)))
    return seconds, y.astype(np.float32)


def experts(_most_products):
    ratios = {1: [], 512: []}
    for dtype in ("float32", "4-bit"):  # SwitchGLU can't run 16-bit floats on a CPU
        for tokens, found in ratios.items():
            libraries = ["blockforge", "mlx-lm"]
            seconds = side_by_side(libraries, _moe_seconds, (dtype, tokens), TOLERANCES[dtype])
            found.append(seconds["mlx-lm"] / seconds["blockforge"])
    for tokens, what, target in [(512, "512 tokens", 30), (1, "one token", 5)]:
        found, what = ratios[tokens], f"mixture of experts, {what}"
        yield Row(what, "mlx-lm's `SwitchGLU`", f"{target}x", spread(found), min(found) >= target)


def _generation_seconds(library, _case):
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.generate import generate_step

    model, tokenizer = load(MODEL)
    if library == "blockforge":
        bf.patch(model)
    text = "A feed-forward block widens each token, applies a function and narrows it again. " * 9
    prompt = mx.array(tokenizer.encode(text)[:64])

    def generate():
        return np.array([token for token, _ in generate_step(prompt, model, max_tokens=16)])

    generate()
    return seconds_per_call(generate)


def generation(_most_products):
    seconds = side_by_side(["blockforge", "mlx-lm"], _generation_seconds, "SmolLM2", tolerance=0)
    ratio = seconds["mlx-lm"] / seconds["blockforge"]
    what = "SmolLM2 after `patch`, 64 + 16 tokens"
    yield Row(what, "before `patch`", "2x, same tokens", f"{ratio:.2f}x, same tokens", ratio >= 2)
