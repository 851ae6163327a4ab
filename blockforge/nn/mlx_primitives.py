"""The formula's primitives in plain MLX, which run on every device and under every transform."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from blockforge.backend import mx
from blockforge.nn.formula import Hidden


def project(layer: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
    return layer(x)


def project_halves(layer: Callable[[mx.array], mx.array], x: mx.array) -> Sequence[mx.array]:
    return list(mx.split(layer(x), 2, axis=-1))


def elementwise(function: Hidden, *arrays: mx.array) -> mx.array:
    run = _fused(function, arrays[0].dtype) if function.is_named else partial(function, mx)
    return run(*arrays)


@cache
def _fused(function: Hidden, dtype: mx.Dtype) -> Callable[..., mx.array]:
    plain = partial(function, mx)
    fused = mx.compile(plain, shapeless=True)
    if mx.default_device() == mx.cpu:
        # MLX compiles with the machine's C++ compiler, and a broken one fails only at evaluation,
        # far from here. Find out now; the kernel that this builds is the one used afterwards.
        sample = mx.array([[0.0, 1.0], [2.0, 3.0]], dtype)
        try:
            mx.eval(fused(*(mx.array(sample) for _ in range(1 + function.gated))))
        except RuntimeError:
            return plain
    return fused
