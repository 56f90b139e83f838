"""Write the text of ``optimizer.explain()``."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from fusestep.backends.backend import TableEntry
from fusestep.backends.launcher import Launcher
from fusestep.backends.round_launcher import RoundLauncher
from fusestep.compiler.passes import Variant
from fusestep.compiler.program import Extent
from fusestep.compiler.schedule import BEFORE_CALL, Operand
from fusestep.optim.guard import Guard
from fusestep.optim.step.plan import Plan


def explain(plan: Plan | None, guard: Guard) -> str:
    """Describe the guard, and the kernels and memory traffic of the last step."""
    lines = [f"guard: {_guard(guard, bool(plan and plan.memory.in_backward))}"]
    if plan is None or not plan.launchers:
        return "\n".join([*lines, "no kernels yet: they are chosen at the first step that has gradients"])
    lines += plan.collective.describe() if guard.measures else []
    for launcher in plan.launchers:
        lines += _device_lines(launcher, plan, guard.measures)
    if copied := [plan.names[index] for index in plan.dense_copies.copied]:
        lines.append(f"copied on every step, because of their strides or their gradients': {', '.join(copied)}")
    if moved := [plan.names[index] for index in plan.dense_copies.redistributed]:
        lines.append(f"gradients placed unlike their parameters, with a collective each: {', '.join(moved)}")
    return "\n".join(lines)


def _guard(guard: Guard, in_backward: bool) -> str:
    if not guard.measures:
        return "none"
    parts = [f"{guard.nonfinite or 'skip'} on non-finite gradients{', tensor by tensor' * in_backward}"]
    if guard.scales:
        parts.append(f"loss scale {guard.fixed_scale or 'dynamic'}")
    if guard.max_grad_norm is not None:
        parts.append(f"clip to norm {guard.max_grad_norm:g}")
    if guard.max_tensor_norm is not None:
        parts.append(f"clip each tensor to norm {guard.max_tensor_norm:g}")
    return ", ".join(parts)


def _device_lines(launcher: Launcher, plan: Plan, measures: bool) -> list[str]:
    by_label: dict[str, list[TableEntry]] = defaultdict(list)
    for entry in launcher.backend.entries:
        if entry.param is not None:
            checked = plan.checked[entry.param]
            note = ", around the matrix products" * bool(checked.traits.orthogonalization)
            by_label[checked.label() + note].append(entry)
    update = "update" if launcher.launch_count <= 1 else f"update in {launcher.launch_count} launches"
    lines = [f"{launcher.device}: {launcher.backend.description}; kernels: {'measure, ' * measures}decide, {update}"]
    for label, alike in by_label.items():
        elements = sum(entry.size for entry in alike)
        weights = [max(entry.size, 1) for entry in alike]
        traffic = [_bytes_per_element(entry.variant, measures) for entry in alike]
        held, moved = (round(statistics.fmean(column, weights), 4) for column in zip(*traffic, strict=True))
        lines.append(
            f"  {label}: {len({entry.param for entry in alike}):,} tensors, {elements:,} elements; "
            f"{held:g} bytes held and {moved:g} moved for each, {moved * elements / 1e6:,.1f} MB a step"
        )
    if scratch := sum(buffer.nbytes for buffer in launcher.scratch):
        lines.append(f"  reductions: {scratch / 1e6:,.2f} MB of scratch memory")
    if isinstance(launcher, RoundLauncher):
        lines.append(f"  {plan.memory}: {len(launcher.rounds):,} rounds")
        if staging := launcher.staging:
            sizes = staging.host_bytes / 1e6, staging.ring.buffer.nbytes / 1e6
            lines[-1] += "; {:,.1f} MB in pinned host memory pass through a ring of {:,.1f} MB".format(*sizes)
    notes = [line for workspace in launcher.workspaces for line in workspace.describe()]
    return [*lines, *(f"  {line}" for line in notes + ([launcher.exchange.describe()] if launcher.exchange else []))]


def _bytes_per_element(variant: Variant, measures: bool) -> tuple[float, float]:
    """Return the bytes that one element holds, and that a step moves for it. Rows and columns are not counted."""

    def full_size(operands: Iterable[Operand]) -> float:
        tensors = (o for o in operands if o.kind == "tensor" and (o.cell[0] if o.cell else o.extent) == Extent.ELEMENT)
        return sum(operand.dtype.itemsize / operand.span for operand in tensors)

    has_slot = any(step.phase.stage == BEFORE_CALL for step in variant.passes)
    sweeps = (step for step in variant.passes if step.extent == Extent.ELEMENT)
    moved = sum(full_size((*step.inputs, *step.outputs)) for step in sweeps) / math.prod(variant.unrolled or ())
    held = full_size(variant.stored[:-1] if has_slot else variant.stored)
    return held, moved + measures * full_size(variant.stored[:1])  # the norm reads the gradient once more
