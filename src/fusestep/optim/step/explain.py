"""Say in words what a step does."""

from __future__ import annotations

from collections import defaultdict

from fusestep.backends.backend import Backend, TableEntry
from fusestep.backends.matrix.launch import MatrixBackend
from fusestep.compiler.passes import Variant
from fusestep.optim.guard import Guard
from fusestep.optim.step.plan import Plan


def explain(plan: Plan | None, guard: Guard) -> str:
    lines = [f"guard: {_guard(guard)}"]
    if plan is None or not plan.backends:
        return "\n".join([*lines, "no kernels yet: they are chosen at the first step that has gradients"])
    lines += plan.collective.describe() if guard.measures else []
    for backend in plan.backends:
        lines += _backend(backend, plan, guard.measures)
    if copied := plan.copied_names:
        lines.append(f"copied on every step, because of their strides or their gradients': {', '.join(copied)}")
    if moved := plan.redistributed_names:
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


def _backend(backend: Backend | MatrixBackend, plan: Plan, measures: bool) -> list[str]:
    kinds: dict[str, list[tuple[TableEntry, list[Variant]]]] = defaultdict(list)
    for entry in backend.entries:
        kinds[plan.labels[entry.tensors[1]]].append((entry, []))
    for entry, after, _ in backend.matrices if isinstance(backend, MatrixBackend) else ():
        kinds[f"{plan.labels[entry.tensors[1]]}, around the matrix stage"].append((entry, [after]))
    lines = [f"{backend.device}: {backend.description}; kernels: {'measure, ' * measures}decide, update"]
    for label, entries in kinds.items():
        first, second = entries[0]
        variants = (first.variant, *second)
        grad, *written = (t.itemsize / span for v in variants for t, span in zip(v.stored_dtypes, v.spans, strict=True))
        slot = 2 * first.variant.stored_dtypes[-1].itemsize * len(second)  # listed twice: written, then read
        elements = sum(entry.size for entry, _ in entries)
        held, moved = grad + sum(written) - slot, grad * (1 + measures) + 2 * sum(written) - slot
        lines.append(
            f"  {label}: {len(entries):,} tensors, {elements:,} elements; "
            f"{held:g} bytes held and {moved:g} moved for each, {moved * elements / 1e6:,.1f} MB a step"
        )
    workspaces = backend.workspaces if isinstance(backend, MatrixBackend) else ()
    return [*lines, *(f"  {line}" for workspace in workspaces for line in workspace.describe())]
