import math
import os
from unittest import mock

import mlx.core as mx
import numpy as np
from nn.support import as_float64


def in_plain_mlx(function, *arguments):
    with mock.patch.dict(os.environ, BLOCKFORGE_KERNELS="0"):
        return function(*arguments)


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf, otypes="d")(x / math.sqrt(2))),
}


def in_float64(block, x):
    """A dense block's output, from NumPy."""

    def project(name, x):
        layer = block[name]
        weight = layer.weight
        if "scales" in layer:
            affine = [
                layer[k].astype(mx.float32) for k in ("scales", "biases") if "biases" in layer
            ]
            settings = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
            weight = mx.dequantize(
                weight, *(affine or [layer.scales]), **settings, dtype=mx.float32
            )
        return x @ as_float64(weight).T + as_float64(layer.get("bias", 0))

    spec = block.spec
    gate, *up = (project(name, as_float64(x)) for name in spec.input_names)
    return project(spec.output_name, math.prod(up, start=ACTIVATIONS[spec.activation](gate)))
