"""A spec inside a user's own pydantic model, and inside a Hydra config."""

import hydra
import jsonschema
import pydantic
import pytest
import yaml
from config.support import GATED, MOE, RESIDUAL, write
from omegaconf import OmegaConf

import blockforge as bf
from blockforge.config.loading import resolve_spec


class ModelConfig(pydantic.BaseModel):
    ffn: bf.FFNSpec
    more: list[bf.FFNSpec] = []
    spare: bf.FFNSpec | None = None


WRITTEN = [
    "t5-small",
    {"preset": "llama-4-scout", "top_k": 2},
    RESIDUAL | {"ffn": "t5-small", "norm": {"type": "layer", "eps": 1e-5, "bias": False}},
    {"type": "plain", "activation": "relu", "mult": "8/3"},
    MOE | {"quantization": {"group_size": 32, "overrides": {"up_proj": False}}},
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("written", WRITTEN)
def test_a_users_model_reads_and_dumps_specs(written):
    config = ModelConfig(ffn=written, more=[written])
    assert config.ffn == config.more[0] == resolve_spec(written)
    assert ModelConfig(ffn=config.ffn).ffn == config.ffn
    for options in ({}, {"exclude_defaults": True}, {"exclude_unset": True}, {"by_alias": False}):
        assert ModelConfig.model_validate(config.model_dump(**options)) == config
        assert ModelConfig.model_validate_json(config.model_dump_json(**options)) == config


def test_a_users_model_has_our_advice_under_its_own_field():
    with pytest.raises(pydantic.ValidationError, match="did you mean 'inner_dim'") as caught:
        ModelConfig(ffn=GATED | {"d_ff": 4})
    assert caught.value.errors()[0]["loc"] == ("ffn",)


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_a_users_model_has_a_json_schema(mode):
    validator = jsonschema.Draft202012Validator(ModelConfig.model_json_schema(mode=mode))
    for written in WRITTEN:
        validator.validate({"ffn": written})
        validator.validate(ModelConfig(ffn=written).model_dump(mode="json"))
    assert not validator.is_valid({"ffn": GATED | {"inner_dim": 0}})


HYDRA = """\
hidden: 8
ffn:
  type: residual
  norm: {type: rms, eps: 1e-5}
  ffn:
    type: gated
    activation: silu
    inner_dim: ${hidden}
block:
  _target_: blockforge.build
  _args_: ["${ffn}"]
  dim: ${hidden}
"""


def test_hydra_instantiates_a_block_from_a_file_that_also_validates(tmp_path):
    path = write(tmp_path, HYDRA)
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        config = hydra.compose("model", ["hidden=4"])
    assert hydra.utils.instantiate(config.block).spec.ffn.inner_dim == 4
    assert bf.load_spec(path) == resolve_spec(OmegaConf.load(path).ffn)


@pytest.mark.parametrize("kind", ["file", "dict", "DictConfig"])
def test_a_key_means_the_same_in_a_file_and_in_a_mapping(tmp_path, kind):
    data = {"todo": "???", "layers": [{"attn": 1}, {"mlp": GATED}], "a.b": {3: GATED}}
    data |= {"one": [GATED], "two": [GATED, "t5-small"], "flag": True}
    path = write(tmp_path, yaml.safe_dump(data))
    source = {"file": path, "dict": data, "DictConfig": OmegaConf.create(data)}[kind]
    for key in ("layers.*.mlp", "layers.1.mlp", "layers.-1.mlp", "a.b.3", "*.3", "one", "two.0"):
        assert resolve_spec(source, key) == resolve_spec(GATED)
    for key, message in [
        ("two.*", r"2 specs.*'two\.0', 'two\.1'"),
        ("layers.0.mlp", "no spec at"),
        ("flag", "no spec at"),
        ("todo", r"error\[unresolved\] todo" if kind != "dict" else "todo.preset"),
    ]:
        with pytest.raises(bf.BlockforgeError, match=message):
            resolve_spec(source, key)


@pytest.mark.parametrize("value", ["???", "${absent}"])
def test_what_omegaconf_cannot_resolve_is_our_error_unless_overridden(value):
    config = OmegaConf.create({"ffn": GATED | {"dim": value}})
    with pytest.raises(bf.BlockforgeError, match=r"error\[unresolved\] dim: \w+"):
        resolve_spec(config.ffn)
    assert resolve_spec(config, "ffn", dim=4).dim == 4
