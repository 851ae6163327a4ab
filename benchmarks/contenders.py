"""The same dense block with the same weights, in each library. Runs in that library's process."""

import tracemalloc
from copy import deepcopy
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import blockforge as bf
from benchmarks.harness import seconds_per_call

# Plain MLX and PyTorch round every step to 16 bits, and MLX sums quantized products in 16 bits.
TOLERANCES = {"float32": 1e-5, "bfloat16": 3e-2, "float16": 4e-3, "4 bits in float16": 1e-1}
QUANTIZATIONS = {"4 bits in float16": {}, "4 bits": {}, "8 bits": {"bits": 8}}
QUANTIZATIONS |= {mode: {"mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")}
BLOCKS_IN_TURN = 4  # so that none of their weights is still in the cache


class Case(NamedTuple):
    preset: str
    dtype: str
    tokens: int
    dim: int | None = None  # shrinks the preset
    compiled: bool = False
    frozen: bool = False  # so that the only gradient is the input's
    lora: bool = False
    blocks: int = 1  # equal ones that take turns; the time is that of one

    @property
    def spec(self):
        spec = bf.preset(self.preset)
        return spec.replace(dim=self.dim, mult=4) if self.dim else spec

    def __str__(self):
        dim = f" at dim {self.dim}" if self.dim else ""
        notes = self.compiled * ", compiled" + self.frozen * ", frozen" + self.lora * ", LoRA"
        return f"{self.preset}{dim}, {self.dtype}, {self.tokens} tokens{notes}"


def random_values(shape, seed, bound=1.0):
    return (np.random.default_rng(seed).random(shape, np.float32) * 2 - 1) * np.float32(bound)


def weights_of(spec):
    for seed, (key, shape) in enumerate(spec.parameter_shapes().items()):
        yield key, random_values(shape, seed, (3 / shape[-1]) ** 0.5)


def mlx_dtype(name):
    import mlx.core as mx

    if name == "4 bits in float16":
        return mx.float16
    return mx.bfloat16 if name in QUANTIZATIONS else getattr(mx, name)


@lru_cache(1)
def _mlx_blocks(library, case):
    import mlx.core as mx
    from mlx.utils import tree_map

    mx.clear_cache()
    blocks = [_mlx_block(library, case)]
    for _ in range(case.blocks - 1):
        blocks.append(deepcopy(blocks[0]))
        blocks[-1].update(tree_map(lambda array: array * 1, blocks[0].parameters()))
    mx.eval([block.state for block in blocks])
    return blocks


def _mlx_block(library, case):
    import mlx.core as mx
    import mlx.nn as nn

    spec, dtype = case.spec, case.dtype
    if library == "blockforge":
        block = bf.build(spec)
    elif library == "mlx-lm":
        from mlx_lm.models.llama import MLP

        sizes = {"hidden_size": spec.dim, "intermediate_size": spec.inner_dim}
        block = MLP(SimpleNamespace(**sizes, mlp_bias=spec.bias))
    else:
        from mlx_arsenal.ffn import FeedForward, GatedFFN

        name = spec.activation.replace("gelu_tanh", "gelu_approx")
        options = {"inner_dim": spec.inner_dim, "bias": spec.bias}
        if spec.type == "gated":
            block = GatedFFN(spec.dim, gate_activation=name, **options)
        else:
            block = FeedForward(spec.dim, activation=name, **options)
    block.load_weights([(key, mx.array(w, mlx_dtype(dtype))) for key, w in weights_of(spec)])
    if dtype in QUANTIZATIONS:
        nn.quantize(block, **QUANTIZATIONS[dtype])
    if case.frozen or case.lora:
        block.freeze()
    if case.lora:
        from mlx_lm.tuner.lora import LoRALinear

        block.update_modules(
            {name: LoRALinear.from_base(block[name]) for name in spec.projections()}
        )
    return block


def _mlx_call(library, case, gradients):
    import mlx.core as mx
    import mlx.nn as nn

    block, *others = _mlx_blocks(library, case._replace(tokens=0, compiled=False))
    x = mx.array(random_values((case.tokens, case.spec.dim), 99), mlx_dtype(case.dtype))

    def loss(inputs):
        block.update(inputs["weights"])
        return (block(inputs["x"]) * x).sum()

    weights = block.trainable_parameters()
    step = mx.value_and_grad(loss)
    forward = mx.compile(block.__call__) if case.compiled else block

    def call():
        if not gradients:
            for other in others:
                mx.eval(other(x))
            result = forward(x)
            mx.eval(result)
            return [result]
        value, found = step({"x": x, "weights": weights})
        block.update(weights)
        mx.eval(value, found)
        return [found["x"], *(array for _, array in nn.utils.tree_flatten(found["weights"]))]

    return call


def _sample(array):
    """Up to 64 rows from all over an output, as float32."""
    rows = array[:: max(1, len(array) // 64)]
    if hasattr(rows, "float"):
        return rows.float().cpu().numpy()
    return np.array(rows.astype(mlx_dtype("float32")))


@lru_cache(1)
def _torch_blocks(spec, dtype, count):
    import torch

    block = {key: torch.from_numpy(w).to(getattr(torch, dtype)) for key, w in weights_of(spec)}
    return [{key: weight.clone() for key, weight in block.items()} for _ in range(count)]


def _torch_call(case, gradients):
    import torch
    import torch.nn.functional as F

    spec, blocks = case.spec, _torch_blocks(case.spec, case.dtype, case.blocks)
    x = torch.from_numpy(random_values((case.tokens, spec.dim), 99)).to(getattr(torch, case.dtype))
    activations = {"gelu_tanh": lambda h: F.gelu(h, approximate="tanh")}
    activate = activations.get(spec.activation) or getattr(F, spec.activation)
    torch.set_grad_enabled(gradients)

    def forward(weights):
        gate, *up, down = (
            (weights[f"{n}.weight"], weights.get(f"{n}.bias")) for n in spec.projections()
        )
        hidden = activate(F.linear(x, *gate))
        return F.linear(hidden * F.linear(x, *up[0]) if up else hidden, *down)

    if not gradients:
        return lambda: list(map(forward, blocks))
    trained = [one.requires_grad_() for one in (x, *blocks[0].values())]
    return lambda: torch.autograd.grad((forward(blocks[0]) * x.detach()).sum(), trained)


def forward_seconds(library, case, gradients=False):
    make = _torch_call if library == "PyTorch" else partial(_mlx_call, library)
    seconds, results = seconds_per_call(make(case, gradients))
    return seconds / case.blocks, _sample(results[0])


def gradient_seconds(library, case):
    return forward_seconds(library, case, gradients=True)


def working_bytes(library, case, gradients=False):
    """The peak of MLX's and NumPy's memory in one call, beyond its arguments and results."""
    import mlx.core as mx

    _mlx_call(library, case._replace(tokens=32), gradients)()  # compiling is not working memory
    call = _mlx_call(library, case, gradients)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    results = call()
    peak = mx.get_peak_memory() - before + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - sum(array.nbytes for array in results), _sample(results[0])


def gradient_working_bytes(library, case):
    return working_bytes(library, case, gradients=True)


def reading_seconds(_library, size):
    """How long PyTorch's quickest pass over this many bytes takes: the memory's bandwidth."""
    import torch

    matrix = torch.ones(size // 4 // 1024, 1024)
    passes = (matrix.sum, matrix.max, lambda: matrix @ matrix[0])
    return min(seconds_per_call(one, 0.2)[0] for one in passes)
