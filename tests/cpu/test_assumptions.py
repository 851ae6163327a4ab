"""With an MLX that breaks what we assume of it, the numbers stay right."""

import mlx.core as mx
import numpy as np
import pytest
from cpu.support import in_float64, in_plain_mlx
from mlx.utils import tree_flatten
from nn.support import GATED, assert_close

import blockforge as bf
from blockforge.cpu import choice
from blockforge.plain_mlx import tracing


@pytest.fixture(autouse=True)
def checked_afresh(kernels):
    from blockforge.cpu.memory import arrays_can_be_written

    checks = [choice._load_kernels, arrays_can_be_written, tracing.evaluation_keeps_graphs]
    assert tracing.in_transform() is False  # its own check must see the real MLX
    kernels.is_strict = False
    for check in checks:
        check.cache_clear()
    yield
    for check in checks:
        check.cache_clear()


def cutting_the_graph(real_eval, *trees):
    real_eval(*trees)
    for _, array in tree_flatten(list(trees)):
        if isinstance(array, mx.array):
            array[...] = mx.stop_gradient(array)


def with_another_error(real_eval, *trees):
    try:
        real_eval(*trees)
    except ValueError as error:
        raise RuntimeError from error


@pytest.mark.parametrize("broken_eval", [cutting_the_graph, with_another_error])
def test_evaluating_during_a_transform(broken_eval, kernels, monkeypatch):
    block, x = bf.build(GATED, dim=32), mx.random.normal((2, 3, 32))
    slope = mx.grad(lambda x: mx.sin(block(2 * x)).sum())
    expected, real_eval = in_plain_mlx(slope, x), mx.eval
    monkeypatch.setattr(mx, "eval", lambda *trees: broken_eval(real_eval, *trees))
    with pytest.warns(UserWarning, match="gradients run in plain MLX"):
        assert_close([slope(x), mx.vmap(slope)(x)], [expected, expected])
    assert not kernels.forward


def lending_a_copy(monkeypatch):
    from blockforge.cpu.kernels.program import address_of

    copies = []

    def address_of_copy(array):
        copies.append(np.array(array))
        return address_of(copies[-1])

    monkeypatch.setattr("blockforge.cpu.memory.address_of", address_of_copy)


def sharing_zeros(monkeypatch):
    zeros, made = mx.zeros, {}
    monkeypatch.setattr(mx, "zeros", lambda *a: made.setdefault(a, zeros(*a)))


def lending_read_only(monkeypatch):
    from blockforge.cpu.kernels.program import address_of

    monkeypatch.setattr(
        "blockforge.cpu.memory.address_of", lambda a: address_of(memoryview(a).toreadonly())
    )


@pytest.mark.parametrize("breakage", [lending_a_copy, sharing_zeros, lending_read_only])
def test_writing_into_an_array(breakage, monkeypatch):
    block, inputs = bf.build(GATED, dim=32), mx.random.normal((2, 1100, 32))
    breakage(monkeypatch)
    with pytest.warns(UserWarning, match="blocks run in plain MLX"):
        outputs = [block(x) for x in inputs]
    assert_close(outputs, [in_float64(block, x) for x in inputs])
    assert "release of MLX" in bf.uses_kernels(block, inputs).reason
