"""llama.cpp's time for one FFN, from a model that has little else. Runs in its own process."""

import os
import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np

from benchmarks.contenders import BLOCKS_IN_TURN, random_values, weights_of
from benchmarks.harness import seconds_per_call

_HEAD = _VOCABULARY = 32
_EPS = 1e-5


def _write(path, spec, kind):
    """Layers whose one small head of attention adds zero. Returns the weights as floats."""
    import gguf

    kind, dim, floats = gguf.GGMLQuantizationType[kind], spec.dim, {}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(BLOCKS_IN_TURN)
    writer.add_context_length(512)
    writer.add_embedding_length(dim)
    writer.add_feed_forward_length(spec.inner_dim)
    writer.add_head_count(1)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_HEAD)
    writer.add_layer_norm_rms_eps(_EPS)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(_VOCABULARY)
    floats["token_embd"] = random_values((_VOCABULARY, dim), 99)
    writer.add_tensor("token_embd.weight", floats["token_embd"])
    writer.add_tensor("output_norm.weight", np.ones(dim, np.float32))
    matrices = {f"ffn_{key.partition('_')[0]}": weight for key, weight in weights_of(spec)}
    matrices |= {f"attn_{name}": np.zeros((_HEAD, dim), np.float32) for name in "qkv"}
    matrices["attn_output"] = np.zeros((dim, _HEAD), np.float32)
    for name, matrix in matrices.items():
        codes = gguf.quantize(matrix, kind)
        floats[name] = gguf.dequantize(codes, kind)
        for layer in range(BLOCKS_IN_TURN):
            writer.add_tensor(f"blk.{layer}.{name}.weight", codes, raw_dtype=kind)
    for layer in range(BLOCKS_IN_TURN):
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{norm}.weight", np.ones(dim, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return floats


def _logits_of_token_0(floats):
    def normed(x):
        return x / np.sqrt((x * x).mean() + _EPS)

    x = floats["token_embd"][0]
    for _ in range(BLOCKS_IN_TURN):
        gate, up = floats["ffn_gate"] @ normed(x), floats["ffn_up"] @ normed(x)
        x = x + floats["ffn_down"] @ (gate / (1 + np.exp(-gate)) * up)
    return floats["token_embd"] @ normed(x)


@lru_cache(1)
def _model(spec, kind):
    from llama_cpp import Llama

    threads = {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count()}
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.gguf"))
        expected = _logits_of_token_0(_write(path, spec, kind))
        # Without `logits_all`, its last layer would run for the last token alone.
        return Llama(path, use_mmap=False, logits_all=True, verbose=False, **threads), expected


def forward_seconds(_library, spec, kind, tokens):
    model, expected = _model(spec, kind)

    def call():
        model.reset()
        model.eval([0] * tokens)

    seconds, _ = seconds_per_call(call)
    error = np.abs(model.scores[tokens - 1] - expected).max() / np.abs(expected).max()
    if not error < 0.05:
        raise SystemExit(f"llama.cpp's {kind} is off by {error:.1e}")
    return seconds / BLOCKS_IN_TURN
