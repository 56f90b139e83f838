"""Time Muon's whole step against torch's, and against the same iteration written with torch's batched products."""

from __future__ import annotations

import functools
import gc
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

import fusestep
from fusestep.backends import selection
from fusestep.backends.matrix_ops import MatrixOps
from fusestep.cli.bench import machine
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings
from fusestep.cli.bench.workloads import WORKLOADS, Shapes
from fusestep.cli.support import wall_time
from fusestep.rules.orthogonalization import JORDAN

_LR, _MOMENTUM, _WEIGHT_DECAY = 0.02, 0.95, 0.1
_CHECKED_STEPS = 3
#: torch iterates in bfloat16, which alone moves its update by about 2%.
_TOLERANCE = 0.05


def _matrices(shapes: Shapes) -> Shapes:
    return tuple(shape for shape in shapes if len(shape) == 2)


#: The shapes of each model's hidden matrices, without embeddings and heads. The CPU gets a small model, because on
#: most CPUs torch's bfloat16 products would take minutes for the large ones.
JOBS: dict[str, dict[str, Shapes]] = {
    "cuda": {
        "GPT-2 124M": _matrices(WORKLOADS["gpt2"].shapes[2:]),
        "Llama 1.1B": _matrices(WORKLOADS["llama"].shapes[1:-1]),
    },
    "cpu": {"The demo's GPT": ((384, 128), (128, 128), (512, 128), (128, 512)) * 3},
}


class _BatchedMuon(torch.optim.Optimizer):
    """torch's Muon arithmetic, with all matrices of one shape stacked into a batch and no limit on memory."""

    def __init__(self, params: list[Tensor], **options: float) -> None:
        super().__init__(params, options)
        self._stacks: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for param in params:
            self._stacks[param.shape].append(param)
        self._buffers = {shape: stacked[0].new_zeros(len(stacked), *shape) for shape, stacked in self._stacks.items()}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        a, b, c = JORDAN
        for (rows, columns), params in self._stacks.items():
            grads = torch.stack([param.grad for param in params if param.grad is not None])
            stack = grads.lerp_(self._buffers[params[0].shape].lerp_(grads, 1 - _MOMENTUM), _MOMENTUM).bfloat16()
            stack = stack.mT if rows > columns else stack
            stack.div_(torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=1e-7))
            for _ in range(5):
                gram = stack @ stack.mT
                stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), stack, beta=a)
            for param, result in zip(params, stack.mT if rows > columns else stack, strict=True):
                param.mul_(1 - _LR * _WEIGHT_DECAY).add_(result, alpha=-_LR * math.sqrt(max(1, rows / columns)))


CONTENDERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "torch": torch.optim.Muon,
    "torch, batched": _BatchedMuon,
    "fusestep": fusestep.Muon,
    "fusestep, with clipping": functools.partial(fusestep.Muon, max_grad_norm=1.0),
}


def run(settings: Settings) -> dict[str, Any]:
    rows = [_compare(title, shapes, settings) for title, shapes in JOBS[settings.device.type].items()]
    return {"rows": rows, "symmetric_speed_ups": _symmetric_speed_ups(settings)}


def _symmetric_speed_ups(settings: Settings) -> dict[int, float]:
    """Return the speed-up of the back end's ``X @ X.mT`` over torch's full product, by the side of the result.

    Only the sides for which the back end has a symmetric kernel of its own are included.
    """
    device, speed_ups = settings.device, {}
    backend_ops = selection.backend_for(device).matrix_ops(device)
    for side in filter(lambda side: backend_ops.symmetric_tile(side, backend_ops.dtype), (256, 512, 1024, 2048, 4096)):
        stack = torch.randn(4096**2 // side**2, side, 3 * side, device=device).div_(side).to(backend_ops.dtype)
        target = stack.new_empty(len(stack), side, side)
        products = [
            matrix_ops.symmetric(stack, stack, target) for matrix_ops in (MatrixOps(backend_ops.dtype), backend_ops)
        ]
        times = [[wall_time(_repeated(product, 20), device) for product in products] for _ in range(settings.steps)]
        speed_ups[side] = statistics.median(full / half for full, half in times)
    return speed_ups


def _repeated(action: Callable[[], object], times: int) -> Callable[[], object]:
    return lambda: [action() for _ in range(times)]


def _compare(title: str, shapes: Shapes, settings: Settings) -> dict[str, Any]:
    """Check and time each contender on matrices of these shapes, and return a row of results."""
    settings.log.print(f"{title} ...")
    device, size = settings.device, sum(map(math.prod, shapes))
    row: dict[str, Any] = {"title": title, "matrices": len(shapes)}
    gc.collect()
    if reason := machine.lack_of_memory(device, size * (20 + 8 * len(CONTENDERS))):
        return row | {"skipped": reason, "contenders": {}}

    grads = [torch.empty(shape, device=device) for shape in shapes]
    optimizers = {name: _build_and_step(build, grads) for name, build in CONTENDERS.items()}
    results = {name: _agreement(optimizer, optimizers["torch"]) for name, optimizer in optimizers.items()}
    product, operations = _large_product(device)
    actions = {"product": product} | {name: optimizer.step for name, optimizer in optimizers.items()}
    times = [{name: wall_time(action, device) for name, action in actions.items()} for _ in range(1 + settings.steps)]
    seconds = {name: statistics.median(sample[name] for sample in times[1:]) for name in actions}

    ours = optimizers["fusestep"]
    assert isinstance(ours, fusestep.Muon) and ours._plans.plan
    (workspace,) = ours._plans.plan.launchers[0].workspaces
    full_operations = sum(10 * min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes)
    for name, result in results.items():
        done = workspace.operations if name.startswith("fusestep") else full_operations
        result |= {"ms": 1e3 * seconds[name], "tflop": done / 1e12, "tflop_s": done / seconds[name] / 1e12}
    summary = {"matrix_tflop_s": operations / seconds["product"] / 1e12, "workspace_bytes": workspace.buffer.nbytes}
    return row | summary | {"state_bytes": 4 * size, "contenders": results}


def _build_and_step(build: Callable[..., torch.optim.Optimizer], grads: list[Tensor]) -> torch.optim.Optimizer:
    """Build an optimizer and take the checked steps. Weights start at zero, so they end up as the total update."""
    params = [torch.zeros_like(grad, requires_grad=True) for grad in grads]
    optimizer = build(params, lr=_LR, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY)
    generator = torch.Generator(grads[0].device).manual_seed(0)
    for _ in range(_CHECKED_STEPS):
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.normal_(0, 0.01, generator=generator)
        optimizer.step()
    return optimizer


@torch.no_grad()
def _agreement(optimizer: torch.optim.Optimizer, baseline: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the largest relative difference of any matrix from the baseline's, and whether it is in tolerance."""
    pairs = zip(optimizer.param_groups[0]["params"], baseline.param_groups[0]["params"], strict=True)
    difference = float(torch.stack([(param - other).norm() / other.norm() for param, other in pairs]).max())
    return {"difference": difference, "agrees": difference < _TOLERANCE}


def _large_product(device: torch.device) -> tuple[Callable[[], object], int]:
    """Return an action that shows the device's peak matrix rate in Muon's dtype, and its number of operations.

    On a GPU, it runs for long enough to reach the power limit.
    """
    side, repeats = (8192, 16) if device.type == "cuda" else (1024, 1)
    dtype = selection.backend_for(device).matrix_ops(device).dtype
    left, right, target = (torch.randn(side, side, device=device).to(dtype) for _ in range(3))
    return _repeated(lambda: torch.mm(left, right, out=target), repeats), 2 * side**3 * repeats


def show(results: Mapping[str, Any], console: Console) -> None:
    for row in results["rows"]:
        console.print(f"\nMuon on {row['title']}, {row['matrices']} matrices.")
        if "skipped" in row:
            console.print(f"Skipped: it {row['skipped']}.")
            continue
        torch_ms, rate = row["contenders"]["torch"]["ms"], row["matrix_tflop_s"]
        lines = []
        for name, result in row["contenders"].items():
            ms, gflop, share = result["ms"], 1e3 * result["tflop"], result["tflop_s"] / rate
            lines.append([name, f"{ms:.2f}", f"{torch_ms / ms:.2f}x", f"{gflop:,.1f}", f"{share:.0%}"])
        console.print(make_table(["step", "ms", "speed-up", "GFLOP", "of matrix rate"], lines))
        console.print(
            f"A large product runs at {rate:.3g} TFLOP/s. Our workspace is {row['workspace_bytes'] / 1e6:,.0f} MB, "
            f"{row['workspace_bytes'] / row['state_bytes']:.1%} of the state."
        )
    if speed_ups := results["symmetric_speed_ups"]:
        listed = ", ".join(f"{factor:.2f}x at {side}" for side, factor in speed_ups.items())
        console.print(f"A symmetric product against a full one, by its side: {listed}.")
