import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def seeded_both_ways(both_ways):
    mx.random.seed(0)
