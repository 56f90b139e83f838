"""Build one launcher for each device that holds parameters of a step."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fusestep.backends import selection
from fusestep.backends.backend import Launcher, TableEntry
from fusestep.backends.matrix.launch import MatrixLauncher
from fusestep.backends.plain_torch import TorchBackend
from fusestep.compiler.passes import Variant
from fusestep.optim.checks import is_lazy_or_meta
from fusestep.optim.distributed.collective import Collective
from fusestep.optim.groups import Groups
from fusestep.optim.state.storage import noise_offset
from fusestep.optim.step.matrix_plan import MatrixPlan
from fusestep.optim.step.params import StepParam
from fusestep.rules.state_keys import SEED
from fusestep.sharding import shards
from fusestep.tensor_check.order import TensorOrder


def build_launchers(
    groups: Groups,
    params: Sequence[StepParam],
    order: TensorOrder,
    scalar_count: int,
    collective: Collective,
    matrices: MatrixPlan,
) -> list[Launcher]:
    """Compile the kernels for ``params``, and return their launchers.

    Accelerators come first. The first launcher's device holds the norm and the skip flag, and a GPU can use those
    without a wait only if they are its own.
    """
    entries: dict[torch.device, list[TableEntry]] = {}
    for index, step_param in enumerate(params):
        on_device = entries.setdefault(shards.local(step_param.param).device, [])
        make_entry = functools.partial(_table_entry, step_param, index, order, collective)
        if not matrices.add(step_param, make_entry):
            on_device.append(make_entry(step_param.checked.variant))
    workspaces = matrices.workspaces()

    devices = list(dict.fromkeys([*entries, *workspaces]))
    if not devices and collective:  # a rank with nothing to update must still join the all-reduce
        real = (
            shards.local(param).device for group in groups for param in group["params"] if not is_lazy_or_meta(param)
        )
        devices = [next(real, torch.device("cpu"))]
    launchers: list[Launcher] = []
    for device in sorted(devices, key=lambda device: device.type == "cpu"):
        backend = selection.backend_for(device) if device in entries else TorchBackend
        plain = entries.get(device, [])
        if device in workspaces:
            launchers.append(MatrixLauncher(backend, device, plain, workspaces[device], (scalar_count, order.count)))
        else:
            launchers.append(backend(device, plain, scalar_count))
    return launchers


def _table_entry(
    step_param: StepParam, index: int, order: TensorOrder, collective: Collective, variant: Variant
) -> TableEntry:
    param, spec = step_param.param, step_param.checked.state_spec
    counter, *state = order.state_of(index)[: len(spec.kernel_keys)]
    return TableEntry(
        variant=variant,
        size=shards.local(param).numel() * (2 if param.is_complex() else 1),
        scalars_start=step_param.checked.group_spec.scalars_start,
        tensors=(counter, order.gradient_of(index), order.parameter_of(index), *state),
        norm_weight=collective.norm_weight(param),
        noise_offset=noise_offset(param, int(step_param.state[SEED])) if spec.has_seed else 0,
    )
