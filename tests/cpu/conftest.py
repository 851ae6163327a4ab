import mlx.core as mx
import pytest
from cpu.watch import watched_kernels


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        yield from watched_kernels(monkeypatch)
