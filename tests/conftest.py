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
    """Run a test on the CPU kernels, however small its block, and again with them turned off."""
    monkeypatch.setattr("blockforge.nn.accelerated.FEWEST_PRODUCTS", 1)
    monkeypatch.setenv("BLOCKFORGE_KERNELS", "1" if request.param == "kernels" else "0")
