"""Detect whether code synchronizes with the GPU, which would break the capture of a CUDA graph.

``torch.cuda.set_sync_debug_mode`` applies to the whole process. Set to raise, it would fail any other thread that
reads a tensor meanwhile. So it is set to warn, and only this thread's warnings count.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

_SYNC_WARNING = "called a synchronizing CUDA operation"


def synchronizes(action: Callable[[], object]) -> bool:
    """Run ``action``, and return whether it waited for the GPU. Only one thread at a time may call this."""
    before = torch.cuda.get_sync_debug_mode()
    try:
        _set_mode(max(before, 1))
        return warns(action, _SYNC_WARNING)
    finally:
        _set_mode(before)


def warns(action: Callable[[], object], text: str) -> bool:
    """Run ``action`` with its warnings hidden, and return whether one of them starts with ``text``.

    Other threads' warnings do not count. They are still shown, unless they start with ``text``.
    """
    owner, show, messages = threading.get_ident(), warnings.showwarning, []

    def note(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == owner:
            messages.append(str(message))
        elif not str(message).startswith(text):
            show(message, *args, **kwargs)

    def run(element: float) -> float:
        action()
        return element

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        # A warning from ``torch.ops`` reaches Python only inside one of torch's own bindings, such as this one.
        torch.zeros(1, device="cpu").apply_(run)
    return any(message.startswith(text) for message in messages)


def _set_mode(mode: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode)
