"""Time saving and loading checkpoints, against ``torch.save`` and ``torch.load``."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import nn

import fusestep
from fusestep.checkpoint.formats.oam.checksum import fnv1a
from fusestep.cli.bench import machine, workloads
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings
from fusestep.cli.support import wall_time

#: The numbers of small tensors that are also timed, to show how the time grows with the count.
TENSOR_COUNTS = (1_000, 10_000)


class _ModelAndOptimizer:
    """A model of the given shapes and its optimizer, after one step. A ``.pt`` path is saved and loaded by torch."""

    def __init__(
        self, shapes: workloads.Shapes, device: torch.device, optimizer_class: Callable[..., torch.optim.Optimizer]
    ) -> None:
        torch.manual_seed(0)
        self.model = nn.ParameterList(torch.rand(shape, device=device) for shape in shapes)
        self.optimizer = optimizer_class(self.model.parameters(), fused=True)
        for param in self.model:
            param.grad = torch.rand_like(param)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self) -> list[torch.Tensor]:
        moments = ("exp_avg", "exp_avg_sq")
        return [t for p in self.model for t in (p.detach(), *map(self.optimizer.state[p].__getitem__, moments))]

    def save(self, path: Path) -> None:
        if path.suffix != ".pt":
            return fusestep.save(path, model=self.model, optimizer=self.optimizer)
        with _open_synced(path) as file:
            return torch.save({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, file)

    def load(self, path: Path) -> None:
        if path.suffix != ".pt":
            fusestep.load(path, model=self.model, optimizer=self.optimizer)
        else:
            saved = torch.load(path, weights_only=True)
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])

    def round_trips(self, path: Path) -> bool:
        """Zero the weights and moments, load ``path``, and return whether each tensor has its old sum again."""
        sums = [tensor.sum() for tensor in self.tensors()]
        for tensor in self.tensors():
            tensor.zero_()
        self.load(path)
        return torch.equal(torch.stack(sums), torch.stack([tensor.sum() for tensor in self.tensors()]))


def run(settings: Settings) -> dict[str, Any]:
    shapes, device = workloads.WORKLOADS["gpt2"].shapes, settings.device
    with tempfile.TemporaryDirectory(prefix="fusestep-bench-", dir=settings.folder) as name:
        folder = Path(name)
        ours = _ModelAndOptimizer(shapes, device, fusestep.AdamW)
        theirs = _ModelAndOptimizer(shapes, device, torch.optim.AdamW)
        subjects = {"torch": (theirs, "a.pt"), "fusestep": (ours, "a.safetensors"), "fusestep, .oam": (ours, "a.oam")}
        contenders = _compare(subjects, folder, settings, rounds=7)
        for label, (subject, file) in subjects.items():
            contenders[label]["save_extra_bytes"] = _extra_memory(
                functools.partial(subject.save, folder / file), device
            )
        size = sum(tensor.nbytes for tensor in ours.tensors())
        results = {
            "bytes": size,
            "largest_tensor_bytes": max(param.nbytes for param in ours.model),
            "contenders": contenders,
            "plain_write_s": _median_time(functools.partial(_plain_write, folder / "plain", size), settings),
            "background_pause_s": _background_pause(ours, folder / "managed", settings),
            "oam_checksum_mb_s": (1 << 26)
            / 1e6
            / _median_time(functools.partial(fnv1a, os.urandom(1 << 26)), settings),
        }
        del ours, theirs, subjects, subject
        results["scaling"] = {}
        for count in TENSOR_COUNTS:
            small = ((256,),) * count
            theirs, ours = (
                _ModelAndOptimizer(small, device, torch.optim.AdamW),
                _ModelAndOptimizer(small, device, fusestep.AdamW),
            )
            subjects = {"torch": (theirs, "b.pt"), "fusestep": (ours, "b.safetensors")}
            results["scaling"][str(count)] = _compare(subjects, folder, settings, rounds=3)
    return results


def _compare(
    subjects: Mapping[str, tuple[_ModelAndOptimizer, str]], folder: Path, settings: Settings, rounds: int
) -> dict[str, dict[str, Any]]:
    """Return each contender's median times to save and to load its file, and whether the load restores it."""
    times: dict[str, dict[str, list[float]]] = {label: {"save_s": [], "load_s": []} for label in subjects}
    for _ in range(min(settings.steps, rounds)):
        for label, (subject, file) in subjects.items():
            (folder / file).unlink(missing_ok=True)
            for key, action in (("save_s", subject.save), ("load_s", subject.load)):
                gc.collect()
                times[label][key].append(wall_time(functools.partial(action, folder / file), settings.device))
    return {
        label: {key: statistics.median(samples) for key, samples in times[label].items()}
        | {"agrees": subject.round_trips(folder / file)}
        for label, (subject, file) in subjects.items()
    }


def _median_time(action: Callable[[], object], settings: Settings) -> float:
    return statistics.median(wall_time(action, settings.device) for _ in range(min(settings.steps, 3)))


def _background_pause(subject: _ModelAndOptimizer, folder: Path, settings: Settings) -> float:
    """Return the median time for which a background save blocks the caller."""
    manager = fusestep.CheckpointManager(folder, model=subject.model, optimizer=subject.optimizer, background=True)
    times = []
    for _ in range(min(settings.steps, 3)):
        times.append(wall_time(manager.save, settings.device))
        manager.wait()
    return statistics.median(times)


def _extra_memory(action: Callable[[], object], device: torch.device) -> int:
    """Return the sum of the peak bytes that ``action`` allocates in Python objects, CPU tensors and GPU tensors."""
    tracemalloc.start()
    try:
        action()
        objects = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return objects + sum(machine.peak_memory(action, memory_device) for memory_device in {device, torch.device("cpu")})


def _plain_write(path: Path, size: int) -> None:
    """Write and sync ``size`` bytes, to show the speed of the disk alone."""
    block = memoryview(os.urandom(2 << 20))
    with _open_synced(path) as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])


@contextlib.contextmanager
def _open_synced(path: Path) -> Iterator[Any]:
    """Open ``path`` for writing, and sync it to disk at the end, as ``fusestep.save`` does."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def show(results: Mapping[str, Any], console: Console) -> None:
    largest = results["largest_tensor_bytes"] / 1e6
    console.print(
        f"\nCheckpoints of GPT-2 124M with AdamW: {results['bytes'] / 1e6:,.0f} MB, largest tensor {largest:.0f} MB."
    )
    rows = [
        [label, f"{r['save_s']:.2f}", f"{r['load_s']:.2f}", f"{r['save_extra_bytes'] / 1e6:.1f}"]
        for label, r in results["contenders"].items()
    ]
    rows += [
        [f"{label}, {int(count):,} small tensors", f"{r['save_s']:.2f}", f"{r['load_s']:.2f}", ""]
        for count, contenders in results["scaling"].items()
        for label, r in contenders.items()
    ]
    console.print(make_table(["", "save, s", "load, s", "extra MB to save"], rows))
    console.print(f"A plain write and sync of as many bytes takes {results['plain_write_s']:.2f} s.")
    console.print(f"A background save pauses training for {results['background_pause_s']:.2f} s.")
    console.print(f"The checksum of .oam runs at {results['oam_checksum_mb_s']:,.0f} MB/s.")


def disagreements(results: Mapping[str, Any]) -> list[str]:
    """Return a description of each contender whose checkpoint did not restore its tensors."""
    comparisons = [results["contenders"], *results["scaling"].values()]
    return [
        f"{label} on checkpoint"
        for comparison in comparisons
        for label, result in comparison.items()
        if not result["agrees"]
    ]
