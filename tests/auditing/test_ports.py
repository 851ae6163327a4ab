"""Other people's ports against transformers' models and their checkpoints."""

import mlx.core as mx
import mlx.nn as nn
import pytest
import torch
from auditing.models import LLAMA, InlinePort, in_mlx_lm, saved
from auditing.support import causes, statuses, swap
from families.upstream import tiny_config, tiny_model
from mlx.utils import tree_flatten
from mlx_lm.models.llama import MLP
from mlx_lm.tuner.lora import LoRALinear

import blockforge as bf

MIXTURE = {"head_dim": 16, "hidden_act": "silu", "hidden_size": 64, "moe_intermediate_size": 32}
IDS = torch.arange(2, 8)[None]


@pytest.fixture(params=["model", "checkpoint"])
def pair(request, tmp_path):
    """Makes mlx-lm's port of a tiny model, and its upstream in either form."""

    def make(model_type, **changes):
        model = saved(tmp_path, model_type, **changes)
        return in_mlx_lm(tmp_path, model), model if request.param == "model" else tmp_path

    return make


def test_mlx_lms_gemma_has_the_wrong_gelu(pair):
    report = bf.audit(*pair("gemma", hidden_act="gelu_pytorch_tanh"))
    assert causes(report) == ["activation: gelu_tanh"] * 2 and not report
    assert report.rows[1][:2] == ("model.layers.1.mlp", "model.layers.1.mlp")
    assert 1e-5 < report.rows[1].error < 1e-3


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("llama", LLAMA), ("phi3", LLAMA), ("qwen3_moe", MIXTURE), ("deepseek_v3", MIXTURE)],
)
def test_a_right_port_passes_also_in_16_bits_quantized_and_patched(pair, model_type, changes):
    port, upstream = pair(model_type, **changes)
    assert statuses(bf.audit(port, upstream)) == ["same"] * 2
    port.set_dtype(mx.bfloat16)
    assert bf.audit(port, upstream)
    nn.quantize(port, 32, 4, class_predicate=_fits_quantizing)
    assert bf.audit(port, upstream)
    assert bf.patch(port).swapped and bf.audit(port, upstream)


def _fits_quantizing(_, layer):
    return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % 32 == 0


def test_planted_slips(pair):
    port, upstream = pair("llama", **LLAMA, num_hidden_layers=6)
    ffns = [layer.mlp for layer in port.layers]
    swap(ffns[0].gate_proj, ffns[0].up_proj)
    ffns[1].down_proj.weight = ffns[1].down_proj.weight.T
    ffns[2].apply(lambda weight: mx.random.normal(weight.shape))
    swap(ffns[3], ffns[5])
    assert causes(bf.audit(port, upstream)) == [
        "gate and up swapped",
        "down_proj.weight transposed",
        "the port holds these weights nowhere",
        "loaded in the place of model.layers.5.mlp",
        None,
        "loaded in the place of model.layers.3.mlp",
    ]


def test_wrong_routing(pair):
    port, upstream = pair("qwen3_moe", **MIXTURE, norm_topk_prob=True)
    port.layers[0].mlp.norm_topk_prob = False
    port.layers[1].mlp.top_k = 2
    assert causes(bf.audit(port, upstream)) == ["renormalize: true", "top_k: 3"]


def test_an_adapter_counts_once_it_changes_the_weights(pair):
    port, upstream = pair("llama", **LLAMA)
    ffn = port.layers[1].mlp
    ffn.up_proj = LoRALinear.from_base(ffn.up_proj)
    assert bf.audit(port, upstream)
    ffn.up_proj.lora_b += 0.01
    assert causes(bf.audit(port, upstream)) == [None, "up_proj.weight has other values"]


def test_what_no_spec_expresses_is_unchecked(pair):
    class MixesTokens(MLP):
        def __call__(self, x):
            return super().__call__(x) + 1e-3 * x.mean(axis=-2, keepdims=True)

    port, upstream = pair("llama", **LLAMA)
    port.layers[1].mlp.__class__ = MixesTokens
    report = bf.audit(port, upstream)
    assert statuses(report) == ["same", "unchecked"] and not report
    assert report.rows[1].port == "model.layers.1.mlp"


def test_an_upstream_that_no_spec_expresses_is_unchecked(pair):
    usual = {"mlp_bias": False, "use_bias": False, "mlp_hidden_act": "relu2"}
    latent = {"layers_block_type": ["mlp", "moe"], "moe_latent_size": 8}
    report = bf.audit(*pair("nemotron_h", **usual, **latent))
    assert statuses(report)[:2] == ["same", "unchecked"] and "in upstream" in report.rows[1].cause


def test_an_epsilon_in_the_sum_of_the_scores(pair):
    layers = {"layer_types": ["conv", "full_attention"]}
    assert bf.audit(*pair("lfm2_moe", **layers, norm_topk_prob=True))


def test_neither_model_is_changed(tmp_path):
    model = saved(tmp_path, "qwen3_moe", **MIXTURE).train()
    port = in_mlx_lm(tmp_path, model).train()

    def state():
        ours = [(path, id(one), one.training) for path, one in port.named_modules()]
        theirs = [(path, id(one), one.training) for path, one in model.named_modules()]
        arrays = [array.tolist() for _, array in tree_flatten(port.parameters())]
        return ours, theirs, arrays, [tensor.tolist() for tensor in model.state_dict().values()]

    before = state()
    assert bf.audit(port, model, lambda: port(mx.array(IDS.numpy())), lambda: model(IDS))
    assert state() == before


def bert():
    model = tiny_model(tiny_config("bert", hidden_act="gelu", num_hidden_layers=4)).bert
    pairs = [(one.intermediate.dense, one.output.dense) for one in model.encoder.layer]
    return model, pairs, lambda: model(IDS)


def whisper():
    sizes = {"max_source_positions": 6, "num_mel_bins": 4, "encoder_layers": 4}
    config = tiny_config("whisper", **sizes, activation_function="gelu")
    model = tiny_model(config).get_encoder()
    return model, [(one.fc1, one.fc2) for one in model.layers], lambda: model(torch.randn(1, 4, 12))


@pytest.mark.parametrize("make", [bert, whisper])
def test_inline_ffns(make):
    model, pairs, run = make()
    port = InlinePort(pairs)
    assert statuses(bf.audit(port, model, port.run, run)) == ["same"] * 4
    port.stack[0].activation = nn.gelu_approx
    swap(port.stack[1], port.stack[2])
    port.stack[3].apply(lambda weight: mx.random.normal(weight.shape))
    report = bf.audit(port, model, port.run, run)
    assert statuses(report) == ["differs", "differs", "differs", "missing"]
    assert report.rows[0].cause == "activation: gelu" and "in the place" in report.rows[1].cause


@pytest.mark.parametrize("make", [bert, whisper])
def test_inline_ffns_are_unchecked_without_a_run(make):
    model, pairs, run = make()
    port = InlinePort(pairs)
    for runs, needed in (((None, run), "run_port"), ((port.run, None), "run_upstream")):
        report = bf.audit(port, model, *runs)
        assert statuses(report) == ["unchecked"] * 4 and needed in report.rows[0].cause


def test_a_transposed_inline_weight_against_a_checkpoint(tmp_path):
    model = saved(tmp_path, "bert", hidden_act="gelu", intermediate_size=32).bert
    port = InlinePort([(one.intermediate.dense, one.output.dense) for one in model.encoder.layer])
    port.stack[1].two.weight = port.stack[1].two.weight.T
    assert causes(bf.audit(port, tmp_path, port.run)) == [None, "proj_out.weight transposed"]


@pytest.mark.parametrize("bits", [None, 4])
def test_a_checkpoint_is_read_one_block_at_a_time(tmp_path, bits):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8}
    port = in_mlx_lm(tmp_path, saved(tmp_path, "llama", **LLAMA | sizes))
    if bits:
        nn.quantize(port, 32, bits)
    mx.eval(port.parameters())
    mx.reset_peak_memory()
    held = mx.get_active_memory()
    assert bf.audit(port, tmp_path)
    assert mx.get_peak_memory() - held < 2.5 * bf.from_pretrained(tmp_path, 0).spec.num_bytes
