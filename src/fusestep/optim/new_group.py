"""Turn a dict that the user gave into a parameter group: fill in its options, and check its parameters."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, cast

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from fusestep.backends.backend import Scalars
from fusestep.compiler.variants import traits_of
from fusestep.errors import InvalidParameter
from fusestep.optim.checks import Problems
from fusestep.optim.groups import parameter_name
from fusestep.optim.options import read_group
from fusestep.optim.param_rule import check_rule_fits
from fusestep.rules.rule import REQUIRED, Rule


def with_own_rule(group: Mapping[str, Any], rule: Rule, given: Collection[str]) -> dict[str, Any]:
    """Return a group whose rule is not the constructor's, with that rule's defaults.

    A keyword such as ``eps`` may mean something else in another rule. So of the options that the constructor was
    ``given``, the group inherits only ``lr`` and the keywords that have no default.
    """
    inherited = {k.name for k in rule.keywords if k.default is REQUIRED or k.name == "lr"}.intersection(given)
    return {k.name: k.default for k in rule.keywords if k.name not in inherited} | dict(group)


def complete_as_torch(group: dict[str, Any], defaults: dict[str, Any], index: int) -> None:
    """Let torch list the group's parameters and names, check them, and fill in the defaults.

    torch is shown no other group. It would compare this one with each of them, which takes quadratic time, and refuse
    to mix groups with and without names.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "optimizer contains a parameter group with duplicate")
            Optimizer.add_param_group(cast(Optimizer, SimpleNamespace(param_groups=[], defaults=defaults)), group)
    except (TypeError, ValueError) as error:
        raise InvalidParameter(f"group {index}: {error}") from error


def check_rule(group: Mapping[str, Any], index: int, default_rule: Rule) -> None:
    """Raise now, rather than at a step, if the group's rule cannot be compiled or does not suit a parameter."""
    group_spec, problems = read_group(group, index, default_rule, Scalars([])), Problems()
    # Most axes first: a rule that cannot be fused at all might fail on a vector for a lesser reason.
    for rank in sorted({param.ndim for param in group["params"] if not is_lazy(param)} or {2}, reverse=True):
        traits_of(group_spec.rule, group_spec.specialization, rank)
    for position, param in enumerate(group["params"]):
        check_rule_fits(parameter_name(group, index, position), param, group_spec, problems)
    problems.raise_any()
