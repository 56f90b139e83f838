"""Time whole training steps: eager torch, ``capture``, and on a GPU each way to run compiled code."""

from __future__ import annotations

import copy
import functools
import gc
import importlib.util
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

import fusestep
from fusestep.cli.bench import losses, machine
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings
from fusestep.cli.bench.step_jobs import JOBS, Step, TrainingJob
from fusestep.cli.support import wall_time

#: The calls that every contender needs to reach its steady state. The last of them is the first fast one.
_WARM_CALLS = 4
_CHECKED_CALLS = 9
#: Steps are timed in runs of this many, with no synchronization between them, as in real training.
_STEPS_PER_RUN = {"cpu": 5, "cuda": 20}
#: The first job is also replayed this many times, to show any growth in memory.
REPLAYS = 10_000
_LR = 1e-4


def _trainable(model: nn.Module) -> list[Tensor]:
    return [param for param in model.parameters() if param.requires_grad]


def _torch_step(model: nn.Module, loss_fn: Step) -> Step:
    opt = torch.optim.AdamW(params := _trainable(model), lr=_LR, fused=True)

    def step(*batch: Tensor) -> Tensor:
        opt.zero_grad()
        (loss := loss_fn(model, *batch)).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        opt.step()
        return loss.detach()

    return step


def _fusestep_step(model: nn.Module, loss_fn: Step, captured: bool = False) -> Step:
    opt = fusestep.AdamW(_trainable(model), lr=_LR, max_grad_norm=1.0)

    def step(*batch: Tensor) -> Tensor:
        opt.zero_grad()
        (loss := loss_fn(model, *batch)).backward()
        opt.step()
        return loss.detach()

    return fusestep.capture(model, opt, strict=True)(step) if captured else step


def _manual_graph_step(model: nn.Module, loss_fn: Step) -> Step:
    """Return a step that follows torch's CUDA graph recipe: warm up on a side stream, capture, then replay."""
    eager, calls, stream = _fusestep_step(model, loss_fn), itertools.count(1), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    static_tensors: list[Tensor] = []  # the graph's inputs, then its loss

    def step(*batch: Tensor) -> Tensor:
        if next(calls) < _WARM_CALLS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                loss = eager(*batch)
            torch.cuda.current_stream().wait_stream(stream)
            return loss
        if not static_tensors:
            static_tensors.extend(tensor.clone() for tensor in batch)
            model.zero_grad()
            with torch.cuda.graph(graph, stream=stream):
                static_tensors.append(eager(*static_tensors))
        for static, tensor in zip(static_tensors, batch, strict=False):
            static.copy_(tensor)
        graph.replay()
        return static_tensors[-1]

    return step


def _compiled(build: Callable[[nn.Module, Step], Step], mode: str | None = None) -> Callable[[nn.Module, Step], Step]:
    """Return a contender like ``build``, with the model and the loss under ``torch.compile``."""
    return lambda model, loss_fn: build(model, torch.compile(loss_fn, mode=mode, dynamic=False))


_captured_step = functools.partial(_fusestep_step, captured=True)
_ON_EVERY_DEVICE = {"torch": _torch_step, "fusestep, eager": _fusestep_step, "fusestep, captured": _captured_step}
CONTENDERS: dict[str, dict[str, Any]] = {
    "cpu": _ON_EVERY_DEVICE,
    "cuda": {
        **_ON_EVERY_DEVICE,
        # Before the graph by hand, since it frees the cuBLAS workspaces that such a graph points to.
        "torch.compile, reduce-overhead": _compiled(_torch_step, "reduce-overhead"),
        # This one pays for the compilation that the next two use.
        "fusestep, compiled": _compiled(_fusestep_step),
        "fusestep, compiled and captured": _compiled(_captured_step),
        "fusestep, compiled, CUDA graph by hand": _compiled(_manual_graph_step),
    },
}


def run(settings: Settings) -> dict[str, Any]:
    device = settings.device
    if device.type == "cuda" and not importlib.util.find_spec("transformers"):
        return {"skipped": "needs transformers", "rows": []}
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        rows = [_compare(job, settings, measure_growth=index == 0) for index, job in enumerate(JOBS[device.type])]
    return {"rows": rows}


def _compare(job: TrainingJob, settings: Settings, measure_growth: bool) -> dict[str, Any]:
    """Check and time each contender on ``job``. With ``measure_growth``, also see if many replays leak memory."""
    settings.log.print(f"{job.title} ...")
    device = settings.device
    torch.compiler.reset()
    torch.manual_seed(0)
    model, data = job.build()
    batch = [tensor.to(device) for tensor in data]

    def timed(step: Step, calls: int) -> float:
        return wall_time(lambda: [step(*batch) for _ in range(calls)], device)

    def start(name: str, build: Callable[[nn.Module, Step], Step]) -> None:
        """Build a contender, and take its first steps."""
        torch.manual_seed(1)
        steps[name] = build(copy.deepcopy(model).to(device), job.loss)
        step, runs = functools.partial(steps[name], *batch), []
        results[name]["ready_s"] = wall_time(lambda: runs.append(losses.train(step, _WARM_CALLS)), device)
        seen_losses[name] = losses.Losses(runs[0].first, losses.train(step, _CHECKED_CALLS).last)

    steps: dict[str, Step] = {}
    seen_losses: dict[str, losses.Losses] = {}
    results: dict[str, dict[str, Any]] = {}
    for name, build in CONTENDERS[device.type].items():
        results[name] = {}
        if device.type == "cuda":
            gc.collect()
            results[name]["peak_bytes"] = machine.peak_memory(functools.partial(start, name, build), device)
        else:
            start(name, build)
        results[name] |= seen_losses[name].compare_with(seen_losses["torch"], job.tolerance)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(settings.steps):
        for name, step in steps.items():
            times[name].append(1e3 * timed(step, _STEPS_PER_RUN[device.type]) / _STEPS_PER_RUN[device.type])
    for name, samples in times.items():
        results[name]["ms"] = statistics.median(samples)

    row: dict[str, Any] = {"title": job.title, "contenders": results}
    if measure_growth:
        before = _memory_in_use(device)
        for _ in range(REPLAYS):
            steps["fusestep, captured"](*batch)
        after = _memory_in_use(device)
        row["growth"] = {"replays": REPLAYS} | {key: after[key] - before[key] for key in after}
    return row


def _memory_in_use(device: torch.device) -> dict[str, int]:
    gc.collect()
    reserved = {"device_bytes": torch.cuda.memory_reserved(device)} if device.type == "cuda" else {}
    return {"python_blocks": sys.getallocatedblocks(), "resident_bytes": machine.resident_memory(), **reserved}


def show(results: Mapping[str, Any], console: Console) -> None:
    console.print(f"\nWhole training steps{': skipped, ' + results['skipped'] if 'skipped' in results else '.'}")
    lines = []
    for row in results["rows"]:
        torch_ms = row["contenders"]["torch"]["ms"]
        for name, result in row["contenders"].items():
            title, ms = row["title"] if name == "torch" else "", result["ms"]
            peak = f"{result['peak_bytes'] / 1e9:.2f}" if "peak_bytes" in result else ""
            lines.append([title, name, f"{ms:.2f}", f"{torch_ms / ms:.2f}x", f"{result['ready_s']:.2f}", peak])
    console.print(make_table(["model", "step", "ms", "speed-up", "ready, s", "peak GB"], lines, text_columns=2))
    for growth in (dict(row["growth"]) for row in results["rows"] if "growth" in row):
        replays = growth.pop("replays")
        changes = [f"{value:+,} {key.replace('_', ' ')}" for key, value in growth.items()]
        console.print(f"Memory over {replays:,} replays: {', '.join(changes)}.")
