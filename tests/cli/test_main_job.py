"""A model config, a real layer's weights and `blockforge run` give what transformers does."""

import numpy as np
import pytest
import torch
from cli.support import cli_process
from config.support import ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.3.mlp"


@pytest.mark.hub
def test_a_layer_of_smollm2_on_the_hidden_states_of_a_sentence(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    seen = []
    model.get_submodule(LAYER).register_forward_hook(lambda _, args, y: seen.extend([*args, y]))
    tokens = AutoTokenizer.from_pretrained(MODEL)("The river froze in May.", return_tensors="pt")
    with torch.no_grad():
        model(**tokens)
    x, expected = (tensor.numpy() for tensor in seen)
    np.save(tmp_path / "x.npy", x)

    status, _, err = cli_process(
        *("run", ROOT / "configs/smollm2.yaml", "--weights", MODEL, "--prefix", LAYER),
        *("--input", "x.npy", "--output", "y.npy"),
        cwd=tmp_path,
    )

    assert status == 0, err
    y, tolerance = np.load(tmp_path / "y.npy"), 1e-5 * np.abs(expected).max()
    np.testing.assert_allclose(y, expected, rtol=0, atol=tolerance, strict=True)
