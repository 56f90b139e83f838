"""Hold Ctrl-C and SIGTERM back until the step is over."""

from __future__ import annotations

import signal
import threading
from typing import Any, NoReturn, Self


class Interruption:
    """A second signal is not held back. Only the main thread gets signals, so elsewhere this does nothing."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._earlier.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, handler)

    def deliver(self) -> NoReturn:
        """Run the handler that was there before. The loop ends with an exception even if that one raises none."""
        assert self.signal is not None
        if callable(handler := self._earlier[self.signal]):
            handler(self.signal, None)
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _note(self, number: int, frame: object) -> None:
        repeated, self.signal = self.signal is not None, number
        if repeated:
            self.__exit__()
            self.deliver()
