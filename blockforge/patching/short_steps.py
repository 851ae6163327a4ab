"""MLX's RMS norm and RoPE in fewer steps, for inference on a CPU.

There MLX makes them of 13 and 31 operations. Each has a fixed cost, and in a small model those add
up to more than its matrix products.
"""

from functools import lru_cache
from typing import Any

from blockforge.backend import mx, nn
from blockforge.cpu.choice import step_kernels
from blockforge.dispatch import is_plain_inference


class ShortRMSNorm(nn.RMSNorm):
    def __call__(self, x: mx.array) -> Any:
        y = step_kernels().rms_norm(x, self["weight"], self.eps) if is_plain_inference() else None
        return super().__call__(x) if y is None else y


class ShortRoPE(nn.RoPE):
    """The same products and sums as MLX's, with sines and cosines that all layers share."""

    def __call__(self, x: mx.array, offset: Any = 0) -> Any:
        is_usual = not (self.traditional or self.dims % 2 or self.keys())  # keys: own frequencies
        fits = x.ndim > 2 and x.shape[-1] == self.dims and type(offset) is int
        if not (is_usual and fits and is_plain_inference()):
            return super().__call__(x, offset)
        cosines, sines = _factors(x.shape, x.dtype, self.base, self.scale, offset)
        first, second = mx.split(x, 2, -1)
        return x * cosines + mx.concatenate([second, first], -1) * sines


SHORT_CLASSES: dict[type, type] = {nn.RMSNorm: ShortRMSNorm, nn.RoPE: ShortRoPE}


@lru_cache(8)
def _factors(
    shape: tuple[int, ...], dtype: mx.Dtype, base: float, scale: float, offset: int
) -> list[mx.array]:
    """What multiplies x, and x with its halves exchanged. MLX's rotation of (1, 0) gives both."""
    *_, length, dims = shape
    unit = mx.broadcast_to((mx.arange(dims) < dims // 2).astype(dtype), (1, length, dims))
    turned = mx.fast.rope(unit, dims, traditional=False, base=base, scale=scale, offset=offset)
    cos, sin = mx.split(turned, 2, -1)
    factors = [mx.broadcast_to(mx.concatenate(two, -1), shape) for two in ([cos, cos], [-sin, sin])]
    mx.eval(factors)
    return factors
