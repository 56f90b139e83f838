"""Train the demo's GPT with each optimizer that reduces, and with its reference, and compare the held-out losses.

python examples/references.py --steps 500
"""

from __future__ import annotations

import argparse
import functools
from typing import Any

import numpy as np
import torch
from curves import Run, train
from torch import nn

from fusestep.cli.bench import peers
from fusestep.cli.bench.rules import STUDIES, RuleStudy
from fusestep.cli.demo.optimizers import MAX_GRAD_NORM
from fusestep.cli.demo.text import read_text

#: For each of the benchmark's optimizers: a peak learning rate at which it learns, and other options for this run.
SETTINGS: dict[str, dict[str, Any]] = {
    "adafactor": {"lr": 3e-2},
    "transformers-adafactor": {"lr": 3e-3},
    "came": {"lr": 5e-4},
    "lamb": {"lr": 1e-2},
    "lars": {"lr": 2.0, "trust_coeff": 1e-3, "weight_decay": 1e-4},
    "stable-adamw": {"lr": 3e-3},
    "prodigy": {"lr": 1.0, "d0": 1e-6},
    "cautious-adamw": {"lr": 3e-3},
    "cautious-lion": {"lr": 3e-4},
}


def ours(study: RuleStudy, options: dict[str, Any], model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return peers.load(study.ours)(model.parameters(), max_grad_norm=MAX_GRAD_NORM, **{**study.options, **options})


def theirs(study: RuleStudy, options: dict[str, Any], model: nn.Module, lr: float) -> torch.optim.Optimizer:
    params = list(model.parameters())
    opt = peers.load(study.reference)(params, **study.options_of_reference(params[0].device) | options)

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM)

    opt.register_step_pre_hook(clip)
    return opt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(SETTINGS), help=f"any of {', '.join(SETTINGS)}")
    parser.add_argument("--steps", type=int, default=500)
    arguments = parser.parse_args()
    data = torch.frombuffer(bytearray(read_text(None).data), dtype=torch.uint8)
    data = data.to("cuda" if torch.cuda.is_available() else "cpu")

    for name in arguments.names:
        study, options = STUDIES[name], SETTINGS[name]
        # Some optimizers magnify rounding errors. The third run shows how far that alone moves the reference.
        rates = (ours, options["lr"]), (theirs, options["lr"]), (theirs, options["lr"] * (1 + 1e-6))
        runs = (Run(functools.partial(build, study, options), lr=lr) for build, lr in rates)
        actual, expected, nudged = (np.array(list(train(run, data, arguments.steps, 0).values())) for run in runs)
        gap, own_gap = (np.abs(losses / expected - 1).max() for losses in (actual, nudged))
        print(
            f"{name}: final loss {actual[-1]:.4f}, reference {expected[-1]:.4f}; largest gap {gap:.3%}, "
            f"and {own_gap:.3%} between the reference and itself at a rate one millionth higher",
            flush=True,
        )


if __name__ == "__main__":
    main()
