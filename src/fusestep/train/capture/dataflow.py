"""What each tensor of a recording depends on, and which operations can be left out."""

from __future__ import annotations

import enum
from collections.abc import Iterable

import torch

from fusestep.graph.codegen import operator_of, reshapes_in_place
from fusestep.graph.ir import Init, Opaque, Operation, Slot, TensorRef
from fusestep.train.capture.numbers import Formula
from fusestep.train.capture.tracer import READ, RETURN, Recording, Unreplayable


class Origin(enum.IntEnum):
    """A result has the highest of its operands'."""

    CONSTANT = 0
    ARGUMENTS = 1
    #: Weights, random numbers, or anything else that a call cannot know beforehand.
    STATE = 2


class Flow:
    """Views and in-place results share their root, so dependence is followed from root to root."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.operations = operations = recording.graph.operations
        self.root = root = {key: fact.root for key, fact in recording.facts.items()}
        self.uses = [{root[ref.id] for ref in o.operands(TensorRef)} for o in operations]
        self.writes = [
            {root[ref.id] for ref in o.operands(TensorRef, o.writes)} if o.writes else set() for o in operations
        ]
        steps = (index for index, operation in enumerate(operations) if isinstance(operation, Opaque))
        #: The index of the first fused step, or else of the return.
        self.first_step = next(steps, len(operations) - 1)
        self.written_later: set[int] = set().union(*self.writes[self.first_step :])
        self.input_roots = {root[key] for key in recording.sources}

        self.origin = dict.fromkeys(root.values(), Origin.CONSTANT)
        for key, source in recording.sources.items():
            given = Origin.ARGUMENTS if source.kind == "argument" else Origin.STATE
            self.origin[root[key]] = max(self.origin[root[key]], given)
        own = [self._own_origin(operation) for operation in operations]
        # A write raises the origin of its whole root, for earlier readers too.
        while self._spread(own):
            pass
        self._refuse_hidden_layouts()

    def has_formula(self, operation: Operation) -> bool:
        scalars = self._recording.bindings.scalars
        return any(s.kind == "scalars" and isinstance(scalars[s.index], Formula) for s in operation.operands(Slot))

    def checks(self) -> list[int]:
        """The operations that repeat the host's reads of the arguments. A read of a constant needs no repeating."""
        reads = [i for i, o in enumerate(self.operations) if o.operator == READ or i in self._recording.reads]
        needed = []
        for index in reads:
            operation = self.operations[index]
            origin = max((self.origin[root] for root in self.uses[index]), default=Origin.CONSTANT)
            if origin == Origin.CONSTANT:
                continue
            sliced = [] if origin == Origin.STATE or operation.operator == READ else self._slice(index)
            if not sliced or any(self.writes[i] & self.input_roots for i in sliced):
                how = dict(operation.arguments)["by"] if operation.operator == READ else "item(), bool() or the like"
                raise Unreplayable(
                    f"it reads a tensor on the host, by {how} (at {operation.location}); return the tensor instead"
                )
            needed += sliced
        return sorted(set(needed))

    def live(self) -> list[int]:
        """The operations that have an effect, or feed one that has."""
        wanted: set[int] = set()
        kept = []
        for index in reversed(range(len(self.operations))):
            operation = self.operations[index]
            if operation.operator == READ or index in self._recording.reads:
                continue
            pure = isinstance(operation, Init) or (operation.operator.startswith("aten.") and not _is_random(operation))
            if not pure or operation.writes or not operation.results or any(r.id in wanted for r in operation.results):
                kept.append(index)
                wanted.update(ref.id for ref in operation.operands(TensorRef))
        return kept[::-1]

    def final_casts(self, live: list[int]) -> dict[int, TensorRef]:
        """The casts, as autocast's backward has, whose results are the gradients of a lone step just as they are."""
        steps = [self.operations[index] for index in live if isinstance(self.operations[index], Opaque)]
        if len(steps) != 1 or any(source.kind == "gradient" for source in self._recording.sources.values()):
            return {}
        facts = self._recording.facts
        grads = {self.root[ref.id]: ref for ref in steps[0].operands(TensorRef, ["grads"])}
        casts: dict[int, TensorRef] = {}
        for operation in map(self.operations.__getitem__, live):
            if operation.operator == "aten._to_copy.default" and (grad := grads.get((made := operation.results[0]).id)):
                source = facts[operation.operands(TensorRef)[0].id]
                if (made.shape, made.dtype, facts[made.id]) == (grad.shape, grad.dtype, facts[grad.id]):
                    casts |= {made.id: grad} if source.device == facts[made.id].device else {}
        return casts

    def written_inputs(self, indices: Iterable[int]) -> list[int]:
        written = set().union(*(self.writes[index] for index in indices))
        return [key for key in self._recording.sources if self.root[key] in written]

    def _own_origin(self, operation: Operation) -> Origin:
        foreign = not (operation.operator.startswith("aten.") or isinstance(operation, Init))
        if isinstance(operation, Opaque) or foreign or _is_random(operation):
            return Origin.STATE
        return Origin.ARGUMENTS if self.has_formula(operation) else Origin.CONSTANT

    def _spread(self, own: list[Origin]) -> bool:
        """Returns whether a write changed anything."""
        again = False
        for operation, uses, writes, origin in zip(self.operations, self.uses, self.writes, own, strict=True):
            origin = max([origin, *map(self.origin.__getitem__, uses)])
            for root in writes | {self.root[ref.id] for ref in operation.results}:
                if origin > self.origin[root]:
                    self.origin[root] = origin
                    again |= root in writes
        return again

    def _slice(self, last: int) -> list[int]:
        roots, kept = set(self.uses[last]), [last]
        for index in reversed(range(last)):
            if (self.writes[index] | {self.root[ref.id] for ref in self.operations[index].results}) & roots:
                kept.append(index)
                roots |= self.uses[index]
        return kept

    def _refuse_hidden_layouts(self) -> None:
        """A replay may be given other memory than the recording was."""
        movable = {self.root[key] for key, source in self._recording.sources.items() if source.kind == "argument"}
        for operation, uses in zip(self.operations, self.uses, strict=True):
            if reshapes_in_place(operation) and operation.operands(TensorRef)[0].id in self._recording.sources:
                raise Unreplayable(f"it reshapes a tensor from outside in place (at {operation.location})")
            if (
                operation.operator != RETURN
                and uses & movable
                and dict(operation.arguments).get("storage_offset") is not None
            ):
                raise Unreplayable(f"it uses an argument's place in its storage (at {operation.location})")


def _is_random(operation: Operation) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator_of(operation), "tags", ())
