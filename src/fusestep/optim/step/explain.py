"""Say in words what a step does."""

from __future__ import annotations

from collections import defaultdict

from fusestep.backends.backend import Batch, Row
from fusestep.backends.matrix.launch import MatrixBatch
from fusestep.compiler.passes import Variant
from fusestep.optim.guard import Guard
from fusestep.optim.step.plan import Plan


def explain(plan: Plan | None, guard: Guard) -> str:
    lines = [f"guard: {_guard(guard)}"]
    if plan is None or not plan.batches:
        return "\n".join([*lines, "no kernels yet: they are chosen at the first step that has gradients"])
    lines += plan.collective.describe() if guard.measures else []
    for batch in plan.batches:
        lines += _batch(batch, plan, guard.measures)
    if copied := plan.staged_names:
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


def _batch(batch: Batch | MatrixBatch, plan: Plan, measures: bool) -> list[str]:
    kinds: dict[str, list[tuple[Row, list[Variant]]]] = defaultdict(list)
    for row in batch.rows:
        kinds[plan.labels[row.tensors[1]]].append((row, []))
    for row, after, _ in batch.matrices if isinstance(batch, MatrixBatch) else ():
        kinds[f"{plan.labels[row.tensors[1]]}, around the matrix stage"].append((row, [after]))
    lines = [f"{batch.device}: {batch.description}; kernels: {'measure, ' * measures}decide, update"]
    for label, rows in kinds.items():
        first, second = rows[0]
        variants = (first.variant, *second)
        grad, *written = (t.itemsize / span for v in variants for t, span in zip(v.stored_dtypes, v.spans, strict=True))
        slot = 2 * first.variant.stored_dtypes[-1].itemsize * len(second)  # listed twice: written, then read
        elements = sum(row.size for row, _ in rows)
        held, moved = grad + sum(written) - slot, grad * (1 + measures) + 2 * sum(written) - slot
        lines.append(
            f"  {label}: {len(rows):,} tensors, {elements:,} elements; "
            f"{held:g} bytes held and {moved:g} moved for each, {moved * elements / 1e6:,.1f} MB a step"
        )
    stages = batch.stages if isinstance(batch, MatrixBatch) else ()
    return [*lines, *(f"  {line}" for stage in stages for line in stage.describe())]
