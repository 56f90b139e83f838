"""See through what other libraries wrap around an optimizer or a model."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NamedTuple, cast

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
    """Return the optimizer inside any wrappers, such as accelerate's, SAM or ZeRO, which hide fusestep's attributes."""
    layers = layers_of(optimizer)
    return Unwrapped(layers[-1], next(filter(is_zero_redundancy, layers), None))


def layers_of(optimizer: Any) -> list[Any]:
    """Return ``optimizer``, then the optimizer that it wraps, and so on to the innermost."""
    layers = [optimizer]
    while (inner := _wrapped_by(layers[-1])) is not None and all(inner is not layer for layer in layers):
        layers.append(inner)
    return layers


def _wrapped_by(wrapper: Any) -> Optimizer | None:
    """Return the wrapper's ``optimizer``, or else its one attribute that is an optimizer of the same parameters."""
    # A wrapper may forward ``optimizer`` to one further in, so look at its own attributes first.
    held = {id(value): value for value in getattr(wrapper, "__dict__", {}).values() if isinstance(value, Optimizer)}
    if is_zero_redundancy(wrapper) and held:
        return cast(Optimizer, wrapper.optim)
    alike = [inner for inner in held.values() if _same_parameters(wrapper, inner)]
    if len(alike) == 1:
        return alike[0]
    return inner if isinstance(inner := getattr(wrapper, "optimizer", None), Optimizer) else None


def _same_parameters(a: Any, b: Optimizer) -> bool:
    if (groups := getattr(a, "param_groups", [])) is b.param_groups:
        return True
    first, second = ([list(map(id, group["params"])) for group in each] for each in (groups, b.param_groups))
    return first == second


def unwrapped_names(names: Collection[str]) -> list[list[str]]:
    """Return the names with more and more of the prefixes of model wrappers removed. The last list has none left.

    ``torch.compile`` and activation checkpointing can add a part anywhere in a name, and those go first. A leading
    ``module.`` is taken for DDP's only if all of the names have it.
    """
    steps = [[_INNER_WRAPPERS.sub("", name) for name in names]]
    while names and all(name.startswith(_PARALLEL_PREFIX) for name in steps[-1]):
        steps.append([name.removeprefix(_PARALLEL_PREFIX) for name in steps[-1]])
    return steps
