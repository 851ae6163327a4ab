import os

import pytest
from hypothesis import HealthCheck, settings

# MLX would otherwise round float32 matmuls to TF32 on recent GPUs.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["kernels", "mlx"])
def both_ways(request, monkeypatch):
    """Run a test with the CPU kernels off, and with every call that they can take on them."""
    if request.param == "kernels":
        from cpu.watch import watched_kernels  # most tests need no MLX

        yield from watched_kernels(monkeypatch)
    else:
        monkeypatch.setenv("BLOCKFORGE_KERNELS", "0")
        yield
