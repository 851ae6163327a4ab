import json
import subprocess
import sys

import numpy as np
import pytest
from cli.support import cli
from safetensors.numpy import save_file

import blockforge as bf


def write_config(path, **fields):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(fields))
    return path


def imported(tmp_path, *argv):
    status, out, _ = cli("import", *argv)
    assert status == 0
    (tmp_path / "ffn.yaml").write_text(out, encoding="utf-8")
    assert cli("validate", "--strict", tmp_path / "ffn.yaml").status == 0
    return bf.load_spec(tmp_path / "ffn.yaml")


def test_output_validates_and_is_the_models_block(tmp_path):
    config = write_config(tmp_path / "config.json", model_type="ernie4_5_moe")
    spec = imported(tmp_path, config, "--layer", 1, "--residual")
    assert (spec.ffn, spec.norm.eps) == (bf.preset("ernie-4.5-21b-a3b"), 1e-5)


def test_pipeline_folder_and_stack(tmp_path):
    write_config(tmp_path / "transformer/config.json", _class_name="LTX2VideoTransformer3DModel")
    assert imported(tmp_path, tmp_path, "--stack", "audio") == bf.preset("ltx-2-audio")


def test_a_files_name_stays_a_comment(tmp_path):
    config = write_config(tmp_path / "a\nbias: true\n\x1b[2J é/config.json", model_type="llama")
    assert imported(tmp_path, config) == bf.preset("llama-2-7b")


def test_t5_stored_in_float16_keeps_its_output_wide(tmp_path):
    config = write_config(tmp_path / "config.json", model_type="t5", torch_dtype="float16")
    assert imported(tmp_path, config).out_dtype == "float32"
    assert imported(tmp_path, write_config(config, model_type="t5")).overflows_float16


def test_a_quantized_folder_gives_its_quantization(tmp_path):
    settings = {"bits": 4, "group_size": 64, "model.layers.0.mlp.up_proj": {"bits": 8}}
    write_config(tmp_path / "config.json", model_type="llama", quantization=settings)
    names = "gate_proj.weight gate_proj.scales up_proj.weight up_proj.scales down_proj.weight"
    tensors = {f"model.layers.0.mlp.{name}": np.zeros(1, "float32") for name in names.split()}
    save_file(tensors, tmp_path / "model.safetensors")
    packings = imported(tmp_path, tmp_path, "--layer", 0).packings()
    assert {path: one.bits for path, one in packings.items()} == {"gate_proj": 4, "up_proj": 8}


@pytest.mark.parametrize(
    ("model_type", "cause"), [("deepseek_v3", "--layer"), ("apertus", "no spec expresses")]
)
def test_a_refusal_names_the_file_and_prints_no_spec(model_type, cause, tmp_path):
    config = write_config(tmp_path / "config.json", model_type=model_type)
    status, out, err = cli("import", config)
    assert (status, out) == (1, "")
    assert str(config) in err and cause in err


def test_needs_no_mlx(tmp_path):
    config = write_config(tmp_path / "config.json", model_type="llama")
    script = "import sys; sys.modules['mlx'] = None; from blockforge.cli import main; exit(main())"
    done = subprocess.run([sys.executable, "-c", script, "import", config], capture_output=True)
    assert b"inner_dim: 11008" in done.stdout


def test_says_which_stack_it_printed(tmp_path):
    config = write_config(tmp_path / "config.json", model_type="t5", d_model=64)
    _, out, err = cli("import", config)
    assert "t5, encoder, all 6 layers" in out and "--stack decoder" in err
    _, out, err = cli("import", config, "--stack", "decoder")
    assert "t5, decoder, all 6 layers" in out and err == ""


def test_says_when_the_width_is_only_a_default(tmp_path):
    config = write_config(tmp_path / "config.json", model_type="llama")
    assert "4096 is the family's default" in cli("import", config).err
    assert cli("import", write_config(config, model_type="llama", hidden_size=4096)).err == ""
