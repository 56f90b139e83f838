"""Time the optimizers other than AdamW and Muon beside their references and any other installed peers."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from fusestep.cli.bench import contenders, peers, report
from fusestep.cli.bench.contenders import MAX_NORM, Contender, Stepper
from fusestep.cli.bench.run import measure
from fusestep.cli.bench.settings import Settings
from fusestep.cli.bench.workloads import WORKLOADS, Workload, resnet50

_FLOAT32 = (torch.float32,)
_FOREACH = "fusestep.cli.bench.foreach"
_LLAMA, _LORA = WORKLOADS["llama"], Workload("LoRA", WORKLOADS["lora"].shapes, (), dtypes=_FLOAT32)
MODELS: dict[str, tuple[Workload, ...]] = {
    "cuda": (_LLAMA, WORKLOADS["gpt2"], _LORA, Workload("ResNet-50", resnet50(), (), dtypes=_FLOAT32)),
    "cpu": (Workload("GPT-2 124M", WORKLOADS["gpt2"].shapes, (), dtypes=_FLOAT32),),
}
#: The peers take up to a second for a step, so they are not timed more often than this.
_MAX_STEPS = 15
#: Wider than AdamW's, since torch's long float32 sums are off by up to 1e-3, and a sign near zero may flip.
_TOLERANCE = 1e-2


@dataclass(frozen=True)
class RuleStudy:
    """One optimizer on the shapes of several models. An instance is a study of ``suite.py``."""

    title: str
    #: The dotted paths of fusestep's class and of its reference, and the options of both.
    ours: str
    reference: str
    options: Mapping[str, Any]
    #: How often a clipped step must read the gradient, how often it reads or writes the weight, and the same for all
    #: state that has the weight's shape.
    accesses: tuple[int, int, int]
    #: How many such state tensors it keeps.
    state_count: int
    #: Options of the reference alone: for any device, and those that make it fastest on one type.
    reference_options: Mapping[str, Any] = field(default_factory=dict)
    device_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: Other libraries' versions, for a GPU. Their mathematics differ a little, so they are timed but not checked.
    others: Sequence[str] = ()
    #: Whether the rule has no reduction. Shapes then do not matter, so on a GPU it runs on only two of the models.
    is_elementwise: bool = False

    def bytes_per_element(self, dtype: torch.dtype) -> int:
        """Return the least memory traffic of a step. A 16-bit weight and its master take 4 bytes together."""
        gradient, weight, state = self.accesses
        return gradient * dtype.itemsize + 4 * (weight + state)

    def options_of_reference(self, device: torch.device) -> dict[str, Any]:
        options = {**self.options, **self.reference_options, **self.device_options.get(device.type, {})}
        return {"caution" if key == "cautious" else key: value for key, value in options.items()}  # timm's name

    def run(self, settings: Settings) -> dict[str, Any]:
        if not peers.is_installed(self.reference):
            return {"skipped": f"needs {self.reference.partition('.')[0]}", "rows": []}
        steps = min(settings.steps, _MAX_STEPS)
        models = MODELS[settings.device.type]
        if self.is_elementwise and settings.device.type == "cuda":
            models = _LLAMA, _LORA
        return {"steps": steps, "rows": [self._row(m, dtype, steps, settings) for m in models for dtype in m.dtypes]}

    def show(self, results: Mapping[str, Any], console: Console) -> None:
        if "skipped" in results:
            return console.print(f"\n{self.title}: skipped, {results['skipped']}.")
        console.print(f"\n{self.title}, with clipping. Speed-ups are over the fastest peer.")
        report.show(results, console, over_fastest_peer=True)

    def _row(self, model: Workload, dtype: torch.dtype, steps: int, settings: Settings) -> dict[str, Any]:
        device, entrants = settings.device, self._contenders(dtype, settings.device)
        row = report.new_row(model, dtype)
        settings.log.print(f"{model.title}, {row['dtype']} ...")
        needed = model.size * (8 + len(entrants) * (4 + (2 + dtype.itemsize / 2) * self.state_count) + 4)
        moved = model.size * self.bytes_per_element(dtype)
        return row | measure(model, dtype, device, entrants, steps, needed=needed, moved=moved)

    def _contenders(self, dtype: torch.dtype, device: torch.device) -> list[Contender]:
        """Return the reference, whose result is the one to match, then fusestep, then the peers that are only timed."""
        options = self.options_of_reference(device)
        name = "foreach" if self.reference.startswith(_FOREACH) else self.reference.partition(".")[0]
        reference = functools.partial(_peer, self.reference, options)
        result = [Contender(name, reference), Contender("fusestep", self._fusestep, _TOLERANCE)]
        if dtype != torch.float32:  # 16-bit weights lose most of an update, so only masters give a result to match
            result[0] = Contender(f"{name}, masters", functools.partial(contenders.with_masters, reference))
            result.append(Contender(name, reference, math.inf))
        others = (path for path in self.others if device.type == "cuda" and peers.is_installed(path))
        return result + [
            Contender(p.partition(".")[0], functools.partial(_peer, p, self.options), math.inf) for p in others
        ]

    def _fusestep(self, params: Sequence[Tensor], clip: bool) -> Stepper:
        opt = _in_train_mode(peers.load(self.ours)(params, max_grad_norm=MAX_NORM if clip else None, **self.options))
        return contenders.fusestep_stepper(opt, params)


def _peer(path: str, options: Mapping[str, Any], params: Sequence[Tensor], clip: bool) -> Stepper:
    return contenders.torch_stepper(_in_train_mode(peers.load(path)(params, **options)), params, clip)


def _in_train_mode(opt: Any) -> Any:
    if hasattr(opt, "train"):  # it is schedule-free
        opt.train()
    return opt


def _elementwise(title: str, ours: str, reference: str, options: Any, state_count: int, **more: Any) -> RuleStudy:
    accesses = 2, 2, 2 * state_count
    return RuleStudy(title, f"fusestep.{ours}", reference, options, accesses, state_count, is_elementwise=True, **more)


def _like_torch(name: str, options: Any, state_count: int = 2) -> RuleStudy:
    return _elementwise(name, name, f"torch.optim.{name}", options, state_count)


_DECAY = {"lr": 1e-3, "weight_decay": 0.1}
#: LARS and Prodigy get larger steps than by default, or at the benchmark's rates float32 would hardly show them.
STUDIES = {
    "adafactor": RuleStudy(
        "Adafactor",
        "fusestep.Adafactor",
        "torch.optim.Adafactor",
        _DECAY,
        (4, 3, 0),
        0,
        device_options={"cuda": {"foreach": True}},
    ),
    "transformers-adafactor": RuleStudy(
        "transformers' Adafactor, as its Trainer builds it",
        "fusestep.integrations.transformers.Adafactor",
        "transformers.Adafactor",
        {**_DECAY, "scale_parameter": False, "relative_step": False},
        (4, 2, 0),
        0,
    ),
    "came": RuleStudy("CAME", "fusestep.CAME", "came_pytorch.CAME", _DECAY, (5, 2, 3), 1),
    "lamb": RuleStudy(
        "LAMB",
        "fusestep.LAMB",
        "timm.optim.lamb.Lamb",
        _DECAY,
        (3, 3, 6),
        2,
        {"max_grad_norm": None},
        others=["bitsandbytes.optim.LAMB"],
    ),
    "lars": RuleStudy(
        "LARS", "fusestep.LARS", "timm.optim.lars.Lars", {**_DECAY, "momentum": 0.9, "trust_coeff": 1.0}, (3, 3, 2), 1
    ),
    "stable-adamw": RuleStudy(
        "StableAdamW",
        "fusestep.StableAdamW",
        "optimi.StableAdamW",
        _DECAY,
        (3, 2, 5),
        2,
        device_options={"cpu": {"triton": False}},
    ),
    "prodigy": RuleStudy("Prodigy", "fusestep.Prodigy", "prodigyopt.Prodigy", {"d0": 0.1}, (3, 3, 8), 4),
    "cautious-adamw": RuleStudy(
        "Cautious AdamW", "fusestep.AdamW", "timm.optim.adamw.AdamWLegacy", {**_DECAY, "cautious": True}, (3, 2, 5), 2
    ),
    "cautious-lion": RuleStudy(
        "Cautious Lion", "fusestep.Lion", "timm.optim.lion.Lion", {**_DECAY, "cautious": True}, (3, 2, 3), 1
    ),
    **{name.lower(): _like_torch(name, _DECAY) for name in ("NAdam", "RAdam", "Adamax", "Adadelta")},
    "asgd": _like_torch("ASGD", {**_DECAY, "t0": 0.0}, 1),
    "rprop": _like_torch("Rprop", {"lr": 1e-3}),
    "ademamix": _elementwise(
        "AdEMAMix", "AdEMAMix", f"{_FOREACH}.ForeachAdEMAMix", _DECAY, 3, others=["bitsandbytes.optim.AdEMAMix"]
    ),
    "schedule-free": _elementwise(
        "Schedule-free AdamW", "ScheduleFreeAdamW", "schedulefree.AdamWScheduleFree", _DECAY, 2
    ),
    "average": _elementwise(
        "AdamW with a weight average", "AdamW", f"{_FOREACH}.AveragedAdamW", {**_DECAY, "ema_decay": 0.999}, 3
    ),
}
