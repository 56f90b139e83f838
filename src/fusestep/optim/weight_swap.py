"""Give a model other weights than those it trains with: the averages of ``ema_decay``, or a schedule-free mean."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.distributed import reshard_fsdp_modules
from fusestep._signals import deferred_signals
from fusestep.compiler.formats import EXACT
from fusestep.errors import InvalidOption, InvalidState
from fusestep.optim.groups import Groups, distinct_parameters
from fusestep.optim.options import GroupSpec
from fusestep.optim.state.tensor_spec import placed
from fusestep.rules.state_keys import AVERAGE
from fusestep.sharding import shards

#: Masters are rewritten about this many elements at a time, which bounds the temporaries.
_PIECE = 1 << 24


@contextlib.contextmanager
def changing_weights() -> Iterator[None]:
    """A context for writing to weights between steps. Afterwards, no copy of the old ones stays in use."""
    with deferred_signals(), torch.inference_mode(False), torch.no_grad():
        reshard_fsdp_modules()
        torch.clear_autocast_cache()
        yield


#: Computes a parameter's average at full precision, placed like the parameter.
Average = Callable[[], Tensor]


def updated_state(param: Tensor, state: Mapping[str, Any], key: str) -> Tensor | None:
    """Return state that starts at the weight, or ``None`` if the parameter has had no update at this shape."""
    value = state.get(key)
    return value if isinstance(value, Tensor) and value.shape == param.shape and state.get("step") else None


def running_averages(
    groups: Groups, group_specs: Sequence[GroupSpec], state: Mapping[Tensor, Any]
) -> dict[Tensor, Average]:
    """Return those that ``ema_decay`` keeps. A parameter with no update yet is its own average, and is left out."""
    return {
        param: functools.partial(placed, average, param, average.dtype)
        for _, param, index in distinct_parameters(groups)
        if group_specs[index].specialization.averages
        and (average := updated_state(param, state.get(param, {}), AVERAGE)) is not None
    }


class AverageSwap:
    """Puts the averages into the parameters, and keeps the training weights until they go back."""

    def __init__(self) -> None:
        #: The averages that the parameters hold, or ``None`` while they have their training weights.
        self.held: dict[Tensor, Average] | None = None
        self._copies: dict[Tensor, Tensor] = {}

    @contextlib.contextmanager
    def holding(self, averages: Mapping[Tensor, Average], on_host: bool) -> Iterator[None]:
        """A context in which the parameters have these values. With ``on_host``, the copies wait in host memory."""
        try:
            with changing_weights():
                self.held = {}
                for param, average in averages.items():
                    weight = shards.local(param).detach()
                    self._copies[param] = weight.to("cpu" if on_host else weight.device, copy=True)
                    shards.overwrite(param, shards.local(average()))
                    self.held[param] = average
            yield
        finally:
            with changing_weights():
                self.held, copies, self._copies = None, self._copies, {}
                for param, weight in copies.items():
                    if param.dtype != weight.dtype and not shards.is_dtensor(param):  # the model was cast for export
                        param.data, param.grad = weight.to(param.device), None
                    else:
                        shards.overwrite(param, weight)

    def training_weight(self, param: Tensor) -> Tensor:
        """Return the value that a parameter with an average has outside the block, placed like it."""
        return shards.like(param, self._copies[param].to(shards.local(param).device))

    def refuse(self, action: str, remedy: str = "Do that after the block") -> None:
        """Raise if the parameters hold their averages."""
        if self.held is not None:
            where = "inside `with opt.averaged():`, where the model does not have its training weights"
            raise InvalidState(f"{action} {where}. {remedy}")

    def refuse_saving(self) -> None:
        remedy = "Take checkpoints outside the block; they include the averages. To export those, save the model alone"
        self.refuse("the optimizer would be saved", remedy)


def zero_lacks(what: str) -> InvalidOption:
    message = (
        f"{what} cannot work under ZeroRedundancyOptimizer, where a rank has the state of only some weights; use FSDP2"
    )
    return InvalidOption(message, option="optimizer_class", value=what)


def lerp(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """Interpolate on the device of ``start``. A weight that is infinite at both ends, as in a mask, stays so."""
    end = end.to(start)
    return torch.where(start == end, start, start.lerp(end, weight))


def lerp_master(param: Tensor, state: Mapping[str, Any], end: Tensor, weight: float) -> None:
    """Move a parameter toward ``end`` at the precision of its master, and store that in the weight and the state."""
    stored = EXACT[param.dtype.to_real()]
    extra = [value for value in [state.get(stored.master_key or "")] if value is not None]
    tensors = [torch.atleast_1d(shards.local(t).detach()) for t in (end, param, *extra)]
    rows = max(_PIECE // max(tensors[1][:1].numel(), 1), 1)
    for pieces in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
        target, *parts = (torch.view_as_real(piece) if piece.is_complex() else piece for piece in pieces)
        here = [part.to(parts[0].device) for part in parts]  # the state may be offloaded
        master = stored.load(*here) if extra else here[0].to(stored.compute_dtype)
        moved = lerp(master, target, weight)
        for part, value in zip(parts, stored.store(moved) if extra else [moved], strict=True):
            part.copy_(value)
