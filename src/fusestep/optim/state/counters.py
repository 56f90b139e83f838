"""The two whole numbers in a parameter's state: its count of steps, and its seed for stochastic rounding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fusestep.errors import InvalidState
from fusestep.optim.checks import Problems, storage_problem
from fusestep.sharding import shards
from fusestep.validation import real_number

LAST_STEP = 2**63 - 1


def is_counter(value: Any, param: Tensor) -> bool:
    """Return whether a kernel can use ``value`` as the step counter: an int64 scalar on the parameter's device."""
    if not isinstance(value, Tensor) or storage_problem(value):
        return False
    here = value.device == shards.local(param).device
    return here and value.dtype == torch.int64 and value.shape == () and not value.is_neg()


def read_count(name: str, value: Any, problems: Problems, key: str = "step") -> int:
    """Return a step count or a seed as an ``int``, whether it was kept as a number or as a tensor.

    This waits for the tensor's device. If the value is no count, add to ``problems`` and return 0.
    """
    if isinstance(value, Tensor) and not storage_problem(value) and value.numel() == 1:
        value = value.item()
    number = value if type(value) is int else real_number(value)
    if number is None or not 0 <= number < LAST_STEP or number != int(number):
        problems.add(InvalidState, name, f"state for '{name}' has {key} {value!r}, which is no count")
        return 0
    return int(number)


def place_counters(states: Iterable[tuple[Tensor, dict[str, Any]]]) -> None:
    """Turn each ``step`` that is a number, or missing, into a counter on its parameter's device.

    The counters of one device are views of one buffer, so that they cost one allocation and one copy.
    """
    pending: dict[torch.device, list[dict[str, Any]]] = defaultdict(list)
    for param, entry in states:
        if not isinstance(entry.get("step"), Tensor):
            pending[shards.local(param).device].append(entry)
    for device, entries in pending.items():
        counts = [entry.get("step") or 0 for entry in entries]
        counters = torch.zeros(len(counts), dtype=torch.int64, device=device)
        if any(counts):  # this copy waits for the device, and a run's first step should not
            counters.copy_(torch.tensor(counts, device="cpu"))
        for entry, counter in zip(entries, counters.unbind(), strict=True):
            entry["step"] = counter


def new_seed(number: int) -> Tensor:
    """Return the state entry for a rounding seed.

    It is a tensor, because some checkpoint libraries save nothing else. It is on the CPU, where the kernels' table is
    made.
    """
    return torch.tensor(number, device="cpu")
