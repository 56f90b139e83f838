"""Hold Ctrl-C and other signals back while a change must not be left half done."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import itertools
import signal
import sys
import threading
from types import FrameType
from typing import Any

# ``_signal`` is the C module behind ``signal``, whose wrappers make enums and would cost more than a small step does.
_SIGNALS = sorted(map(int, signal.valid_signals()))
# Setting a Python handler also resets the system's. That would remove one that ``faulthandler`` or a C library has put
# in front of Python's, so it is read before and written back after. Its struct is treated as opaque bytes.
_sigaction = None if sys.platform == "win32" else ctypes.CDLL(None).sigaction
_NativeHandler = ctypes.c_uint64 * 32


class deferred_signals:
    """A context in which no Python signal handler runs. The handlers of signals that arrive run when it ends.

    That covers ``KeyboardInterrupt``, and a user's own handler that saves a checkpoint on ``SIGTERM``. Python runs
    handlers only in the main thread, so in any other there is nothing to do.
    """

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._native: dict[int, Any] = {}
        self._arrived: dict[int, FrameType | None] = {}
        self._holding = True
        if threading.current_thread() is threading.main_thread():
            handlers = list(map(_signal.getsignal, _SIGNALS))
            try:
                for number in itertools.compress(_SIGNALS, map(callable, handlers)):
                    if _sigaction is not None:
                        _sigaction(number, None, native := _NativeHandler())
                        self._native[number] = native
                    self._handlers[number] = _signal.getsignal(number)
                    _signal.signal(number, self._receive)
            except BaseException:  # from a handler that had not been replaced yet
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        try:
            for number in self._handlers:
                self._put_back(number)
        finally:
            self._holding = False
            if self._arrived:
                self._deliver()

    def _put_back(self, number: int) -> None:
        _signal.signal(number, self._handlers[number])
        if _sigaction is not None:
            _sigaction(number, self._native[number], None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._arrived[number] = frame
        if not self._holding:  # another handler raised before this one had been put back
            self._put_back(number)
            self._deliver()

    def _deliver(self) -> None:
        """Run the handlers in the order in which their signals came, even if one of them raises."""
        number = next(iter(self._arrived))
        try:
            self._handlers[number](number, self._arrived.pop(number))
        finally:
            if self._arrived:
                self._deliver()
