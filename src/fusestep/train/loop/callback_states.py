"""The callbacks' part of a loop's state dict, which stays right after the loop has let go of them."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any


class CallbackStates:
    """Saves and restores each callback under its class's name: ``"CSV 1"``, ``"CSV 2"`` and so on."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        seen: Counter[str] = Counter()
        self._callbacks: dict[str, Any] = {}
        for callback in callbacks:
            seen[class_name := type(callback).__name__] += 1
            self._callbacks[f"{class_name} {seen[class_name]}"] = callback

    def release(self) -> None:
        """Stop keeping the callbacks alive. The last state of each is kept instead."""
        for name, callback in self._callbacks.items():
            # A callback that cannot give its state now, perhaps because it never started, is kept. Its error must not
            # hide the one that ended the loop, and it will be raised if someone asks for the state.
            with contextlib.suppress(Exception):
                self._callbacks[name] = _Released(callback)

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._callbacks.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, callback in self._callbacks.items():
            if name in state:
                callback.load_state_dict(state[name])


class _Released:
    """Forwards to a callback for as long as something else keeps it alive, and then stands in for it."""

    def __init__(self, callback: Any) -> None:
        self._callback, self._state = weakref.ref(callback), callback.state_dict()

    def state_dict(self) -> Any:
        if (callback := self._callback()) is not None:
            self._state = callback.state_dict()
        return self._state

    def load_state_dict(self, state: Any) -> None:
        if (callback := self._callback()) is not None:
            callback.load_state_dict(state)
        self._state = state
