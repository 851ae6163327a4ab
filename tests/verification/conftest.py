import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def without_compilers(monkeypatch):
    """These tests are about weights; compiling each activation would take most of their time."""
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
    mx.random.seed(0)
    mx.disable_compile()
    yield
    mx.enable_compile()
