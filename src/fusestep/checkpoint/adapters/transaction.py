"""Put a checkpoint into live objects: check everything, then change everything, or change nothing."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoint import masters, tree
from fusestep.checkpoint.adapters import objects, randomness
from fusestep.checkpoint.adapters.model import LiveModel, check_value, copy_into
from fusestep.checkpoint.adapters.optimizer import LiveOptimizer
from fusestep.checkpoint.adapters.run import Run, saved_others
from fusestep.checkpoint.adapters.torch_optimizer import TorchOptimizerLoad
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed.ranks import Ranks
from fusestep.compiler.formats import EXACT
from fusestep.errors import CheckpointMismatch, FusestepError, FusestepWarning
from fusestep.optim.checks import Problems, is_unset
from fusestep.optim.state.matching import match, saved_names
from fusestep.optim.state.restore import unpack
from fusestep.optim.state.tensor_spec import placed
from fusestep.rules.state_keys import MASTER_KEYS


class Transaction:
    """The constructor checks, and allocates what it can. ``random`` and ``gradients`` are as in ``load``."""

    def __init__(
        self, contents: Contents, run: Run, random: bool | None, gradients: bool | None, strict: bool, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        self.restored: list[str] = []
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._strict = strict
        self._model = None if run.model is None else LiveModel(run.model)
        self._contents = contents = self._model.respell(contents) if self._model else contents
        self._optimizer = None if run.optimizer is None else LiveOptimizer(run.optimizer, self._model)

        #: The tensors to be written, and their values, by name.
        self._targets: dict[str, Tensor] = dict(self._model.parameters) if self._model else {}
        self._weights: dict[str, Any] = {}
        self._outside: dict[str, Tensor] = {}
        if self._model and self._has("model", contents.model):
            self._weights, missing, self.unexpected = self._model.match(contents.model or {}, strict)
            self.missing += missing
        self._state: dict[str, Any] | None = None
        if self._optimizer and self._has("optimizer", contents.optimizer):
            self._state = self._optimizer.fit(contents)
            unpack(self._state, len(self._optimizer.groups))
            self._match_outside(self._optimizer.outside)
        self._masters = self._convert_weights()
        self._stock = None
        if self._optimizer and self._state and not self._optimizer.is_fused:
            self._stock = TorchOptimizerLoad(self._state, self._optimizer, contents.kinds.get("optimizer"))

        saved, others = saved_others(contents), run.others().items()
        self._others = {
            title: (thing, saved.get(title)) for title, thing in others if self._has(title, saved.get(title))
        }
        if "scheduler" in self._others:
            objects.check_scheduler(run.scheduler, contents.scheduler, contents.kinds.get("scheduler"))
        for thing, state in self._others.values():
            if isinstance(thing, torch.nn.Module):
                objects.check_module(thing, state)
        self._runs_code = bool(self._model and self._weights and self._model.runs_code_to_load())
        if self._optimizer and self._state and (self._others or self._runs_code or ranks.size > 1):
            # It checks itself as it loads, but these, or other ranks, come before it.
            self._optimizer.check(self._state)

        resuming = self._state is not None
        self._random = self._wanted("random", random, resuming)
        wanted = self._wanted("gradients", gradients, resuming and self._model is not None)
        self._gradients = self._place_gradients(contents.gradients or {}) if wanted else {}

    def commit(self) -> None:
        """What can fail comes first and is undone if anything does. Plain copies come last."""
        model = self._model if self._weights else None
        runs_code = self._runs_code
        with contextlib.ExitStack() as undo:
            with self._ranks.together():
                self._load_foreign(undo.callback, model if runs_code else None)
            with self._ranks.together():
                self._load_optimizer(undo.callback)
            undo.pop_all()

        if self._optimizer:
            self._optimizer.loaded()
        if model and not runs_code:
            model.copy_in(self._weights)
        for name, value in self._outside.items():
            copy_into(self._targets[name], value)
        if self._optimizer and self._state is None:  # what was left of the old weights is no part of the new
            for name in self._weights.keys() & self._targets.keys():
                for key in MASTER_KEYS:
                    self._optimizer.core.state.get(self._targets[name], {}).pop(key, None)
        for param, extras in self._masters.items():
            assert self._optimizer is not None
            self._optimizer.core.state[param].update(extras)
        for param, grad in self._gradients.items():
            param.grad = grad
        if self._random:  # again, since restoring a data loader or a model may draw numbers
            randomness.restore(self._contents.random or {})

    def _load_foreign(self, on_failure: Callable[..., Any], model: LiveModel | None) -> None:
        if self._random:
            on_failure(randomness.restore, randomness.capture())
            randomness.restore(self._contents.random or {})
        for title, (thing, state) in self._others.items():
            on_failure(_undo, title, objects.undoing(thing))
            with _foreign(title):
                objects.set_state(thing, state)
        if model:
            on_failure(_undo, "model", functools.partial(model.load, model.snapshot()))
            with _foreign("model"):
                model.load(tree.host_copy(self._weights))

    def _load_optimizer(self, on_failure: Callable[..., Any]) -> None:
        if self._optimizer is None or self._state is None:
            return
        core = self._optimizer.core
        with _foreign("optimizer"):
            if self._stock:
                on_failure(vars(core).update, state=core.state, param_groups=core.param_groups)
                self._stock.apply()
            else:
                with self._optimizer.named():
                    self._optimizer.optimizer.load_state_dict(self._state)

    def _has(self, title: str, part: Any) -> bool:
        if part is None and self._strict:
            held = ", ".join(self._contents.parts) or "nothing"
            raise CheckpointMismatch(
                f"it has no {title} (it holds {held}); leave that argument out, or pass strict=False", missing=(title,)
            )
        (self.missing if part is None else self.restored).append(title)
        return part is not None

    def _wanted(self, title: str, asked: bool | None, by_default: bool) -> bool:
        part = getattr(self._contents, title)
        return (by_default and part is not None if asked is None else asked) and self._has(title, part)

    def _match_outside(self, live: Mapping[str, Tensor]) -> None:
        problems = Problems()
        self._targets |= live
        for name, value in (self._contents.outside or {}).items():
            if name in live:
                check_value(name, value, live[name], problems)
                self._outside[name] = value
        missing = [name for name, param in live.items() if name not in self._outside and not is_unset(param)]
        if missing and self._strict:
            raise CheckpointMismatch(
                f"it has no value for {missing[0]!r}, which the optimizer has and the model lacks; pass strict=False",
                missing=tuple(missing),
            )
        self.missing += missing
        problems.raise_any()

    def _convert_weights(self) -> dict[Tensor, dict[str, Tensor]]:
        """Take each parameter that changes its dtype through its master. Returns the masters' new parts."""
        changed = {
            name: values
            for values in (self._weights, self._outside)
            for name, value in values.items()
            if name in self._targets and isinstance(value, Tensor) and value.dtype != self._targets[name].dtype
            if value.shape == self._targets[name].shape
            if value.dtype in EXACT and self._targets[name].dtype in EXACT
        }
        if not changed:
            return {}
        entries = self._saved_histories()
        groups = self._optimizer.groups if self._optimizer else []
        trained = {param: group for group in groups for param in group["params"]}
        result, narrowed = {}, []
        for name, values in changed.items():
            param, entry = self._targets[name], entries.get(name, {})
            value = values[name] = masters.full_value(values[name], entry)
            for key in MASTER_KEYS:
                entry.pop(key, None)
            if param not in trained or not (param.requires_grad or entry):
                continue
            held = param.dtype
            if (
                self._optimizer
                and self._optimizer.is_fused
                and trained[param].get("master_weights", "exact") == "exact"
            ):
                values[name], extras = masters.split(value, param.dtype)
                with torch.inference_mode(False):
                    result[param] = {k: placed(v, param, v.dtype) for k, v in extras.items()}
                held = EXACT[param.dtype].compute_dtype
            if torch.promote_types(value.dtype, held) != held:
                narrowed.append(name)
        if narrowed and self._state is not None:
            warnings.warn(
                f"{len(narrowed)} weights (first {narrowed[0]!r}) were saved in another dtype and lose precision here",
                FusestepWarning,
                stacklevel=2,
            )
        return {param: extras for param, extras in result.items() if extras}

    def _saved_histories(self) -> dict[str, dict[str, Any]]:
        """By the weight's name. Where an optimizer is being loaded, these are the very dicts that it will get."""
        if self._optimizer and self._state:
            state = self._state["state"] = {key: dict(entry) for key, entry in self._state["state"].items()}
            owners = match(self._optimizer.groups, self._state["param_groups"])
            return {owner.name: state[key] for key, listed in owners.items() if key in state for owner in listed}
        saved = self._contents.optimizer or {"state": {}, "param_groups": []}
        pairs = [pair for g in saved["param_groups"] for pair in zip(saved_names(g), g["params"], strict=False)]
        return {name: dict(saved["state"].get(key, {})) for name, key in pairs}

    def _place_gradients(self, saved: Mapping[str, Tensor]) -> dict[Tensor, Tensor | None]:
        problems = Problems()
        gradients: dict[Tensor, Tensor | None] = {p: None for p in self._targets.values() if not is_unset(p)}
        for name, value in saved.items():
            live = self._model.name_of(self._model.entries.get(name)) if self._model else None
            if (param := self._targets.get(live or name)) is None:
                if self._strict:
                    problems.add(CheckpointMismatch, name, f"it has a gradient for {name!r}, which is not here")
                continue
            check_value(name, value, param, problems, "the gradient of ")
            if name not in problems:
                dtype = (param.grad_dtype or value.dtype) if param.is_leaf else param.dtype
                with torch.inference_mode(False):
                    gradients[param] = placed(value, param, dtype)
        problems.raise_any()
        return gradients


def _undo(title: str, undo: Callable[[], None]) -> None:
    """The error that led here is the one to raise."""
    try:
        undo()
    except Exception as error:
        warnings.warn(
            f"{title} refuses its own state too ({error!r}), and may have changed", FusestepWarning, stacklevel=2
        )


@contextlib.contextmanager
def _foreign(title: str) -> Iterator[None]:
    """Other people's loaders raise what they like."""
    try:
        yield
    except (FusestepError, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CheckpointMismatch(f"{title} refuses what was saved: {type(error).__name__}: {error}") from error
