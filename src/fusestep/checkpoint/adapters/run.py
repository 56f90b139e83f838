"""``Run``: the live objects that a checkpoint is saved from or loaded into."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fusestep._compat.distributed import holds_unreduced_gradients, is_fully_sharded
from fusestep.checkpoint import tree
from fusestep.checkpoint.adapters import objects, randomness, trained
from fusestep.checkpoint.adapters.model import LiveModel
from fusestep.checkpoint.adapters.optimizer import LiveOptimizer
from fusestep.checkpoint.adapters.sparse_gradients import stored_form
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed.ranks import Ranks, is_distributed
from fusestep.errors import FusestepWarning, InvalidOption, UnsupportedContent
from fusestep.optim.backward.gradients import gradient_of
from fusestep.optim.checks import is_lazy_or_meta
from fusestep.optim.distributed.collective import check_process_group
from fusestep.sharding import shards
from fusestep.validation import invalid, real_number

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Run:
    """The objects that were passed to ``save``, ``load`` or a manager. The constructor checks their types."""

    model: nn.Module | None = None
    optimizer: Optimizer | None = None
    scheduler: Any = None
    scaler: Any = None
    objects: Mapping[str, Any] = field(default_factory=dict)
    process_group: ProcessGroup | None = None
    #: Whether ``to_contents`` leaves out the model's frozen weights.
    trainable_only: bool = False

    def __post_init__(self) -> None:
        _require("model", self.model, isinstance(self.model, nn.Module | None), "an nn.Module")
        _require("optimizer", self.optimizer, isinstance(self.optimizer, Optimizer | None), "an optimizer")
        named = isinstance(self.objects, Mapping) and all(type(name) is str for name in self.objects)
        _require("objects", self.objects, named, "a dict with string keys")
        check_process_group(self.process_group)
        _require("trainable_only", self.trainable_only, isinstance(self.trainable_only, bool), "True or False")
        _require("trainable_only=True", None, not self.trainable_only or self.model is not None, "given with a model")
        for name, obj in self.labeled_objects().items():
            _require(name, obj, objects.has_state(obj), "a generator, or have state_dict and load_state_dict")

    def ranks(self) -> Ranks:
        """Work out, from how the objects are wrapped or sharded, which ranks save and load them together."""
        if not is_distributed():
            return Ranks()
        holders = [self.model, self.optimizer, *self.objects.values()]
        if self.process_group is not None or any(map(_is_split_over_ranks, holders)):
            return Ranks(self.process_group or dist.group.WORLD, sharded=True)
        modules = [module for obj in holders if isinstance(obj, nn.Module) for module in obj.modules()]
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        if not wrappers:
            return Ranks()
        synced = {p for w in wrappers for name, p in w.module.named_parameters() if name not in w.parameters_to_ignore}
        trained = self.optimizer.param_groups if self.optimizer else [{"params": wrappers[0].parameters()}]
        # Parameters trained outside DDP may differ from rank to rank, which only a folder can hold.
        trained_outside_ddp = any(
            param.requires_grad and param not in synced for group in trained for param in group["params"]
        )
        return Ranks(wrappers[0].process_group, sharded=trained_outside_ddp)

    def labeled_objects(self) -> dict[str, Any]:
        """Return the scheduler, the scaler and ``objects``, under labels for messages, such as ``objects['ema']``."""
        return _by_label(self.scheduler, self.scaler, self.objects)

    def to_contents(self, *, random: bool, gradients: bool, step: Any, metric: Any, extra: Any) -> Contents:
        """Collect the state of all the objects. The tensors in the result are the live ones, not copies."""
        tree.encode(extra, None, ("extra",))
        _require("gradients=True", self.model, not gradients or self.model is not None, "given with a model")
        parts: dict[str, Any] = {"extra": extra, "metric": _metric(metric), "kinds": {}}
        model = None if self.model is None else LiveModel(self.model)
        parameters: dict[str, Tensor] = {}
        if model is not None:
            parameters |= model.parameters
            frozen = [name for name, param in parameters.items() if not param.requires_grad]
            parts |= {"model": _with_values(model.entries), "buffers": model.buffers, "frozen": frozen}
            if self.trainable_only:
                omitted = parts["omitted"] = trained.untrained_shapes(model, [self.optimizer, *self.objects.values()])
                parts["model"] = {name: value for name, value in parts["model"].items() if name not in omitted}
                parts["frozen"] = [name for name in frozen if name not in omitted]
        if self.optimizer is not None:
            optimizer = LiveOptimizer(self.optimizer, model)
            parameters |= optimizer.outside
            parts |= {"optimizer": optimizer.state_dict(), "outside": _with_values(optimizer.outside) or None}
            parts["shapes"] = None if optimizer.is_fused else optimizer.shapes(parts["optimizer"])
            parts["kinds"]["optimizer"] = type(optimizer.core).__name__
        if self.scheduler is not None:
            parts["scheduler"], parts["kinds"]["scheduler"] = (
                objects.state_of(self.scheduler),
                objects.class_name(self.scheduler),
            )
        if gradients:
            modules = self.model.modules() if self.model is not None else ()
            if any(map(holds_unreduced_gradients, filter(is_fully_sharded, modules))):
                raise UnsupportedContent(
                    "FSDP holds gradients that it has not reduced yet; save after a backward pass with their sync on"
                )
            found = {name: gradient_of(param) for name, param in parameters.items()}
            parts["gradients"] = {name: stored_form(grad) for name, grad in found.items() if grad is not None}
        return Contents(
            **parts,
            scaler=None if self.scaler is None else objects.state_of(self.scaler),
            objects={name: objects.state_of(obj) for name, obj in self.objects.items()} or None,
            random=randomness.capture() if random else None,
            step=counted_steps(parts.get("optimizer")) if step is None else _step(step),
        )


def labeled_states(contents: Contents) -> dict[str, Any]:
    """Return the saved state of the scheduler, the scaler and the objects, labeled as in ``Run.labeled_objects``."""
    return _by_label(contents.scheduler, contents.scaler, contents.objects or {})


def _by_label(scheduler: Any, scaler: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    built_in = {name: obj for name, obj in (("scheduler", scheduler), ("scaler", scaler)) if obj is not None}
    return built_in | {f"objects[{name!r}]": obj for name, obj in objects.items()}


def _is_split_over_ranks(obj: Any) -> bool:
    """Return whether other ranks hold other parts of a module or an optimizer."""
    if isinstance(obj, nn.Module):
        # Between its forward and backward passes, an FSDP module's parameters are unsharded, so check its type too.
        return any(map(is_fully_sharded, obj.modules())) or any(
            map(shards.is_dtensor, (*obj.parameters(), *obj.buffers()))
        )
    if not isinstance(obj, Optimizer):
        return False
    live = LiveOptimizer(obj, None)
    params = [param for group in live.groups for param in group["params"]]
    return live.is_partitioned or any(map(shards.is_dtensor, params))


def _with_values(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``entries`` without lazy and meta tensors, which have no values. Warn of the meta ones."""
    if meta := [name for name, value in entries.items() if isinstance(value, Tensor) and value.is_meta]:
        warnings.warn(
            f"{len(meta)} tensors (first {meta[0]!r}) are on the meta device, so the checkpoint has no values for them",
            FusestepWarning,
            stacklevel=4,
        )
    return {
        name: value for name, value in entries.items() if not (isinstance(value, Tensor) and is_lazy_or_meta(value))
    }


def counted_steps(saved: Mapping[str, Any] | None) -> int | None:
    """Return the step count in an optimizer's state dict, or ``None`` if it has none.

    A fusestep optimizer keeps it in the first group. For any other, take the highest ``step`` of a parameter.
    """
    if saved is None:
        return None
    if "step_count" in (first := saved["param_groups"][0]) and "rule" in first:
        return int(first["step_count"])
    counts = [entry["step"] for entry in saved["state"].values() if "step" in entry]
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return max(map(int, counts))
    return None


def _step(step: Any) -> int:
    if isinstance(step, Tensor | np.generic) and np.prod(step.shape) == 1:
        step = step.item()
    if type(step) is not int or not 0 <= step < 2**63:
        raise invalid("step", step, "use a whole number, at least 0")
    return step


def _metric(metric: Any) -> float | None:
    number = real_number(metric.detach().cpu() if isinstance(metric, torch.Tensor) else metric)
    if metric is not None and number is None:
        raise invalid("metric", metric, "use one number")
    return number


def _require(option: str, value: Any, condition: bool, requirement: str) -> None:
    if not condition:
        actual = "" if value is None else f", not a {type(value).__name__}"
        raise InvalidOption(f"{option} must be {requirement}{actual}", option=option, value=value)
