"""Find out what calls an optimizer, or what else is alive, where torch and other libraries do not say."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def imported(module: str, name: str) -> Any:
    """Return a name from a library, or ``None`` if its module is not imported, and so cannot be in use."""
    return getattr(sys.modules.get(module), name, None)


def with_subclasses(base: type) -> list[type]:
    classes = [base]
    for known in classes:
        classes += known.__subclasses__()
    return classes


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield ``frame`` and the frames that called it, or by default those on this thread's stack. The nearest is first.

    Read ``f_locals`` only of a frame that matters. Doing so makes a copy, which keeps the values alive.
    """
    frame = frame or sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def instances(base: type) -> list[Any]:
    """Return the live instances of a Python class. This goes through all objects, which takes tens of milliseconds."""

    def find() -> list[Any]:
        return [item for item in gc.get_referrers(*with_subclasses(base)) if issubclass(type(item), base)]

    if not find():
        return []
    gc.collect()  # some may be garbage
    return find()
