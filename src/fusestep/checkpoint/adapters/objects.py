"""Get, check and set the state of schedulers, scalers, generators and the user's ``objects``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from fusestep.checkpoint import tree
from fusestep.checkpoint.adapters.model import LiveModel
from fusestep.checkpoint.adapters.optimizer import LiveOptimizer
from fusestep.checkpoint.adapters.optimizer_load import OptimizerLoad
from fusestep.checkpoint.contents import Contents, is_optimizer_state
from fusestep.errors import CheckpointMismatch
from fusestep.optim.state.export import without_templates
from fusestep.optim.state.saved_groups import copy_like


def has_state(obj: Any) -> bool:
    methods = [getattr(obj, name, None) for name in ("state_dict", "load_state_dict")]
    return isinstance(obj, torch.Generator | np.random.Generator) or all(map(callable, methods))


def class_name(obj: Any) -> str:
    """Return the name of the object's class. For a scheduler that accelerate has wrapped, name the inner class."""
    inner = getattr(obj, "scheduler", None)
    return type(inner if isinstance(inner, LRScheduler) else obj).__name__


def state_of(obj: Any, warn: bool = True) -> Any:
    """Return the state of a generator, or of any object with ``state_dict``, as it should be saved.

    With ``warn``, warn if it is an optimizer that holds more than can be saved.
    """
    with without_templates():
        return state_with_templates(obj, warn)


def state_with_templates(obj: Any, warn: bool = False) -> Any:
    """Like ``state_of``, but a fusestep optimizer may list templates: placeholders for state that it lacks so far."""
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if isinstance(obj, np.random.Generator):
        return obj.bit_generator.state
    if isinstance(obj, torch.optim.Optimizer):
        return LiveOptimizer(obj, None).object_state(warn)
    return obj.state_dict()


def set_state(obj: Any, state: Any) -> None:
    """Load ``state`` into ``obj``. The object gets a copy, so that it keeps no view of the mapped file."""
    if isinstance(obj, torch.Generator):
        obj.set_state(state.clone())
    elif isinstance(obj, np.random.Generator):
        obj.bit_generator.state = tree.host_copy(state)
    elif isinstance(obj, torch.optim.Optimizer) and is_optimizer_state(state):
        live = LiveOptimizer(obj, None)
        with contextlib.ExitStack() as undo:
            OptimizerLoad(live.fit(Contents(optimizer=state)), live, None).apply(undo.callback)
            undo.pop_all()
        live.after_load()
    elif isinstance(obj, torch.nn.Module):
        model = LiveModel(obj)
        model.load(tree.host_copy(_values_for(model, state, strict=False)))
    else:
        obj.load_state_dict(copy_like(state, state_of(obj, warn=False)))


def make_undo(obj: Any) -> Callable[[], None]:
    """Return a function that restores the object's current state, and deletes any attributes added since."""
    state, attributes = tree.host_copy(state_of(obj, warn=False)), set(getattr(obj, "__dict__", ()))

    def undo() -> None:
        for name in set(getattr(obj, "__dict__", ())) - attributes:
            del obj.__dict__[name]
        set_state(obj, state)

    return undo


def check_module(module: torch.nn.Module, saved: Any) -> None:
    """Raise unless ``saved`` fits a module that was passed in ``objects``."""
    if not isinstance(saved, Mapping) or not all(isinstance(name, str) for name in saved):
        raise CheckpointMismatch(f"it has a {type(saved).__name__} where a module's state should be")
    _values_for(LiveModel(module), saved, strict=True)


def _values_for(model: LiveModel, saved: Mapping[str, Any], strict: bool) -> dict[str, Any]:
    """Return the saved values under the model's own names, checked against its tensors."""
    renamed = model.with_live_names(Contents(model=dict(saved))).model or {}
    return model.match(renamed, strict)[0]


def check_scheduler(scheduler: Any, saved: Any, saved_by: str | None) -> None:
    """Raise unless ``saved`` fits the scheduler, since torch's schedulers accept any dict at all.

    ``saved_by`` is the name of the class that saved it. If the file does not say, the keys are compared instead.
    """
    if saved_by not in (None, class_name(scheduler)):
        raise CheckpointMismatch(f"its scheduler is a {saved_by!r}, but this one is a {class_name(scheduler)!r}")
    if difference := _scheduler_difference(state_of(scheduler), saved, by_keys=saved_by is None):
        raise CheckpointMismatch(f"its scheduler is not built like this {class_name(scheduler)}: {difference}")


def _scheduler_difference(live: Any, saved: Any, by_keys: bool) -> str | None:
    """Describe the first structural difference between two scheduler states, or return ``None``."""
    if not isinstance(live, Mapping):
        return None
    if not isinstance(saved, Mapping):
        return f"it is a {type(saved).__name__}"
    if by_keys and (missing := [key for key in live if key not in saved and not str(key).startswith("_")]):
        return f"it has no {missing[0]!r}"
    for key in ("base_lrs", "_schedulers"):
        if key in live and not (isinstance(saved.get(key), list | tuple) and len(saved[key]) == len(live[key])):
            return f"it does not have {len(live[key])} {key.lstrip('_')}"
    pairs = zip(live.get("_schedulers", ()), saved["_schedulers"] if "_schedulers" in live else (), strict=True)
    return next(filter(None, (_scheduler_difference(*pair, by_keys=True) for pair in pairs)), None)
