"""`patch` on mlx-lm's own models, and mlx-lm's tools on patched ones."""

import copy
import pickle
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import pytest
from mlx.utils import tree_unflatten
from mlx_lm.generate import generate_step
from mlx_lm.models.step3p5 import ClampedSwiGLU
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.tuner.trainer import TrainingArgs, train
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from patching.support import TOKENS, assert_close, flat, logits, tiny_config, tiny_model

import blockforge as bf
from blockforge.cpu.layers import LINEAR_LAYERS

LORA = {"rank": 2, "scale": 4.0, "dropout": 0.0}

ARCHITECTURES = {
    "llama": {"gated silu"},
    "gemma": {"gated gelu"},  # transformers has the tanh form here; the host's must stay
    "gemma2": {"gated gelu_tanh"},
    "phi3": {"gated silu"},  # fused
    "qwen": {"gated silu"},  # its gate is the second layer to be called
    "gpt2": {"plain gelu_tanh"},
    "nemotron": {"plain relu2"},
    "mixtral": {"gated silu experts"},
    "qwen2_moe": {"gated silu experts", "gated silu"},
    "deepseek_v3": {"gated silu experts", "gated silu"},
    "gpt_oss": {"gated quick_gelu experts, clamp 7, up_offset 1"},
    "phixtral": {"plain gelu_tanh experts"},
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_logits_and_weights_stay(model_type, both_ways):
    model = tiny_model(model_type)
    long = [list(range(40))]  # enough for tokens to be sorted by expert
    before, weights = (logits(model), logits(model, long)), flat(model.parameters())
    report = bf.patch(model)
    assert (set(report.swapped.values()), report.left) == (ARCHITECTURES[model_type], {})
    modules = dict(model.named_modules())
    assert all(type(modules[path]).__module__.startswith("blockforge") for path in report.swapped)
    assert_close(logits(model), before[0])
    assert_close(logits(model, long), before[1])
    after = flat(model.parameters())
    assert list(after) == list(weights)
    assert all(after[key] is weights[key] for key in weights)


def test_an_activation_with_weights_is_left():
    report = bf.patch(tiny_model("apertus"))
    assert not report.swapped
    assert "act_fn.alpha_p" in report.left["model.layers.1.mlp"]


def test_clamped_layers_keep_their_clamp_among_plain_ones():
    """Step 3.5 clamps after the activation, and only in some layers."""
    model = nn.Sequential(SwitchGLU(8, 16, 4), SwitchGLU(8, 16, 4, activation=ClampedSwiGLU(7.0)))
    kinds = list(bf.patch(model).swapped.values())
    assert kinds == ["gated silu experts", "gated silu experts, clamp 7, clamp_on activation"]


def test_patching_twice_changes_nothing():
    model = tiny_model("qwen2_moe")
    first, modules = bf.patch(model), model.modules()
    second = bf.patch(model)
    assert not second.swapped
    assert second.left == dict.fromkeys(first.swapped, "it is already a blockforge block")
    assert all(a is b for a, b in zip(modules, model.modules(), strict=True))


def test_modes_and_frozen_weights_stay():
    model = tiny_model("qwen2_moe").freeze()
    model.layers[0].mlp.train().switch_mlp.up_proj.unfreeze()
    modes = {path: module.training for path, module in model.named_modules()}
    bf.patch(model)
    assert modes == {path: module.training for path, module in model.named_modules()}
    assert list(flat(model.trainable_parameters())) == [
        "model.layers.0.mlp.switch_mlp.up_proj.weight"
    ]


def test_a_swapped_block_knows_its_spec():
    model = tiny_model("phi3")
    model.set_dtype(mx.bfloat16)
    bf.patch(model)
    nn.quantize(model, 32, 8, class_predicate=lambda path, _: path.endswith("gate_up_proj"))
    linear_to_lora_layers(model, 1, LORA)
    plain, adapted = (layer.mlp.spec for layer in model.layers)
    assert (plain.type, plain.dim, plain.inner_dim, plain.dtype) == ("gated", 32, 96, "bfloat16")
    packings = dict.fromkeys(["gate_proj", "up_proj"], (32, 8, "affine"))
    assert plain.packings() == adapted.packings() == packings


def test_a_patched_model_can_be_copied():
    model = tiny_model("qwen2_moe")
    bf.patch(model)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(logits(clone), logits(model))


def gradients(model):
    loss = nn.value_and_grad(model, lambda: mx.sin(model(mx.array(TOKENS))).sum())
    return flat(loss()[1])


@pytest.mark.parametrize("form", ["float", "quantized", "lora", "dora", "quantized lora"])
def test_outputs_and_gradients_of_prepared_models(form, both_ways):
    model = tiny_model("llama" if form == "dora" else "qwen2_moe")
    if "quantized" in form:
        nn.quantize(model, group_size=32)
    if "ora" in form:
        linear_to_lora_layers(model.freeze(), 2, LORA, use_dora=form == "dora")
        adapters = flat(model.trainable_parameters())
        moved = {key: a + 0.1 * mx.random.normal(a.shape) for key, a in adapters.items()}
        model.update(tree_unflatten(moved))
    before, wanted = logits(model), gradients(model)
    mx.eval(wanted)
    report = bf.patch(model)
    assert report.swapped and not report.left
    assert_close(logits(model), before)
    for key, gradient in gradients(model).items():
        assert_close(gradient, wanted[key])


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_sixteen_bit_experts_run_on_cpu(dtype, both_ways):
    """Two experts of 4x4 ones on four ones, where mlx-lm's own layers fail on CPU."""
    model = nn.Sequential(SwitchGLU(4, 4, 2, activation=lambda up, gate: up * gate))
    model.apply(lambda array: mx.ones(array.shape, dtype))
    bf.patch(model)
    y = model.layers[0](mx.ones((1, 4), dtype), mx.array([[1, 0]]))
    assert (y.dtype, y.tolist()) == (dtype, [[[64] * 4] * 2])


def test_lora_trains_on_sixteen_bit_experts():
    """On a CPU mlx-lm's own layers fail here, so the reference is the same weights in float32."""
    ours, stock = tiny_model("mixtral"), tiny_model("mixtral")
    for model in (ours, stock):
        model.set_dtype(mx.float16)
        mx.random.seed(1)
        linear_to_lora_layers(model.freeze(), 2, LORA)
    stock.set_dtype(mx.float32)
    assert not bf.patch(ours).left
    got, wanted = gradients(ours), gradients(stock)
    keys = [key for key in wanted if "switch_mlp" in key and key.endswith("lora_b")]
    assert len(keys) == 6
    for key in keys:
        assert_close(got[key], wanted[key], tolerance=2e-2)


@pytest.mark.parametrize("quantized", [False, True])
def test_host_experts_on_and_off_the_kernels(quantized, both_ways):
    host = SwitchGLU(64, 128, 4, bias=True)
    host.apply(lambda array: 0.2 * mx.random.normal(array.shape))
    model = nn.Sequential(copy.deepcopy(host))
    bf.patch(model)
    if quantized:
        nn.quantize(host)
        nn.quantize(model)
    x, indices = mx.random.normal((20, 64)), mx.random.randint(0, 4, (20, 2))
    assert_close(model.layers[0](x, indices), host(x, indices))
    if mx.default_device() == mx.cpu:
        assert all(type(layer) in LINEAR_LAYERS for layer in model.layers[0]._layers())


def test_a_layer_with_an_array_that_ours_lack_is_called_itself():
    model = nn.Sequential(SwitchGLU(32, 32, 2))
    bf.patch(model)
    experts = model.layers[0]
    experts.up_proj.global_scale = mx.ones(2)
    assert experts._layers()[1] is experts.up_proj


def generated(model, prompt, count):
    return [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=count)]


def fine_tuned(model, folder):
    """The steps of `mlx_lm.lora`, which leave the adapters in `folder`."""
    mx.random.seed(1)
    linear_to_lora_layers(model.freeze(), 2, LORA)
    folder.mkdir()
    save_config({"num_layers": 2, "lora_parameters": LORA}, folder / "adapter_config.json")
    arguments = TrainingArgs(batch_size=1, iters=2, adapter_file=folder / "adapters.safetensors")
    train(model, optim.SGD(0.1), [(TOKENS[0], 0)], args=arguments)
    return model.eval()


@pytest.mark.parametrize("model_type", ["phi3", "qwen2_moe"])
def test_quantize_train_fuse_save_and_reload(model_type, tmp_path, both_ways):
    def quantized(patch):
        model = tiny_model(model_type)
        assert not patch or bf.patch(model).swapped
        return quantize_model(model, tiny_config(model_type), group_size=32, bits=8)

    (model, config), (stock, stock_config) = quantized(patch=True), quantized(patch=False)
    assert config == stock_config
    untrained = logits(stock)
    assert_close(logits(model), untrained)

    trained = logits(fine_tuned(model, tmp_path / "ours"))
    assert mx.abs(trained - untrained).max() > 0.01
    assert_close(trained, logits(fine_tuned(stock, tmp_path / "stock")))
    assert_close(logits(load_adapters(quantized(patch=False)[0], tmp_path / "ours")), trained)

    fused = [(k, m.fuse(dequantize=False)) for k, m in model.named_modules() if hasattr(m, "fuse")]
    model.update_modules(tree_unflatten(fused))
    save_model(tmp_path, model)
    save_config(config, tmp_path / "config.json")
    reloaded, _ = load_model(tmp_path)
    assert_close(logits(reloaded), logits(model))
    assert generated(reloaded, TOKENS[0], 5) == generated(model, TOKENS[0], 5)


@pytest.mark.hub
def test_smollm2_generates_the_same_tokens():
    model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    # In bfloat16 the order of a sum, which follows the CPU's vector width, can tip a token.
    model.set_dtype(mx.float32)
    prompt = tokenizer.encode("The capital of France is")
    before = generated(model, prompt, 8)
    assert "Paris" in tokenizer.decode(before)
    scores = logits(model, [prompt])
    report = bf.patch(model)
    assert (len(report.swapped), report.left) == (30, {})
    assert_close(logits(model, [prompt]), scores)
    assert generated(model, prompt, 8) == before


def test_mlx_lm_is_not_imported():
    code = "import sys, blockforge; blockforge.patch; assert 'mlx_lm' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
