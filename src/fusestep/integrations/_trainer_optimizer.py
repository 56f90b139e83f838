"""Work out which of our optimizers a transformers ``Trainer`` should get, and with which options."""

from __future__ import annotations

import ast
import copy
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import fusestep
from fusestep.errors import FusestepWarning
from fusestep.integrations._adafactor import Adafactor
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.keywords import constructor_options
from fusestep.validation import choices, invalid

Options = dict[str, Any]
Choice = tuple[type[FusedOptimizer], Options]

_CLASSES = {
    name: cls
    for name in fusestep.__all__
    if isinstance(cls := getattr(fusestep, name), type)
    and issubclass(cls, FusedOptimizer)
    and cls is not FusedOptimizer
}
#: Our class for each of torch's and transformers'.
_TWINS: dict[Any, type[FusedOptimizer]] = {
    getattr(torch.optim, name): cls for name, cls in _CLASSES.items() if hasattr(torch.optim, name)
}
_TWINS[transformers.optimization.Adafactor] = Adafactor
_TRANSFORMERS_NAMES = {
    fusestep.AdamW: "adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_anyprecision adamw_8bit "
    "adamw_bnb_8bit adamw_torch_8bit adamw_torch_4bit paged_adamw_32bit paged_adamw_8bit",
    fusestep.AdEMAMix: "ademamix_8bit paged_ademamix_32bit paged_ademamix_8bit",
    fusestep.Lion: "lion_32bit lion_8bit paged_lion_32bit paged_lion_8bit",
    fusestep.RMSprop: "rmsprop_bnb rmsprop_bnb_32bit rmsprop_bnb_8bit",
    fusestep.ScheduleFreeAdamW: "schedule_free_adamw",
    fusestep.StableAdamW: "stable_adamw",
    Adafactor: "adafactor",
}
#: The class for each value of ``TrainingArguments.optim``, and for each of our own names in lower case.
NAMES = {name.lower(): cls for name, cls in _CLASSES.items()}
NAMES |= {name: cls for cls, names in _TRANSFORMERS_NAMES.items() for name in names.split()}
_ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None, "inf": float("inf")}


@dataclass(frozen=True)
class Request:
    """The optimizer and the options that the user has named, if any."""

    optimizer: type[FusedOptimizer] | str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it came as ``optimizer_cls_and_kwargs``. The class's own defaults then beat those of the arguments.
    keeps_defaults: bool = False

    def updated(self, optimizer: type[FusedOptimizer] | str | None, options: Mapping[str, Any]) -> Request:
        """Return the request after another call of ``fuse``. The options add up, unless it names another optimizer."""
        if optimizer and self.optimizer and optimizer != self.optimizer:
            return Request(optimizer, options)
        return Request(optimizer or self.optimizer, {**self.options, **options})

    def for_trainer(self, trainer: Any) -> Request:
        """Add the trainer's ``optimizer_cls_and_kwargs``, if they name one of our classes."""
        cls, options = trainer.optimizer_cls_and_kwargs or (None, self.options)
        if self.optimizer or not is_our_class(cls):
            return self
        return Request(cls, {**options, **self.options}, keeps_defaults=True)

    def applied_to(self, args: Any) -> Any:
        """Return a copy of the arguments with any rate or decay that is named, since the groups get theirs there."""
        named, args = _parse(args.optim_args) | {**self.options}, copy.copy(args)
        args.learning_rate = named.get("lr", args.learning_rate)
        args.weight_decay = named.get("weight_decay", args.weight_decay)
        return args

    def choose(self, args: Any, given: type | None = None, settings: Mapping[str, Any] | None = None) -> Choice:
        """Return our class and its options.

        Args:
            args: The ``TrainingArguments``.
            given: The class that the trainer was given or builds by itself. If there is none, ``args.optim`` chooses.
            settings: The options of that class, or else those that the trainer would give to torch's AdamW.
        """
        cls, name = self._class_and_name(args, given)
        takes, settings = constructor_options(cls, self.options.get("rule")), settings or {}
        adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        if given in (None, torch.optim.AdamW):
            adam |= {key: value for key, value in settings.items() if key in adam}
        is_twin = _TWINS.get(given) is cls
        options = {} if is_twin else self._translated(adam, cls, takes, args)
        if is_twin or (given is None and cls is fusestep.AdamW):
            options |= {key: value for key, value in settings.items() if key in takes}
        if re.search("[48]bit", name):
            options["state_dtype"] = torch.int8
        options = _with_optim_args(options, None if is_twin else args.optim_args, takes) | {**self.options}

        if issubclass(cls, fusestep.Muon) and not (is_twin or self.keeps_defaults):
            options["adamw"] = {key: adam[key] for key in _ADAM_DEFAULTS} | {**(options.get("adamw") or {})}
        if options.get("relative_step", takes.get("relative_step")) and "lr" not in self.options:
            options.pop("lr", None)  # Adafactor then sets the rate itself
        if options.get("max_grad_norm", 1) in (0, None):  # as in ``TrainingArguments``, the norm is still logged
            options["max_grad_norm"] = None if self.keeps_defaults else float("inf")
        if issubclass(cls, fusestep.Prodigy) and "lr" not in self.options and options.get("lr", 1) < 0.01:
            message = f"Prodigy multiplies the rate that it finds by learning_rate={options['lr']:g}; pass lr=1.0"
            warnings.warn(message, FusestepWarning, stacklevel=2)
        return cls, options

    def _class_and_name(self, args: Any, given: type | None) -> tuple[type[FusedOptimizer], str]:
        if isinstance(self.optimizer, type):
            return self.optimizer, ""
        if self.optimizer is None and given is not None:
            if given not in _TWINS:
                remedy = 'name the one to use in its place, as in fuse(trainer, "adamw_8bit")'
                raise invalid("optimizer", given, f"the trainer's own optimizer is none that fusestep has; {remedy}")
            return _TWINS[given], ""
        option, value = ("optimizer", self.optimizer) if self.optimizer else ("optim", args.optim)
        name = str(getattr(value, "value", value)).strip().lower()
        if name not in NAMES:
            raise invalid(option, name, "fusestep has no such rule; " + choices(name, sorted(NAMES), "names"))
        if "4bit" in name:
            warnings.warn(f"{name} gets 8-bit state here, which is twice as large", FusestepWarning, stacklevel=2)
        return NAMES[name], name

    def _translated(self, adam: Options, cls: type, takes: Mapping[str, Any], args: Any) -> Options:
        """Return those of the trainer's rate, betas and eps that mean to ``cls`` what they mean to AdamW."""
        keeps_rate = "lr" not in takes or (self.keeps_defaults and issubclass(cls, fusestep.Prodigy))
        options = {} if keeps_rate else {"lr": adam["lr"]}
        if isinstance(takes.get("betas"), tuple) and not issubclass(cls, fusestep.Adan):
            wanted = {key for key, default in _ADAM_DEFAULTS.items() if not self.keeps_defaults or adam[key] != default}
            if "betas" in wanted:
                options["betas"] = (*adam["betas"], *takes["betas"][2:])
            if "eps" in wanted and isinstance(takes.get("eps"), float):
                options["eps"] = adam["eps"]
        if not self.keeps_defaults:  # as transformers builds these two
            if issubclass(cls, Adafactor):
                options |= {"scale_parameter": False, "relative_step": False}
            if issubclass(cls, fusestep.ScheduleFreeAdamW):
                options["warmup_steps"] = args.warmup_steps
        return options


def is_our_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, FusedOptimizer)


def _parse(text: str | None) -> Options:
    """Return the options in ``optim_args``, such as ``"momentum=0.9, nesterov=true"``."""
    options: Options = {}
    for item in filter(str.strip, re.split(r",(?![^(\[]*[)\]])", text or "")):  # at each comma outside brackets
        key, has_value, word = map(str.strip, item.partition("="))
        if not has_value:
            raise invalid("optim_args", text, f"{key!r} has no value; write key=value, with commas in between")
        try:
            options[key] = _WORDS[word.lower()] if word.lower() in _WORDS else ast.literal_eval(word)
        except (ValueError, SyntaxError):
            options[key] = word
    return options


def _with_optim_args(options: Options, text: str | None, takes: Mapping[str, Any]) -> Options:
    """Add ``optim_args`` to the options. As in transformers, ``beta1`` and so on stand for the items of ``betas``."""
    named, betas = _parse(text), options.get("betas", takes.get("betas"))
    if betas and (changed := tuple(named.pop(f"beta{i}", beta) for i, beta in enumerate(betas, 1))) != tuple(betas):
        named["betas"] = changed
    for key in sorted(named.keys() - takes.keys()):
        remedy = choices(key, takes, "options")
        message = f"optim_args has an option that this optimizer lacks, so {key} is ignored: {remedy}"
        warnings.warn(message, FusestepWarning, stacklevel=2)
    return options | {key: value for key, value in named.items() if key in takes}
