"""Time ``SparseAdam`` on a large embedding table, beside torch's."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

import fusestep
from fusestep.cli.bench.contenders import MAX_NORM
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings
from fusestep.cli.support import wall_time

#: The rows of each table, their width, and how many rows a gradient has. The smaller table shows that size is no cost.
TABLES, WIDTH, LOOKUPS = (1_000_000, 100_000), 64, 16_384
_WARM_STEPS = 3
_TOLERANCE = 1e-3


def _torch_step(table: Tensor, clip: bool) -> Callable[[], object]:
    opt = torch.optim.SparseAdam([table])

    def step() -> None:
        assert table.grad is not None
        if clip:  # ``clip_grad_norm_`` takes no sparse gradient
            table.grad = table.grad.coalesce()
            values = table.grad.values()
            values.mul_((MAX_NORM / (torch.linalg.vector_norm(values) + 1e-6)).clamp(max=1))
        opt.step()

    return step


#: The first is the reference. The last does less, and is only timed.
_CONTENDERS: dict[str, Callable[[Tensor], Callable[[], object]]] = {
    "torch": lambda table: _torch_step(table, clip=True),
    "fusestep": lambda table: fusestep.SparseAdam([table], max_grad_norm=MAX_NORM).step,
    "torch, no clipping": lambda table: _torch_step(table, clip=False),
}


def run(settings: Settings) -> dict[str, Any]:
    return {"steps": settings.steps, "rows": [_compare(rows, settings) for rows in TABLES]}


def _compare(rows: int, settings: Settings) -> dict[str, Any]:
    device = settings.device
    tables = {name: torch.zeros(rows, WIDTH, device=device, requires_grad=True) for name in _CONTENDERS}
    steps = {name: build(tables[name]) for name, build in _CONTENDERS.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    torch.manual_seed(0)
    for _ in range(_WARM_STEPS + settings.steps):
        indices, upstream = torch.randint(rows, (LOOKUPS,), device=device), torch.randn(LOOKUPS, WIDTH, device=device)
        for name, table in tables.items():
            table.grad = None
            torch.nn.functional.embedding(indices, table, sparse=True).backward(upstream.clone())
            times[name].append(1e3 * wall_time(steps[name], device))
    reference, ours = tables["torch"].detach(), tables["fusestep"].detach()
    results = {
        name: {"ms": statistics.median(samples[_WARM_STEPS:]), "agrees": True} for name, samples in times.items()
    }
    results["fusestep"]["agrees"] = bool((ours - reference).norm() < _TOLERANCE * reference.norm())
    return {"title": f"{LOOKUPS:,} of {rows:,} x {WIDTH}", "contenders": results}


def show(results: Mapping[str, Any], console: Console) -> None:
    console.print(
        f"\nSparseAdam, with clipping. Wall clock from call to completion, median of {results['steps']} steps."
    )
    lines = []
    for row in results["rows"]:
        for name, result in row["contenders"].items():
            speed_up = row["contenders"]["torch"]["ms"] / result["ms"]
            lines.append([row["title"] * (name == "torch"), name, f"{result['ms']:.2f}", f"{speed_up:.2f}x"])
    console.print(make_table(["rows", "optimizer", "ms", "speed-up"], lines, text_columns=2))
