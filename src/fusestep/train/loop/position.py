"""A place in the data, which a new process can find again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fusestep.checkpoint.adapters import objects, randomness
from fusestep.errors import CheckpointMismatch, InvalidOption

#: What ``next`` gives at the end of an epoch.
END: Any = object()


class Position:
    """Data with a state dict keeps its own place. Other data is read again from the start of the epoch."""

    def __init__(self, data: Iterable[Any]) -> None:
        self.epoch = self.taken = 0
        self._data = data
        # accelerate's loaders have the methods whether or not they keep any state.
        self._stateful = objects.has_state(data) and getattr(data, "use_stateful_dataloader", True)
        self._holders = list({id(holder): holder for holder in _holders(data, 4)}.values())
        owned = [getattr(holder, "generator", None) for holder in self._holders]
        self._generators = [generator for generator in owned if isinstance(generator, torch.Generator)]
        self._iterator: Iterator[Any] | None = None
        self._opened = False
        #: The random state that decided this epoch's order.
        self._start: dict[str, Any] | None = None

    def next(self) -> Any:
        if self._iterator is None:
            self._start_workers()
            self._iterator = self._find_again() if self.taken else self._open()
        batch = next(self._iterator, END)
        if batch is END and not self.taken:
            advice = (
                "an iterator lasts one epoch, so pass something that can start again" if self.epoch else "it is empty"
            )
            raise InvalidOption(f"the data has no batch for epoch {self.epoch}: {advice}", option="data", value=None)
        if batch is END:
            self.epoch, self.taken, self._iterator, self._start = self.epoch + 1, 0, None, None
        return batch

    def state_dict(self) -> dict[str, Any]:
        own = objects.state_of(self._data) if self._stateful else None
        return {"epoch": self.epoch, "taken": self.taken, "start": self._start or self._random_state(), "data": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._stateful:
            objects.set_state(self._data, state["data"])
        self._set_generators(state["start"])
        self.epoch, self.taken, self._iterator = state["epoch"], state["taken"], None
        self._start = state["start"] if self.taken else None

    def _start_workers(self) -> None:
        """Persistent workers draw their seed once, and in a resumed run that is not this epoch's to draw."""
        if self.epoch and not self._opened and getattr(self._data, "persistent_workers", False) and not self._stateful:
            state = self._random_state()
            iter(self._data)
            randomness.restore(state["global"])
            self._set_generators(state)
        self._opened = True

    def _set_generators(self, state: dict[str, Any]) -> None:
        for generator, saved in zip(self._generators, state["generators"], strict=True):
            generator.set_state(saved)

    def _open(self) -> Iterator[Any]:
        self._start = self._random_state()
        for holder in self._holders:
            if callable(set_epoch := getattr(holder, "set_epoch", None)):
                set_epoch(self.epoch)
        return iter(self._data)

    def _find_again(self) -> Iterator[Any]:
        assert self._start is not None
        now = randomness.capture()
        randomness.restore(self._start["global"])
        try:
            iterator = self._open()
            if not self._stateful and sum(1 for _ in itertools.islice(iterator, self.taken)) < self.taken:
                raise CheckpointMismatch(
                    f"the checkpoint is {self.taken} batches into an epoch, but the data has fewer"
                )
        finally:
            randomness.restore(now)
        return iterator

    def _random_state(self) -> dict[str, Any]:
        return {"global": randomness.capture(), "generators": [g.get_state() for g in self._generators]}


def _holders(data: Any, depth: int) -> list[Any]:
    """The data and its parts, any of which may have a generator or want to know the epoch."""
    parts = [getattr(data, name, None) for name in ("sampler", "batch_sampler", "dataset")] if depth else []
    return [data, *(holder for part in parts if part is not None for holder in _holders(part, depth - 1))]
