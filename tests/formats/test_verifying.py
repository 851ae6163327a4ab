"""`blockforge verify` on weights that a block would round after they are decoded."""

import numpy as np
import pytest
from checkpoint.support import write, write_json
from cli.support import cli
from formats.gguf_files import DIM, INNER, X, gated, gelu_tanh, weights_of, write_llama
from formats.test_adapter_gguf import write_adapter

SPEC = {"type": "gated", "activation": "silu", "inner_dim": INNER}


@pytest.fixture
def verify(tmp_path):
    def run(output, weights, prefix, *options, **fields):
        write(io := tmp_path / "io.safetensors", {"input": X, "output": output.astype("f4")})
        write_json(spec := tmp_path / "spec.json", SPEC | fields)
        return cli("verify", spec, "--weights", weights, "--prefix", prefix, "--io", io, *options)

    return run


def test_gguf(verify, tmp_path):
    weights = weights_of(write_llama(file := tmp_path / "m.gguf", layers=1))
    result = verify(gated(*weights), file, "blk.0")
    assert result.status == 0 and "dtype: float32" in result.out
    result = verify(gated(*weights), file, "blk.0", dtype="bfloat16")
    assert result.status == 1 and "no dtype" in result.out
    result = verify(gated(*weights, activation=gelu_tanh), file, "blk.0")
    assert result.status == 1 and "activation: gelu_tanh" in result.out


def test_an_adapter_whether_or_not_upstream_rounded_the_sum(verify, tmp_path):
    random, prefix = np.random.default_rng(0), "model.layers.0.mlp"
    shapes = {"gate_proj": (INNER, DIM), "up_proj": (INNER, DIM), "down_proj": (DIM, INNER)}
    stored = {name: random.normal(0, 0.1, shape).astype("f2") for name, shape in shapes.items()}
    write(file := tmp_path / "m.safetensors", {f"{prefix}.{n}.weight": stored[n] for n in stored})
    gate, up, down = (one.astype("f8") for one in stored.values())
    merged = down + write_adapter(tmp_path, {"mlp.down_proj": (DIM, INNER)})[0]
    for weight, status in ((merged, 0), (merged.astype("f2"), 0), (down, 1)):
        assert verify(gated(gate, up, weight), file, prefix, "--adapter", tmp_path).status == status
    assert "dtype: float32" not in verify(gated(gate, up, down), file, prefix).out
