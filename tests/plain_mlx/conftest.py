import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def seeded_without_kernels(monkeypatch):
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    mx.random.seed(0)
