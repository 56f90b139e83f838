"""Time the demo's optimizer step against torch's."""

from __future__ import annotations

import copy
import functools
import statistics
from collections.abc import Callable

import torch
from rich.console import Console
from torch import Tensor

from fusestep.cli.demo.model import ByteGPT
from fusestep.cli.demo.optimizers import OptimizerKind, TorchOptimizers, ours
from fusestep.cli.support import wall_time


def compare(
    model: ByteGPT, kind: OptimizerKind, batch: Callable[[], Tensor], device: torch.device, console: Console
) -> None:
    """Print the median times of both optimizers' steps, and of forward and backward. This trains ``model`` further."""
    torch_model = copy.deepcopy(model)

    def backward(net: ByteGPT, windows: Tensor) -> None:
        net.zero_grad()
        net.loss(windows).backward()

    steps: list[Callable[[], object]] = [ours(kind, model, 1e-5).step, TorchOptimizers(kind, torch_model, 1e-5).step]
    backward_times: list[float] = []
    times: list[list[float]] = [[], []]
    for _ in range(20):
        windows = batch()
        for net, step, samples in zip((model, torch_model), steps, times, strict=True):
            backward_times.append(wall_time(functools.partial(backward, net, windows), device))
            samples.append(wall_time(step, device))
    fusestep_ms, torch_ms, backward_ms = (1e3 * statistics.median(samples) for samples in (*times, backward_times))
    console.print(f"\nOne {kind.label} step with clipping, median of 20:")
    console.print(f"  fusestep                         {fusestep_ms:7.2f} ms   ({torch_ms / fusestep_ms:.1f}x as fast)")
    torch_label = "torch + clip_grad_norm_" if kind is OptimizerKind.muon else "torch, fused, + clip_grad_norm_"
    console.print(f"  {torch_label:33}{torch_ms:7.2f} ms")
    console.print(f"  (forward and backward            {backward_ms:7.2f} ms)")
    if kind is OptimizerKind.muon and device.type == "cpu":
        console.print("torch multiplies in bfloat16, which most CPUs do slowly.")
