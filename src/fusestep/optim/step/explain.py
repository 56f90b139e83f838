"""Write the text of ``optimizer.explain()``."""

from __future__ import annotations

from collections import defaultdict

from fusestep.backends.backend import Launcher, Traffic
from fusestep.optim.guard import Guard
from fusestep.optim.step.plan import Plan


def explain(plan: Plan | None, guard: Guard) -> str:
    """Describe the guard, and the kernels and memory traffic of the last step."""
    lines = [f"guard: {_guard(guard)}"]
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


def _guard(guard: Guard) -> str:
    if not guard.measures:
        return "none"
    parts = [f"{guard.nonfinite or 'skip'} on non-finite gradients"]
    if guard.scales:
        parts.append(f"loss scale {guard.fixed_scale or 'dynamic'}")
    if guard.max_grad_norm is not None:
        parts.append(f"clip to norm {guard.max_grad_norm:g}")
    return ", ".join(parts)


def _device_lines(launcher: Launcher, plan: Plan, measures: bool) -> list[str]:
    by_label: dict[str, list[Traffic]] = defaultdict(list)
    for traffic in launcher.traffic():
        gradient_position = traffic.entry.tensors[1]
        by_label[plan.checked[gradient_position].label() + traffic.note].append(traffic)
    lines = [f"{launcher.device}: {launcher.description}; kernels: {'measure, ' * measures}decide, update"]
    for label, alike in by_label.items():
        _, gradient, stored, extra, _ = alike[0]
        elements = sum(traffic.entry.size for traffic in alike)
        # The norm reads the gradient a second time.
        held, moved = gradient + stored, gradient * (1 + measures) + 2 * stored + extra
        lines.append(
            f"  {label}: {len(alike):,} tensors, {elements:,} elements; "
            f"{held:g} bytes held and {moved:g} moved for each, {moved * elements / 1e6:,.1f} MB a step"
        )
    return [*lines, *(f"  {line}" for line in launcher.notes())]
