"""Give a model other weights than those it trains with: the averages of ``ema_decay``, or a schedule-free mean."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.distributed import reshard_fsdp_modules
from fusestep._signals import deferred_signals
from fusestep.compiler.formats import EXACT
from fusestep.errors import InvalidState
from fusestep.optim.groups import Groups, distinct_parameters
from fusestep.optim.options import GroupSpec
from fusestep.optim.state.tensor_spec import placed
from fusestep.rules.state_keys import AVERAGE
from fusestep.sharding import shards
from fusestep.validation import invalid

#: Masters are rewritten about this many elements at a time, which bounds the temporaries.
_PIECE = 1 << 24


@contextlib.contextmanager
def changing_weights() -> Iterator[None]:
    """A context for writing to weights between steps. Afterwards, no copy of the old ones stays in use."""
    with deferred_signals(), torch.inference_mode(False), torch.no_grad():
        reshard_fsdp_modules()
        torch.clear_autocast_cache()
        yield


class AverageSwap:
    """Puts the averages into the parameters, and keeps the training weights until they go back."""

    def __init__(self) -> None:
        #: For each parameter that holds its average: that at full precision, and a copy of its training weight.
        self.held: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.is_open = False

    @contextlib.contextmanager
    def holding(
        self, groups: Groups, group_specs: Sequence[GroupSpec], state: Mapping[Tensor, Any], on_host: bool
    ) -> Iterator[None]:
        """A context in which the parameters have their averages. With ``on_host``, the copies wait in host memory."""
        if not any(spec.specialization.averages for spec in group_specs):
            raise invalid("ema_decay", None, "averaged() needs one; give the optimizer ema_decay=0.999, for example")
        if self.is_open:  # an outer block has done it all
            yield
            return
        try:
            with changing_weights():
                self.is_open = True
                for _, param, index in distinct_parameters(groups):
                    # Until its first update, a parameter is its own average.
                    average = state.get(param, {}).get(AVERAGE) if group_specs[index].specialization.averages else None
                    if average is not None:
                        weight = shards.local(param).detach()
                        self.held[param] = average, weight.to("cpu" if on_host else weight.device, copy=True)
                        shards.overwrite(param, shards.shard_for(average, param))
            yield
        finally:
            with changing_weights():
                held, self.held, self.is_open = self.held, {}, False
                for param, (_, weight) in held.items():
                    shards.overwrite(param, weight)

    def average_of(self, param: Tensor) -> Tensor:
        """Return a copy of a held parameter's average, on its device."""
        average, _ = self.held[param]
        return placed(average, param, average.dtype)

    def refuse(self, action: str, remedy: str = "Do that after the block") -> None:
        """Raise if the parameters hold their averages."""
        if self.is_open:
            where = "inside `with opt.averaged():`, where the model does not have its training weights"
            raise InvalidState(f"{action} {where}. {remedy}")

    def refuse_saving(self) -> None:
        remedy = "Take checkpoints outside the block; they include the averages. To export those, save the model alone"
        self.refuse("the optimizer would be saved", remedy)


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
        target = target.to(master)
        moved = torch.where(master == target, master, master.lerp(target, weight))  # an infinite weight stays
        for part, value in zip(parts, stored.store(moved) if extra else [moved], strict=True):
            part.copy_(value)
