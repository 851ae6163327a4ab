"""What a norm, a modulation, a wrapper or an opaque step adds to the time of a bare block."""

import blockforge as bf
from benchmarks.harness import Row, in_process_of, seconds_per_call

PRESET, TOKENS = "llama-3.2-1b", (1, 40, 1000)
NORM = {"type": "rms", "eps": 1e-6}


def _calls(tokens):
    import mlx.core as mx
    import mlx.nn as nn
    from mlx_lm.tuner.lora import LoRALinear

    spec = bf.preset(PRESET).replace(dtype="bfloat16")
    residual = {"type": "residual", "ffn": PRESET, "norm": NORM, "dtype": "bfloat16"}
    own_activation = bf.GatedFFN(spec.dim, inner_dim=spec.inner_dim, gate_activation=nn.silu)
    own_activation.set_dtype(mx.bfloat16)
    blocks = {
        "bare": bf.build(spec),
        "a norm and a skip connection": bf.build(residual),
        "those and a modulation for each token": bf.build(
            residual, modulation=["shift", "scale", "gate"]
        ),
        "a LoRA on each projection": bf.build(spec),
        "those with dropout": bf.build(spec),
        "dropout": bf.build(spec, dropout=0.1),
        "an inner norm": bf.build(spec, inner_norm=NORM),
        "a callable activation": own_activation,
    }
    for what, dropout in {"a LoRA on each projection": 0, "those with dropout": 0.1}.items():
        for name in spec.projections():
            blocks[what][name] = LoRALinear.from_base(blocks[what][name], dropout=dropout)
    x = mx.random.normal((1, tokens, spec.dim)).astype(mx.bfloat16)
    for what, block in blocks.items():
        modulation = dict.fromkeys(("shift", "scale", "gate"), x) if "modulation" in what else {}
        mx.eval(block.state, x)
        yield what, lambda block=block, given=modulation: mx.eval(block(x, **given))


def _seconds(_library, tokens):
    return {what: seconds_per_call(call)[0] for what, call in _calls(tokens)}


def extras(_most_products):
    times = [in_process_of("blockforge", _seconds, tokens) for tokens in TOKENS]
    for what in list(times[0])[1:]:
        ratios = (f"{n}: {t[what] / t['bare']:.2f}x" for n, t in zip(TOKENS, times, strict=True))
        yield Row(f"time with {what}", "the bare block", "", f"by tokens, {', '.join(ratios)}")
