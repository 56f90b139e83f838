"""Track the loop's place in its data, so that a resumed run goes on with the same batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fusestep._compat.loaders import stop_workers
from fusestep.checkpoint.adapters import objects, randomness
from fusestep.errors import CheckpointMismatch, InvalidOption

#: Returned by ``Position.next`` in place of a batch when an epoch ends.
END_OF_EPOCH: Any = object()


class Position:
    """Reads the data epoch by epoch, and can save and restore its place.

    Data with a state dict keeps its own place. Other data is read again from the start of the epoch, under the same
    random state, and the batches already done are thrown away. The loop increments ``batches_done`` after each step,
    so a batch that was fetched but not trained on is not counted.
    """

    def __init__(self, data: Iterable[Any]) -> None:
        self.epoch = self.batches_done = 0
        self._data = data
        # accelerate's loaders have ``state_dict`` and ``load_state_dict`` even when they keep no state.
        self._stateful = objects.has_state(data) and getattr(data, "use_stateful_dataloader", True)
        self._components = list({id(component): component for component in _components(data, 4)}.values())
        candidates = [getattr(component, "generator", None) for component in self._components]
        self._generators = [generator for generator in candidates if isinstance(generator, torch.Generator)]
        self._iterator: Iterator[Any] | None = None
        self._has_iterated = False
        #: The random state at the start of this epoch, which decided its order. ``None`` between epochs.
        self._epoch_random_state: dict[str, Any] | None = None

    def next(self) -> Any:
        """Return the next batch, or ``END_OF_EPOCH``. The call after that starts the next epoch."""
        if self._iterator is None:
            self._start_persistent_workers()
            self._iterator = self._resume_epoch() if self.batches_done else self._start_epoch()
        batch = next(self._iterator, END_OF_EPOCH)
        if batch is END_OF_EPOCH and not self.batches_done:
            advice = (
                "an iterator lasts one epoch, so pass something that can start again" if self.epoch else "it is empty"
            )
            raise InvalidOption(f"the data has no batch for epoch {self.epoch}: {advice}", option="data", value=None)
        if batch is END_OF_EPOCH:
            self.epoch, self.batches_done = self.epoch + 1, 0
            self._iterator = self._epoch_random_state = None
        return batch

    def close(self) -> None:
        """Let go of the iterator and stop the data's worker processes. The place in the data is kept."""
        iterator, self._iterator = self._iterator, None
        if self._has_iterated:
            stop_workers(self._data, iterator)

    def state_dict(self) -> dict[str, Any]:
        data_state = objects.state_of(self._data) if self._stateful else None
        return {
            "epoch": self.epoch,
            "taken": self.batches_done,
            "start": self._epoch_random_state or self._random_state(),
            "data": data_state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._stateful:
            objects.set_state(self._data, state["data"])
        self._set_generators(state["start"])
        self.epoch, self.batches_done, self._iterator = state["epoch"], state["taken"], None
        self._epoch_random_state = state["start"] if self.batches_done else None

    def _start_persistent_workers(self) -> None:
        """Start a loader's persistent workers without changing the random state, if resuming after the first epoch.

        Such a loader draws its workers' seed only the first time that it is iterated. The original run did that in
        epoch 0, so drawing it in this epoch would change the order of the batches.
        """
        if (
            self.epoch
            and not self._has_iterated
            and getattr(self._data, "persistent_workers", False)
            and not self._stateful
        ):
            state = self._random_state()
            iter(self._data)
            randomness.restore(state["global"])
            self._set_generators(state)
        self._has_iterated = True

    def _set_generators(self, state: dict[str, Any]) -> None:
        for generator, saved in zip(self._generators, state["generators"], strict=True):
            generator.set_state(saved)

    def _start_epoch(self) -> Iterator[Any]:
        self._epoch_random_state = self._random_state()
        for component in self._components:
            if callable(set_epoch := getattr(component, "set_epoch", None)):
                set_epoch(self.epoch)
        return iter(self._data)

    def _resume_epoch(self) -> Iterator[Any]:
        """Return an iterator that is past the batches already done. The global random state is left as it was."""
        assert self._epoch_random_state is not None
        current_random_state = randomness.capture()
        randomness.restore(self._epoch_random_state["global"])
        try:
            iterator = self._iterator = self._start_epoch()  # stored now, so that ``close`` finds it after an error
            if not self._stateful and sum(1 for _ in itertools.islice(iterator, self.batches_done)) < self.batches_done:
                raise CheckpointMismatch(
                    f"the checkpoint is {self.batches_done} batches into an epoch, but the data has fewer"
                )
        finally:
            randomness.restore(current_random_state)
        return iterator

    def _random_state(self) -> dict[str, Any]:
        return {"global": randomness.capture(), "generators": [g.get_state() for g in self._generators]}


def _components(data: Any, depth: int) -> list[Any]:
    """Return the data and its nested samplers and datasets. Each may have a ``generator`` or a ``set_epoch``."""
    parts = [getattr(data, name, None) for name in ("sampler", "batch_sampler", "dataset")] if depth else []
    return [data, *(component for part in parts if part is not None for component in _components(part, depth - 1))]
