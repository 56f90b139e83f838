"""Choose the back end for a device."""

from __future__ import annotations

import functools
import importlib.util
import warnings

import torch

from fusestep.backends.backend import Backend
from fusestep.backends.cpu.launch import CpuBackend
from fusestep.backends.plain_torch import TorchBackend
from fusestep.errors import FusestepWarning


def backend_for(device: torch.device) -> type[Backend]:
    """Return the back end for ``device``. Falling back to plain torch warns, once for each device type."""
    return _backend(device.type)


@functools.cache
def _backend(device_type: str) -> type[Backend]:
    if device_type == "cpu":
        return CpuBackend
    if device_type == "cuda" and importlib.util.find_spec("triton") is not None:
        from fusestep.backends.cuda.launch import CudaBackend

        return CudaBackend
    cause = "Triton is not installed" if device_type == "cuda" else "there is no code generator for it"
    warnings.warn(
        f"fusestep steps parameters on '{device_type}' with plain torch operations, because {cause}. "
        "The results are the same, but the step is not fused and is much slower.",
        FusestepWarning,
        stacklevel=2,
    )
    return TorchBackend
