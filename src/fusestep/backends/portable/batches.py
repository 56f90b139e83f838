"""Run an elementwise sweep on many tensors at once, a *batch* at a time, so that temporaries stay small.

If torch has a foreach operator for each operation, those work on the tensors themselves. Otherwise a batch of several
is first joined into one tensor for each operand, so the number of calls still does not grow with theirs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._compat.operators import copy_each, foreach
from fusestep.backends.backend import TableEntry
from fusestep.backends.portable.in_place import TorchCall, numbers_of, rewrite
from fusestep.backends.portable.interpreter import apply, flat
from fusestep.backends.scratch import float64_device
from fusestep.backends.sweeps import Job, Sweep
from fusestep.compiler import codes
from fusestep.compiler.program import COMPARISONS, Program
from fusestep.compiler.schedule import Operand

#: The elements in a batch on an accelerator. One launch of a foreach kernel takes 20 times 2^20.
_FOREACH_BATCH, _JOINED_BATCH = 20 << 20, 4 << 20
#: The same on a CPU, where a batch stays in cache from one operation to the next.
_CPU_BATCH = 1 << 19
#: The primitives whose second operand torch takes as a Python number.
_TAKE_NUMBERS = frozenset({"add", "sub", "mul", "div", "and", "or", "xor", "shl", "shr", *COMPARISONS})


class Slice(NamedTuple):
    """Consecutive elements of one parameter."""

    #: Its values of each of the sweep's ``streamed`` operands.
    tensors: Sequence[Tensor]
    size: int
    #: The index of its first element, for stochastic rounding.
    first_index: int


class Member:
    """One parameter's job, which runs in batches with others."""

    def __init__(self, job: Job, entry: TableEntry) -> None:
        self._operands, self._size, self._first_index = job.sweep.streamed, job.size, entry.noise_offset
        self._positions = [entry.tensors[1 + operand.index] for operand in self._operands]
        #: Whether the tensors can be used as they are, by the dtype of the gradient. Nothing else changes under a
        #: plan, but a gradient that was offloaded comes as bytes.
        self._is_direct: dict[torch.dtype, bool] = {}
        self._gradient = entry.tensors[1]

    def slices(self, all_tensors: Sequence[Any], limit: int, joins: bool) -> Sequence[Slice]:
        """Return the parameter in slices of at most ``limit`` elements. With ``joins``, their tensors are 1D."""
        tensors, size = [all_tensors[position] for position in self._positions], self._size
        if not size:
            return ()
        if size <= limit and not joins:  # views would cost the host more than all the operations do
            if (form := all_tensors[self._gradient].dtype) not in self._is_direct:
                self._is_direct[form] = all(
                    tensor.dtype == operand.dtype and tensor.shape == tensors[0].shape and tensor.is_contiguous()
                    for tensor, operand in zip(tensors, self._operands, strict=True)
                )
            if self._is_direct[form]:
                return (Slice(tensors, size, self._first_index),)
        views = [flat(tensor, operand.dtype) for tensor, operand in zip(tensors, self._operands, strict=True)]
        if size <= limit:
            return (Slice(views, size, self._first_index),)
        parts = (view.split(limit // operand.span) for view, operand in zip(views, self._operands, strict=True))
        starts = range(0, size, limit)
        return [
            Slice(part, min(limit, size - at), self._first_index + at) for at, *part in zip(starts, *parts, strict=True)
        ]


def can_run(sweep: Sweep, device: torch.device) -> bool:
    """Return whether a sweep touches nothing but each element of the parameter's own tensors."""
    is_wide = any(i.dtype == torch.float64 and not i.extent.uniform for i in sweep.program.instructions)
    has_scalar_state = any(o.extent.uniform and o.kind != "coefficient" for o in (*sweep.inputs, *sweep.outputs))
    is_plain = sweep.kind == "flat" and not (sweep.buffers or sweep.gathered or has_scalar_state)
    return is_plain and (not is_wide or float64_device(device) == device)


def contracts(device: torch.device) -> bool:
    """Return whether to use ``addcmul`` and its kin. On a CPU, their rounding may depend on an element's place."""
    return device.type != "cpu"


def run(
    sweep: Sweep, numbers: Sequence[Any], members: Iterable[Member], tensors: Sequence[Any], device: torch.device
) -> None:
    """Update whole parameters that have the same ``numbers``, which are the values of ``numbers_of``."""
    known = dict(zip(numbers_of(sweep.program)[0], numbers, strict=True))
    ones = frozenset(position for position, number in known.items() if number == 1)
    written = tuple(sweep.inputs.index(o) if o in sweep.inputs else None for o in sweep.outputs)
    calls, outputs, are_foreach = rewrite(sweep.program, ones, written, contracts(device))
    has_scales = any(operand.span > 1 for operand in sweep.streamed)
    joins = has_scales or not are_foreach
    limit = _CPU_BATCH if device.type == "cpu" else _JOINED_BATCH if joins else _FOREACH_BATCH

    slices = (item for member in members for item in member.slices(tensors, limit, joins))
    for batch in _batches(slices, limit, has_scales):
        stored = dict(zip(sweep.streamed, map(list, zip(*(item.tensors for item in batch), strict=True)), strict=True))
        values = known | {
            position: _load(operand, stored.get(operand), batch, joins, device)
            for position, operand in enumerate(sweep.inputs)
            if not operand.extent.uniform
        }
        size = sum(item.size for item in batch)
        for call in calls:
            values[call.result] = _call(sweep.program, call, values, size, device)
            for position in call.frees:
                del values[position]
        is_joined, stores = joins and len(batch) > 1, []
        for operand, own, (position, home) in zip(sweep.outputs, written, outputs, strict=True):
            result = values[position]
            if home is not None and isinstance(result, list) and not is_joined:
                if home == own and operand.span == 1 and result[0].data_ptr() == stored[operand][0].data_ptr():
                    continue
                result = [tensor.clone() for tensor in result]  # another result may be stored over it
            stores.append((operand, result))
        for operand, result in stores:
            _store(result, stored[operand], operand.span, joins)


def _batches(slices: Iterable[Slice], limit: int, has_scales: bool) -> Iterator[list[Slice]]:
    """Group slices of at most ``limit`` elements in all. With scales, only the last may end inside a block."""
    batch: list[Slice] = []
    room = limit
    for item in slices:
        if item.size > room:
            yield batch
            batch, room = [], limit
        batch.append(item)
        room = 0 if has_scales and item.size % codes.BLOCK else room - item.size
    if batch:
        yield batch


def _load(
    operand: Operand, tensors: list[Tensor] | None, batch: Sequence[Slice], joins: bool, device: torch.device
) -> list[Tensor]:
    if tensors is None:  # the elements' indices, which wrap around in 32 bits
        firsts = [(item.first_index + 2**31) % 2**32 - 2**31 for item in batch]
        indices = torch.arange(max(item.size for item in batch), dtype=torch.int32, device=device)
        tensors = [indices[: item.size] + first for item, first in zip(batch, firsts, strict=True)]
    if joins and len(tensors) > 1:
        tensors = [torch.cat(tensors)]
    if operand.span > 1:
        return [codes.repeat_per_element(tensors[0], sum(item.size for item in batch))]
    return tensors


def _call(program: Program, call: TorchCall, values: dict[int, Any], size: int, device: torch.device) -> list[Tensor]:
    """Run one operation. A value is a Python number, or a list of tensors that has just one if the batch is joined."""
    operands = [values[position] for position in call.operands]
    if call.is_foreach:
        factor = call.sign * (1 if call.factor is None else values[call.factor])
        keywords = {} if factor == 1 else {"alpha" if call.op == "add" else "value": factor}
        result = foreach(call.op + "_" * call.in_place)(*operands, **keywords)
        return list(operands[0] if call.in_place else result)
    for place, (position, value) in enumerate(zip(call.operands, operands, strict=True)):
        if isinstance(value, list):
            operands[place] = value[0]
        elif place != 1 or call.op not in _TAKE_NUMBERS:
            operands[place] = torch.full((), value, dtype=program.instructions[position].dtype, device=device)
    result = apply(call.op, program.instructions[call.result].dtype, operands)
    return [result if result.ndim else result.repeat(size)]  # a choice between two numbers


def _store(result: Any, targets: list[Tensor], span: int, joins: bool) -> None:
    if not isinstance(result, list):
        for target in targets:
            target.fill_(result)
    else:
        copy_each(targets, result[0][::span].split([len(target) for target in targets]) if joins else result)
