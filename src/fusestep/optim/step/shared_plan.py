"""The part of a plan that spans all parameters: sums over the whole optimizer, and the state that follows from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.backend import EntryLinks, TableEntry
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.scratch import Buffer, Region
from fusestep.compiler.variants import compile_shared_update, traits_of
from fusestep.optim.distributed.collective import Collective
from fusestep.optim.groups import Groups, positions
from fusestep.optim.options import GroupSpec
from fusestep.optim.state.shared import checked_number
from fusestep.rules.rule import Rule


class _Share(NamedTuple):
    """One rule's part of the plan."""

    #: The indices of its groups, and the rank for which the first of them is compiled.
    groups: list[int]
    rank: int
    #: The positions of its shared state among all such values, and of its sums among all sums.
    values: range
    sums: range


class _DeviceMemory(NamedTuple):
    values: Buffer
    sums: Buffer
    #: For each sum, a term for each position in the groups. So the order of addition does not depend on the plan.
    terms: Buffer


class SharedPlan:
    """Holds the shared state and the global sums of every rule that has any. It is false if none has.

    The first device keeps the state, and each group's entry is a view of that. Other devices get a copy on each step.
    """

    def __init__(self, groups: Groups, group_specs: Sequence[GroupSpec], collective: Collective) -> None:
        self._group_specs, self._collective = group_specs, collective
        self._shares: dict[Rule, _Share] = {}
        #: How many stages of a step end with adding up the sums.
        self.stages = self._value_count = self._sum_count = 0
        for rule in dict.fromkeys(spec.rule for spec in group_specs):
            self._add_rule(rule, groups)
        self._positions = positions(groups) if self._shares else {}
        self._term_count = max(self._positions.values(), default=0) + 1
        self._memory: dict[torch.device, _DeviceMemory] = {}

    def __bool__(self) -> bool:
        return bool(self._shares)

    @property
    def rules(self) -> list[Rule]:
        return list(self._shares)

    def _add_rule(self, rule: Rule, groups: Groups) -> None:
        indices = [index for index, spec in enumerate(self._group_specs) if spec.rule is rule]
        ranks = [sorted({p.ndim for p in groups[i]["params"] if not torch.nn.parameter.is_lazy(p)}) for i in indices]
        ranks[0] = ranks[0] or [2] * bool(rule._shared)
        found = [
            traits_of(rule, self._group_specs[i].specialization, r)
            for i, own in zip(indices, ranks, strict=True)
            for r in own
        ]
        if len(orders := {traits.global_sums for traits in found}) > 1:
            raise rule._refusal("takes other global sums for some parameters or groups; take the same in every branch")
        stages = orders.pop() if orders else ()
        if rule._shared or stages:
            values = range(self._value_count, self._value_count + len(rule._shared))
            sums = range(self._sum_count, self._sum_count + len(stages))
            self._shares[rule] = _Share(indices, found[0].rank, values, sums)
            self._value_count, self._sum_count = values.stop, sums.stop
            self.stages = max(self.stages, max(stages, default=-1) + 1)

    def allocate(self, devices: Sequence[torch.device]) -> None:
        """Allocate the memory on each device that takes part in the step."""
        for device in devices if self else ():
            region = Region(torch.float64)
            counts = self._value_count, self._sum_count, self._sum_count * self._term_count
            self._memory[device] = _DeviceMemory(*map(region.take, counts))
            region.allocate(device)
        self._tensors = [tuple(buffer.view() for buffer in memory) for memory in self._memory.values()]
        self._views = self._tensors[0][0].unbind() if self._tensors else ()

    def buffers(self, device: torch.device) -> list[Tensor]:
        return [self._memory[device].values.region.tensor] if self else []

    def links(self, rule: Rule, param: Tensor | None, device: torch.device) -> EntryLinks:
        """Return where the passes of a parameter find the rule's shared state and sums."""
        if (share := self._shares.get(rule)) is None:
            return EntryLinks()
        values, sums, terms = self._memory[device]
        own = [] if param is None else [self._positions[id(param)] + index * self._term_count for index in share.sums]
        return EntryLinks(list(map(values.at, share.values)), list(map(sums.at, share.sums)), list(map(terms.at, own)))

    def entries(self, device: torch.device, placeholder: int) -> list[TableEntry]:
        """Return the table entries that write the shared state. They have no tensors, so ``placeholder`` stands in."""
        entries = []
        for rule, share in self._shares.items():
            if rule._shared:
                spec = self._group_specs[share.groups[0]]
                variant = compile_shared_update(rule, spec.specialization, share.rank)
                entry = variant, MemoryShape(minor=0), spec.scalars_start, (placeholder, placeholder)
                sizes = (1.0,) * variant.size_count
                entries.append(TableEntry(*entry, norm_weight=0.0, sizes=sizes, links=self.links(rule, None, device)))
        return entries

    def adopt(self, groups: Sequence[dict[str, Any]]) -> None:
        """Take over each value that was put in a group since the last step, and leave a live view in its place."""
        given = []
        for rule, share in self._shares.items() if self._views else ():
            for state, position in zip(rule._shared, share.values, strict=True):
                view = self._views[position]
                if changed := [index for index in share.groups if groups[index].get(state.name) is not view]:
                    first = groups[changed[0]]
                    value = first.get(state.name, rule._start(first, state))
                    on_device = isinstance(value, Tensor) and value.numel() == 1 and not value.is_cpu
                    value = value.detach().reshape(()) if on_device else checked_number(state, value, changed[0])
                    given.append((state.name, view, value, changed))
        for name, view, value, changed in given:
            view.copy_(value) if isinstance(value, Tensor) else view.fill_(value)
            for index in changed:
                groups[index][name] = view

    def start(self) -> None:
        """Before the rules' passes: clear the terms, and give the other devices the shared state."""
        for index, (values, _, terms) in enumerate(self._tensors):
            if self.stages:
                terms.zero_()
            if index:
                values.copy_(self._tensors[0][0])

    def add_up(self) -> None:
        """Add up the terms of each sum over all parameters, devices and ranks, and give every device the results."""
        for _, sums, terms in self._tensors:
            torch.sum(terms.view(len(sums), -1), 1, out=sums)
        total, *others = (sums for _, sums, _ in self._tensors)
        for sums in others:
            total += sums.to(total.device)
        self._collective.add_up_replicated(total)
        for sums in others:
            sums.copy_(total)
