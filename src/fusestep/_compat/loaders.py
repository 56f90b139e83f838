"""Private access to the worker processes of a ``DataLoader``, which has no public way to stop them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader


def stop_workers(data: Any, iterator: Any) -> None:
    """Stop the workers that iterating over ``data`` started. ``data`` can be iterated again afterwards.

    ``iterator`` is the unfinished result of ``iter(data)``, or ``None``, and the caller must let go of it. Workers stop
    when the last reference to their iterator goes, so an iterator that the user holds goes on working.
    """
    for loader in _loaders(data, depth=2):
        # torchdata's loader reads its state dict from its iterator, and would start a new one at the first batch.
        if loader.persistent_workers and not hasattr(loader, "state_dict"):
            loader._iterator = None
    if isinstance(data, DataLoader) and hasattr(iterator, "_shutdown_workers"):
        # Do not wait for the last reference here: the traceback of a worker's error has one.
        holders = {name for name, value in vars(data).items() if value is iterator}
        if not (holders if data.persistent_workers else holders - {"_iterator"}):
            iterator._shutdown_workers()


def _loaders(data: Any, depth: int) -> Iterator[DataLoader[Any]]:
    """Yield ``data`` if it is a loader, and the loaders in its attributes, where accelerate and Fabric keep theirs."""
    if issubclass(type(data), DataLoader):  # a wrapper can fool ``isinstance``
        yield data
    elif depth:
        for value in list(getattr(data, "__dict__", {}).values()):
            yield from _loaders(value, depth - 1)
