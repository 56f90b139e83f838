"""Time whole training steps: eager torch, ``capture``, and on a GPU torch's two ways to use a CUDA graph."""

from __future__ import annotations

import copy
import functools
import gc
import importlib.util
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from torch import Tensor, nn

import fusestep
from fusestep.cli.bench import losses, machine
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings
from fusestep.cli.demo.model import ByteGPT
from fusestep.cli.demo.train import CONFIGS
from fusestep.cli.support import wall_time

Step = Callable[..., Tensor]

#: The calls that every contender needs to reach its steady state. The last of them is the first fast one.
_WARM_CALLS = 4
_CHECKED_CALLS = 9
#: The relative tolerance on the loss. It allows for contenders whose dropout draws other random numbers.
_TOLERANCE = 0.02
#: Steps are timed in runs of this many, with no synchronization between them, as in real training.
_STEPS_PER_RUN = {"cpu": 5, "cuda": 20}
REPLAYS = 10_000
_LR = 1e-4
_SMALL_GPT2 = {"n_layer": 4, "n_embd": 256, "n_head": 4}


@dataclass(frozen=True)
class TrainingJob:
    """A model to train. ``build`` returns the model and one batch, and ``loss(model, *batch)`` returns the loss."""

    title: str
    build: Callable[[], tuple[nn.Module, tuple[Tensor, ...]]]
    loss: Step


def _gpt2(batch: tuple[int, int], **sizes: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    import transformers

    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config), (torch.randint(config.vocab_size, batch),)


def _language_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        loss: Tensor = model(input_ids=tokens, labels=tokens).loss
    return loss


def _mlp(width: int, batch: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    return nn.Sequential(*layers), (torch.randn(batch, width), torch.randint(10, (batch,)))


def _class_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def _demo() -> tuple[nn.Module, tuple[Tensor, ...]]:
    size = CONFIGS["cpu"]
    return ByteGPT(size), (torch.randint(256, (size.batch, size.context + 1)),)


#: The jobs for each device type. The first one is also replayed ``REPLAYS`` times, to show any growth in memory.
JOBS = {
    "cuda": [
        TrainingJob(
            "GPT-2 4 x 256, 8,192 tokens", lambda: _gpt2((8, 128), vocab_size=8192, **_SMALL_GPT2), _language_loss
        ),
        TrainingJob("GPT-2 4 x 256, 50,257 tokens", lambda: _gpt2((8, 128), **_SMALL_GPT2), _language_loss),
        TrainingJob("GPT-2 124M", lambda: _gpt2((4, 256)), _language_loss),
    ],
    "cpu": [
        TrainingJob("MLP, 3 x 64, batch 32", lambda: _mlp(64, 32), _class_loss),
        TrainingJob("The demo's GPT", _demo, ByteGPT.loss),
        TrainingJob("MLP, 3 x 1,024, batch 1,024", lambda: _mlp(1024, 1024), _class_loss),
    ],
}


def _torch_step(model: nn.Module, loss_fn: Step, capturable: bool = False) -> Step:
    params = list(model.parameters())
    opt = torch.optim.AdamW(params, lr=_LR, fused=True, capturable=capturable)

    def step(*batch: Tensor) -> Tensor:
        opt.zero_grad()
        (loss := loss_fn(model, *batch)).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        opt.step()
        return loss.detach()

    return step


def _fusestep_step(model: nn.Module, loss_fn: Step, captured: bool = False) -> Step:
    opt = fusestep.AdamW(model.parameters(), lr=_LR, max_grad_norm=1.0)

    def step(*batch: Tensor) -> Tensor:
        opt.zero_grad()
        (loss := loss_fn(model, *batch)).backward()
        opt.step()
        return loss.detach()

    return fusestep.capture(model, opt, strict=True)(step) if captured else step


def _manual_graph_step(model: nn.Module, loss_fn: Step) -> Step:
    """Return a step that follows torch's CUDA graph recipe: warm up on a side stream, capture, then replay."""
    eager, calls, stream = _torch_step(model, loss_fn, capturable=True), itertools.count(1), torch.cuda.Stream()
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
            with torch.cuda.graph(graph):
                static_tensors.append(eager(*static_tensors))
        for static, tensor in zip(static_tensors, batch, strict=False):
            static.copy_(tensor)
        graph.replay()
        return static_tensors[-1]

    return step


def _compiled_step(model: nn.Module, loss_fn: Step) -> Step:
    torch.compiler.reset()
    return _torch_step(model, torch.compile(loss_fn, mode="reduce-overhead", dynamic=False))


_ON_EVERY_DEVICE = {
    "torch": _torch_step,
    "fusestep, eager": _fusestep_step,
    "fusestep, captured": functools.partial(_fusestep_step, captured=True),
}
CONTENDERS: dict[str, dict[str, Any]] = {
    "cpu": _ON_EVERY_DEVICE,
    "cuda": {
        **_ON_EVERY_DEVICE,
        "torch, CUDA graph by hand": _manual_graph_step,
        "torch.compile, reduce-overhead": _compiled_step,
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
    torch.manual_seed(0)
    model, data = job.build()
    batch = [tensor.to(device) for tensor in data]

    def timed(step: Step, calls: int) -> float:
        return wall_time(lambda: [step(*batch) for _ in range(calls)], device)

    def warm(name: str) -> None:
        seen_losses[name] = losses.train(functools.partial(steps[name], *batch), _WARM_CALLS)

    steps: dict[str, Step] = {}
    seen_losses: dict[str, losses.Losses] = {}
    results: dict[str, dict[str, Any]] = {}
    for name, build in CONTENDERS[device.type].items():
        torch.manual_seed(1)
        steps[name] = step = build(copy.deepcopy(model).to(device), job.loss)
        ready = wall_time(functools.partial(warm, name), device)
        later = losses.train(functools.partial(step, *batch), _CHECKED_CALLS)
        seen_losses[name] = losses.Losses(seen_losses[name].first, later.last)
        results[name] = {"ready_s": ready} | seen_losses[name].compare_with(seen_losses["torch"], _TOLERANCE)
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
            lines.append([title, name, f"{ms:.2f}", f"{torch_ms / ms:.2f}x", f"{result['ready_s']:.2f}"])
    console.print(make_table(["model", "step", "ms", "speed-up", "ready, s"], lines, text_columns=2))
    for growth in (dict(row["growth"]) for row in results["rows"] if "growth" in row):
        replays = growth.pop("replays")
        changes = [f"{value:+,} {key.replace('_', ' ')}" for key, value in growth.items()]
        console.print(f"Memory over {replays:,} replays: {', '.join(changes)}.")
