"""Tiny models of transformers, and ports of them as other people write them."""

import mlx.core as mx
import mlx.nn as nn
from auditing.support import Holder
from families.test_mlx_lm import OLD_FIELDS
from families.upstream import tiny_config, tiny_model
from mlx_lm.utils import load_model

LLAMA = {"hidden_act": "silu", "hidden_size": 64, "intermediate_size": 64, "mlp_bias": False}


def saved(folder, model_type, **changes):
    model = tiny_model(tiny_config(model_type, **changes))
    model.save_pretrained(folder)
    return model


def in_mlx_lm(folder, model, **changes):
    return load_model(folder, model_config=OLD_FIELDS | model.config.to_dict() | changes)[0]


def linear_like(theirs):
    layer = nn.Linear(theirs.in_features, theirs.out_features)
    return layer.load_weights([(k, mx.array(v.numpy())) for k, v in theirs.state_dict().items()])


class InlineLayer(nn.Module):
    """An encoder layer with no module for its FFN, as in the ports of BERT and Whisper."""

    def __init__(self, first, last, activation):
        super().__init__()
        self.two, self.one = linear_like(last), linear_like(first)
        self.attention = nn.MultiHeadAttention(first.in_features, 4)
        self.norms = [nn.LayerNorm(first.in_features) for _ in range(2)]
        self.activation = activation

    def __call__(self, x, mask):
        x = self.norms[0](x + self.attention(x, x, x, mask))
        return self.norms[1](x + self.two(self.activation(self.one(x))))


class InlinePort(Holder):
    def __init__(self, projections, activation=nn.gelu):
        super().__init__(stack=[InlineLayer(*pair, activation) for pair in projections])

    def run(self):
        x = mx.random.normal((1, 5, 32))
        for layer in self.stack:
            x = layer(x, None)
        return x
