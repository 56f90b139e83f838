"""Tell the weights that training has changed from those that a ``trainable_only`` checkpoint may leave out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fusestep.checkpoint.adapters.model import LiveModel
from fusestep.checkpoint.adapters.optimizer import LiveOptimizer
from fusestep.checkpoint.contents import tie_key
from fusestep.optim.checks import is_lazy_or_meta

#: Its keys are the parameters that a ``trainable_only`` checkpoint has held, whether it was saved or loaded. Once such
#: a parameter is frozen and its optimizer is gone, nothing else shows that it differs from a newly built model's.
_held: Any = WeakIdKeyDictionary()


def remember(parameters: Iterable[Tensor]) -> None:
    """Keep these parameters in every later ``trainable_only`` checkpoint, even if they are frozen."""
    for param in parameters:
        _held[param] = None


def untrained_shapes(model: LiveModel, objects: Iterable[Any]) -> dict[str, list[int]]:
    """Return the shape of each frozen weight that shows no sign of training, under every name that it has.

    The signs are a gradient, state in any optimizer among ``objects``, and a place in an earlier checkpoint.
    """
    states = [LiveOptimizer(obj, None).core.state for obj in objects if isinstance(obj, Optimizer)]
    trained = [
        param
        for param in model.module.parameters()
        if param.requires_grad or param.grad is not None or param in _held or any(state.get(param) for state in states)
    ]
    remember(trained)
    kept = set(map(tie_key, trained))
    return {
        name: list(param.shape)
        for param in model.parameters.values()
        if tie_key(param) not in kept and not is_lazy_or_meta(param)
        for name in model.aliases[tie_key(param)]
    }
