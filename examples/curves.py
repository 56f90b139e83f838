"""Train the demo's GPT with several optimizers, and plot the held-out loss. Needs matplotlib.

python examples/curves.py muon docs/images/muon.svg --steps 1000 --seeds 1
python examples/curves.py memory docs/images/memory.svg
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor, nn

import fusestep
from fusestep.cli.demo import optimizers
from fusestep.cli.demo.model import ByteGPT
from fusestep.cli.demo.optimizers import OptimizerKind, TorchOptimizers
from fusestep.cli.demo.text import read_text
from fusestep.cli.demo.train import CONFIGS

POINTS = 40
COLORS = ("#444444", "#e69f00", "#005a9e", "#009e73", "#cc79a7")


@dataclass(frozen=True)
class Run:
    build: Callable[[nn.Module, float], Any]
    dtype: torch.dtype = torch.float32
    #: The peak learning rate, if it is not the demo's.
    lr: float | None = None


def adamw(dtype: torch.dtype, **storage: Any) -> Run:
    """With torch's default betas, under which a second moment moves least."""
    return Run(lambda model, lr: fusestep.AdamW(model.parameters(), lr, max_grad_norm=1.0, **storage), dtype)


#: The others are compared with the first.
STUDIES = {
    "muon": {
        "torch AdamW": Run(functools.partial(TorchOptimizers, OptimizerKind.adamw)),
        "torch Muon": Run(functools.partial(TorchOptimizers, OptimizerKind.muon)),
        "fusestep Muon": Run(functools.partial(optimizers.ours, OptimizerKind.muon)),
    },
    "memory": {
        "float32": adamw(torch.float32),
        "int8, float32 weights": adamw(torch.float32, state_dtype=torch.int8),
        **{
            f"int8, bfloat16 {kind}": adamw(torch.bfloat16, state_dtype=torch.int8, master_weights=kind)
            for kind in ("exact", "stochastic", "nearest")
        },
    },
}


def train(run: Run, data: Tensor, steps: int, seed: int) -> dict[int, float]:
    """The loss on every 20th stretch of the text, which is never trained on, by step."""
    size = CONFIGS[data.device.type]
    stretches = data.unfold(0, 8 * size.context, 8 * size.context)
    held = torch.arange(len(stretches), device=data.device) % 20 == 0
    windows = stretches[~held].flatten().unfold(0, size.context + 1, 1)
    tests = stretches[held, : size.context + 1].long()

    torch.manual_seed(seed)
    model = ByteGPT(size).to(data.device, run.dtype)
    peak = run.lr or size.lr
    opt, curve = run.build(model, peak), {}

    def step(batch: Tensor) -> None:
        model.loss(batch).backward()
        opt.step()
        model.zero_grad()

    replayed = fusestep.capture(model, opt)(step) if isinstance(opt, fusestep.FusedOptimizer) else step
    for done in range(steps):
        for group in opt.param_groups:
            group["lr"] = optimizers.rate(peak, done, steps)
        replayed(windows[torch.randint(len(windows), (size.batch,), device=data.device)].long())
        if (steps - 1 - done) % max(steps // POINTS, 1) == 0:
            with torch.no_grad():
                curve[done + 1] = model.loss(tests).item()
    return curve


def plot(steps: list[int], losses: dict[str, np.ndarray], path: Path) -> None:
    """``losses`` has a row for each seed. Lines are means, and bands span the seeds."""
    plt.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    first, baseline = next(iter(losses.items()))
    for (name, loss), color in zip(losses.items(), COLORS, strict=False):
        left.plot(steps, loss.mean(0), color=color, label=f"{name}: {loss[:, -1].mean():.3f}")
        gap = 100 * (loss / baseline - 1)
        right.plot(steps, gap.mean(0), color=color)
        right.fill_between(steps, gap.min(0), gap.max(0), color=color, alpha=0.12, linewidth=0)
    left.set(xlabel="step", ylabel="held-out loss, nats for each byte")
    right.set(xlabel="step", ylabel=f"% above {first}, seed by seed")
    left.legend(title="Final loss")
    for axes in (left, right):
        axes.grid(alpha=0.3)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--text", type=Path, help="by default, Python's standard library")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    data = torch.frombuffer(bytearray(read_text(arguments.text).data), dtype=torch.uint8)
    data = data.to("cuda" if torch.cuda.is_available() else "cpu")

    losses = {}
    for name, run in STUDIES[arguments.study].items():
        curves = [train(run, data, arguments.steps, seed) for seed in range(arguments.seeds)]
        losses[name] = np.array([list(curve.values()) for curve in curves])
        last, baseline = losses[name][:, -1], next(iter(losses.values()))[:, -1]
        print(f"{name}: {last.mean():.4f} ({last.mean() / baseline.mean() - 1:+.2%}), by seed {last.round(4)}")
    plot(list(curves[0]), losses, arguments.plot)


if __name__ == "__main__":
    main()
