"""An adapter with transformers' names, on llama.cpp's tensors."""

import numpy as np
import pytest
from checkpoint.support import write, write_json
from formats.gguf_files import (
    DIM,
    INNER,
    assert_computes,
    gated,
    layer_tensors,
    metadata_for,
    mixture,
    random_tensor,
    weights_of,
    write_gguf,
    write_llama,
)

import blockforge as bf


def write_adapter(folder, shapes):
    """Returns each layer's update."""
    random, factors, updates = np.random.default_rng(0), {}, []
    for layer, (outputs, inputs) in shapes.items():
        a, b = (random.normal(0, 0.1, shape).astype("f4") for shape in ((2, inputs), (outputs, 2)))
        start = f"base_model.model.model.layers.0.{layer}"
        factors |= {f"{start}.lora_A.weight": a, f"{start}.lora_B.weight": b}
        updates.append(1.5 * b @ a)
    write(folder / "adapter_model.safetensors", factors)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 3})
    return updates


def test_a_dense_block_but_not_attention_whose_rows_are_reordered(tmp_path):
    gate, up, down = weights_of(write_llama(file := tmp_path / "m.gguf", layers=1))
    shapes = {"mlp.gate_proj": (INNER, DIM), "mlp.down_proj": (DIM, INNER)}
    updates = write_adapter(tmp_path, shapes | {"self_attn.q_proj": (32, DIM)})
    block = bf.from_pretrained(file, adapter=tmp_path, dtype="float32")
    assert_computes(block, gated(gate + updates[0], up, down + updates[1]))
    with pytest.raises(bf.BlockforgeError, match=r"found nothing .*self_attn\.q_proj"):
        bf.sanitize(block, file, {"": "blk.0"}, adapter=tmp_path)


def test_one_expert_of_a_stack_and_the_router(tmp_path):
    tensors = layer_tensors(kinds=("Q8_0",) * 3, experts=(4,))
    metadata = metadata_for(expert_count=4, expert_used_count=2)
    write_gguf(file := tmp_path / "m.gguf", "llama", metadata, tensors)
    shapes = {"block_sparse_moe.experts.2.w3": (INNER, DIM), "block_sparse_moe.gate": (4, DIM)}
    updates = write_adapter(tmp_path, shapes)
    gate, up, down = weights_of(tensors, ending="_exps")
    router = tensors["blk.0.ffn_gate_inp.weight"].floats + updates[1]
    unadapted = mixture(router, gate, up, down)
    up[2] += updates[0]
    expected = mixture(router, gate, up, down)
    assert not np.allclose(expected, unadapted, atol=0.01)
    assert_computes(bf.from_pretrained(file, adapter=tmp_path, dtype="float32"), expected)


def test_gate_and_up_in_one_tensor(tmp_path):
    tensors = layer_tensors(kinds=("Q8_0",) * 3)
    tensors["blk.0.ffn_up.weight"] = fused = random_tensor((2 * INNER, DIM), "Q4_0")
    down = tensors["blk.0.ffn_down.weight"].floats
    update = write_adapter(tmp_path, {"mlp.gate_up_proj": (2 * INNER, DIM)})[0]
    write_gguf(file := tmp_path / "m.gguf", "llama", metadata_for(), tensors)
    with pytest.raises(bf.BlockforgeError, match="is the adapter for another model"):
        bf.from_pretrained(file, adapter=tmp_path)  # it has a gate of its own
    del tensors["blk.0.ffn_gate.weight"]
    write_gguf(file, "phi3", metadata_for(), tensors)
    block = bf.from_pretrained(file, adapter=tmp_path, dtype="float32")
    assert_computes(block, gated(*np.split(fused.floats + update, 2), down))


def test_weights_that_the_converter_has_scaled_are_refused(tmp_path):
    write_gguf(file := tmp_path / "m.gguf", "falcon-h1", metadata_for(), layer_tensors())
    write_adapter(tmp_path, {"feed_forward.gate_proj": (INNER, DIM)})
    with pytest.raises(bf.BlockforgeError, match=r"llama\.cpp scales"):
        bf.from_pretrained(file, adapter=tmp_path)
