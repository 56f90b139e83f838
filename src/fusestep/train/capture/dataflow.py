"""Analyse a recording: what each tensor depends on, which host reads can be checked, and which operations are dead."""

from __future__ import annotations

import enum
from collections.abc import Iterable

import torch

from fusestep.graph.codegen import operator_of, reshapes_in_place
from fusestep.graph.ir import Init, Opaque, Operation, Slot, TensorRef
from fusestep.train.capture.numbers import Formula
from fusestep.train.capture.tracer import READ, RETURN, Recording, Unreplayable


class Dependence(enum.IntEnum):
    """What a tensor's values depend on. A result has the highest level among its operands."""

    CONSTANT = 0
    ARGUMENTS = 1
    #: Weights, random numbers, or anything else that cannot be worked out from the arguments before the step runs.
    STATE = 2


class Dataflow:
    """The reads, writes and dependences of a recording's operations.

    They are tracked by *root*, the id that stands for a storage, because views and in-place results share one. The
    constructor raises ``Unreplayable`` if the recording relies on a layout that a replay cannot reproduce.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.operations = operations = recording.graph.operations
        self.root = root = {key: meta.root for key, meta in recording.tensor_meta.items()}
        #: For each operation, the roots of its operands, and the roots that it writes.
        self.uses = [{root[ref.id] for ref in o.operands(TensorRef)} for o in operations]
        self.writes = [
            {root[ref.id] for ref in o.operands(TensorRef, o.writes)} if o.writes else set() for o in operations
        ]
        steps = (index for index, operation in enumerate(operations) if isinstance(operation, Opaque))
        #: The index of the first fused step, or else of the return.
        self.first_step = next(steps, len(operations) - 1)
        #: The roots that are written by the first fused step or after it.
        self.written_from_step: set[int] = set().union(*self.writes[self.first_step :])
        self.input_roots = {root[key] for key in recording.sources}

        self.dependence = dict.fromkeys(root.values(), Dependence.CONSTANT)
        for key, source in recording.sources.items():
            from_source = Dependence.ARGUMENTS if source.kind == "argument" else Dependence.STATE
            self.dependence[root[key]] = max(self.dependence[root[key]], from_source)
        own_dependences = [self._own_dependence(operation) for operation in operations]
        #: For each operation, what its operands depend on when it runs.
        self._operand_dependence: list[Dependence] = []
        # A write raises the dependence of its whole root, for earlier readers too, so repeat until nothing changes.
        while self._propagate(own_dependences):
            pass
        self._refuse_layout_dependence()

    def has_formula(self, operation: Operation) -> bool:
        """Return whether one of the operation's scalars comes from a changing number."""
        scalars = self._recording.bindings.scalars
        return any(s.kind == "scalars" and isinstance(scalars[s.index], Formula) for s in operation.operands(Slot))

    def read_checks(self) -> list[int]:
        """Return the indices of the operations that repeat, before a replay, the host reads of the arguments.

        A read of a constant needs no check. Raise ``Unreplayable`` for a read that cannot be repeated beforehand: one
        that depends on ``Dependence.STATE``, is a ``READ``, or needs an operation that writes to an input.
        """
        reads = [i for i, o in enumerate(self.operations) if o.operator == READ or i in self._recording.host_reads]
        needed = []
        for index in reads:
            operation = self.operations[index]
            dependence = self._operand_dependence[index]
            if dependence == Dependence.CONSTANT:
                continue
            sliced = [] if dependence == Dependence.STATE or operation.operator == READ else self._backward_slice(index)
            if not sliced or any(self.writes[i] & self.input_roots for i in sliced):
                how = dict(operation.arguments)["by"] if operation.operator == READ else "item(), bool() or the like"
                raise Unreplayable(
                    f"it reads a tensor on the host, by {how} (at {operation.location}); return the tensor instead"
                )
            needed += sliced
        return sorted(set(needed))

    def live_indices(self) -> list[int]:
        """Return the indices of the operations that have an effect or feed one that has. Host reads are left out."""
        wanted: set[int] = set()
        kept = []
        for index in reversed(range(len(self.operations))):
            operation = self.operations[index]
            if operation.operator == READ or index in self._recording.host_reads:
                continue
            pure = isinstance(operation, Init) or (operation.operator.startswith("aten.") and not _is_random(operation))
            if not pure or operation.writes or not operation.results or any(r.id in wanted for r in operation.results):
                kept.append(index)
                wanted.update(ref.id for ref in operation.operands(TensorRef))
        return kept[::-1]

    def last_uses(self, live: list[int]) -> dict[int, int]:
        """Return, for each root, the index of the last of the ``live`` operations that uses it, fused steps aside."""
        return {
            self.root[ref.id]: index
            for index in live
            if not isinstance(self.operations[index], Opaque)
            for ref in self.operations[index].tensors()
        }

    def written_inputs(self, indices: Iterable[int]) -> list[int]:
        """Return the ids of the inputs whose storage is written by the operations at ``indices``."""
        written = set().union(*(self.writes[index] for index in indices))
        return [key for key in self._recording.sources if self.root[key] in written]

    def _own_dependence(self, operation: Operation) -> Dependence:
        """Return the dependence that an operation adds, whatever its tensor operands are."""
        custom = not (operation.operator.startswith("aten.") or isinstance(operation, Init))
        if isinstance(operation, Opaque) or custom or _is_random(operation):
            return Dependence.STATE
        return Dependence.ARGUMENTS if self.has_formula(operation) else Dependence.CONSTANT

    def _propagate(self, own_dependences: list[Dependence]) -> bool:
        """Pass dependences forward once. Return whether a write raised one, which calls for another round."""
        again = False
        for operation, uses, writes, dependence in zip(
            self.operations, self.uses, self.writes, own_dependences, strict=True
        ):
            of_operands = max(map(self.dependence.__getitem__, uses), default=Dependence.CONSTANT)
            if len(self._operand_dependence) < len(self.operations):  # in the first round, later writes do not count
                self._operand_dependence.append(of_operands)
            dependence = max(dependence, of_operands)
            for root in writes | {self.root[ref.id] for ref in operation.results}:
                if dependence > self.dependence[root]:
                    self.dependence[root] = dependence
                    again |= root in writes
        return again

    def _backward_slice(self, last: int) -> list[int]:
        """Return ``last`` and the indices of the earlier operations that it depends on."""
        roots, kept = set(self.uses[last]), [last]
        for index in reversed(range(last)):
            if (self.writes[index] | {self.root[ref.id] for ref in self.operations[index].results}) & roots:
                kept.append(index)
                roots |= self.uses[index]
        return kept

    def _refuse_layout_dependence(self) -> None:
        """Refuse an in-place reshape of an input, and any use of an argument's storage offset.

        A replay may be given other memory than the recording was.
        """
        argument_roots = {
            self.root[key] for key, source in self._recording.sources.items() if source.kind == "argument"
        }
        for operation, uses in zip(self.operations, self.uses, strict=True):
            if reshapes_in_place(operation) and operation.operands(TensorRef)[0].id in self._recording.sources:
                raise Unreplayable(f"it reshapes a tensor from outside in place (at {operation.location})")
            if (
                operation.operator != RETURN
                and uses & argument_roots
                and dict(operation.arguments).get("storage_offset") is not None
            ):
                raise Unreplayable(f"it uses an argument's place in its storage (at {operation.location})")


def _is_random(operation: Operation) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator_of(operation), "tags", ())
