"""Build one launcher for each device that holds parameters of a step."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from fusestep.backends import selection
from fusestep.backends.backend import EntryLinks, TableEntry
from fusestep.backends.launcher import Launcher
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.portable.launch import TorchBackend
from fusestep.backends.round_launcher import RoundLauncher
from fusestep.optim import matrices, param_rule
from fusestep.optim.checks import can_have_state, is_lazy_or_meta
from fusestep.optim.distributed.collective import Collective
from fusestep.optim.distributed.reductions import ReductionExchange
from fusestep.optim.groups import Groups, distinct_parameters
from fusestep.optim.options import GroupSpec
from fusestep.optim.state.storage import noise_offset, storage_of
from fusestep.optim.step.matrix_plan import MatrixPlan
from fusestep.optim.step.params import StepParam
from fusestep.optim.step.round_plan import RoundPlan
from fusestep.optim.step.shared_plan import SharedPlan
from fusestep.optim.step.sparse_rows import element_count
from fusestep.rules.state_keys import SEED
from fusestep.sharding import shards
from fusestep.tensor_check.order import TensorOrder


def build_launchers(
    groups: Groups,
    group_specs: Sequence[GroupSpec],
    params: Sequence[StepParam],
    order: TensorOrder,
    scalar_count: int,
    parts: tuple[Collective, MatrixPlan, SharedPlan, RoundPlan | None],
) -> list[Launcher]:
    """Compile the kernels for ``params``, and return their launchers.

    Accelerators come first. The first launcher's device holds the norm and the skip flag, and a GPU can use those
    without a wait only if they are its own.
    """
    collective, matrix_plan, shared, round_plan = parts
    workspaces = matrix_plan.workspaces([item.param for item in params])
    keys = round_plan.round_keys(workspaces) if round_plan else None
    exchanges = _exchanges(groups, group_specs, matrix_plan.rounds, keys) if collective else {}
    devices = list(dict.fromkeys([*(shards.local(item.param).device for item in params), *workspaces, *exchanges]))
    if not devices and collective:  # a rank with nothing to update must still join the all-reduce
        real = (
            shards.local(param).device for group in groups for param in group["params"] if not is_lazy_or_meta(param)
        )
        devices = [next(real, torch.device("cpu"))]
    devices.sort(key=lambda device: device.type == "cpu")
    shared.allocate(devices)

    entries: dict[torch.device, dict[int, TableEntry]] = {device: {} for device in devices}
    # Buffers of rows go last. Their spare room adds zeros to the norm, which must not move the other terms.
    for index, item in sorted(enumerate(params), key=lambda pair: pair[1].checked.row_capacity > 0):
        device = shards.local(item.param).device
        links = shared.links(item.checked.group_spec.rule, item.param, device)
        if device in exchanges:
            links = links._replace(messages=exchanges[device].places[id(item.param)])
        entries[device][id(item.param)] = _table_entry(item, index, order, collective, links)

    launchers: list[Launcher] = []
    for device, own in entries.items():
        in_workspaces = [(workspace, [own.pop(id(p)) for p in held]) for workspace, held in workspaces.get(device, ())]
        others = [*own.values(), *(shared.entries(device, order.count) if device == devices[0] else ())]
        has_work = others or any(held for _, held in in_workspaces)
        backend = functools.partial(
            selection.backend_for(device) if has_work else TorchBackend, device, scalar_count=scalar_count
        )
        arguments = backend, others, in_workspaces, order.count, exchanges.get(device)
        launchers.append(RoundLauncher(*arguments, round_plan.layout(device)) if round_plan else Launcher(*arguments))
        for buffer in shared.buffers(device):
            launchers[-1].backend.hold(buffer)
    return launchers


def _exchanges(
    groups: Groups,
    group_specs: Sequence[GroupSpec],
    rounds: Mapping[Tensor, Hashable],
    keys: Mapping[Tensor, Hashable] | None,
) -> dict[torch.device, ReductionExchange]:
    """Return the all-reduces of each device that needs any. They are planned from all parameters, on every rank."""
    sharded = defaultdict(list)
    for _, param, index in distinct_parameters(groups):
        if shards.is_dtensor(param) and can_have_state(param) and param.device_mesh.get_coordinate() is not None:
            spec = group_specs[index]
            if (traits := param_rule.traits_for(param, spec)).reduces and (keys is None or param in keys):
                variant = param_rule.variant_for(param, spec, storage_of(param, spec), param.dtype)
                sharded[shards.local(param).device].append((param, traits, variant))
    exchanges = {device: ReductionExchange(params, rounds, keys, device) for device, params in sharded.items()}
    return {device: exchange for device, exchange in exchanges.items() if exchange}


def _table_entry(
    item: StepParam, index: int, order: TensorOrder, collective: Collective, links: EntryLinks
) -> TableEntry:
    param, spec, variant, traits = item.param, item.checked.state_spec, item.checked.variant, item.checked.traits
    counter, *state = order.state_of(index)[: len(spec.kernel_keys)]
    tensors = (counter, order.gradient_of(index), order.parameter_of(index), *state)
    if traits.orthogonalization and matrices.task_of(param, traits) is None:
        tensors += (order.gradient_of(index),)  # an empty tensor is in no workspace, so this stands in for its slot
    rows = item.checked.row_capacity
    return TableEntry(
        variant=variant,
        shape=MemoryShape(minor=element_count(param, rows)) if rows else param_rule.memory_shape(param, traits),
        scalars_start=item.checked.group_spec.scalars_start,
        tensors=tensors,
        norm_weight=collective.norm_weight(param),
        noise_offset=noise_offset(param, int(item.state[SEED])) if spec.has_seed else 0,
        sizes=param_rule.sizes_for(param, traits, variant.size_count),
        links=links,
        param=index,
    )
