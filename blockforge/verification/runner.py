"""Running variants of a block on its weights, in float32.

The products are NumPy's and are remembered, so that hundreds of variants share most of their work
and none waits for a compiler. The formulas are the blocks' own.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from blockforge.activations import ACTIVATIONS
from blockforge.backend import mx, tree_unflatten
from blockforge.factory import build
from blockforge.nn import routing
from blockforge.nn.block import Block
from blockforge.nn.formula import ActivationStep, FFNFormula
from blockforge.nn.norm import Norm
from blockforge.nn.residual import Residual
from blockforge.plain_mlx import primitives
from blockforge.sources.arranging import fused, unfused
from blockforge.spec import DenseSpec, MoESpec
from blockforge.verification.capture import Capture, Flags, Floats, as_rows
from blockforge.verification.modulation_slips import with_slips
from blockforge.verification.variants import Order, Variant, dense_parts

_CHUNK_TOKENS = 256
_KEPT_WEIGHTS = 2**29
_KEPT_PRODUCT_FLOATS = 2**25
_TIE_DRAWS = 32


class VariantRunner:
    def __init__(self, block: Block) -> None:
        self.spec = spec = block.weights_spec
        self.base = Variant(spec.replace(quantization=None, dtype="float32"))
        self._block, self._arrays, self._packings = block, block.weights(), spec.packings()
        sizes = [(one.inputs, one.outputs) for one in spec.projections().values()]
        kept = max(3, _KEPT_WEIGHTS // max(inputs * outputs for inputs, outputs in sizes))
        self._weight = lru_cache(kept)(self._float32_weight)
        # A few tokens at a time: these hold their input as well as their result.
        kept = max(3, _KEPT_PRODUCT_FLOATS // (8 * max(map(sum, sizes))))
        self._remembered = lru_cache(kept)(self._product_of_bytes)

    def run(self, variant: Variant, capture: Capture) -> Floats:
        """The variant's output for the capture's input."""
        block, x = self._assemble(variant), capture.x

        def call(chunk: Capture) -> Any:
            if variant.ffn_alone:
                return block["ffn"](mx.array(chunk.x))
            return block(mx.array(chunk.x), **with_slips(chunk.keywords, variant.modulation_slips))

        starts = range(0, len(x), _CHUNK_TOKENS)
        chunks = [capture.tokens(slice(start, start + _CHUNK_TOKENS)) for start in starts]
        with np.errstate(all="ignore"):  # a wrong variant may overflow
            y = np.concatenate([as_rows(call(chunk)) for chunk in chunks])
            return y + np.float32(variant.skip) * x if variant.skip else y

    def is_tied(self, variant: Variant, capture: Capture) -> Flags:
        """Which tokens could go to other experts if their logits were rounded another way."""
        if not isinstance(moe := variant.spec.ffn_spec, MoESpec):
            return np.zeros(len(capture.x), bool)
        block, inputs = self._assemble(variant), mx.array(capture.x)
        if isinstance(block, Residual):
            if not variant.ffn_alone:
                given = with_slips(capture.keywords, variant.modulation_slips)
                inputs = block.ffn_input(inputs, given.get("shift"), given.get("scale"))
            block = block["ffn"]
        logits, bias = block["router"](inputs), block["router"].get("selection_bias")
        largest = mx.maximum(mx.abs(logits).max(-1, keepdims=True), 1)
        slack = 2 * capture.precision.rounding * largest
        signs = np.random.default_rng(0).choice([-1, 1], (_TIE_DRAWS, 1, moe.num_experts))
        chosen = mx.sort(routing.choose(moe, logits + slack * mx.array(signs), bias)[0], axis=-1)
        return np.asarray((chosen != chosen[0]).any(axis=(0, -1)))

    def _assemble(self, variant: Variant) -> Block:
        block = build(variant.spec)
        parts = dense_parts(variant.spec)
        for start, dense in parts.items():
            ffn = _module_at(block, start)
            ffn.forward = partial(self._forward, variant, start, dense, ffn.get("inner_norm"))
        arrays = {}
        for key in variant.spec.tensors():
            if key.startswith(tuple(parts)) and "inner_norm." not in key:
                continue
            layer, _, name = key.rpartition(".")
            if variant.norms_swapped:
                layer = {"norm": "out_norm", "out_norm": "norm"}.get(layer, layer)
            is_weight = name == "weight"
            stored = (
                self._float32_weight(layer, None) if is_weight else self._arrays[f"{layer}.{name}"]
            )
            arrays[key] = mx.array(stored).astype(mx.float32)
        block.update(tree_unflatten(list(arrays.items())) if arrays else {})
        return block

    def _forward(
        self,
        variant: Variant,
        start: str,
        dense: DenseSpec,
        inner_norm: Norm | None,
        x: mx.array,
        experts: mx.array | None = None,
    ) -> mx.array:
        *inputs, output = (
            partial(self._project, variant, start + name, experts) for name in dense.projections()
        )

        def reordered(order: Order, x: mx.array) -> mx.array:
            whole = fused(inputs[0](x), inputs[1](x), -1, order.fuse_interleaved)
            halves = unfused(whole, -1, order.split_interleaved)
            return mx.concatenate(halves[::-1] if order.swap else halves, axis=-1)

        order = dict(variant.orders).get(start)
        hidden = replace(ActivationStep.of(dense), activation=self._activation(start, dense))
        layers: list[Any] = [partial(reordered, order), output] if order else [*inputs, output]
        if inner_norm is not None:
            layers.append(inner_norm)
        formula = FFNFormula(hidden, has_inner_norm=inner_norm is not None)
        result: mx.array = formula(primitives, layers, x)
        return result

    def _activation(self, start: str, dense: DenseSpec) -> Callable[[mx.array], mx.array]:
        """As a callable, which is not compiled."""
        own = _module_at(self._block, start).activation_step.activation
        is_own = callable(own) and dense.activation == "identity"
        return own if is_own else partial(ACTIVATIONS[dense.activation].formula, mx)

    def _project(
        self, variant: Variant, path: str, experts: mx.array | None, x: mx.array
    ) -> mx.array:
        rows, transposed = np.asarray(x), path in variant.transposed
        if experts is None:
            y = self._product(path, None, transposed, rows)
        else:
            numbers = np.asarray(experts)
            y = np.empty((len(rows), self._arrays[f"{path}.weight"].shape[-2]), np.float32)
            for number in np.unique(numbers).tolist():
                own = numbers == number
                y[own] = self._product(path, number, transposed, rows[own])
        if (bias := self._arrays.get(f"{path}.bias")) is None or path in variant.unbiased:
            return mx.array(y)
        return mx.array(y) + (bias if experts is None else bias[experts])

    def _product(self, path: str, expert: int | None, transposed: bool, x: Floats) -> Floats:
        product = self._remembered if len(x) <= 8 else self._product_of_bytes
        return product(path, expert, transposed, x.tobytes())

    def _product_of_bytes(
        self, path: str, expert: int | None, transposed: bool, data: bytes
    ) -> Floats:
        weight = self._weight(path, expert)
        x = np.frombuffer(data, np.float32).reshape(-1, weight.shape[-1])
        return ((weight.T if transposed else weight) @ x.T).T  # BLAS is quicker this way round

    def _float32_weight(self, path: str, expert: int | None) -> Floats:
        def part(name: str) -> Any:
            if (array := self._arrays.get(f"{path}.{name}")) is None:
                return None
            array = array if expert is None else array[expert]
            return array.astype(mx.float32) if mx.issubdtype(array.dtype, mx.floating) else array

        if packing := self._packings.get(path):
            parts = part("weight"), part("scales"), part("biases")
            return np.asarray(mx.dequantize(*parts, *packing, dtype=mx.float32))
        return np.asarray(part("weight"))


def _module_at(block: Block, start: str) -> Any:
    return reduce(getattr, start.split(".")[:-1], block)
