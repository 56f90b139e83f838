"""Time a clipped AdamW step on ``DTensor`` parameters, against the same step on plain tensors and against torch's."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist
from rich.console import Console
from torch import Tensor, nn

import fusestep
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings
from fusestep.cli.bench.workloads import WORKLOADS
from fusestep.cli.support import wall_time
from fusestep.sharding import meshes, shards

_SHARDED, _PLAIN, _TORCH = "fusestep, DTensors", "fusestep, plain tensors", "torch, DTensors"
_ALL_REDUCE = "fusestep, DTensors, all-reduce"
_CHECKED_STEPS = 3


def _fusestep_step(params: list[nn.Parameter]) -> Callable[[], object]:
    return fusestep.AdamW(params, max_grad_norm=1.0).step


def _torch_step(params: list[nn.Parameter]) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: (nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


@contextlib.contextmanager
def _one_rank_mesh(device: torch.device) -> Iterator[Any]:
    """Start a process group with only this process, and yield its device mesh."""
    from torch.distributed.device_mesh import init_device_mesh

    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        dist.init_process_group(
            dist.get_default_backend_for_device(device), store=cast(Any, dist).HashStore(), rank=0, world_size=1
        )
        try:
            yield init_device_mesh(device.type, (1,))
        finally:
            dist.destroy_process_group()


def run(settings: Settings) -> dict[str, Any]:
    if not dist.is_available():
        return {"skipped": "needs torch.distributed", "rows": []}
    with _one_rank_mesh(settings.device) as mesh:
        return {"rows": [_compare(mesh, cold, settings) for cold in (False, True)]}


def _compare(mesh: Any, cold: bool, settings: Settings) -> dict[str, Any]:
    """Check and time each contender, and return a row of results.

    Each step gets new gradients, made as FSDP2 makes them. A timed step follows an untimed step of the same contender,
    or, if ``cold``, one of torch's, which leaves the caches cold.
    """
    from torch.distributed.tensor import DTensor, Shard

    device, shapes = settings.device, WORKLOADS["lora"].shapes
    generator = torch.Generator(device).manual_seed(0)
    start, grads = ([torch.randn(shape, device=device, generator=generator) for shape in shapes] for _ in range(2))
    shard = functools.partial(DTensor.from_local, device_mesh=mesh, placements=[Shard(0)])
    params = {
        name: [nn.Parameter(value.clone() if name == _PLAIN else shard(value.clone())) for value in start]
        for name in (_TORCH, _PLAIN, _SHARDED, _ALL_REDUCE)
    }
    steps = {
        name: (_torch_step if name == _TORCH else _fusestep_step)(contender_params)
        for name, contender_params in params.items()
    }

    def timed(name: str) -> float:
        for param, grad in zip(params[name], grads, strict=True):
            param.grad = shards.like(param, grad.clone())
        return 1e3 * wall_time(steps[name], device)

    results: dict[str, dict[str, Any]] = {}
    for name in steps:
        # A single rank needs no all-reduce. To show its cost, force one into a contender's plan, which the first
        # step makes.
        with mock.patch.object(meshes, "MIN_RANKS", 1 if name == _ALL_REDUCE else meshes.MIN_RANKS):
            for _ in range(_CHECKED_STEPS):
                timed(name)
        update, expected = (_total_update(params[key], start) for key in (name, _TORCH))
        difference = float((update - expected).norm() / expected.norm())
        results[name] = {"difference": difference, "agrees": difference < 1e-3}
    times = [{name: (timed(_TORCH if cold else name), timed(name))[1] for name in steps} for _ in range(settings.steps)]
    for name, result in results.items():
        result["ms"] = statistics.median(sample[name] for sample in times)
    return {"title": f"{len(shapes)} tensors, {'cold' if cold else 'warm'}", "contenders": results}


def _total_update(params: list[nn.Parameter], start: list[Tensor]) -> Tensor:
    pairs = zip(params, start, strict=True)
    return torch.cat([(shards.local(param).detach() - first).flatten() for param, first in pairs])


def show(results: Mapping[str, Any], console: Console) -> None:
    console.print(f"\nLoRA's shapes on one rank{': skipped, ' + results['skipped'] if 'skipped' in results else '.'}")
    lines = []
    for row in results["rows"]:
        torch_ms, plain_ms = (row["contenders"][name]["ms"] for name in (_TORCH, _PLAIN))
        for name, result in row["contenders"].items():
            title, ms = row["title"] if name == _TORCH else "", result["ms"]
            lines.append([title, name, f"{ms:.2f}", f"{torch_ms / ms:.2f}x", f"{ms / plain_ms:.2f}x"])
    console.print(make_table(["workload", "step", "ms", "speed-up", "of plain"], lines, text_columns=2))
