"""The order in which a step lists its tensors. The scan, the plan and the back ends all use these positions."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

_GRAD = operator.attrgetter("grad")


class TensorOrder:
    """All the gradients, then all the parameters, then the state of each parameter in turn.

    Args:
        params: The parameters. They are the only tensors that this object keeps alive.
        state_keys: For each parameter, the keys of its state to list. There must be at least one.
    """

    def __init__(self, params: Sequence[Tensor], state_keys: Sequence[tuple[str, ...]]) -> None:
        # The native scan reads these objects without checking them again.
        assert len(state_keys) == len(params) and all(state_keys) and all(isinstance(p, Tensor) for p in params)
        self.params, self.state_keys = list(params), list(state_keys)
        self._state_starts = list(itertools.accumulate(map(len, state_keys), initial=2 * len(params)))
        #: How many tensors are listed.
        self.count = self._state_starts[-1]
        self.gradients = slice(0, len(params))
        self.parameters = slice(len(params), 2 * len(params))
        self.state = slice(2 * len(params), self.count)
        #: The parameters and the state, which are the tensors that a step writes.
        self.written = slice(len(params), self.count)

    def gradient_of(self, index: int) -> int:
        """Return the position of the gradient of ``params[index]``."""
        return index

    def parameter_of(self, index: int) -> int:
        """Return the position of ``params[index]`` itself."""
        return len(self.params) + index

    def state_of(self, index: int) -> range:
        """Return the positions of the state of ``params[index]``, in the order of its keys."""
        return range(self._state_starts[index], self._state_starts[index + 1])

    def owners(self) -> np.ndarray:
        """Return, for each position, the index in ``params`` of the parameter that it belongs to."""
        indices = np.arange(len(self.params))
        return np.concatenate([indices, indices, indices.repeat(np.diff(self._state_starts))])

    def object_at(self, position: int, state: Mapping[Tensor, Any]) -> Any:
        """Return one item of ``objects``."""
        if position < self.state.start:
            param = self.params[position % len(self.params)]
            return param.grad if position < self.gradients.stop else param
        index = bisect.bisect(self._state_starts, position) - 1
        key = self.state_keys[index][position - self._state_starts[index]]
        return entry.get(key) if isinstance(entry := state.get(self.params[index]), dict) else None

    def objects(self, state: Mapping[Tensor, Any]) -> list[Any]:
        """Return the object at each position, or ``None`` where a gradient or a key is missing."""
        return [*self.gradients_and_params(), *self.state_objects(state)]

    def gradients_and_params(self) -> list[Any]:
        return [*map(_GRAD, self.params), *self.params]

    def state_objects(self, state: Mapping[Tensor, Any]) -> list[Any]:
        # Hashing a tensor runs Python code, so look nothing up if the state is in order, as it usually is.
        in_order = len(state) == len(self.params) and all(map(operator.is_, state, self.params))
        entries = state.values() if in_order else map(state.get, self.params)
        items: list[Any] = []
        for param_state, keys in zip(entries, self.state_keys, strict=True):
            items += map(param_state.get, keys) if isinstance(param_state, dict) else [None] * len(keys)
        return items
