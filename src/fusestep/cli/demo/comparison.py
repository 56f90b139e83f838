"""Time the demo's step beside torch's."""

from __future__ import annotations

import copy
import functools
import statistics
from collections.abc import Callable

import torch
from rich.console import Console
from torch import Tensor

from fusestep.cli.demo.model import ByteGPT
from fusestep.cli.demo.optimizers import Kind, Stock, ours
from fusestep.cli.support import wall_time


def compare(model: ByteGPT, kind: Kind, batch: Callable[[], Tensor], device: torch.device, console: Console) -> None:
    twin = copy.deepcopy(model)

    def backward(net: ByteGPT, windows: Tensor) -> None:
        net.zero_grad()
        net.loss(windows).backward()

    steps: list[Callable[[], object]] = [ours(kind, model, 1e-5).step, Stock(kind, twin, 1e-5).step]
    passes: list[float] = []
    times: list[list[float]] = [[], []]
    for _ in range(20):
        windows = batch()
        for net, step, taken in zip((model, twin), steps, times, strict=True):
            passes.append(wall_time(functools.partial(backward, net, windows), device))
            taken.append(wall_time(step, device))
    fused, theirs, rest = (1e3 * statistics.median(taken) for taken in (*times, passes))
    console.print(f"\nOne {kind.label} step with clipping, median of 20:")
    console.print(f"  fusestep                         {fused:7.2f} ms   ({theirs / fused:.1f}x as fast)")
    stock = "torch + clip_grad_norm_" if kind is Kind.muon else "torch, fused, + clip_grad_norm_"
    console.print(f"  {stock:33}{theirs:7.2f} ms")
    console.print(f"  (forward and backward            {rest:7.2f} ms)")
    if kind is Kind.muon and device.type == "cpu":
        console.print("torch multiplies in bfloat16, which most CPUs do slowly.")
