import pytest
import torch

from fusestep.backends.cpu.launch import CpuBackend
from fusestep.backends.matrix_ops import MatrixOps


@pytest.fixture(autouse=True)
def own_precision(monkeypatch):
    """Fix the precision, so that tolerances do not depend on the CPU. Return the method that this replaces."""
    original = CpuBackend.matrix_ops
    monkeypatch.setattr(CpuBackend, "matrix_ops", lambda device: MatrixOps(torch.float32))
    return original
