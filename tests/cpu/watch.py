"""Failing a test of the kernels when plain MLX did the work, which gives the same numbers."""

import os
import sys
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import pytest

from blockforge import dispatch
from blockforge.cpu import choice
from blockforge.nn.layers import ExpertLinear, Router
from blockforge.plain_mlx import derivatives, tracing

LAYERS = {nn.Linear, nn.QuantizedLinear, ExpertLinear, Router}


class KernelWatch:
    """Notes what the kernels ran, and fails a call that should have run on them and didn't."""

    def __init__(self, monkeypatch):
        from blockforge.cpu.call import KernelCall
        from blockforge.cpu.kernels.compiler import HAS_FLOAT16

        self.is_strict = True
        self.forward, self.backward = [], []  # the signatures of the calls
        self._has_gradient = False
        self._dtypes = {mx.float32, mx.bfloat16, *[mx.float16] * HAS_FLOAT16}
        run, run_kernels, gradients_of = dispatch.run, KernelCall._run, derivatives.gradients_of

        def watched_run(owner, formula, layers, x, *rest):
            before = len(self.forward)
            y = run(owner, formula, layers, x, *rest)
            if len(self.forward) == before and self._is_for_kernels(formula, layers, x):
                pytest.fail(f"a call of {type(owner).__name__} did not run on the kernels")
            return y

        def watched_kernels(call, trained, *rest):
            run_kernels(call, trained, *rest)
            (self.forward if trained is None else self.backward).append(call.signature)

        def watched_gradients(*arguments):
            self._has_gradient |= bool(self.forward) and _are_switched_on()
            return gradients_of(*arguments)

        monkeypatch.setattr(dispatch, "run", watched_run)
        monkeypatch.setattr(KernelCall, "_run", watched_kernels)
        monkeypatch.setattr(derivatives, "gradients_of", watched_gradients)

    def check_gradients(self):
        if self.is_strict and self._has_gradient:
            assert set(self.backward), "no gradient ran on the kernels"

    def _is_for_kernels(self, formula, layers, x):
        """What the manual promises, stated apart from the code that decides."""
        if not (self.is_strict and _are_switched_on()) or dispatch._dry_run.get() is not None:
            return False
        if not (x.size and LAYERS.issuperset(map(type, layers))) or formula.opaque_step:
            return False
        arrays = [x, *(array for layer in layers for array in layer.parameters().values())]
        if not {array.dtype for array in arrays} <= self._dtypes | {mx.uint32, mx.uint8}:
            return False
        if not tracing.in_transform():
            return True
        return not tracing.in_shapeless_trace() and tracing.evaluate_keeping_graph(arrays)


def _are_switched_on():
    is_on = os.environ["BLOCKFORGE_KERNELS"] == "1" and choice.FEWEST_PRODUCTS == 1
    return is_on and mx.default_device() == mx.cpu


def use_pairs(monkeypatch, is_on):
    """Whether bfloat16 is multiplied in pairs: by the CPU's instruction, or by its stand-in."""
    from blockforge.cpu import call

    monkeypatch.setattr(call, "HAS_BFLOAT16", is_on)
    monkeypatch.setattr(call, "call_for", cache(call.call_for.__wrapped__))


def watched_kernels(monkeypatch):
    """For a fixture: the kernels are on for calls of any size, and have to run them."""
    if sys.platform != "linux":
        pytest.skip("the kernels are for Linux")
    pytest.importorskip("numba")
    monkeypatch.setattr(choice, "FEWEST_PRODUCTS", 1)
    monkeypatch.setattr(choice, "FEWEST_ACTIVATIONS", 1)
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "1")
    watch = KernelWatch(monkeypatch)
    use_pairs(monkeypatch, False)  # or the rounding would depend on this CPU
    yield watch
    watch.check_gradients()
