"""A checked and compiled step over one set of tensors, and the quick proof that it still applies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusestep.backends.backend import Operands, Scalars, float64_home
from fusestep.backends.table import ABSENT
from fusestep.compiler.passes import SETTINGS
from fusestep.optim.checks import dense_strides, has_layout, is_dense
from fusestep.optim.distributed.collective import Collective
from fusestep.optim.guard import Guard
from fusestep.optim.options import GroupSpec
from fusestep.optim.step.build import Batching, trained
from fusestep.optim.step.params import Groups, StepParam
from fusestep.sharding import shards
from fusestep.tensor_check.placements import Placements
from fusestep.tensor_check.scanner import NONE, Scanner, same_items

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Plan:
    """Holds parameters, but no gradient and no state, so that those are freed when the user says so.

    A step's tensors form one list: the gradients, the parameters, then each state in turn.
    """

    def __init__(
        self,
        groups: Groups,
        group_specs: Sequence[GroupSpec],
        members: Sequence[StepParam],
        scalars: Scalars,
        process_group: ProcessGroup | None,
    ) -> None:
        self.names = [member.name for member in members]
        self.params = [member.param for member in members]
        self.labels = [member.label() for member in members]
        self._group_specs = group_specs
        self._listed = [list(group["params"]) for group in groups]
        taking_part = set(map(id, self.params))
        self._others = [param for listed in self._listed for param in listed if id(param) not in taking_part]
        self.collective = Collective((param for listed in self._listed for param in listed), process_group)

        count = len(members)
        #: Tensors that a kernel cannot use as they are, by position, with the strides of their copies.
        self._staged: list[tuple[int, tuple[int, ...]]] = []
        self._redistributed: list[int] = []
        for index, param in enumerate(self.params):
            own, grad = shards.local(param), param if param.grad is None else param.grad
            if not shards.placed_alike(param, grad):
                self._redistributed.append(index)
            if self._redistributed[-1:] == [index] or not has_layout(shards.local(grad), dense_strides(own)):
                self._staged.append((index, dense_strides(own)))
            if not is_dense(own):
                self._staged.append((count + index, dense_strides(own)))
        #: A local tensor has a version of its own.
        self._locals = [shards.local(param) for param in self.params if shards.is_sharded(param)]

        self._scanner = Scanner(self.params, [member.watched for member in members])
        self._scanner.first_scan(state := {member.param: member.history for member in members})
        self._placements = Placements(self._scanner, self.params, state) if self._locals else None
        found = self._scanner.fingerprints
        # An absent gradient is expected to look like its parameter when it comes.
        self._fingerprints = found.copy()
        self._fingerprints[:count] = np.where(found[:count] == NONE, found[count : 2 * count], found[:count])
        # A bytearray compares itself with an array's memory where that lies.
        self._fingerprint_bytes = bytearray(self._fingerprints.data)
        self._seen_fingerprints, self._written_addresses = found.data, self._scanner.addresses[count:].data
        self._address_bytes = bytearray(self._written_addresses)
        self._some_absent = False
        with torch.inference_mode(False):
            batching = Batching(groups, group_specs, members, self.collective)
            self.backends = batching.backends(len(scalars.values))
        self._split = list(batching.split)
        self._split_trained = trained(self._split)
        one_batch = len(self.backends) == 1 and self.backends[0].launches_repeat
        #: Whether a step is nothing but launches on one device.
        self.only_launches = one_batch and not self._staged and not self.collective

    def gather(
        self,
        groups: Groups,
        group_specs: Sequence[GroupSpec],
        state: Mapping[Tensor, Any],
        scalars: Scalars,
        guard: Guard | None = None,
    ) -> Operands | None:
        """This step's operands, or ``None`` if anything but a number or a gradient's address has changed.

        Given the ``guard``, a GPU starts on the norm while the states are checked. That writes only scratch memory.
        """
        if group_specs != self._group_specs:
            return None
        if not all(same_items(group["params"], listed) for group, listed in zip(groups, self._listed, strict=True)):
            return None
        if self._others and any(param.grad is not None for param in self._others):
            return None
        if self._split and trained(self._split) != self._split_trained:
            return None
        scanner = self._scanner
        operands = Operands(scanner.addresses, scalars, lambda: scanner.tensors(state))
        if guard is None or not guard.measures or not self.only_launches or self._placements:
            scanner.scan(state)
            holds = self._is_as_planned() and (not self._placements or self._placements.hold(state))
            return operands if holds else None

        scanner.scan_gradients(state)
        if not self._is_as_planned():
            return None
        (backend,) = self.backends
        if self.updated(operands):
            backend.bind(operands)
            operands.sums = backend.measure(operands, guard.control_on(backend.device))
        scanner.scan_state(state)
        if self._is_as_planned():
            return operands
        if operands.sums is not None:
            backend.finish()
        return None

    def _is_as_planned(self) -> bool:
        """Whether all that the probe last saw is, but for the gradients' addresses and absence."""
        if self._address_bytes != self._written_addresses:
            return False
        self._some_absent = self._fingerprint_bytes != self._seen_fingerprints
        if not self._some_absent:
            return True
        changed = np.flatnonzero(self._scanner.fingerprints != self._fingerprints)
        return bool(changed[-1] < len(self.params) and (self._scanner.fingerprints[changed] == NONE).all())

    def updated(self, operands: Operands) -> list[Tensor]:
        """The parameters that have a gradient in this step."""
        if not self._some_absent:
            return self.params
        return [self.params[i] for i in np.flatnonzero(operands.addresses[: len(self.params)] != ABSENT)]

    def run(self, operands: Operands, guard: Guard, has_scaler: bool) -> None:
        """Launch the step. Nothing here waits for a device, unless the CPU needs a GPU's share of the norm."""
        guard.measured = guard.measures
        updated = self.updated(operands)
        if not updated:
            guard.clear_skip_flag()
            if not self.collective:
                return
        copies = self._stage(operands) if self._staged else ()
        control = guard.control_on(self.backends[0].device)
        idle = None if updated else control.clone()
        # Every device decides for itself, from the same words and the same total.
        controls = [control, *(control.to(float64_home(backend.device), copy=True) for backend in self.backends[1:])]
        # On the CPU this is quickest while the parameters are in cache. A GPU should not wait for it.
        if control.is_cpu:
            self._raise_versions(updated)
        sums: list[Tensor | None] = []
        for backend, own in zip(self.backends, controls, strict=True):
            if operands.sums is None:
                backend.bind(operands)
            sums.append(backend.measure(operands, own) if guard.measured and operands.sums is None else operands.sums)
        shared = bool(self.collective) and (guard.measured or has_scaler)
        if shared or (guard.measured and len(sums) > 1):
            total = _gathered(sums, control)
            if shared:
                total = self._reduce(_with_skip_flag(total, operands.scalars) if has_scaler else total, bool(updated))
            else:
                total = total.sum(0, keepdim=True)
            sums = [total, *(total.to(own.device) for own in controls[1:])]
        for backend, own, given in zip(self.backends, controls, sums, strict=True):
            backend.apply(operands, own, given)
            backend.finish()
        if idle is not None:  # the step counts only if another rank had gradients
            control.copy_(torch.where(self.collective.active != 0, control, idle) if shared else idle)
        if not control.is_cpu:
            self._raise_versions(updated)
        for param, copy in copies:
            param.detach().copy_(copy)

    def _reduce(self, sums: Tensor, has_gradients: bool) -> Tensor:
        message = self.collective.message_on(sums.device)
        self.backends[0].total(sums, message)
        if not has_gradients:
            message[1] = 0
        self.collective.reduce()
        return self.collective.squares

    def _raise_versions(self, updated: list[Tensor]) -> None:
        increment_version(updated)
        if self._locals:
            increment_version(self._locals if updated is self.params else list(map(shards.local, updated)))

    def _stage(self, operands: Operands) -> list[tuple[Tensor, Tensor]]:
        """Put dense copies in place of the tensors that need them. Returns the parameters to copy back."""
        count = len(self.params)
        operands.addresses = operands.addresses.copy()  # the probe remembers its own
        for index in self._redistributed:
            param: Any = self.params[index]
            operands.tensors[index] = None if param.grad is None else shards.redistributed(param.grad, param)
        copies = []
        for position, strides in self._staged:
            tensor = operands.tensors[position]
            if tensor is not None and operands.tensors[position % count] is not None:
                copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
                operands.tensors[position] = copy.copy_(tensor.detach())
                operands.addresses[position] = copy.data_ptr()
                if position >= count:
                    operands.moved = True
                    copies.append((tensor, copy))
        return copies

    @property
    def copied_names(self) -> list[str]:
        return list(dict.fromkeys(self.names[position % len(self.names)] for position, _ in self._staged))

    @property
    def redistributed_names(self) -> list[str]:
        return [self.names[index] for index in self._redistributed]


def _gathered(sums: Sequence[Tensor | None], control: Tensor) -> Tensor:
    """Partial sums on one device, from those of each."""
    found = [part for part in sums if part is not None]
    if len(found) > 1:
        return torch.stack([part.sum().to(control.device) for part in found])
    return found[0] if found else control.new_zeros(1)


def _with_skip_flag(sums: Tensor, scalars: Scalars) -> Tensor:
    """What a ``GradScaler`` found, as an infinite sum, which reaches the other ranks."""
    position = SETTINGS.index("found_inf")
    found = dict(scalars.on_device).get(position)
    flag = sums.new_full((1,), scalars.values[position]) if found is None else found.reshape(1).to(sums)
    return torch.cat([sums, torch.where(flag != 0, torch.inf, flag)])
