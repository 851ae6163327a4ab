import pytest
import torch
from checkpoint.conftest import without_compilers  # noqa: F401
from sources.conftest import hub  # noqa: F401


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
