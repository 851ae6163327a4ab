"""Beside mlx-lm: a mixture of experts, and a whole model before and after `patch`."""

import json
import tempfile
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

import blockforge as bf
from benchmarks.contenders import TOLERANCES, mlx_dtype, random_values
from benchmarks.harness import Row, command_seconds, seconds_per_call, side_by_side, spread
from benchmarks.startup import PROGRAMS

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
TEXT = "A feed-forward block widens each token, applies a function and narrows it again. " * 12
PROMPT, GENERATED = 128, 32


@lru_cache(1)
def _moe(library, dtype):
    import mlx.core as mx
    import mlx.nn as nn

    mx.random.seed(0)
    block = bf.build(
        MOE, dtype=mlx_dtype(dtype), quantization={} if dtype == "4 bits in float16" else None
    )
    mx.eval(block.state)
    if library == "blockforge":
        return block
    from mlx_lm.models.switch_layers import SwitchGLU

    experts = SwitchGLU(MOE["dim"], MOE["expert"]["inner_dim"], MOE["num_experts"])
    if dtype == "4 bits in float16":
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
    seconds, y = seconds_per_call(lambda: np.asarray(block(x).astype(mx.float32)))
    return seconds, y


def experts(_most_products):
    ratios = {1: [], 512: []}
    for dtype in ("float32", "4 bits in float16"):  # SwitchGLU can't run 16-bit floats on a CPU
        for tokens, found in ratios.items():
            libraries = ["blockforge", "mlx-lm"]
            seconds = side_by_side(libraries, _moe_seconds, (dtype, tokens), TOLERANCES[dtype])
            found.append(seconds["mlx-lm"] / seconds["blockforge"])
    for tokens, what, target in [(512, "512 tokens", 30), (1, "one token", 5)]:
        found, what = ratios[tokens], f"mixture of experts, {what}"
        yield Row(what, "mlx-lm's `SwitchGLU`", f"{target}x", spread(found), min(found) >= target)


def _mlx_model(library):
    from mlx_lm import load

    model, tokenizer = load(MODEL)
    if library != "mlx-lm":
        bf.patch(model, linears=library == "blockforge")
    return model, tokenizer.encode(TEXT)[:PROMPT]


def _torch_model():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL).encode(TEXT)[:PROMPT]
    return AutoModelForCausalLM.from_pretrained(MODEL), torch.tensor([tokens])


def _generation_seconds(library, _case):
    if library == "transformers":
        model, prompt = _torch_model()
        counts = {"min_new_tokens": GENERATED, "max_new_tokens": GENERATED}
        return seconds_per_call(
            lambda: model.generate(prompt, do_sample=False, **counts)[0, PROMPT:].numpy()
        )
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    model, prompt = _mlx_model(library)

    def generate():
        steps = generate_step(mx.array(prompt), model, max_tokens=GENERATED)
        return np.array([token for token, _ in steps])

    generate()  # a long call is timed only once, and the first one compiles
    return seconds_per_call(generate)


def _lora_seconds(library, _case):
    """The loss and its gradients, with a LoRA of rank 8 on every projection."""
    if library == "transformers":
        from peft import LoraConfig, get_peft_model

        model, tokens = _torch_model()
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))

        def torch_step():
            (loss := model(tokens, labels=tokens).loss).backward()
            return np.array(loss.item())

        return seconds_per_call(torch_step)
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm.tuner.trainer import default_loss
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model, tokens = _mlx_model(library)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": 8, "scale": 20.0, "dropout": 0.0})
    model.train()
    step = partial(nn.value_and_grad(model, default_loss), model)
    if library == "mlx-lm":
        step = mx.compile(step, inputs=model.state, outputs=model.state)  # as its trainer does

    def mlx_step():
        (loss, _), gradients = step(mx.array([tokens]), mx.array([[0, PROMPT - 1]]))
        mx.eval(loss, gradients)
        return np.array(loss.item())

    mlx_step()  # a long call is timed only once, and the first one compiles
    return seconds_per_call(mlx_step)


def _whole_model_rows(what, seconds):
    ours = seconds.pop("blockforge")
    for library, theirs in seconds.items():
        beside = "`patch` without `linears`" if library == "FFNs alone" else library
        measured = f"{theirs / ours:.2f}x ({ours:.2f} s beside {theirs:.2f} s)"
        target = ("6x", measured, theirs >= 6 * ours) if library == "mlx-lm" else ("", measured)
        yield Row(f"SmolLM2 after `patch(linears=True)`, {what}", beside, *target)


def generation(_most_products):
    libraries = ["blockforge", "mlx-lm", "FFNs alone", "transformers"]
    seconds = side_by_side(libraries, _generation_seconds, "SmolLM2", tolerance=0)
    yield from _whole_model_rows(f"{PROMPT} tokens and {GENERATED} more", seconds)


def lora(_most_products):
    libraries = ["blockforge", "mlx-lm", "transformers"]
    seconds = side_by_side(libraries, _lora_seconds, "SmolLM2 with LoRA", tolerance=0.05)
    yield from _whole_model_rows(f"a LoRA step on {PROMPT} tokens", seconds)


def lora_command(_most_products):
    """Two steps with mlx-lm's defaults, from start to exit, on short texts and on long ones."""
    for characters in (100, len(TEXT)):
        with tempfile.TemporaryDirectory() as folder:
            row = json.dumps({"text": TEXT[:characters]})
            Path(folder, "train.jsonl").write_text(f"{row}\n" * 2)
            options = ["--model", MODEL, "--data", ".", "--train", "--iters=2", "--batch-size=2"]
            ours, theirs = (
                command_seconds([PROGRAMS / program, "lora", *options], 1, cwd=folder)
                for program in ("blockforge", "mlx_lm")
            )
        measured = f"{theirs / ours:.2f}x ({ours:.1f} s beside {theirs:.1f} s)"
        yield Row(f"`blockforge lora`, {characters} characters", "`mlx_lm.lora`", "", measured)
