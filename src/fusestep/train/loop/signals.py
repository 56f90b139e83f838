"""Defer Ctrl-C and SIGTERM until the current step is over."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self


class Interruption:
    """A context manager that records SIGINT and SIGTERM, so that the loop can act on them between steps.

    A second signal is delivered at once. Python handles signals only in the main thread, so in other threads this
    installs no handlers.
    """

    def __init__(self) -> None:
        self._local_signal: int | None = None
        self._agreed_signal: int | None = None
        self._delivered = False
        self._previous_handlers: dict[int, Any] = {}

    @property
    def signal(self) -> int | None:
        """The signal that this process received, or else one that another rank received, or ``None``."""
        return self._local_signal or self._agreed_signal

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, error_type: type | None = None, *error: object) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._previous_handlers.items():
                if signal.getsignal(number) in (self._on_signal, self._ignore):
                    signal.signal(number, handler)
        if error_type is GeneratorExit and self.signal is not None and not self._delivered:
            # The body left the loop early, as by ``break``. Python would discard an exception raised while the
            # generator is finalized, so send the signal again in a moment.
            threading.Timer(0.1, _send_to_this_process, (self.signal,)).start()

    def received_by_any_rank(self, max_over_ranks: Callable[[int], int]) -> bool:
        """Return whether any rank has received a signal. This is a collective, so all ranks must call it."""
        self._agreed_signal = max_over_ranks(self._local_signal or 0) or None
        return self._agreed_signal is not None

    def deliver(self) -> NoReturn:
        """Call the signal's previous handler. If it does not raise, raise ``KeyboardInterrupt`` or ``SystemExit``."""
        assert self.signal is not None
        self._delivered = True
        if callable(handler := self._previous_handlers.get(self.signal)):
            handler(self.signal, None)
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _on_signal(self, number: int, frame: object) -> None:
        repeated, self._local_signal = self._local_signal is not None, number
        if repeated:
            self.__exit__()
            self.deliver()
        elif hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # A signal to the process group also kills a DataLoader's workers, and torch's SIGCHLD handler would then
            # raise in the middle of the step.
            self._previous_handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._ignore)

    def _ignore(self, number: int, frame: object) -> None:
        pass


def _send_to_this_process(number: int) -> None:
    if sys.platform == "win32":  # where ``os.kill`` ends the process without running any handler
        signal.raise_signal(number)
    else:  # unlike that, this wakes a main thread that is waiting
        os.kill(os.getpid(), number)
