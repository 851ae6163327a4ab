import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from blockforge import BlockforgeError
from blockforge.reference import llama_mlp_block, rms_norm, swiglu_ffn


def test_worked_examples():
    np.testing.assert_allclose(rms_norm([[3, 4]], np.ones(2)), [[0.8485, 1.1314]], atol=1e-4)
    y = swiglu_ffn([[1, -1]], [[1], [0]], [[2], [1]], [[1, 0.5]])
    np.testing.assert_allclose(y, [[0.7311, 0.3655]], atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_nothing_overflows():
    assert swiglu_ffn([[-1e4]], [[1]], [[1]], [[1]]) == 0
    assert rms_norm(np.float16([600, 600]), np.float16([1, 1])).tolist() == [1, 1]


@torch.no_grad()
def test_against_transformers():
    torch.manual_seed(0)
    mlp = LlamaMLP(LlamaConfig(hidden_size=8, intermediate_size=20, num_attention_heads=1))
    norm, x = LlamaRMSNorm(8), 1e-3 * torch.randn(2, 3, 8)
    norm.weight.normal_()
    matrices = [layer.weight.numpy().T for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    y, expected = llama_mlp_block(x.numpy(), norm.weight.numpy(), *matrices), x + mlp(norm(x))
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def test_a_transposed_weight_is_named():
    with pytest.raises(BlockforgeError, match=r"W_gate has shape \(3, 2\)"):
        swiglu_ffn(np.ones(2), np.ones((3, 2)), np.ones((3, 2)), np.ones((2, 3)))
