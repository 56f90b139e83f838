"""Train the demo's GPT with fusestep's Muon, torch's Muon and torch's AdamW, and plot the held-out loss.

python examples/muon_curves.py docs/muon.svg     (needs matplotlib)
"""

from __future__ import annotations

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor

from fusestep.cli.demo import optimizers
from fusestep.cli.demo.model import ByteGPT
from fusestep.cli.demo.optimizers import Kind, Stock
from fusestep.cli.demo.text import read_text
from fusestep.cli.demo.train import SIZES

#: The builder, the kind, and the style of the line.
RUNS = {
    "torch AdamW": (Stock, Kind.adamw, {"color": "#7f7f7f"}),
    "torch Muon": (Stock, Kind.muon, {"color": "#e69f00", "linewidth": 4}),
    "fusestep Muon": (optimizers.ours, Kind.muon, {"color": "#005a9e"}),
}


def train(name: str, data: Tensor, steps: int, points: int) -> dict[int, float]:
    """The loss on every 20th stretch of the text, which is never trained on, by step."""
    size = SIZES[data.device.type]
    stretches = data.unfold(0, 8 * size.context, 8 * size.context)
    held = torch.arange(len(stretches), device=data.device) % 20 == 0
    windows = stretches[~held].flatten().unfold(0, size.context + 1, 1)
    tests = stretches[held, : size.context + 1].long()

    torch.manual_seed(0)
    model = ByteGPT(size).to(data.device)
    build, kind, _ = RUNS[name]
    opt, curve = build(kind, model, size.lr), {}
    for done in range(steps):
        for group in opt.param_groups:
            group["lr"] = optimizers.rate(size.lr, done, steps)
        model.loss(windows[torch.randint(len(windows), (size.batch,), device=data.device)].long()).backward()
        opt.step()
        model.zero_grad()
        if (steps - 1 - done) % max(steps // points, 1) == 0:
            with torch.no_grad():
                curve[done + 1] = model.loss(tests).item()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--text", type=Path, help="by default, Python's standard library")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    data = torch.frombuffer(bytearray(read_text(arguments.text).data), dtype=torch.uint8)
    data = data.to("cuda" if torch.cuda.is_available() else "cpu")

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name, (_, _, style) in RUNS.items():
        curve = train(name, data, arguments.steps, points=40)
        print(label := f"{name}: {curve[arguments.steps]:.3f}")
        axes.plot(list(curve), list(curve.values()), label=label, **style)
    axes.set(xlabel="step", ylabel="held-out loss, nats for each byte")
    axes.grid(alpha=0.3)
    axes.legend(title="Final loss")
    figure.savefig(
        arguments.plot, metadata={"Date": None, "Creator": None} if arguments.plot.suffix == ".svg" else None
    )


if __name__ == "__main__":
    main()
