"""Choose the back end for a device."""

from __future__ import annotations

import contextlib
import importlib.util
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from fusestep.backends.backend import Backend
from fusestep.backends.cpu.launch import CpuBackend
from fusestep.backends.portable.launch import TorchBackend
from fusestep.errors import FusestepWarning
from fusestep.validation import invalid

_is_portable = ContextVar("is_portable", default=False)
#: The back end of each device that has been asked for.
_chosen: dict[torch.device, type[Backend]] = {}


def asks_for_portable(backend: object) -> bool:
    """Return whether the constructor's ``backend`` chooses the portable back end, or raise ``InvalidOption``."""
    if backend is None:
        return False
    if isinstance(backend, str) and backend == "torch":
        return True
    raise invalid("backend", backend, 'use "torch" for the portable back end, or None for the fastest')


@contextlib.contextmanager
def choosing_portable(is_portable: bool) -> Iterator[None]:
    """A context in which, if ``is_portable``, every device gets the portable back end."""
    token = _is_portable.set(is_portable)
    try:
        yield
    finally:
        _is_portable.reset(token)


def backend_for(device: torch.device) -> type[Backend]:
    """Return the back end for ``device``. Falling back to the portable one warns, once for each device."""
    if _is_portable.get():
        return TorchBackend
    if device not in _chosen:
        found = _fastest(device)
        _chosen[device] = TorchBackend if isinstance(found, str) else found
        if isinstance(found, str):
            warnings.warn(
                f"fusestep steps parameters on '{device}' with torch's own operators, because {found}. The step is not "
                'fused, and is about as fast as torch\'s. Pass backend="torch" to choose this without a warning.',
                FusestepWarning,
                stacklevel=2,
            )
    return _chosen[device]


def _fastest(device: torch.device) -> type[Backend] | str:
    """Return the back end that generates kernels for ``device``, or else why there is none."""
    if device.type == "cpu":
        return CpuBackend
    if device.type != "cuda":
        return "it has no kernels for that device"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    from fusestep.backends.cuda import runtime
    from fusestep.backends.cuda.launch import CudaBackend

    return runtime.triton_problem(device) or CudaBackend
