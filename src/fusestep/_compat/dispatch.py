"""Private access to the dispatcher's modes and guards, for recording operators and replaying them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from fusestep._compat import names

__all__ = ["TorchDispatchMode"]

_LOSS = "an optimizer's step cannot be recorded"
_mode_count = names.optional("torch._C:_len_torch_dispatch_stack", lambda: 0, _LOSS)
_mode_stack = names.optional("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list, _LOSS)


class below_autograd:
    """A context in which operators run as a dispatch mode saw them.

    Autocast and autograd are bypassed, and in-place operators do not increment version counters.
    """

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(True)  # the CPU's LSTM returns its workspace only in grad mode
        self._guards = torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
        torch._C._set_grad_enabled(self._grad)


def prepare_dispatch_modes() -> None:
    """Import ``torch._dynamo`` early, which torch would otherwise do inside a dispatch mode's first operator.

    The import leaves a reference cycle that keeps every calling frame, and so its tensors, alive until the next garbage
    collection.
    """
    names.find("torch._dynamo")


def fake_mode() -> Any:
    """Return a context in which new tensors have a shape, a dtype and a device, but no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def dispatch_modes() -> list[Any]:
    """Return the dispatch modes active in this thread. A backward pass inherits those of the thread that began it."""
    return list(_mode_stack()) if _mode_count() else []


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Disable dispatch modes and ``__torch_function__`` inside the context."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    """Disable ``__torch_function__`` inside the context. Dispatch modes stay on."""
    return torch._C.DisableTorchFunction()


def global_settings() -> tuple[Any, ...]:
    """Return the settings of this thread and process that decide which operators and kernels run."""
    native, dynamo = torch._C, sys.modules.get("torch._dynamo.eval_frame")
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        *[torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")],
        *(native._get_deterministic_algorithms(), native._get_cudnn_deterministic(), native._get_cudnn_enabled()),
        *(native._get_fp32_precision_getter("cuda", "matmul"), native._get_fp32_precision_getter("cuda", "conv")),
        *(native._get_flash_sdp_enabled(), native._get_mem_efficient_sdp_enabled(), native._get_cudnn_sdp_enabled()),
        torch.is_anomaly_enabled(),
        dynamo._stance.stance if dynamo else "default",  # as ``torch.compiler.set_stance`` sets it
    )
