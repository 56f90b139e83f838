"""Load ``Contents`` into live objects, all or nothing: check everything first, and undo a load that fails."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._signals import deferred_signals
from fusestep.checkpoint import masters, tree
from fusestep.checkpoint.adapters import objects, randomness, sparse_gradients, trained
from fusestep.checkpoint.adapters.model import LiveModel, check_value, copy_into
from fusestep.checkpoint.adapters.optimizer import LiveOptimizer
from fusestep.checkpoint.adapters.optimizer_load import OptimizerLoad
from fusestep.checkpoint.adapters.run import Run, labeled_states
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed.ranks import Ranks
from fusestep.compiler.formats import EXACT
from fusestep.errors import CheckpointMismatch, FusestepError, FusestepWarning
from fusestep.optim.backward.gradients import is_kept_on_host, set_gradient
from fusestep.optim.checks import Problems, is_lazy_or_meta
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.state.matching import match, saved_names
from fusestep.optim.state.restore import unpack
from fusestep.optim.state.tensor_spec import host_template, placed
from fusestep.rules.state_keys import MASTER_KEYS


class Transaction:
    """One load. The constructor checks it and allocates what it can, and ``commit`` changes the live objects.

    ``random``, ``gradients`` and ``strict`` are the arguments of ``load``. ``restored``, ``missing`` and ``unexpected``
    go to its ``CheckpointInfo``.
    """

    def __init__(
        self, contents: Contents, run: Run, random: bool | None, gradients: bool | None, strict: bool, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        self.restored: list[str] = []
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._strict = strict
        self._model = None if run.model is None else LiveModel(run.model)
        self._contents = contents = self._model.with_live_names(contents) if self._model else contents
        self._optimizer = None if run.optimizer is None else LiveOptimizer(run.optimizer, self._model)

        #: The live parameters by name. ``_weights`` and ``_outside`` hold the values to load, under the same names.
        self._params: dict[str, Tensor] = dict(self._model.parameters) if self._model else {}
        self._weights: dict[str, Any] = {}
        self._outside: dict[str, Tensor] = {}
        if self._model and self._expect_part("model", contents.model):
            self._weights, missing, self.unexpected = self._model.match(contents.model or {}, strict)
            self.missing += missing
        self._state: dict[str, Any] | None = None
        if self._optimizer and self._expect_part("optimizer", contents.optimizer):
            self._state = self._optimizer.fit(contents)
            unpack(self._state, len(self._optimizer.groups))
            self._match_outside(self._optimizer.outside)
        self._masters = self._convert_weights()
        self._optimizer_load = None
        if self._optimizer and self._state:
            self._optimizer_load = OptimizerLoad(self._state, self._optimizer, contents.kinds.get("optimizer"))

        saved, live_objects = labeled_states(contents), run.labeled_objects().items()
        self._objects = {
            label: (obj, saved.get(label)) for label, obj in live_objects if self._expect_part(label, saved.get(label))
        }
        if "scheduler" in self._objects:
            objects.check_scheduler(run.scheduler, contents.scheduler, contents.kinds.get("scheduler"))
        for obj, state in self._objects.values():
            if isinstance(obj, torch.nn.Module):
                objects.check_module(obj, state)
        self._runs_code = bool(self._model and self._weights and self._model.runs_code_to_load())
        if self._optimizer and self._state and (self._objects or self._runs_code or ranks.size > 1):
            # The optimizer checks its state as it loads, but by then other objects or ranks would have changed.
            self._optimizer.check(self._state)

        resuming = self._state is not None
        self._random = self._should_restore("random", random, resuming)
        wanted = self._should_restore("gradients", gradients, resuming and self._model is not None)
        self._gradients = self._place_gradients(contents.gradients or {}) if wanted else {}

    def commit(self) -> None:
        """Change the live objects. Ctrl-C and other signals wait until that is done, or undone."""
        with deferred_signals():
            self._change()

    def _change(self) -> None:
        """Run the loaders that can fail, and undo them if one fails on any rank. Plain copies come last."""
        model = self._model if self._weights else None
        runs_code = self._runs_code
        with contextlib.ExitStack() as undo:
            with self._ranks.fail_together():
                self._run_loaders(undo.callback, model if runs_code else None)
            with self._ranks.fail_together(), _as_mismatch("optimizer"):
                if self._optimizer_load:
                    self._optimizer_load.apply(undo.callback)
            undo.pop_all()

        if self._optimizer:
            self._optimizer.after_load()
        if model and not runs_code:
            model.copy_in(self._weights)
        if self._contents.omitted is not None:
            trained.remember(self._params[name] for name in self._weights.keys() & self._params.keys())
        for name, value in self._outside.items():
            copy_into(self._params[name], value)
        if self._optimizer and self._state is None:  # the old weights' masters do not belong to the new weights
            for name in self._weights.keys() & self._params.keys():
                for key in MASTER_KEYS:
                    self._optimizer.core.state.get(self._params[name], {}).pop(key, None)
        for param, extras in self._masters.items():
            assert self._optimizer is not None
            self._optimizer.core.state[param].update(extras)
        for param, grad in self._gradients.items():
            set_gradient(param, grad)
        if self._random:  # again, since restoring a data loader or a model may draw numbers
            randomness.restore(self._contents.random or {})

    def _run_loaders(self, on_failure: Callable[..., Any], model: LiveModel | None) -> None:
        """Load the random state, the objects and ``model`` if given, and register each undo with ``on_failure``."""
        if self._random:
            on_failure(randomness.restore, randomness.capture())
            randomness.restore(self._contents.random or {})
        for label, (obj, state) in self._objects.items():
            on_failure(_undo, label, objects.make_undo(obj))
            with _as_mismatch(label):
                objects.set_state(obj, state)
        if model:
            on_failure(_undo, "model", functools.partial(model.load, model.snapshot()))
            with _as_mismatch("model"):
                model.load(tree.host_copy(self._weights))

    def _expect_part(self, label: str, part: Any) -> bool:
        """Return whether the checkpoint has ``part``, and list it as restored or missing. If strict, require it."""
        if part is None and self._strict:
            held = ", ".join(self._contents.parts) or "nothing"
            raise CheckpointMismatch(
                f"it has no {label} (it holds {held}); leave that argument out, or pass strict=False", missing=(label,)
            )
        (self.missing if part is None else self.restored).append(label)
        return part is not None

    def _should_restore(self, label: str, asked: bool | None, by_default: bool) -> bool:
        """Return whether to restore the random state or the gradients. ``asked`` is the user's argument."""
        part = getattr(self._contents, label)
        return (by_default and part is not None if asked is None else asked) and self._expect_part(label, part)

    def _match_outside(self, live: Mapping[str, Tensor]) -> None:
        """Check and keep the saved values of the parameters that the optimizer has and the model lacks."""
        problems = Problems()
        self._params |= live
        for name, value in (self._contents.outside or {}).items():
            if name in live:
                check_value(name, value, live[name], problems)
                self._outside[name] = value
        missing = [name for name, param in live.items() if name not in self._outside and not is_lazy_or_meta(param)]
        if missing and self._strict:
            raise CheckpointMismatch(
                f"it has no value for {missing[0]!r}, which the optimizer has and the model lacks; pass strict=False",
                missing=tuple(missing),
            )
        self.missing += missing
        problems.raise_any()

    def _convert_weights(self) -> dict[Tensor, dict[str, Tensor]]:
        """Convert each weight that was saved in another dtype by way of its master, to keep its precision.

        The values to load are replaced, and their old masters dropped. Return each parameter's new master state.
        """
        changed = {
            name: values
            for values in (self._weights, self._outside)
            for name, value in values.items()
            if name in self._params and isinstance(value, Tensor) and value.dtype != self._params[name].dtype
            if value.shape == self._params[name].shape
            if value.dtype in EXACT and self._params[name].dtype in EXACT
        }
        if not changed:
            return {}
        entries = self._saved_states()
        groups = self._optimizer.groups if self._optimizer else []
        group_of = {param: group for group in groups for param in group["params"]}
        result, rounded = {}, []
        for name, values in changed.items():
            param, entry = self._params[name], entries.get(name, {})
            value = values[name] = masters.full_value(values[name], entry)
            for key in MASTER_KEYS:
                entry.pop(key, None)
            if param not in group_of or not (param.requires_grad or entry):
                continue
            kept_dtype = param.dtype
            core = self._optimizer and self._optimizer.core
            if isinstance(core, FusedOptimizer) and group_of[param].get("master_weights", "exact") == "exact":
                values[name], extras = masters.split(value, param.dtype)
                with torch.inference_mode(False):
                    place = host_template(param) if core._memory.offloads(param) else param
                    result[param] = {k: placed(v, place, v.dtype) for k, v in extras.items()}
                kept_dtype = EXACT[param.dtype].compute_dtype
            if torch.promote_types(value.dtype, kept_dtype) != kept_dtype:
                rounded.append(name)
        if rounded and self._state is not None:
            warnings.warn(
                f"{len(rounded)} weights (first {rounded[0]!r}) were saved in another dtype and lose precision here",
                FusestepWarning,
                stacklevel=2,
            )
        return {param: extras for param, extras in result.items() if extras}

    def _saved_states(self) -> dict[str, dict[str, Any]]:
        """Return the saved state of each weight, by name.

        If an optimizer is being loaded, these are the very dicts that it will get, so it sees any change to them.
        """
        if self._optimizer and self._state:
            state = self._state["state"] = {key: dict(entry) for key, entry in self._state["state"].items()}
            owners = match(self._optimizer.groups, self._state["param_groups"])
            return {
                owner.name: state[key] for key, key_owners in owners.items() if key in state for owner in key_owners
            }
        saved = self._contents.optimizer or {"state": {}, "param_groups": []}
        pairs = [pair for g in saved["param_groups"] for pair in zip(saved_names(g), g["params"], strict=False)]
        return {name: dict(saved["state"].get(key, {})) for name, key in pairs}

    def _place_gradients(self, saved: Mapping[str, Any]) -> dict[Tensor, Tensor | None]:
        """Check the saved gradients, and return each parameter's new ``.grad``: a copy on its device, or ``None``."""
        problems = Problems()
        gradients: dict[Tensor, Tensor | None] = {p: None for p in self._params.values() if not is_lazy_or_meta(p)}
        for name, value in saved.items():
            live = self._model.name_of(self._model.entries.get(name)) if self._model else None
            if (param := self._params.get(live or name)) is None:
                if self._strict:
                    problems.add(CheckpointMismatch, name, f"it has a gradient for {name!r}, which is not here")
                continue
            if isinstance(value, dict):
                with torch.inference_mode(False):
                    gradients[param] = sparse_gradients.restored(name, value, param, problems)
                continue
            check_value(name, value, param, problems, "the gradient of ")
            if name not in problems:
                dtype = (getattr(param, "grad_dtype", param.dtype) or value.dtype) if param.is_leaf else param.dtype
                with torch.inference_mode(False):
                    gradients[param] = placed(value, host_template(param) if is_kept_on_host(param) else param, dtype)
        problems.raise_any()
        return gradients


def _undo(label: str, undo: Callable[[], None]) -> None:
    """Call ``undo``. If it fails too, only warn, so that the original error is the one raised."""
    try:
        undo()
    except Exception as error:
        warnings.warn(
            f"{label} refuses its own state too ({error!r}), and may have changed", FusestepWarning, stacklevel=2
        )


@contextlib.contextmanager
def _as_mismatch(label: str) -> Iterator[None]:
    """Turn whatever a third party's loader raises into a ``CheckpointMismatch``, unless memory ran out."""
    try:
        yield
    except (FusestepError, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CheckpointMismatch(f"{label} refuses what was saved: {type(error).__name__}: {error}") from error
