"""Convert each of gguf_cases.py with llama.cpp, and compare its blocks with transformers' model.

    PYTHONPATH=tests:llama.cpp:llama.cpp/gguf-py python tests/formats/gguf_sweep.py [CASE ...]

The header of each file that passes goes to gguf_conversions.json, which the tests read.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
from families.cases import assert_matches
from families.upstream import tiny_model
from formats.gguf_cases import CASES, config_of

RECORD = Path(__file__).with_name("gguf_conversions.json")
# The converter knows these classes by the names that the released models have.
CLASSES = {
    "BertLMHeadModel": "BertModel",
    "EuroBertForMaskedLM": "EuroBertModel",
    "MptForCausalLM": "MPTForCausalLM",
}
KIMI_ATTENTION = {
    "full_attn_layers": [2],
    "short_conv_kernel_size": 4,
    "head_dim": 8,
    "num_heads": 2,
}
# Fields of the released configs, which the converter needs and transformers no longer saves.
RELEASED_FIELDS = {
    "cohere2": {"rotary_pct": 1.0},
    "eurobert": {"classifier_pooling": "mean"},
    "falcon_h1": {"head_dim": 8},
    "gpt2": {"n_ctx": 64},
    "gpt_neox": {"rotary_pct": 0.25},
    "hunyuan_v1_moe": {"moe_topk": [3], "moe_intermediate_size": [48], "num_shared_expert": [1]},
    "kimi_linear": {"linear_attn_config": KIMI_ATTENTION, "moe_router_activation_func": "sigmoid"},
    "mimo_v2_flash": {"swa_head_dim": 12, "swa_num_attention_heads": 4, "swa_v_head_dim": 8}
    | {"swa_num_key_value_heads": 4, "topk_method": "noaux_tc", "hybrid_layer_pattern": [0, 1]},
    "minimax_m2": {"rotary_dim": 4},
    "t5": {"decoder_start_token_id": 0},
}


def convert(model, folder):
    model.save_pretrained(folder)
    name = type(model).__name__
    converter = conversion.get_model_class(CLASSES.get(name, name))
    converter.set_vocab = lambda self: None
    converter.no_mtp = True
    made = converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True)
    made.hparams |= RELEASED_FIELDS.get(model.config.model_type, {})
    made.rope_parameters.setdefault("partial_rotary_factor", 0.5)
    # Embeddings and heads need a tokenizer, and attention needs the released sizes.
    for name in list(made.model_tensors):
        if not re.search(r"\.[0-9]+\.", name) or "query_key_value" in name:
            del made.model_tensors[name]
    made.write()
    return folder / "model.gguf"


def header_of(path):
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    metadata = {
        key.removeprefix(f"{architecture}."): field.contents()
        for key, field in reader.fields.items()
        if key.startswith(f"{architecture}.")
    }
    shapes = [f"{one.name}:{'x'.join(map(str, one.data.shape))}" for one in reader.tensors]
    kept = [shape for shape in shapes if not re.search(r"attn_[qkvo](?!utput_norm)", shape)]
    return {"architecture": architecture, "metadata": metadata, "tensors": " ".join(kept)}


def main(cases):
    record, failed = json.loads(RECORD.read_text()), False
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            try:
                model = tiny_model(config_of(case))
                assert_matches(model, path := convert(model, Path(folder)))
                record[case] = header_of(path)
            except Exception as error:
                print(f"{case}: {error!r}")
                failed = True
    lines = [f"{json.dumps(case)}: {json.dumps(record[case])}" for case in sorted(record)]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or CASES))
