"""See through what other libraries wrap around an optimizer or a model."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from torch.optim import Optimizer

from fusestep._compat.distributed import is_zero_redundancy
from fusestep._compat.modules import INNER_WRAPPER_NAMES

#: The prefix that DDP and ``DataParallel`` add to every name. A user's own submodule may be called ``module`` too.
_PARALLEL_PREFIX = "module."
_INNER_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(INNER_WRAPPER_NAMES)})\.")


class Unwrapped(NamedTuple):
    """The optimizers inside a wrapper."""

    #: The optimizer that holds this rank's state and takes the step.
    core: Any
    #: The ``ZeroRedundancyOptimizer`` around ``core``, if there is one. Schedulers set the rates in its groups.
    zero: Optimizer | None


def unwrap(optimizer: Any) -> Unwrapped:
    """Return the optimizer inside any wrappers of accelerate, Lightning or ZeRO, which hide fusestep's attributes."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return Unwrapped(optimizer.optim, optimizer) if is_zero_redundancy(optimizer) else Unwrapped(optimizer, None)


def unwrapped_names(names: Collection[str]) -> list[list[str]]:
    """Return the names with more and more of the prefixes of model wrappers removed. The last list has none left.

    ``torch.compile`` and activation checkpointing can add a part anywhere in a name, and those go first. A leading
    ``module.`` is taken for DDP's only if all of the names have it.
    """
    steps = [[_INNER_WRAPPERS.sub("", name) for name in names]]
    while names and all(name.startswith(_PARALLEL_PREFIX) for name in steps[-1]):
        steps.append([name.removeprefix(_PARALLEL_PREFIX) for name in steps[-1]])
    return steps
