"""From the members of a step to one batch for each device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from fusestep.kernels import backends
from fusestep.kernels.batch import Batch, Row
from fusestep.kernels.matrix.batch import MatrixBatch, MatrixRow
from fusestep.kernels.matrix.stage import LocalStage, budget
from fusestep.kernels.matrix.task import Task
from fusestep.optim.history import is_unset
from fusestep.optim.members import Groups, Member
from fusestep.optim.options import Recipe


def build_batches(
    groups: Groups, recipes: Sequence[Recipe], members: Sequence[Member], number_count: int
) -> list[Batch | MatrixBatch]:
    """A step's tensors form one list: the gradients, the parameters, then each history in turn."""
    rows: dict[torch.device, list[Row]] = defaultdict(list)
    matrices: dict[torch.device, dict[Task, list[MatrixRow]]] = defaultdict(lambda: defaultdict(list))
    end = 2 * len(members)
    for index, member in enumerate(members):
        param, (variant, *after) = member.param, member.variants()
        counter, *parts = range(end, end := end + len(member.keys))
        size, written = param.numel() * (2 if param.is_complex() else 1), (len(members) + index, *parts)
        if member.task is None:
            rows[param.device].append(Row(variant, size, member.recipe.numbers, (counter, index, *written)))
        else:
            weights = len(written) - len(member.recipe.form.state)
            row = Row(variant, size, member.recipe.numbers, (counter, index, *written[weights:]))
            matrices[param.device][member.task].append(MatrixRow(row, after[0], written[:weights]))

    batches: list[Batch | MatrixBatch] = []
    # An accelerator comes first: it keeps the verdict, which can then be used without a wait.
    for device in sorted(dict.fromkeys(member.param.device for member in members), key=lambda d: d.type == "cpu"):
        backend = backends.backend_for(device)
        if device not in matrices:
            batches.append(backend(device, rows[device], number_count))
            continue
        tasks, own = zip(*((task, row) for task, equal in matrices[device].items() for row in equal), strict=True)
        stage = LocalStage(tasks, backend.algebra(device), device, _workspace_limit(groups, recipes, device))
        batches.append(MatrixBatch(backend, device, rows[device], [(stage, own)], (number_count, end)))
    return batches


def _workspace_limit(groups: Groups, recipes: Sequence[Recipe], device: torch.device) -> int:
    """Idle matrices count too, so that a resumed run stacks the others alike."""
    listed = [
        param for group, recipe in zip(groups, recipes, strict=True) if recipe.matrix for param in group["params"]
    ]
    return budget(sum(param.numel() for param in listed if not is_unset(param) and param.device == device), device)
