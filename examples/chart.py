"""Draw the README's chart from the results of a benchmark. Needs matplotlib.

fusestep bench --output bench.json && python examples/chart.py bench.json docs/images/speed.svg
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

#: The rows to draw, by workload and dtype.
LABELS = {
    ("llama", "float32"): "Llama 1.1B\nfloat32",
    ("llama", "bfloat16"): "Llama 1.1B\nbfloat16",
    ("llama-8bit", "bfloat16"): "Llama 1.1B\n8-bit moments",
    ("llama-8bit-stochastic", "bfloat16"): "Llama 1.1B, 8-bit,\nno masters",
    ("gpt2", "bfloat16"): "GPT-2 124M\nbfloat16",
    ("lora-fresh", "float32"): "LoRA, float32,\nfresh gradients",
}
COLORS = {"torch, fused": "#999999", "the fastest other peer": "#e69f00", "fusestep": "#005a9e"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    found = {(row["workload"], row["dtype"]): row["contenders"] for row in results["rows"] if "contenders" in row}
    rows = {label: found[key] for key, label in LABELS.items() if key in found}
    if not rows:
        parser.error(f"the results have none of the workloads {', '.join(dict(LABELS.keys()))}")

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(9, 2.7), layout="constrained")
    for position, row in enumerate(rows.values()):
        times = {name: result["ms"] for name, result in row.items()}
        baseline, ours = times.pop("torch"), times.pop("fusestep")
        for offset, name, ms in zip(
            (-1, 0, 1), COLORS, (baseline, min(times.values(), default=None), ours), strict=True
        ):
            if ms is not None:
                label = None if position else name
                bar = axes.bar(position + 0.3 * offset, baseline / ms, 0.28, color=COLORS[name], label=label)
                axes.bar_label(bar, [f"{ms:.1f} ms"], fontsize=7.5)
    axes.set_xticks(range(len(rows)), list(rows))
    axes.set(ylabel="speed-up over torch", title=f"One clipped AdamW step on {results['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(
        arguments.chart, metadata={"Date": None, "Creator": None} if arguments.chart.suffix == ".svg" else None
    )


if __name__ == "__main__":
    main()
