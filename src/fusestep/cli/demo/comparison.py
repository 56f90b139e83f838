"""Time the demo's step beside torch's."""

from __future__ import annotations

import copy
import functools
import statistics
from collections.abc import Callable

import torch
from rich.console import Console
from torch import Tensor

import fusestep
from fusestep.cli.demo.model import ByteGPT
from fusestep.cli.support import wall_time


def compare(model: ByteGPT, batch: Callable[[], Tensor], device: torch.device, console: Console) -> None:
    twin = copy.deepcopy(model)
    ours = fusestep.AdamW(model.parameters(), lr=1e-5, max_grad_norm=1.0)
    stock = torch.optim.AdamW(twin.parameters(), lr=1e-5, fused=True)

    def stock_step() -> None:
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        stock.step()

    def backward(net: ByteGPT, windows: Tensor) -> None:
        net.zero_grad()
        net.loss(windows).backward()

    steps: list[Callable[[], object]] = [ours.step, stock_step]
    passes: list[float] = []
    times: list[list[float]] = [[], []]
    for _ in range(20):
        windows = batch()
        for net, step, taken in zip((model, twin), steps, times, strict=True):
            passes.append(wall_time(functools.partial(backward, net, windows), device))
            taken.append(wall_time(step, device))
    fused, theirs, rest = (1e3 * statistics.median(taken) for taken in (*times, passes))
    console.print("\nOne AdamW step with clipping, median of 20:")
    console.print(f"  fusestep                         {fused:7.2f} ms   ({theirs / fused:.1f}x as fast)")
    console.print(f"  torch, fused, + clip_grad_norm_  {theirs:7.2f} ms")
    console.print(f"  (forward and backward            {rest:7.2f} ms)")
