"""A checked and compiled step over one set of tensors, and the quick proof that it still applies."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusestep.kernels import backends
from fusestep.kernels.batch import Numbers, Operands, Row, float64_home
from fusestep.kernels.cpu.probe_source import NONE
from fusestep.kernels.probe import probe
from fusestep.kernels.table import ABSENT
from fusestep.optim.checks import dense_strides, has_layout, is_dense
from fusestep.optim.guard import Guard
from fusestep.optim.members import Groups, Member
from fusestep.optim.options import Recipe


def _same(found: Collection[Any], expected: Collection[Any]) -> bool:
    return len(found) == len(expected) and all(map(operator.is_, found, expected))


@functools.cache
def _getter(keys: tuple[str, ...]) -> Callable[[Any], Iterable[Any]]:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda found: (found[keys[0]],)


class Plan:
    """Holds parameters, but no gradient and no history, so that those are freed when the user says so.

    A step's tensors form one list: the gradients, the parameters, then each history in turn.
    """

    def __init__(self, groups: Groups, recipes: Sequence[Recipe], members: Sequence[Member], numbers: Numbers) -> None:
        self.names = [member.name for member in members]
        self.params = [member.param for member in members]
        self.labels = [member.label() for member in members]
        self._recipes = recipes
        self._listed = [list(group["params"]) for group in groups]
        taking_part = set(map(id, self.params))
        self._others = [param for listed in self._listed for param in listed if id(param) not in taking_part]
        self._getters = [_getter(member.keys) for member in members]

        count = len(members)
        # An absent gradient is expected to look like its parameter when it comes.
        grads = [param if param.grad is None else param.grad for param in self.params]
        tensors: list[Tensor] = [*grads, *self.params]
        rows: dict[torch.device, list[Row]] = defaultdict(list)
        #: Tensors that a kernel cannot use as they are, by position, with the strides of their copies.
        self._staged: list[tuple[int, tuple[int, ...]]] = []
        for index, member in enumerate(members):
            param, strides = member.param, dense_strides(member.param)
            if not has_layout(grads[index], strides):
                self._staged.append((index, strides))
            if not is_dense(param):
                self._staged.append((count + index, strides))
            counter, *parts = range(len(tensors), len(tensors) + len(member.keys))
            tensors.extend(member.history[key] for key in member.keys)
            size = param.numel() * (2 if param.is_complex() else 1)
            positions = (counter, index, count + index, *parts)
            rows[param.device].append(Row(member.variant(), size, member.recipe.numbers, positions))

        self._grad_fingerprints = probe(grads)[1]
        self._written = tuple(words.tobytes() for words in probe(tensors[count:]))
        with torch.inference_mode(False):
            # An accelerator comes first: it keeps the verdict, which can then be used without a wait.
            self.batches = [
                backends.backend_for(device)(device, rows[device], len(numbers.values))
                for device in sorted(rows, key=lambda device: device.type == "cpu")
            ]

    def gather(
        self, groups: Groups, recipes: Sequence[Recipe], state: Mapping[Tensor, Any], numbers: Numbers
    ) -> Operands | None:
        """This step's operands, or ``None`` if anything but a number or a gradient's address has changed."""
        if recipes != self._recipes:
            return None
        if not all(_same(group["params"], listed) for group, listed in zip(groups, self._listed, strict=True)):
            return None
        if any(param.grad is not None for param in self._others):
            return None
        try:
            written = [*self.params, *chain.from_iterable(map(operator.call, self._getters, self._histories(state)))]
        except (KeyError, TypeError):
            return None
        # The parameters go first, since that brings them into the cache for reading their gradients.
        addresses, fingerprints = probe(written)
        if (addresses.tobytes(), fingerprints.tobytes()) != self._written:
            return None
        grads = [param.grad for param in self.params]
        grad_addresses, fingerprints = probe(grads)
        if fingerprints.tobytes() != self._grad_fingerprints.tobytes():
            changed = fingerprints != self._grad_fingerprints
            if (fingerprints[changed] != NONE).any():
                return None
        return Operands(grads + written, np.concatenate([grad_addresses, addresses]), numbers)

    def _histories(self, state: Mapping[Tensor, Any]) -> Iterable[Any]:
        """Hashing a tensor runs Python code, so look nothing up if the order is the usual one."""
        return state.values() if _same(state, self.params) else map(state.get, self.params)

    def run(self, operands: Operands, guard: Guard) -> None:
        """Launch the step. Nothing here waits for a device, unless the CPU needs a GPU's share of the norm."""
        guard.measured = guard.measures
        present = operands.addresses[: len(self.params)] != ABSENT
        updated = self.params if present.all() else [self.params[i] for i in np.flatnonzero(present)]
        if not updated:
            guard.clear_verdict()
            return
        copies = self._stage(operands) if self._staged else ()
        control = guard.control_on(self.batches[0].device)
        # Every device decides for itself, from the same words and the same total.
        controls = [control, *(control.to(float64_home(batch.device), copy=True) for batch in self.batches[1:])]
        # On the CPU this is quickest while the parameters are in cache. A GPU can measure meanwhile.
        if control.is_cpu:
            increment_version(updated)
        sums: list[Tensor | None] = []
        for batch, own in zip(self.batches, controls, strict=True):
            batch.bind(operands)
            sums.append(batch.measure(operands, own) if guard.measured else None)
        if guard.measured and len(sums) > 1:
            total = torch.stack([part.sum().to(control.device) for part in sums if part is not None]).sum()
            sums = [total.reshape(1).to(own.device) for own in controls]
        if not control.is_cpu:
            increment_version(updated)
        for batch, own, given in zip(self.batches, controls, sums, strict=True):
            batch.apply(operands, own, given)
        for param, copy in copies:
            param.detach().copy_(copy)

    def _stage(self, operands: Operands) -> list[tuple[Tensor, Tensor]]:
        """Put dense copies in place of the tensors that need them. Returns the parameters to copy back."""
        count = len(self.params)
        copies = []
        for position, strides in self._staged:
            tensor = operands.tensors[position]
            if tensor is not None and operands.tensors[position % count] is not None:
                copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
                operands.tensors[position] = copy.copy_(tensor.detach())
                operands.addresses[position] = copy.data_ptr()
                if position >= count:
                    copies.append((tensor, copy))
        return copies

    @property
    def staged_names(self) -> list[str]:
        return list(dict.fromkeys(self.names[position % len(self.names)] for position, _ in self._staged))
