import sys

import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def on_kernels(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the kernels are for Linux")
    monkeypatch.setattr("blockforge.nn.accelerated.FEWEST_PRODUCTS", 1)
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "1")
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        yield
