"""Files and checks that the config tests share."""

from pathlib import Path

import pytest

from blockforge.config.diagnostics import ConfigError
from blockforge.config.loading import load_specs

ROOT = Path(__file__).parents[2]
SHIPPED = sorted((ROOT / "configs").rglob("*.yaml"))
GATED = {"type": "gated", "activation": "silu", "inner_dim": 96}
FLOW = "{type: gated, activation: silu, inner_dim: 96}"
MOE = {
    "type": "moe",
    "num_experts": 8,
    "top_k": 2,
    "expert": GATED,
    "score": "softmax",
    "renormalize": True,
}
RESIDUAL = {"type": "residual", "ffn": GATED, "norm": {"type": "rms", "eps": 1e-5}}


def write(folder, content, name="model.yaml"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def diagnostics_of(path, key=None):
    with pytest.raises(ConfigError) as caught:
        load_specs(path, key)
    return caught.value.diagnostics
