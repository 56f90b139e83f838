"""Decide whether a new case is worth recording. A recording takes as long as ten or more eager steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

#: A new case costs two recordings, which about this many replays earn back.
_REPLAYS_TO_PAY = 64
#: While fewer cases than this are unpaid, a new one is recorded at once. With every two more, a new one must recur
#: twice as often.
_FREE_CASES = 3
#: How many calls are remembered, for each recording that the cache can hold.
_CALLS_PER_GRAPH = 16


class Payoff:
    """The more recordings have yet to pay for themselves, the more often a case must recur before it gets one."""

    def __init__(self, max_graphs: int) -> None:
        self._max_graphs = max_graphs
        #: The hashes of the recent calls' keys. The keys themselves would keep old objects alive.
        self._recent: deque[Hashable] = deque(maxlen=_CALLS_PER_GRAPH * max_graphs)
        self._unpaid = 0.0

    def note_call(self, key: Hashable) -> None:
        self._recent.append(hash(key))

    def note_replay(self) -> None:
        self._unpaid = max(self._unpaid - 1 / _REPLAYS_TO_PAY, 0)

    def forgive(self) -> None:
        """Stop counting a case that was refused, since it will never be recorded again."""
        self._unpaid = max(self._unpaid - 1, 0)

    def admits_last_call(self) -> bool:
        """Return whether to record the last call, for which there is no recording. If so, it counts as unpaid."""
        recent, code = self._recent, self._recent[-1]
        excess = int(self._unpaid) - _FREE_CASES + 1
        # However much is unpaid, a case that makes up half of the calls is recorded.
        needed = min(2 ** min(excess / 2, 32), _CALLS_PER_GRAPH * self._max_graphs / 2)
        if excess > 1 and self.has_too_many_cases:  # only one with a full share of the calls would stay in the cache
            needed = max(needed, min(_CALLS_PER_GRAPH, len(recent)))
        if recent.count(code) < needed:
            return False
        self._unpaid += 1
        # These calls are now a case of their own. One with the same key, but another branch, must recur afresh.
        recorded = object()
        self._recent = deque((recorded if other == code else other for other in recent), recent.maxlen)
        return True

    @property
    def has_too_many_cases(self) -> bool:
        """Whether there are more cases than the cache can hold, so that waiting for one to recur will not help."""
        keys = {code for code in self._recent if isinstance(code, int)}  # without the marks of recorded calls
        return max(len(keys), self._unpaid) > self._max_graphs
