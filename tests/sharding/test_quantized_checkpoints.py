"""Other libraries' formats, split over two ranks while they load."""

from formats.quantizers import FP8_CONFIG, compressed, fp8, quantized, shapes, write_model
from sharding.test_sharding import launch
from torch import randn

PROGRAM = """
import sys
from pathlib import Path

import mlx.core as mx

import blockforge as bf

x = mx.random.normal((5, 64), key=mx.random.key(0))
for folder in map(Path, sys.argv[1:]):
    part, whole = (bf.from_pretrained(folder, dtype="float32", shard=s) for s in (True, False))
    assert part.spec.packings() == whole.spec.packings()
    ours, all_ = (block.projection("experts.down_proj").weight for block in (part, whole))
    assert 2 * ours.size == all_.size
    error = abs(part(x) - whole(x)).max() / abs(whole(x)).max()
    (folder / f"error-{mx.distributed.init().rank()}").write_text(str(error.item()))
"""
FORMATS = {
    # These blocks cross the border between the ranks.
    "floats": (fp8((48, 48)), FP8_CONFIG | {"weight_block_size": [48, 48]}),
    "packed": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
}
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 2}


def test_each_rank_decodes_its_share(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    layers = {
        f"experts.{n}.{name}": shape for n in (0, 1) for name, shape in shapes(64, 128).items()
    }
    for name, (quantize, settings) in FORMATS.items():
        tensors = quantized(quantize, layers=layers)[0]
        tensors["model.layers.0.mlp.gate.weight"] = randn(2, 64)
        (tmp_path / name).mkdir()
        write_model(tmp_path / name, tensors, settings, moe_intermediate_size=128, **MIXTURE)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    output = launch(2, program, *(tmp_path / name for name in FORMATS))
    errors = [float(file.read_text()) for file in tmp_path.glob("*/error-*")]
    assert len(errors) == 2 * len(FORMATS) and all(error < 1e-5 for error in errors), output
