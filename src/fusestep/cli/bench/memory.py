"""Measure the memory plans: a full fine-tune of Llama 3 8B under a 23 GiB cap, and the cost of ``in_backward``."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep.backends import pinned
from fusestep.cli.bench import finetuning, losses, machine, peers
from fusestep.cli.bench.report import make_table
from fusestep.cli.bench.settings import Settings
from fusestep.cli.support import wall_time

_GIB = 2**30
_CAP = 23 * _GIB
_LOSS_PIECES = 8
_EXACT_LENGTH = 128
_CHECKED_STEPS, _STEPS_PER_RUN, _MAX_RUNS = 4, 3, 3
_TOLERANCE = 0.05
_TORCHAO = "torchao.optim.CPUOffloadOptimizer"

_LARGE = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
_LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
#: By device: the model that is fine-tuned under the cap, and one on which ``in_backward`` is timed without it.
SETUPS = {
    "cuda": (
        finetuning.Setup("Llama 3 8B", _LARGE, torch.bfloat16, ((2, 2048),)),
        finetuning.SETUPS["cuda"],
    )
}


class Entrant(NamedTuple):
    """A fusestep optimizer under a memory plan. Its weights must have the bits of the ordinary step's."""

    kind: str
    plan: Mapping[str, Any]
    guard: Mapping[str, float]

    def build(self, model: nn.Module) -> Any:
        kind, options = _KINDS[self.kind]
        return kind(model.named_parameters(), **options, **self.guard, **self.plan)

    @property
    def title(self) -> str:
        return ", ".join(
            [self.kind, *(k if v is True else f"{k}={v!r}" for k, v in {**self.plan, **self.guard}.items())]
        )


_KINDS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Adafactor": (fusestep.Adafactor, {"lr": 1e-3, "master_weights": "stochastic"}),
    "8-bit AdamW": (fusestep.AdamW, {"lr": 2e-5, "master_weights": "stochastic", "state_dtype": torch.int8}),
}
_CLIPPED = {"max_grad_norm": 1.0}
ENTRANTS = [
    Entrant("Adafactor", {"in_backward": True}, {}),
    Entrant("8-bit AdamW", {"offload": "state", "in_backward": True}, {}),
    Entrant("8-bit AdamW", {"offload": "state", "in_backward": True}, {"max_tensor_norm": 1.0}),
    Entrant("8-bit AdamW", {"offload": "all"}, _CLIPPED),
    Entrant("Adafactor", {}, {}),
    Entrant("8-bit AdamW", {}, _CLIPPED),
]


def run(settings: Settings) -> dict[str, Any]:
    device = settings.device
    if device.type not in SETUPS or not peers.is_installed("transformers"):
        return {"skipped": "needs a GPU and transformers", "rows": []}
    large, small = SETUPS[device.type]
    weights = sum(param.nbytes for param in _model(large, torch.device("meta")).parameters())
    # The ordinary step needs the GPU's memory, and torchao the host's.
    if lack := machine.lack_of_memory(device, 3.5 * weights) or machine.lack_of_memory(
        torch.device("cpu"), 6 * weights
    ):
        return {"skipped": lack, "rows": []}
    results = {"link_gb_s": _link_rates(device)} if device.type == "cuda" else {}
    return results | {"rows": [_under_the_cap(large, settings), *_cost_of_in_backward(small, settings)]}


def _under_the_cap(setup: finetuning.Setup, settings: Settings) -> dict[str, Any]:
    device, results = settings.device, {}
    tokens = torch.randint(setup.sizes["vocab_size"], setup.batches[0], device=device)

    def measure(title: str, build: Callable[[nn.Module], Any], is_capped: bool, resumes: bool = False) -> None:
        settings.log.print(f"{setup.title}, {title} ...")
        with _capped(device) if is_capped else contextlib.nullcontext():
            results[title] = _measure(setup, build, tokens, settings, resumes)

    measure("the limit: no optimizer", _NoOptimizer, is_capped=True)
    for entrant in ENTRANTS:
        measure(entrant.title, entrant.build, is_capped=bool(entrant.plan), resumes=bool(entrant.plan))
    for entrant in ENTRANTS:
        result, (kind, options) = results[entrant.title], _KINDS[entrant.kind]
        if entrant.plan:
            model = _model(setup, device, checkpointing=True)
            result["agrees"] &= result["digest"] == _exact_steps(model, entrant._replace(plan={}).build(model), tokens)
            del model
        loss = functools.partial(_loss_in_pieces, batch=setup.batches[0])
        shapes_only = _model(setup, torch.device("meta"), checkpointing=True)
        estimate = fusestep.estimate_memory(shapes_only, kind, loss=loss, **options, **entrant.guard)
        own = next(plan for plan in estimate.plans if plan.options == entrant.plan)
        result |= {"estimated_bytes": own.gpu_bytes, "estimated_host_bytes": own.host_bytes}
    if peers.is_installed(_TORCHAO) and device.type == "cuda":  # last, since torch never gives its pinned memory back
        offloader = functools.partial(peers.load(_TORCHAO), offload_gradients=True, lr=2e-5)
        measure("torchao's offload of AdamW", lambda model: offloader(model.parameters()), is_capped=True)
    return {"title": _title(setup, setup.batches[0]), "contenders": results}


def _measure(
    setup: finetuning.Setup, build: Callable[[nn.Module], Any], tokens: Tensor, settings: Settings, resumes: bool
) -> dict[str, Any]:
    """Train a new model. The peak covers all of that: the first step, and with ``resumes`` a save and a load."""
    result: dict[str, Any] = {"agrees": True}

    def train() -> None:
        model = _model(setup, settings.device, checkpointing=True)
        opt = build(model)
        result["digest"] = _exact_steps(model, opt, tokens)
        step = functools.partial(_step, opt, functools.partial(_loss_in_pieces, model, tokens))
        _, *runs = (_time(step, settings.device) for _ in range(1 + min(settings.steps, _MAX_RUNS)))
        result.update(ms=1e3 * statistics.median(runs), host_bytes=pinned.pinned_bytes())
        if resumes:
            with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
                fusestep.save(path := Path(folder, "run.safetensors"), model=model, optimizer=opt)
                unbroken = _exact_steps(model, opt, tokens)
                fusestep.load(path, model=model, optimizer=opt)
                result["agrees"] = _exact_steps(model, opt, tokens) == unbroken
                step()

    gc.collect()
    result["peak_bytes"] = machine.peak_memory(train, settings.device)
    return result


def _exact_steps(model: nn.Module, opt: Any, tokens: Tensor) -> int:
    """Take two steps that give the same bits on every run, and return a digest of the weights.

    The fast kernels for attention add up gradients in no fixed order. The plain ones need short rows to fit.
    """
    with sdpa_kernel(SDPBackend.MATH):
        for rows in tokens[:, : 2 * _EXACT_LENGTH].chunk(2, dim=1):
            _step(opt, functools.partial(_loss_in_pieces, model, rows))
    return hash(tuple(int(param.detach().flatten().view(torch.int64).sum()) for param in model.parameters()))


def _cost_of_in_backward(setup: finetuning.Setup, settings: Settings) -> Iterator[dict[str, Any]]:
    """Time AdamW with and without ``in_backward``, in turns: with no guard, and with the clipping that each allows."""
    device, batch = settings.device, setup.batches[-1]
    tokens = torch.randint(setup.sizes["vocab_size"], batch, device=device)
    for note, ordinary, early in (("", {}, {}), (", clipped", _CLIPPED, {"max_tensor_norm": 1.0})):
        settings.log.print(f"{setup.title}{note} ...")
        steps: dict[str, Callable[[], Tensor]] = {}
        seen: dict[str, losses.Losses] = {}

        def add(name: str, options: Mapping[str, Any], steps: Any = steps, seen: Any = seen) -> None:
            model = _model(setup, device)
            opt = fusestep.AdamW(model.named_parameters(), lr=2e-5, **options)
            steps[name] = functools.partial(_step, opt, lambda: model(input_ids=tokens, labels=tokens).loss)
            seen[name] = losses.train(steps[name], _CHECKED_STEPS)

        results = {}
        for name, options in (("AdamW", ordinary), ("AdamW, in_backward", early | {"in_backward": True})):
            gc.collect()
            peak = machine.peak_memory(functools.partial(add, name, options), device)
            results[name] = {"peak_bytes": peak, "host_bytes": 0} | seen[name].compare_with(seen["AdamW"], _TOLERANCE)
        turns = [
            [_time(step, device) for step in steps.values()] for _ in range(min(settings.steps, 2 * _MAX_RUNS + 1))
        ]
        for result, times in zip(results.values(), zip(*turns, strict=True), strict=True):
            result["ms"] = 1e3 * statistics.median(times)
        yield {"title": _title(setup, batch) + note, "contenders": results}


class _NoOptimizer:
    """Drops each gradient as it lands, which is the least that any plan can cost."""

    def __init__(self, model: nn.Module) -> None:
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
        self.step = self.zero_grad = lambda: None


def _model(setup: finetuning.Setup, device: torch.device, checkpointing: bool = False) -> Any:
    model = finetuning.new_model(setup, device)
    if checkpointing:  # newer releases of transformers have the first name
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model


def _loss_in_pieces(model: Any, tokens: Tensor | None = None, batch: tuple[int, ...] = ()) -> Tensor:
    """Compute the loss in checkpointed pieces, so that the logits of all tokens never exist at once."""
    tokens = torch.zeros(batch, dtype=torch.int64) if tokens is None else tokens
    hidden = model.model(input_ids=tokens).last_hidden_state.flatten(0, 1)

    def piece(hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model.lm_head(hidden).float(), targets)

    pairs = zip(hidden.chunk(_LOSS_PIECES), tokens.roll(-1, 1).flatten().chunk(_LOSS_PIECES), strict=True)
    return torch.stack([checkpoint(piece, *pair, use_reentrant=False) for pair in pairs]).mean()


def _step(opt: Any, loss_of_batch: Callable[[], Tensor]) -> Tensor:
    torch.autograd.backward(loss := loss_of_batch())
    opt.step()
    opt.zero_grad()
    return loss.detach()


def _time(step: Callable[[], Tensor], device: torch.device) -> float:
    return wall_time(lambda: [step() for _ in range(_STEPS_PER_RUN)], device) / _STEPS_PER_RUN


def _title(setup: finetuning.Setup, batch: tuple[int, int]) -> str:
    return f"{setup.title}, {batch[0]} x {batch[1]:,} tokens"


@contextlib.contextmanager
def _capped(device: torch.device) -> Iterator[None]:
    """Have torch's allocator, emptied first, refuse to hold more than the cap."""
    if device.type != "cuda":
        yield
        return
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(_CAP / torch.cuda.mem_get_info(device)[1], device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def _link_rates(device: torch.device) -> dict[str, float]:
    """Return the GB/s of pinned copies to the GPU, from it, and in each direction when both run at once."""
    buffers = torch.empty(2, _GIB, dtype=torch.uint8, device=device).unbind()
    hosts, streams = pinned.empty_like(buffers, device), [torch.cuda.Stream(device) for _ in buffers]
    copies = list(zip(streams, (buffers[0], hosts[1]), (hosts[0], buffers[1]), strict=True))

    def copy(chosen: list[Any]) -> None:
        for stream, target, source in chosen:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)

    cases = {"in": copies[:1], "out": copies[1:], "both": copies}
    times = {name: [wall_time(functools.partial(copy, case), device) for _ in range(5)] for name, case in cases.items()}
    return {name: _GIB / statistics.median(samples) / 1e9 for name, samples in times.items()}


def show(results: Mapping[str, Any], console: Console) -> None:
    if "skipped" in results:
        console.print(f"\nMemory plans: skipped, {results['skipped']}.")
        return
    console.print(f"\nMemory plans. On the first model, all but the ordinary steps run within {_CAP // _GIB} GiB.")
    if link := results.get("link_gb_s"):
        rates = f"{link['in']:.0f} GB/s in, {link['out']:.0f} out, and {link['both']:.0f} each way at once"
        console.print(f"The link to the host carries {rates}.")
    for row in results["rows"]:
        first, lines = next(iter(row["contenders"].values())), []
        for name, result in row["contenders"].items():
            sizes = (result.get(key) for key in ("peak_bytes", "estimated_bytes", "host_bytes"))
            times = f"{result['ms']:,.0f}", f"{result['ms'] / first['ms']:.3f}x"
            lines.append([name, *times, *(f"{size / _GIB:.1f}" if size else "" for size in sizes)])
        console.print(make_table([row["title"], "ms", "time", "peak GiB", "estimate", "pinned"], lines))
