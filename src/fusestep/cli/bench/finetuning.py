"""Measure what the faster step gains end to end: tokens per second in a full and in a LoRA fine-tune of a Llama."""

from __future__ import annotations

import copy
import functools
import gc
import importlib.util
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

import fusestep
from fusestep.cli.bench import contenders, losses, machine, peers
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings
from fusestep.cli.support import wall_time

_LORA_RANK = 16
#: The learning rates of a full fine-tune and of LoRA. At the first, bfloat16 activations round most of an adapter's
#: first updates away, and the loss falls too little to compare.
_LR, _LORA_LR = 2e-5, 2e-4
#: The last of these steps gives the loss that is compared.
_CHECKED_STEPS = 4
_TOLERANCE = 0.03
#: Steps are timed in runs of this many, with no synchronization between them, as in real training.
_STEPS_PER_RUN = 3
_MAX_RUNS = 7
_STOCHASTIC = "fusestep, 8-bit"


@dataclass(frozen=True)
class Setup:
    """The model to fine-tune. ``sizes`` go to ``LlamaConfig``, and each of ``batches`` is (sequences, length)."""

    title: str
    sizes: Mapping[str, int]
    dtype: torch.dtype
    batches: tuple[tuple[int, int], ...]


def _sizes(layers: int, width: int, hidden: int, vocabulary: int) -> dict[str, int]:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(width // 512, 1)}
    shape = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    return {**heads, **shape, "vocab_size": vocabulary}


SETUPS = {
    "cuda": Setup("Llama 1.1B", _sizes(22, 2048, 5632, 32000), torch.bfloat16, ((2, 1024), (8, 1024))),
    "cpu": Setup("Llama 19M", _sizes(4, 512, 1408, 8000), torch.float32, ((1, 128),)),
}


class _LoRALinear(nn.Module):
    """A frozen linear layer with float32 adapters, as peft makes them."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, _LORA_RANK, bias=False, device=base.weight.device)
        self.up = nn.Linear(_LORA_RANK, base.out_features, bias=False, device=base.weight.device)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base(x) + self.up(self.down(x.float())).to(x.dtype)
        return result


def add_lora(model: Any) -> None:
    """Freeze the model, and add adapters to every linear layer in its blocks."""
    model.requires_grad_(False)
    for parent in list(model.model.layers.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, _LoRALinear(child))


def new_model(setup: Setup, device: torch.device) -> Any:
    """Return a Llama with random weights, the same each time."""
    import transformers

    torch.manual_seed(0)
    with device:
        config: Any = transformers.LlamaConfig.from_dict({"use_cache": False, **setup.sizes})
        return transformers.AutoModelForCausalLM.from_config(config, dtype=setup.dtype)


def run(settings: Settings) -> dict[str, Any]:
    if not importlib.util.find_spec("transformers"):
        return {"skipped": "needs transformers", "rows": []}
    setup, device = SETUPS[settings.device.type], settings.device
    if device.type == "cuda" and (machine.free_memory(device) or 0) < 70e9:
        return {"skipped": "needs 70 GB", "rows": []}
    model = new_model(setup, device)
    builders: dict[str, contenders.Build] = {"torch": contenders.torch_adamw, "fusestep": contenders.fusestep_adamw}
    eight_bit = functools.partial(contenders.fusestep_adamw, state_dtype=torch.int8, master_weights="stochastic")
    rows = [_compare("full", model, builders | {_STOCHASTIC: eight_bit}, batch, settings) for batch in setup.batches]
    add_lora(model)
    rows += [_compare("LoRA", model, builders, batch, settings) for batch in setup.batches]
    if peers.is_installed("prodigyopt"):
        builders = {name: functools.partial(_prodigy, name) for name in ("prodigyopt", "fusestep")}
        rows.append(_compare("LoRA with Prodigy", model, builders, setup.batches[0], settings))
    return {"model": setup.title, "rows": rows}


def _compare(
    method: str, model: nn.Module, builders: Mapping[str, Any], batch: tuple[int, int], settings: Settings
) -> dict[str, Any]:
    """Check each contender's loss, measure its peak memory and its speed, and return a row of results."""
    title, device = f"{method}, {batch[0]} x {batch[1]:,} tokens", settings.device
    settings.log.print(f"{title} ...")
    tokens = torch.randint(SETUPS[device.type].sizes["vocab_size"], batch, device=device)
    lr = _LR if method == "full" else _LORA_LR
    steps: dict[str, Callable[[], Tensor]] = {}
    seen_losses: dict[str, losses.Losses] = {}
    results: dict[str, dict[str, Any]] = {}

    def add_contender(name: str) -> None:
        steps[name] = _training_step(copy.deepcopy(model), builders[name], tokens, lr)
        seen_losses[name] = losses.train(steps[name], _CHECKED_STEPS)

    # Rounding weights to nearest hides the first small updates from the forward pass, and stochastic rounding does
    # not. The losses therefore differ, so each contender needs a reference that rounds in the same way.
    references = {}
    if _STOCHASTIC in builders:
        references[_STOCHASTIC] = losses.train(
            _training_step(copy.deepcopy(model), _torch_stochastic, tokens, lr), _CHECKED_STEPS
        )
    for name in builders:
        gc.collect()
        peak = machine.peak_memory(functools.partial(add_contender, name), device)
        reference = references.get(name, next(iter(seen_losses.values())))
        results[name] = {"peak_bytes": peak} | seen_losses[name].compare_with(reference, _TOLERANCE)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(min(settings.steps, _MAX_RUNS)):
        for name, step in steps.items():
            times[name].append(wall_time(functools.partial(_run_steps, step), device) / _STEPS_PER_RUN)
    for name, samples in times.items():
        results[name]["tokens_per_second"] = tokens.numel() / statistics.median(samples)
    return {"title": title, "contenders": results}


def _torch_stochastic(params: Sequence[Tensor], clip: bool) -> contenders.Stepper:
    """Build torch's AdamW, with its float32 masters rounded stochastically into the bfloat16 weights."""
    inner = contenders.torch_adamw(params, clip)
    if params[0].dtype != torch.bfloat16:
        return inner

    @torch.no_grad()
    def step(lr: float) -> None:
        inner.step(lr)
        for index, param in enumerate(params):
            bits = inner.weight(index).view(torch.int32)
            param.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32))

    return contenders.Stepper(step, inner.weight)


def _prodigy(package: str, params: Sequence[Tensor], clip: bool) -> contenders.Stepper:
    """Build a package's Prodigy. Its rate stays 1, and ``d`` starts high enough to move the loss in a few steps."""
    if package == "fusestep":
        opt = fusestep.Prodigy(params, d0=_LR, max_grad_norm=contenders.MAX_NORM)
        inner = contenders.fusestep_stepper(opt, params)
    else:
        inner = contenders.torch_stepper(peers.load("prodigyopt.Prodigy")(params, d0=_LR), params, clip)
    return contenders.Stepper(lambda _: inner.step(1.0), inner.weight)


def _training_step(model: nn.Module, build: contenders.Build, tokens: Tensor, lr: float) -> Callable[[], Tensor]:
    params = [param for param in model.parameters() if param.requires_grad]
    stepper = build(params, True)

    def step() -> Tensor:
        loss: Tensor = model(input_ids=tokens, labels=tokens).loss
        torch.autograd.backward(loss)
        stepper.step(lr)
        for param in params:
            param.grad = None
        return loss.detach()

    return step


def _run_steps(step: Callable[[], Tensor]) -> None:
    for _ in range(_STEPS_PER_RUN):
        step()


def show(results: Mapping[str, Any], console: Console) -> None:
    if "skipped" in results:
        console.print(f"\nFine-tuning: skipped, {results['skipped']}.")
        return
    console.print(f"\nFine-tuning {results['model']}.")
    lines = []
    for row in results["rows"]:
        baseline = next(iter(row["contenders"]))
        baseline_rate = row["contenders"][baseline]["tokens_per_second"]
        for name, result in row["contenders"].items():
            title = row["title"] if name == baseline else ""
            rate, peak_gb = result["tokens_per_second"], result["peak_bytes"] / 1e9
            lines.append([title, name, f"{rate:,.0f}", f"{rate / baseline_rate:.2f}x", f"{peak_gb:.2f}"])
    console.print(make_table(["training", "optimizer", "tokens/s", "speed-up", "peak GB"], lines, text_columns=2))
