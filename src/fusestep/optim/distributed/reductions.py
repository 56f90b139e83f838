"""Finish a rule's reductions over sharded parameters, with one all-reduce for each pass and set of ranks."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.scratch import Buffer, Region
from fusestep.backends.sweeps import IDENTITY
from fusestep.compiler.passes import Variant
from fusestep.compiler.schedule import AFTER_CALL, Phase
from fusestep.compiler.variants import Traits
from fusestep.optim.param_rule import reduced_axes
from fusestep.sharding import meshes, shards

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _MessageKey(NamedTuple):
    """What the reductions that travel in one message have in common."""

    phase: Phase
    round_key: Hashable
    groups: tuple[ProcessGroup, ...]
    reduction: str


class ReductionExchange:
    """The all-reduces of one device's sharded parameters. It is false if they need none.

    Every rank must lay out the same messages. So they have room for every parameter, with a gradient or not, and a
    rank that has nothing to add sends the reduction's identity. They are float64, so that all sums share a message.

    Args:
        params: Each sharded parameter, in the order of the groups, with its traits and its variant.
        rounds: For a matrix that the ranks orthogonalise together, the key of its round.
        keys: Under a memory plan, the key of every parameter's round. Each round then has messages of its own.
        device: The device of the shards.
    """

    def __init__(
        self,
        params: Sequence[tuple[Any, Traits, Variant]],
        rounds: Mapping[Tensor, Hashable],
        keys: Mapping[Tensor, Hashable] | None,
        device: torch.device,
    ) -> None:
        contents: dict[_MessageKey, list[tuple[Tensor, int, int]]] = defaultdict(list)
        for param, traits, variant in params:
            for step in variant.passes:
                if step.phase.stage == AFTER_CALL and param not in rounds:
                    continue  # its matrices are whole on each rank, or it is frozen
                for result in (operand for operand in step.outputs if operand.reduction):
                    gone = reduced_axes(param, traits, result.extent)
                    if groups := _groups_across(param, set(gone) - set(reduced_axes(param, traits, step.extent))):
                        size = math.prod(n for axis, n in enumerate(shards.local(param).shape) if axis not in gone)
                        round_key = rounds[param] if step.phase.stage == AFTER_CALL else None
                        round_key = round_key if keys is None else keys[param]
                        key = _MessageKey(step.phase, round_key, groups, str(result.reduction))
                        contents[key].append((param, result.index, size))

        self._regions = {key.reduction: Region(torch.float64) for key in contents}
        #: By ``id`` of the parameter, and then by operand index: where each reduction's result goes.
        self.places: dict[int, dict[int, Buffer]] = defaultdict(dict)
        spans = {}
        for key, results in contents.items():
            region = self._regions[key.reduction]
            start = region.take(0).start  # aligned, so the padding inside does not depend on earlier messages
            for param, index, size in results:
                self.places[id(param)][index] = region.take(size)
            spans[key] = Buffer(region, start, region.end - start)
        self.buffers = [region.allocate(device) for region in self._regions.values()]

        self.phases = sorted({key.phase for key in contents})
        self._sends: dict[tuple[Phase, Hashable], list[functools.partial[None]]] = defaultdict(list)
        for key, span in spans.items():
            sends = (functools.partial(meshes.all_reduce, span.view(), group, key.reduction) for group in key.groups)
            self._sends[key.phase, key.round_key] += sends if span.size else ()

    def __bool__(self) -> bool:
        return bool(self.phases)

    def clear(self) -> None:
        for reduction, region in self._regions.items():
            region.tensor.fill_(IDENTITY[reduction])

    def send(self, phase: Phase, round_key: Hashable) -> None:
        for send in self._sends.get((phase, round_key), ()):
            send()

    def describe(self) -> str:
        """Return the line for ``explain``."""
        count, size = sum(map(len, self._sends.values())), sum(buffer.nbytes for buffer in self.buffers)
        return f"reductions over shards: {count} all-reduce{'s' * (count != 1)} of {size / 1e6:,.2f} MB in all"


def _groups_across(param: Any, axes: set[int]) -> tuple[ProcessGroup, ...]:
    """Return the process groups over which to reduce in turn, to reach all shards that differ along ``axes``."""
    mesh = param.device_mesh
    large = [dimension for dimension, size in enumerate(mesh.shape) if size >= meshes.MIN_RANKS]
    crossed = [dimension for dimension in large if shards.split_axes(param)[dimension] in axes]
    return (meshes.spanning_group(mesh),) if len(crossed) == len(large) > 1 else tuple(map(mesh.get_group, crossed))
