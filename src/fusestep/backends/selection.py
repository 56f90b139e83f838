"""Which back end serves which device."""

from __future__ import annotations

import functools
import importlib.util
import warnings

import torch

from fusestep.backends.backend import Batch
from fusestep.backends.cpu.launch import CpuBatch
from fusestep.backends.plain_torch import ReferenceBatch
from fusestep.errors import FusestepWarning


def backend_for(device: torch.device) -> type[Batch]:
    return _backend(device.type)


@functools.cache
def _backend(kind: str) -> type[Batch]:
    if kind == "cpu":
        return CpuBatch
    if kind == "cuda" and importlib.util.find_spec("triton") is not None:
        from fusestep.backends.cuda.launch import CudaBatch

        return CudaBatch
    cause = "Triton is not installed" if kind == "cuda" else "there is no code generator for it"
    warnings.warn(
        f"fusestep steps parameters on '{kind}' with plain torch operations, because {cause}. "
        "The results are the same, but the step is not fused and is much slower.",
        FusestepWarning,
        stacklevel=2,
    )
    return ReferenceBatch
