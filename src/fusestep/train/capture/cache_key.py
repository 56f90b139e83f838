"""All that decides what a call does, apart from the values in its tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.dispatch import global_switches
from fusestep.tensor_check.order import TensorOrder
from fusestep.tensor_check.scanner import Scanner
from fusestep.train.capture import pytree
from fusestep.train.capture.bytecode import Words
from fusestep.train.capture.numbers import KINDS
from fusestep.train.capture.python_state import Same, Snapshot, value_key

_CHANGING = "a number that changes"


class Call:
    """The arguments of one call. ``changing`` are the positions of the leaves that are run-time numbers."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves: list[Any] = []
        self.structure = pytree.flatten((args, kwargs) if kwargs else args, self.leaves)
        self.changing: set[int] = set()
        #: A leaf that cannot be told from another of its kind.
        self.unsupported_arg: Any = None

    def signature(self, history: dict[Hashable, dict[int, Any]]) -> Hashable:
        """``state`` has the numbers of earlier calls. One counts as a constant until it is seen to change."""
        forms: list[Any] = []
        first: dict[int, int] = {}
        for index, leaf in enumerate(self.leaves):
            kind = type(leaf)
            if isinstance(leaf, Tensor):
                strides = leaf.stride() if leaf.layout is torch.strided and not leaf.is_nested else None
                shape = strides is not None and leaf.shape
                tie = first.setdefault(id(leaf), index)
                forms.append((kind, shape, strides, leaf.dtype, leaf.device, leaf.requires_grad, leaf.is_conj(), tie))
            elif kind in KINDS and self._has_changed(history.setdefault(self.structure, {}), index):
                self.changing.add(index)
                forms.append((kind, _CHANGING))
            else:
                forms.append(value_key(leaf) or kind)
                self.unsupported_arg = self.unsupported_arg if forms[-1] is not kind else kind
        return self.structure, tuple(forms)

    def _has_changed(self, earlier: dict[int, Any], index: int) -> bool:
        if earlier.get(index) is not _CHANGING and earlier.setdefault(index, self.leaves[index]) != self.leaves[index]:
            earlier[index] = _CHANGING
        return earlier[index] is _CHANGING


class Surroundings:
    """The model, the optimizer and the function's variables, looked at before each call."""

    def __init__(self, function: Callable[..., Any], roots: Mapping[str, Any]) -> None:
        self._function = function
        self._roots = dict(roots)
        self._sight: Snapshot | None = None
        self._words = Words()
        #: The label of the last value that was seen to change.
        self.last_change: str | None = None

    @property
    def parameters(self) -> list[Tensor]:
        assert self._sight is not None
        return self._sight.parameters

    def key(self) -> Hashable:
        if self._sight is None or not self._sight.holds():
            self._look()
        self._probe.scan(self._no_history)
        return self._state, self._probe.fingerprints.tobytes(), self._addresses.tobytes(), global_switches()

    def thorough(self) -> Snapshot:
        return self._walk(thorough=True)

    def add_parameters(self, tensors: list[Tensor]) -> None:
        """Tensors with gradients that a recording used and no walk found."""
        self._roots |= {f"a tensor of shape {tuple(t.shape)} at {id(t):#x}": t for t in tensors}
        self._sight = None

    def _walk(self, thorough: bool) -> Snapshot:
        while (sight := Snapshot(self._function, self._roots, self._words, thorough)).words != self._words:
            self._words = sight.words
        return sight

    def _look(self) -> None:
        earlier, self._sight = self._sight, self._walk(thorough=False)
        self.last_change = (earlier and self._sight.difference(earlier)) or self.last_change
        self._state = _HashedKey(tuple(self._sight.entries.items()))
        params = self._sight.parameters
        self._probe = Scanner(order := TensorOrder(params, [("step",)] * len(params)))
        self._no_history: dict[Tensor, Any] = {param: {} for param in params}
        # A CUDA graph holds addresses. On the CPU a replay takes each tensor as it is.
        on_gpu = any(param.is_cuda for param in params)
        self._addresses = self._probe.addresses[order.parameters if on_gpu else slice(0)]


class _HashedKey(Same):
    """A long tuple, hashed once and compared by content once."""

    def __init__(self, entries: tuple[Hashable, ...]) -> None:
        super().__init__(entries)
        self._hash = hash(entries)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _HashedKey) or (other._thing is not self._thing and other._thing != self._thing):
            return False
        other._thing = self._thing
        return True
