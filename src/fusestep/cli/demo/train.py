"""The demo's training run: train with ``capture`` and ``Loop``, resume if interrupted, and show a sample."""

from __future__ import annotations

import contextlib
import copy
import functools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from rich.console import Console
from torch import Tensor

import fusestep
from fusestep._llvm import cache
from fusestep.callbacks import Callback, Checkpoints
from fusestep.cli.demo import optimizers
from fusestep.cli.demo.comparison import compare
from fusestep.cli.demo.model import ByteGPT, GPTConfig
from fusestep.cli.demo.optimizers import OptimizerKind
from fusestep.cli.demo.text import Text
from fusestep.cli.support import UsageError, wall_time

CONFIGS = {
    "cpu": GPTConfig(layers=3, width=128, heads=4, context=64, batch=12, lr=3e-3),
    "cuda": GPTConfig(layers=6, width=384, heads=6, context=256, batch=32, lr=1.5e-3),
}
_REPORTS = 10


@dataclass(frozen=True)
class Length:
    """How long to train: ``steps`` if that is set, or else as many steps as fit in ``seconds``."""

    seconds: float
    steps: int | None


class _Printer(Callback):
    """The callback that prints each report, and says when the run resumes or is interrupted."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def on_start(self, loop: fusestep.Loop) -> None:
        if loop.step:
            self._console.print(f"Resuming at step {loop.step:,}.")

    def on_report(self, loop: fusestep.Loop, metrics: Mapping[str, float]) -> None:
        rate = f"   {metrics['items_per_second']:,.0f} bytes/s" if "items_per_second" in metrics else ""
        self._console.print(f"step {loop.step:6,}   loss {metrics['loss']:.3f}   norm {metrics['grad_norm']:.2f}{rate}")

    def after_boundary(self, loop: fusestep.Loop) -> None:
        if loop.at == "interrupt":
            self._console.print(f"Stopped at step {loop.step:,}. Run the same command to go on from there.")


def run_demo(
    text: Text, device: torch.device, kind: OptimizerKind, length: Length, folder: Path | None, console: Console
) -> None:
    """Train, print a sample, and compare the optimizer step with torch's.

    Checkpoints go to ``folder``. With ``None``, they go to the cache and are deleted when training completes.
    """
    torch.manual_seed(0)
    size = CONFIGS[device.type]
    model = ByteGPT(size).to(device)
    windows = torch.frombuffer(bytearray(text.data), dtype=torch.uint8).to(device).unfold(0, size.context + 1, 1)

    def batch() -> Tensor:
        return windows[torch.randint(len(windows), (size.batch,), device=device)].long()

    run_id = xxhash.xxh3_64_hexdigest(text.data + repr([device.type, kind.value, asdict(length)]).encode())
    opt, step = _training_step(model, kind, size)
    run_length = _RunLength(run_id)
    manager = fusestep.CheckpointManager(
        folder or cache.folder() / f"demo-{run_id}", model=model, optimizer=opt, objects={"plan": run_length}, keep=2
    )
    if manager.latest:  # resume before the loop is built, to get the number of steps that the first attempt chose
        manager.resume()
    steps = run_length.steps = (
        run_length.steps or length.steps or _steps_that_fit(length.seconds, model, kind, size, batch, device)
    )

    count = sum(param.numel() for param in model.parameters())
    console.print(f"Training a GPT of {count / 1e6:.1f}M parameters with {kind.label} on {device} for {steps:,} steps.")
    console.print(f"Text: {len(text.data):,} bytes of {text.source}.\n")
    every = max(steps // _REPORTS, 1)
    callbacks = [Checkpoints(manager, every=3 * every), _Printer(console)]
    loop = fusestep.Loop(None, opt, steps=steps, report_every=every, callbacks=callbacks)
    for done in loop:
        opt.learning_rate = optimizers.rate(size.lr, done, steps)
        loop.record(loss=step(batch()), items=size.batch * size.context)
    if folder is None:
        for path in manager.checkpoints:
            path.unlink()
        with contextlib.suppress(OSError):
            manager.folder.rmdir()

    weights = b"".join(param.detach().cpu().numpy().tobytes() for param in model.parameters())
    console.print(
        f"\n{step.stats.replays:,} steps were replays. The weights hash to {xxhash.xxh3_64_hexdigest(weights)}."
    )
    _show_sample(model, batch()[0, :16], console)
    compare(model, kind, batch, device, console)


class _RunLength:
    """The run's id and number of steps. They are checkpointed, so a resume keeps the length and refuses other runs."""

    def __init__(self, run_id: str) -> None:
        self._run_id, self.steps = run_id, 0

    def state_dict(self) -> dict[str, Any]:
        return {"run": self._run_id, "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["run"] != self._run_id:
            raise UsageError("it is of another text, device, optimizer or length; choose another folder")
        self.steps = state["steps"]


def _training_step(
    model: ByteGPT, kind: OptimizerKind, size: GPTConfig
) -> tuple[fusestep.FusedOptimizer, fusestep.CapturedStep[[Tensor], Tensor]]:
    """Return a new optimizer for ``model``, and the captured training step that uses it."""
    opt = optimizers.ours(kind, model, size.lr)

    @fusestep.capture(model, opt)
    def step(windows: Tensor) -> Tensor:
        loss = model.loss(windows)
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss

    return opt, step


def _steps_that_fit(
    seconds: float,
    model: ByteGPT,
    kind: OptimizerKind,
    size: GPTConfig,
    batch: Callable[[], Tensor],
    device: torch.device,
) -> int:
    """Estimate how many steps take ``seconds``. A copy of the model is timed, so the real run is not affected."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        step = functools.partial(_training_step(copy.deepcopy(model), kind, size)[1], batch())
        times = [wall_time(step, device) for _ in range(11)]
    return max(round(seconds / statistics.median(times[4:])), 2)


def _show_sample(model: ByteGPT, prompt: Tensor, console: Console) -> None:
    console.print("\nA sample, from a 16-byte prompt:\n")
    sample = model.sample(prompt, 300).decode(errors="replace").replace("\r\n", "\n")
    # The model can emit any byte, including a terminal's control characters.
    shown = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in sample)
    console.print(shown.encode(console.encoding, "replace").decode(console.encoding), soft_wrap=True)
