"""A patched block keeps its model's layer names, and everything that reads it goes by roles."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from patching.support import assert_close, flat

import blockforge as bf


class Host(nn.Module):
    def __init__(self, formula, **widths):
        super().__init__()
        self.formula = formula
        for name, (inputs, outputs) in widths.items():
            setattr(self, name, nn.Linear(inputs, outputs))

    def __call__(self, x):
        return self.formula(self, x)


def fused(m, x):
    gate, up = mx.split(m.both(x), 2, axis=-1)
    return m.out(nn.silu(gate) * up)


IN, OUT = (32, 64), (64, 32)
HOSTS = {
    "crossed names": lambda: Host(
        lambda m, x: m.down_proj(nn.silu(m.up_proj(x)) * m.gate_proj(x)),
        gate_proj=IN,
        up_proj=IN,
        down_proj=OUT,
    ),
    "other names": lambda: Host(lambda m, x: m.fc2(nn.silu(m.fc1(x))), fc1=IN, fc2=OUT),
    "fused": lambda: Host(fused, both=(32, 128), out=OUT),
}
every_host = pytest.mark.parametrize("make", HOSTS.values(), ids=HOSTS)


def patched(host):
    model = nn.Sequential(host)
    assert len(bf.patch(model).swapped) == 1
    return model.layers[0]


@pytest.fixture
def x():
    mx.random.seed(0)
    return 3 * mx.random.normal((20, 32))


@every_host
@pytest.mark.parametrize("quantized", [False, True])
def test_it_is_saved_as_the_same_function(make, quantized, x, tmp_path):
    host = make()
    if quantized:
        nn.quantize(host, 32)
    expected, block = host(x), patched(host)
    bf.save(block, tmp_path / "saved")
    loaded = bf.load(tmp_path / "saved")
    assert loaded.spec == block.spec
    assert_close(loaded(x), expected)


@every_host
@pytest.mark.parametrize("quantization", [None, {"group_size": 32}])
def test_weights_are_loaded_by_role(make, quantization, x, tmp_path):
    block = patched(host := make())
    other = bf.build(block.spec, quantization=quantization)
    bf.save(other, tmp_path / "saved")
    bf.load_weights(block, tmp_path / "saved")
    assert_close(block(x), other(x))
    assert block.parameters().keys() == host.parameters().keys()


def test_a_fused_layer_cannot_take_halves_that_are_packed_differently(tmp_path):
    block = patched(HOSTS["fused"]())
    quantization = {"group_size": 32, "overrides": {"up_proj": False}}
    bf.save(bf.build(block.spec, quantization=quantization), tmp_path / "saved")
    before = flat(block.parameters())
    with pytest.raises(bf.BlockforgeError, match="gate and up are one layer"):
        bf.load_weights(block, tmp_path / "saved")
    assert all(before[key] is array for key, array in flat(block.parameters()).items())


def test_verify_names_crossed_roles(x):
    host = HOSTS["crossed names"]()
    usual = host.down_proj(nn.silu(host.gate_proj(x)) * host.up_proj(x))
    report = bf.verify(patched(host), x, usual)
    assert [match.change for match in report.matches] == ["gate and up swapped"]


@every_host
def test_verify_names_an_activation_under_any_layer_names(make, x, tmp_path):
    block = patched(make())
    bf.save(block, tmp_path / "saved")
    upstream = bf.load_weights(bf.build(block.spec, activation="relu"), tmp_path / "saved")
    report = bf.verify(block, x, upstream(x))
    assert [match.change for match in report.matches] == ["activation: relu"]
