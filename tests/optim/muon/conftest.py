import pytest
import torch

from fusestep.backends.cpu.launch import CpuBatch
from fusestep.backends.matrix_ops import Algebra


@pytest.fixture(autouse=True)
def own_precision(monkeypatch):
    """Tolerances should not depend on which CPU runs the tests. Gives the method that it replaces."""
    original = CpuBatch.algebra
    monkeypatch.setattr(CpuBatch, "algebra", lambda device: Algebra(torch.float32))
    return original
