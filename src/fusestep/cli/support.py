"""Helpers that the commands share: usage errors, the choice of a device, safe printing and timing."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch


class UsageError(Exception):
    """An error that ends a command with a plain message and no traceback."""


def choose_device(name: str | None) -> torch.device:
    """Return the device that ``--device`` names. The default is the first GPU, or the CPU if there is none."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    choices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    full_name = "cuda:0" if name == "cuda" else name
    if full_name not in choices:
        raise UsageError(f"there is no device '{name}' here; choose from {', '.join(choices)}")
    return torch.device(full_name)


def printable(text: str, encoding: str = "utf-8") -> str:
    """Return ``text`` with backslash escapes for control characters and for those that ``encoding`` lacks."""
    escaped = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def wall_time(action: Callable[[], object], device: torch.device) -> float:
    """Return the seconds from calling ``action`` on an idle device until the device finishes, host time included."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    action()
    synchronize(device)
    return time.perf_counter() - start
