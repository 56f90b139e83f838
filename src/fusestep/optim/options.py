"""Read and check the options of a parameter group. This runs on every step."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.backend import Scalars
from fusestep.compiler.formats import WEIGHT_FORMATS
from fusestep.errors import InvalidOption
from fusestep.rules.rule import REQUIRED, Keyword, Rule, Specialization, State
from fusestep.validation import invalid, real_number

#: The values that each storage option can take. The first is the default.
STORAGE_OPTIONS: dict[str, tuple[Any, ...]] = {
    "master_weights": tuple(WEIGHT_FORMATS),
    "state_dtype": (torch.float32, torch.bfloat16, torch.int8),
}
GUARD_OPTIONS = ("max_grad_norm", "loss_scale", "nonfinite", "process_group")


class GroupSpec(NamedTuple):
    """What a group's kernel is, and where its numbers start."""

    rule: Rule
    specialization: Specialization
    scalars: int
    #: The group's values for the options that are not keywords of the rule's function, if the rule has any.
    rule_options: Hashable
    master_weights: str
    state_dtype: torch.dtype
    #: The state that ``state_dtype`` takes below float32.
    narrow: tuple[State, ...]


def read_group(group: Mapping[str, Any], index: int | None, default_rule: Rule, scalars: Scalars) -> GroupSpec:
    """Append a group's run-time values to ``scalars``, and return what is static about it."""
    rule = group.get("rule", default_rule)
    if not isinstance(rule, Rule):
        raise invalid("rule", rule, "decorate a function with @fusestep.rule", _where(index))
    if group.get("differentiable"):
        raise invalid("differentiable", True, "the step runs outside autograd; use torch.optim", _where(index))
    master_weights, state_dtype = [_read_storage(option, group, index) for option in STORAGE_OPTIONS]

    values = scalars.values
    scalar_offset = len(values)
    values.append(-1.0 if _read_flag("maximize", group.get("maximize"), index) else 1.0)
    keyword_specs: list[Any] = []
    for keyword in rule.keywords:
        value = group.get(keyword.name, keyword.default)
        if type(value) is float and keyword.is_number and keyword.low < value < keyword.high:
            values.append(value)  # the usual case, kept short
            keyword_specs.append(float)
        else:
            value = settled_rate(group) if keyword.name == "lr" and "lr" in group else value
            keyword_specs.append(_read_keyword(keyword, value, index, scalars))
    state = tuple([s for s in rule.state if s.when is None or _is_on(rule._value(group, s.when))])
    rule_options = rule._read_options(group, _where(index)) if rule._options else None
    narrow = () if state_dtype == torch.float32 else tuple(s for s in state if not _is_exact(s, rule, group))
    return GroupSpec(
        rule,
        Specialization(tuple(keyword_specs), state),
        scalar_offset,
        rule_options,
        master_weights,
        state_dtype,
        narrow,
    )


def settled_rate(group: Mapping[str, Any]) -> Any:
    """A group's ``lr``. A scheduler that decays it to zero can overshoot by a rounding error."""
    rate, initial = real_number(group["lr"]), real_number(group.get("initial_lr"))
    return 0.0 if rate is not None and initial is not None and -1e-6 * initial < rate < 0 else group["lr"]


def _read_storage(option: str, group: Mapping[str, Any], index: int | None) -> Any:
    allowed = STORAGE_OPTIONS[option]
    value = group.get(option, allowed[0])
    if not isinstance(value, str | torch.dtype) or value not in allowed:
        raise invalid(option, value, f"use {' or '.join(map(repr, allowed))}", _where(index))
    return value


def _is_exact(state: State, rule: Rule, group: Mapping[str, Any]) -> bool:
    if isinstance(state.start, float) and not math.isfinite(state.start):  # it would be its whole block's scale
        return True
    return _is_on(rule._value(group, state.exact) if isinstance(state.exact, str) else state.exact)


def _read_keyword(keyword: Keyword, value: Any, index: int | None, scalars: Scalars) -> Any:
    """The keyword's default or limits, where it has any, say whether it is a switch, a number or several."""
    template = value if keyword.default is REQUIRED or keyword.default is None else keyword.default
    limited = keyword.low > -math.inf or keyword.high < math.inf
    if limited and not isinstance(template, tuple | list) and not (value is None is keyword.default):
        template = 0.0
    if value is REQUIRED:
        raise InvalidOption(
            f"the rule needs `{keyword.name}`{_where(index)}, which has no default; pass it",
            option=keyword.name,
            value=None,
        )
    if isinstance(template, bool):
        return _read_flag(keyword.name, value, index)
    if isinstance(template, str) or template is None:
        if not (value is None or isinstance(value, str)):
            raise invalid(keyword.name, value, "use a string", _where(index))
        return value
    if not isinstance(template, tuple | list):
        _read_number(keyword, value, value, index, scalars)
        return float
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, tuple | list) or len(value) != len(template):
        raise invalid(keyword.name, value, f"give {len(template)} numbers", _where(index))
    for item in value:
        _read_number(keyword, item, value, index, scalars)
    return (float,) * len(value)


def _read_flag(option: str, value: Any, index: int | None) -> bool:
    if type(value) is not bool and (isinstance(value, Tensor) or value not in (0, 1, None)):
        raise invalid(option, value, "use True or False", _where(index))
    return bool(value)


def _read_number(keyword: Keyword, item: Any, option_value: Any, index: int | None, scalars: Scalars) -> None:
    number = item if type(item) is float else real_number(item)
    if number is None and _is_device_number(item):
        scalars.on_device.append((len(scalars.values), item))
        scalars.values.append(0.0)
    elif number is not None and keyword.low <= number < keyword.high and number != -math.inf:
        scalars.values.append(number)
    else:
        bounds = [f"at least {keyword.low:g}"] * (keyword.low > -math.inf)
        bounds += [f"below {keyword.high:g}"] * (keyword.high < math.inf)
        wanted = "use a finite number" if item is option_value else "use finite numbers"
        raise invalid(keyword.name, option_value, ", ".join([wanted, *bounds]), _where(index))


def _is_device_number(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.numel() == 1 and not (value.is_cpu or value.is_meta or value.is_complex())


def _is_on(value: Any) -> bool:
    """A number on a device counts as not zero, since reading it would wait."""
    return _is_device_number(value) or bool(value)


def _where(index: int | None) -> str:
    return "" if index is None else f" in parameter group {index}"
