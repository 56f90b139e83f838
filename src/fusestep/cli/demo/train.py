"""Train for a given time, show a sample, and time the step beside torch's."""

from __future__ import annotations

import copy
import functools
import statistics
import time
from collections.abc import Callable

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

import fusestep
from fusestep.cli.demo.model import ByteGPT, Size
from fusestep.cli.demo.text import Text
from fusestep.cli.support import wall_time

SIZES = {
    "cpu": Size(layers=3, width=128, heads=4, context=64, batch=12, lr=3e-3),
    "cuda": Size(layers=6, width=384, heads=6, context=256, batch=32, lr=1.5e-3),
}
_REPORTS = 10


def run_demo(text: Text, device: torch.device, seconds: float, console: Console) -> None:
    torch.manual_seed(0)
    size = SIZES[device.type]
    model = ByteGPT(size).to(device)
    windows = torch.frombuffer(bytearray(text.data), dtype=torch.uint8).to(device).unfold(0, size.context + 1, 1)

    def batch() -> Tensor:
        return windows[torch.randint(len(windows), (size.batch,), device=device)].long()

    count = sum(param.numel() for param in model.parameters())
    console.print(f"Training a GPT of {count / 1e6:.1f}M parameters on {device} for {seconds:g} s.")
    console.print(f"Text: {len(text.data):,} bytes of {text.source}.\n")
    opt = fusestep.AdamW(model.named_parameters(), lr=size.lr, betas=(0.9, 0.99), max_grad_norm=1.0)
    _train(model, opt, batch, seconds, console)

    console.print("\nA sample, from a 16-byte prompt:\n")
    sample = model.sample(batch()[0, :16], 300).decode(errors="replace").replace("\r\n", "\n")
    # The model can emit any byte, and a terminal would obey some of them.
    shown = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in sample)
    console.print(shown.encode(console.encoding, "replace").decode(console.encoding), soft_wrap=True)
    _compare(model, batch, device, console)


def _train(model: ByteGPT, opt: fusestep.AdamW, batch: Callable[[], Tensor], seconds: float, console: Console) -> None:
    peak = opt.param_groups[0]["lr"]
    losses: list[Tensor] = []
    step, reports, done, start = 0, 0, 0.0, 0.0
    columns = TextColumn("training"), BarColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=1.0)
        while done < 1:
            step += 1
            opt.param_groups[0]["lr"] = peak * min(step / 50, 1.0, 0.05 + 2 * (1 - done))
            loss = model.loss(batch())
            loss.backward()
            opt.step()
            opt.zero_grad()

            losses.append(loss.detach())
            start = start or time.perf_counter()  # the first step compiles, and is not on the clock
            done = (time.perf_counter() - start) / seconds
            progress.update(task, completed=done)
            if done >= reports / _REPORTS or done >= 1:
                console.print(f"step {step:6,}   loss {torch.stack(losses).mean():.3f}   norm {opt.grad_norm:.2f}")
                losses.clear()
                reports += 1


def _compare(model: ByteGPT, batch: Callable[[], Tensor], device: torch.device, console: Console) -> None:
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
