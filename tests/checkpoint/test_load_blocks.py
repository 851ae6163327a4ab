"""All the FFNs of a model, from `load_blocks` and from `import --all`."""

import json

import mlx.core as mx
import pytest
import yaml
from checkpoint.support import GATED, WIDE, bits, tensors_for, under, write, write_json, write_llama
from cli.support import cli
from families.upstream import assert_computes, layers_in, observe_ffn, tiny_config, tiny_model
from transformers import T5EncoderModel

import blockforge as bf
from blockforge.sources import checkpoint


def test_each_layer_in_order(tmp_path):
    tensors = write_llama(tmp_path, layers=12)
    blocks = bf.load_blocks(tmp_path, dtype="bfloat16")
    assert list(blocks) == [f"model.layers.{n}.mlp" for n in range(12)] and not blocks.left
    for prefix, block in blocks.items():
        expected = {key: t.astype(mx.bfloat16) for key, t in under(prefix, tensors).items()}
        assert bits(block) == bits(expected) and not block.training
    with pytest.raises(TypeError):
        blocks["model.layers.0.mlp"] = None


@pytest.mark.parametrize("family", ["t5", "deepseek_v3", "bert", "granitemoeshared", "gpt2"])
def test_every_ffn_of_every_stack_computes_what_upstream_does(family, tmp_path):
    model = tiny_model(tiny_config(family))
    model.save_pretrained(tmp_path)
    stacks = [
        layers_in(model, name) for name in (["encoder", "decoder"] * (family == "t5") or [None])
    ]
    seen = [observe_ffn(layer, run) for layers, run in stacks for layer in layers]
    blocks = bf.load_blocks(tmp_path)
    assert not blocks.left
    for (prefix, block), expected in zip(blocks.items(), seen, strict=True):
        assert_computes(block, expected)
        assert bits(bf.load_weights(bf.build(block.spec), tmp_path, prefix)) == bits(block)
    residual = bf.load_blocks(tmp_path, residual=True)
    assert list(residual) == list(blocks)
    assert bits(residual[next(iter(blocks))]) == bits(
        bf.from_pretrained(tmp_path, 0, residual=True)
    )


def test_a_t5_without_its_decoder(tmp_path):
    T5EncoderModel(tiny_config("t5")).save_pretrained(tmp_path)
    assert list(bf.load_blocks(tmp_path)) == [
        f"encoder.block.{n}.layer.1.DenseReluDense" for n in range(2)
    ]


def test_a_block_is_read_when_it_is_looked_up(tmp_path):
    write_llama(tmp_path)
    (tmp_path / "model-1.safetensors").write_text("damaged")
    blocks = bf.load_blocks(tmp_path)
    assert len(blocks) == 3 and "model.layers.1.mlp" in blocks
    assert blocks["model.layers.2.mlp"].spec.dim == 8
    with pytest.raises(bf.BlockforgeError, match=r"model-1\.safetensors"):
        blocks["model.layers.1.mlp"]


def test_the_config_and_the_index_are_read_once(tmp_path, monkeypatch):
    write_llama(tmp_path, layers=5)
    reads = []
    for name in ("find_config", "_read_index"):
        real = getattr(checkpoint, name)
        monkeypatch.setattr(checkpoint, name, lambda *a, f=real, **k: reads.append(f) or f(*a, **k))
    assert len(list(bf.load_blocks(tmp_path).values())) == 5 and len(reads) == 2


def test_memory_stays_at_one_blocks(tmp_path):
    spec = WIDE | {"dim": 256, "inner_dim": 512}
    write(tmp_path / "model.safetensors", write_llama(tmp_path, 8, spec))
    (tmp_path / "model.safetensors.index.json").unlink()
    blocks = bf.load_blocks(tmp_path)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    sizes = [blocks[prefix].spec.num_bytes for prefix in blocks]
    assert sizes[0] <= mx.get_peak_memory() - before < 1.5 * sizes[0]


def write_partly_sparse_gemma(folder):
    """Layer 0 is refused, and layer 2 is beyond those that the config describes."""
    config = {"model_type": "gemma3n_text", "activation_sparsity_pattern": [0.95, 0]}
    write_llama(folder, 3, num_hidden_layers=2, **config)


def test_what_no_spec_expresses_is_left_with_its_reason(tmp_path):
    write_partly_sparse_gemma(tmp_path)
    blocks = bf.load_blocks(tmp_path)
    assert list(blocks) == ["model.layers.1.mlp"]
    assert list(blocks.left) == ["model.layers.0.mlp", "model.layers.2.mlp"]
    assert "keeps only the largest" in blocks.left["model.layers.0.mlp"]
    for prefix, reason in blocks.left.items():
        with pytest.raises(bf.BlockforgeError) as caught:
            blocks.get(prefix)
        assert str(caught.value) == reason
    assert blocks.get("other") is None
    with pytest.raises(bf.BlockforgeError, match=r"^no FFN at 'other'.*layers\.1\.mlp"):
        blocks["other"]


def test_layers_without_an_ffn_are_neither_loaded_nor_left(tmp_path):
    tiny_model(tiny_config("nemotron_h", layers_block_type=["attention", "mlp"])).save_pretrained(
        tmp_path
    )
    blocks = bf.load_blocks(tmp_path)
    assert [prefix.split(".", 1)[1] for prefix in blocks] == ["layers.1.mixer"] and not blocks.left


@pytest.mark.parametrize(
    "config, options, cause",
    [
        ({"num_hidden_layers": 4}, {}, "model.layers.3.mlp"),
        ({"model_type": "lookalike"}, {}, "lookalike"),
        ({"model_type": "cohere"}, {"residual": True}, "in parallel"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "aqlm"),
        ({}, {"dtype": "int8"}, "dtype"),
    ],
)
def test_refusals(tmp_path, config, options, cause):
    write_llama(tmp_path, **config)
    with pytest.raises(bf.BlockforgeError, match=cause):
        bf.load_blocks(tmp_path, **options)


def imported(source, *options):
    done = cli("import", source, "--all", *options)
    assert done.status == 0, done
    return done


@pytest.mark.parametrize("options", [[], ["--residual"]])
@pytest.mark.parametrize("family", ["t5", "deepseek_v3", "gpt2"])
def test_import_all_describes_what_load_blocks_gives(family, options, tmp_path):
    tiny_model(tiny_config(family)).save_pretrained(folder := tmp_path / "model")
    (file := tmp_path / "model.yaml").write_text(imported(folder, *options).out)
    assert cli("validate", file, "--strict", "--checkpoint", folder).status == 0
    blocks, found = bf.load_blocks(folder, residual=bool(options)), []
    entries = [entry for stack in yaml.safe_load(file.read_text()).values() for entry in stack]
    assert len(entries) == {"t5": 2, "deepseek_v3": 2, "gpt2": 1}[family]
    for entry in entries:
        for layer in entry["layers"]:
            found.append(prefix := entry["prefix"].format(layer=layer))
            block = bf.load_weights(bf.build(entry["ffn"]), folder, prefix, layout=entry["layout"])
            assert block.spec == blocks[prefix].spec and bits(block) == bits(blocks[prefix])
    assert found == list(blocks)
    totals = json.loads(cli("show", file, "--json").out)["totals"]
    assert totals["num_parameters"] == sum(one.spec.num_parameters for one in blocks.values())


def test_import_all_from_a_config_alone(tmp_path):
    done = imported(write_json(tmp_path / "config.json", {"model_type": "t5", "num_layers": 3}))
    assert "may put more before each prefix" in done.out
    (decoder,) = yaml.safe_load(done.out)["decoder"]
    assert decoder["prefix"] == "decoder.block.{layer}.layer.2.DenseReluDense"
    assert (decoder["layers"], decoder["layout"]) == ([0, 1, 2], "t5")


def test_import_all_tells_quantized_layers_from_skipped_ones(tmp_path):
    packed = bf.build(WIDE, quantization={}).weights()
    tensors = {f"model.layers.0.mlp.{key}": array for key, array in packed.items()}
    write(tmp_path / "model.safetensors", tensors | tensors_for(WIDE, "model.layers.1.mlp"))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    write_json(
        tmp_path / "config.json", {"model_type": "llama", "quantization": {"bits": 4}} | sizes
    )
    entries = yaml.safe_load(imported(tmp_path).out)["blocks"]
    assert ["quantization" in entry["ffn"] for entry in entries] == [True, False]


def test_import_all_says_what_it_leaves_out(tmp_path):
    write_partly_sparse_gemma(tmp_path)
    done = imported(tmp_path)
    assert [entry["layers"] for entry in yaml.safe_load(done.out)["blocks"]] == [[1]]
    assert "# left out: blocks 0: " in done.out and "keeps only the largest" in done.err
    assert cli("import", tmp_path, "--all", "--layer", "1").status == 2
    write_llama(tmp_path, spec=GATED, model_type="cohere")
    assert cli("import", tmp_path, "--all", "--residual").status == 1
