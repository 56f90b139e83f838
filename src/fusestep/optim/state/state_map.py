"""The attribute ``optimizer.state``, and its class."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

from torch import Tensor

from fusestep._compat.distributed import unflattening_optimizer
from fusestep.optim.wrappers import unwrap


class StateMap(defaultdict[Tensor, dict[str, Any]]):
    """A ``defaultdict`` from each parameter to its state, with two changes for torch's distributed checkpointing."""

    def __bool__(self) -> bool:
        # If the state were false, distributed checkpointing would take a step with zero gradients to fill it.
        return True

    def __getitem__(self, param: Tensor) -> dict[str, Any]:
        # To unflatten a state dict, distributed checkpointing looks here for the keys to restore. It must see those
        # of our state dict, which exist before the first step and can differ from the live ones.
        if (optimizer := unflattening_optimizer(self)) is not None:
            return dict.fromkeys(unwrap(optimizer).core._state_keys(param))
        return super().__getitem__(param)


class SettledState:
    """The attribute ``optimizer.state``. Reading it waits until the GPU has copied all offloaded state back."""

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        attributes = {} if optimizer is None else vars(optimizer)
        if "state" not in attributes:  # as in a wrapper that subclasses the optimizer, and forwards what it lacks
            raise AttributeError("state")
        if "_plans" in attributes and attributes["_memory"].offload:
            if sys._getframe(1).f_code.co_name == "_optimizer_to_device":  # Lightning would move it all to the GPU
                return {}
            attributes["_plans"].wait()
        return attributes["state"]

    def __set__(self, optimizer: Any, state: Any) -> None:
        vars(optimizer)["state"] = state
