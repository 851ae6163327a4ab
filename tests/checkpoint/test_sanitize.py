import json
from importlib import import_module

import mlx.core as mx
import mlx.nn as nn
import pytest
from checkpoint.support import (
    GATED,
    MOE,
    PLAIN,
    RESIDUAL,
    WIDE,
    bits,
    relative_error,
    tensors_for,
    under,
    write,
    write_json,
)
from families.upstream import tiny_config, tiny_model
from patching import support as mlx_lm_models

import blockforge as bf
from blockforge.backend import parameters_of
from blockforge.layouts.catalog import all_layouts

SQUARE = {"dim": 64, "inner_dim": 64}


class Port(nn.Module):
    def __init__(self, *specs):
        super().__init__()
        self.embed = nn.Embedding(4, 8)
        self.layers = [{"ff": bf.build(spec)} for spec in specs]


def stored(model, tmp_path, prefix="layers.{}.ff", **options):
    """The model's weights, as a checkpoint with these options for each block would have them."""
    tensors = {"embed.weight": model.embed.weight}
    for number, layer in enumerate(model.layers):
        bf.save(layer["ff"], tmp_path / "one", prefix=prefix.format(number), **options)
        tensors |= mx.load(str(tmp_path / "one"), format="safetensors")
        mx.eval(tensors)
    return tensors


def assert_loads(port, weights, expected, **options):
    once = bf.sanitize(port, weights, **options)
    assert bits(bf.sanitize(port, dict(once), **options)) == bits(once)
    assert bits(port.load_weights(list(once.items()))) == bits(expected)


@pytest.mark.parametrize("layout", all_layouts())
def test_every_layout_with_square_weights(layout, tmp_path):
    gated = GATED | SQUARE
    rich = {"expert": gated | {"bias": True}, "router_bias": True}
    choices = [
        PLAIN | SQUARE,
        gated | {"bias": True},
        gated | {"quantization": {}},
        MOE | {"expert": gated},
        MOE | {"expert": PLAIN | SQUARE},
        MOE | {"selection_bias": True, "expert": gated, "shared": gated},
        MOE | rich | {"quantization": {"mode": "mxfp4"}},
    ]
    tried = 0
    for spec in choices:
        try:
            tensors = stored(theirs := Port(spec, spec), tmp_path, layout=layout)
        except bf.BlockforgeError as error:
            assert "has no place for" in str(error)
            continue
        tried += 1
        before = bits(tensors)
        assert_loads(Port(spec, spec), tensors, theirs, layout=layout)
        assert_loads(Port(spec, spec), write(tmp_path / "w", tensors), theirs, layout=layout)
        assert bits(tensors) == before
    assert tried


def test_the_same_arrays_may_be_read_in_another_way_later():
    port, weights = Port(GATED | SQUARE), tensors_for(GATED | SQUARE, "layers.0.ff")
    assert bits(bf.sanitize(port, weights)) == bits(weights)
    transposed = {name: array.T for name, array in weights.items()}
    assert bits(bf.sanitize(port, weights, layout="transposed")) == bits(transposed)


@pytest.mark.parametrize("star", ["*", "{layer}"])
def test_prefixes_and_norms_and_a_result_that_has_been_through_a_file(star, tmp_path):
    theirs = Port(*[RESIDUAL] * 11)
    tensors = stored(theirs, tmp_path, "model.layers.{}.feed_forward", layout="meta")
    prefixes = {"layers.*.ff": f"model.layers.{star}.feed_forward"}
    assert_loads(port := Port(*[RESIDUAL] * 11), tensors, theirs, prefixes=prefixes)
    path = write(tmp_path / "w", bf.sanitize(port, tensors, prefixes))
    assert_loads(Port(*[RESIDUAL] * 11), path, theirs, prefixes=prefixes, layout="meta")


def test_a_layout_and_a_key_map_apply_to_the_blocks_that_they_fit(tmp_path):
    theirs, key_map = Port(GATED, MOE), {"gate_proj": "up_proj", "up_proj": "gate_proj"}
    tensors = stored(Port(), tmp_path) | {"embed.weight": theirs.embed.weight}
    for n, options in enumerate([{"key_map": key_map}, {"layout": "qwen-moe-stacked"}]):
        bf.save(theirs.layers[n]["ff"], tmp_path / f"{n}", prefix=f"layers.{n}.ff", **options)
        tensors |= mx.load(str(tmp_path / f"{n}"), format="safetensors")
    assert_loads(Port(GATED, MOE), tensors, theirs, layout="qwen-moe-stacked", key_map=key_map)


def test_lazy_arrays_stay_lazy_and_others_are_untouched(tmp_path):
    spec = WIDE | {"dim": 256, "inner_dim": 512, "dtype": "bfloat16"}
    path = write(tmp_path / "w", stored(Port(spec, spec), tmp_path, layout="phi3"))
    port, weights = Port(spec, spec), mx.load(str(path), format="safetensors")
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    from_dict, _ = (bf.sanitize(port, one, layout="phi3") for one in (weights, path))
    assert mx.get_peak_memory() - before < 2**14
    assert from_dict["embed.weight"] is weights["embed.weight"]


@pytest.mark.parametrize(
    "quantization",
    [{"bits": 3, "group_size": 32, "overrides": {"router": {"bits": 8}}}]
    + [{"mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")],
)
def test_a_float_block_takes_the_checkpoints_quantization(quantization, tmp_path):
    spec = MOE | {"expert": WIDE, "shared": WIDE}
    theirs, port = Port(spec | {"quantization": quantization}), Port(spec)
    assert_loads(port, stored(theirs, tmp_path, layout="deepseek-mlx"), theirs)
    assert port.layers[0]["ff"].spec == theirs.layers[0]["ff"].spec


def test_float_weights_are_quantized_for_a_quantized_block():
    weights, port = parameters_of(theirs := Port(WIDE)), Port(WIDE | {"quantization": {}})
    nn.quantize(theirs.layers[0]["ff"])
    assert_loads(port, weights, theirs)
    weights["layers.0.ff.up_proj.weight"][0, ::7] = mx.nan
    with pytest.raises(bf.BlockforgeError, match=r"NaN or inf in layers\.0\.ff\.up_proj"):
        bf.sanitize(port, weights)


def test_t5s_names_keep_a_float16_port_finite():
    spec = PLAIN | {"dim": 1, "inner_dim": 1, "bias": False, "activation": "relu"}
    weights = {f"ff.{name}.weight": mx.array([[300.0]]) for name in ("wi", "wo")}
    port = nn.Sequential(bf.build(spec))
    port.load_weights(list(bf.sanitize(port, weights, {"layers.0": "ff"}).items()))
    port.set_dtype(mx.float16)
    assert port(mx.ones(1, mx.float16)).item() == 90000


def with_our_blocks(family, specs):
    """mlx-lm's model of a family, as a port that holds our blocks and uses `sanitize`."""

    module = import_module(f"mlx_lm.models.{family}")

    class Model(module.Model):
        def __init__(self, args):
            super().__init__(args)
            for layer, spec in zip(self.layers, specs, strict=True):
                layer.mlp = bf.build(spec)

        def sanitize(self, weights):
            return bf.sanitize(self, weights)

    return lambda config: (Model, module.ModelArgs)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_whole_port_matches_transformers(family, tmp_path):
    import torch
    from mlx_lm.utils import load_model

    only_dense = {"mlp_only_layers": [0], "head_dim": 8} if family == "qwen3_moe" else {}
    config = tiny_config(family, hidden_act="silu", **only_dense)
    (upstream := tiny_model(config)).save_pretrained(tmp_path)
    specs = [block.spec for block in bf.load_blocks(tmp_path).values()]
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", config | {"rope_theta": 10000.0, "num_experts": 12})
    port, _ = load_model(tmp_path, get_model_classes=with_our_blocks(family, specs))
    expected = upstream(torch.tensor(mlx_lm_models.TOKENS)).logits.detach()
    assert relative_error(mlx_lm_models.logits(port), expected) < 1e-5


def test_mlx_lms_loader_takes_a_checkpoint_with_settings_for_single_layers(tmp_path):
    from mlx_lm.utils import load_model

    theirs, own = mlx_lm_models.tiny_model("llama"), {"group_size": 32, "bits": 8}
    path = "model.layers.1.mlp.down_proj"
    nn.quantize(
        theirs, 32, class_predicate=lambda p, m: own if p == path else hasattr(m, "to_quantized")
    )
    write(tmp_path / "model.safetensors", parameters_of(theirs))
    settings = {"quantization": {"group_size": 32, "bits": 4, path: own}}
    write_json(tmp_path / "config.json", mlx_lm_models.tiny_config("llama") | settings)
    specs = [GATED | {"dim": 32, "inner_dim": 96}] * 2
    port, _ = load_model(tmp_path, get_model_classes=with_our_blocks("llama", specs))
    assert bits(port) == bits(theirs) and port.layers[1].mlp.down_proj.bits == 8


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "mixtral"])
def test_a_patched_model_keeps_its_own_names(family):
    model = mlx_lm_models.tiny_model(family)
    weights = parameters_of(model)
    model.extra = bf.build(GATED)  # mixtral's patched experts are not blocks
    weights |= tensors_for(GATED, "extra")
    assert bf.patch(model).swapped
    assert_loads(model, weights, weights)


@pytest.mark.parametrize(
    "change, options, cause",
    [
        ({"layers.1.ff.up_proj.weight": None}, {}, "missing layers.1.ff.up_proj.weight"),
        ({"layers.1.ff.up_proj.bias": mx.ones(128)}, {}, "no place for layers.1.ff.up_proj.bias"),
        ({"layers.1.ff.up_proj.weight": mx.ones((2, 2))}, {}, "has shape"),
        ({"embed": {"weight": mx.ones(1)}}, {}, "'embed' is a dict"),
        ({}, {"prefixes": {"layer.*.ff": "h.*.mlp"}}, "no block is at 'layer.*.ff'"),
        ({}, {"prefixes": {"layers.*.ff": "mlp"}}, "differ in their"),
        ({}, {"prefixes": {"layers.*.ff": "h.*.mlp"}}, "under the prefix 'h.0.mlp'"),
        ({}, {"key_map": {"gate_prj": "g"}}, "did you mean 'gate_proj'"),
        ({}, {"layout": "lama"}, "did you mean 'llama'"),
    ],
)
def test_mistakes_name_their_cause_and_change_nothing(change, options, cause, tmp_path):
    port = Port(WIDE, WIDE)
    weights = stored(Port(WIDE | {"quantization": {}}, WIDE), tmp_path) | change
    if "prefixes" in options:
        weights = {f"other.{name}": array for name, array in weights.items()}
    with pytest.raises(bf.BlockforgeError) as caught:
        bf.sanitize(port, {k: v for k, v in weights.items() if v is not None}, **options)
    assert cause in str(caught.value) and port.layers[0]["ff"].spec.quantization is None


def test_a_result_with_one_array_replaced_is_not_transposed_again():
    port, weights = Port(GATED | SQUARE), tensors_for(GATED | SQUARE, "layers.0.ff")
    once = bf.sanitize(port, weights, layout="transposed")
    once["layers.0.ff.up_proj.weight"] = 2 * once["layers.0.ff.up_proj.weight"]
    for weights in (once, bf.sanitize(port, once)):
        assert bits(bf.sanitize(port, weights, layout="transposed")) == bits(once)


def test_a_result_may_be_the_source_of_another_request():
    port = Port(GATED, GATED)
    once = bf.sanitize(port, parameters_of(port))
    exchanged = {"layers.0.ff": "layers.1.ff", "layers.1.ff": "layers.0.ff"}
    twice = bf.sanitize(port, once, exchanged)
    assert bits(under("layers.0", twice)) == bits(under("layers.1", once))
    assert bits(bf.sanitize(port, twice, exchanged)) == bits(twice)


def test_a_saved_result_is_recognised_as_a_whole(tmp_path):
    theirs = Port(GATED | SQUARE, GATED)
    path = write(tmp_path / "w", parameters_of(theirs))
    assert_loads(Port(GATED | SQUARE, GATED), path, theirs, layout="transposed")


def test_a_misfit_at_the_prefix_is_not_covered_by_the_layer_at_the_blocks_own_path():
    weights, prefixes = parameters_of(Port(GATED, WIDE)), {"layers.0.ff": "layers.1.ff"}
    with pytest.raises(bf.BlockforgeError, match=r"layers\.1\.ff\.gate_proj\.weight has shape"):
        bf.sanitize(Port(GATED), weights, prefixes)


def test_new_tensors_beside_an_earlier_result_are_not_passed_over():
    port, prefixes = Port(GATED), {"layers.0.ff": "mlp"}
    once = bf.sanitize(port, tensors_for(GATED, "mlp"), prefixes)
    with pytest.raises(bf.BlockforgeError, match="would replace the stored"):
        bf.sanitize(port, once | tensors_for(GATED, "mlp"), prefixes)


def test_one_block_at_two_paths_needs_equal_weights():
    port = Port(GATED, GATED)
    weights = parameters_of(port)
    port.layers[1]["ff"] = port.layers[0]["ff"]
    assert_loads(port, parameters_of(port), port)
    with pytest.raises(bf.BlockforgeError, match="are one block"):
        bf.sanitize(port, weights)


def test_a_layout_is_not_passed_over_for_a_block_with_a_learned_activation():
    port = nn.Sequential(bf.FeedForward(8, inner_dim=8, activation=nn.PReLU()))
    assert_loads(port, weights := parameters_of(port), weights)
    with pytest.raises(bf.BlockforgeError, match=r"activation of layers\.0 has weights"):
        bf.sanitize(port, weights, layout="transposed")
