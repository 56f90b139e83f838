"""Read and check the options of a parameter group. This runs on every step, so it must be quick.

Options fall in two sets. Numbers such as ``lr`` become *scalars*, which the kernel takes at run time. Everything else
decides which kernel is needed, and goes into a ``GroupSpec``.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.backend import Scalars
from fusestep.compiler.formats import WEIGHT_FORMATS
from fusestep.errors import InvalidOption
from fusestep.rules.rule import REQUIRED, Keyword, Rule, Specialization, State, Static
from fusestep.rules.weight_average import AVERAGE_OPTIONS, AVERAGE_STATE, DECAY, WARMUP, WARMUPS
from fusestep.validation import invalid, plain_sequence, real_number, spelled_dtype

#: The values that each storage option can take. The first is the default.
STORAGE_OPTIONS: dict[str, tuple[Any, ...]] = {
    "master_weights": tuple(WEIGHT_FORMATS),
    "state_dtype": (torch.float32, torch.bfloat16, torch.int8),
}
#: torch's options that every optimizer accepts. The last three choose among torch's implementations, and are ignored.
COMMON_OPTIONS = ("maximize", "differentiable", "foreach", "fused", "capturable")
#: The options that all groups share, and that only the constructor can set.
GUARD_OPTIONS = ("max_grad_norm", "loss_scale", "nonfinite", "process_group", "max_tensor_norm")


class GroupSpec(NamedTuple):
    """The options of a group that decide its kernel and its state. If they change, the step needs a new plan."""

    rule: Rule
    specialization: Specialization
    #: The index of the group's first scalar among the step's scalars.
    scalars_start: int
    master_weights: str
    state_dtype: torch.dtype
    #: The state that ``state_dtype`` may store below float32.
    low_precision_state: tuple[State, ...]


def read_group(
    group: Mapping[str, Any],
    index: int | None,
    default_rule: Rule,
    scalars: Scalars,
    max_tensor_norm: float | None = None,
) -> GroupSpec:
    """Check a group's options, append its scalars to ``scalars``, and return its spec.

    The scalars are the gradient's sign (-1 under ``maximize``), then any ``max_tensor_norm``, then the rule's numeric
    keywords in order, then any ``ema_decay``. ``index`` is the group's position, for error messages.
    """
    rule = rule_of(group, default_rule, index)
    if group.get("differentiable"):
        raise invalid("differentiable", True, "the step runs outside autograd; use torch.optim", _where(index))
    master_weights, state_dtype = [_read_storage(option, group, index) for option in STORAGE_OPTIONS]

    values = scalars.values
    scalars_start = len(values)
    values.append(-1.0 if _read_flag("maximize", group.get("maximize"), index) else 1.0)
    if max_tensor_norm is not None:
        values.append(max_tensor_norm)
    keyword_specs: list[Any] = []
    for keyword in rule.keywords:
        value = group.get(keyword.name, keyword.default)
        if type(value) is float and keyword.is_number and keyword.low < value < keyword.high:
            values.append(value)  # the first three branches are fast paths for the usual cases
            keyword_specs.append(float)
        elif type(value) is bool and keyword.is_flag:
            keyword_specs.append(value)
        elif type(value) is tuple and _are_plain_numbers(keyword, value):
            values += value
            keyword_specs.append((float,) * len(value))
        elif keyword.static and value is not REQUIRED:
            keyword_specs.append(_read_static(keyword.name, value, index))
        else:
            value = group_lr(group) if keyword.name == "lr" and "lr" in group else value
            keyword_specs.append(_read_keyword(keyword, value, index, scalars))
    state = tuple([s for s in rule._per_param if s.when is None or _is_on(rule._value(group, s.when))])
    low_precision_state = (
        () if state_dtype == torch.float32 else tuple(s for s in state if not _is_exact(s, rule, group))
    )
    specialization = Specialization(tuple(keyword_specs), state, max_tensor_norm is not None)
    if (group.get(DECAY.name) is not None or WARMUP in group) and average_options(rule):
        specialization = _with_average(specialization, group, index, scalars)
    return GroupSpec(rule, specialization, scalars_start, master_weights, state_dtype, low_precision_state)


def average_options(rule: Rule) -> tuple[str, ...]:
    """Return the options of the weight average, unless the rule has a keyword or a state with one of its names."""
    names = {*(keyword.name for keyword in rule.keywords), *(state.name for state in rule.state)}
    return AVERAGE_OPTIONS if names.isdisjoint((*AVERAGE_OPTIONS, AVERAGE_STATE.name)) else ()


def _with_average(
    specialization: Specialization, group: Mapping[str, Any], index: int | None, scalars: Scalars
) -> Specialization:
    if not isinstance(warmup := group.get(WARMUP), str | None) or warmup not in WARMUPS:
        raise invalid(WARMUP, warmup, f"use {' or '.join(map(repr, WARMUPS))}", _where(index))
    if (decay := group.get(DECAY.name)) is None:
        return specialization
    _read_number(DECAY, decay, decay, index, scalars)
    return specialization._replace(state=(*specialization.state, AVERAGE_STATE), averages=True, average_warmup=warmup)


def guard_options(rule: Rule) -> set[str]:
    """Return those of ``GUARD_OPTIONS`` that the rule does not claim. A rule may have its own ``max_tensor_norm``."""
    return set(GUARD_OPTIONS).difference(keyword.name for keyword in rule.keywords)


def rule_of(group: Mapping[str, Any], default_rule: Rule, index: int | None) -> Rule:
    """Return a group's rule. A group that torch's loader made from one of our state dicts has the rule's name."""
    rule = group.get("rule", default_rule)
    if isinstance(rule, Rule):
        return rule
    if isinstance(rule, str) and rule == default_rule.name:
        return default_rule
    raise invalid("rule", rule, "decorate a function with @fusestep.rule", _where(index))


def group_lr(group: Mapping[str, Any]) -> Any:
    """Return a group's ``lr``, or 0 if a scheduler that decays it to zero has overshot by a rounding error."""
    rate, initial = real_number(group["lr"]), real_number(group.get("initial_lr"))
    return 0.0 if rate is not None and initial is not None and -1e-6 * initial < rate < 0 else group["lr"]


def _read_storage(option: str, group: Mapping[str, Any], index: int | None) -> Any:
    allowed = STORAGE_OPTIONS[option]
    if (given := group.get(option)) is None:
        return allowed[0]
    if not isinstance(value := spelled_dtype(given), str | torch.dtype) or value not in allowed:
        raise invalid(option, given, f"use {' or '.join(map(repr, allowed))}", _where(index))
    return value


def _is_exact(state: State, rule: Rule, group: Mapping[str, Any]) -> bool:
    """Return whether this state must keep full precision, whatever ``state_dtype`` is."""
    # In 8 bits, an infinite element would become the scale of its whole block.
    if isinstance(state.start, float) and not math.isfinite(state.start):
        return True
    if state.shape or rule._starts_at_weight(state):
        return True
    return _is_on(rule._value(group, state.exact) if isinstance(state.exact, str) else state.exact)


def _read_keyword(keyword: Keyword, value: Any, index: int | None, scalars: Scalars) -> Any:
    """Check one keyword, append its numbers to ``scalars``, and return its entry in ``Specialization.keywords``.

    The default shows whether the keyword is a bool, a string, a number or a tuple of numbers. If the default is
    missing or ``None``, the value shows it. A keyword with limits is numeric.
    """
    value = plain_sequence(value)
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
    if isinstance(value, np.ndarray | Tensor) and value.ndim:
        value = list(value)
    if not isinstance(value, tuple | list) or len(value) != len(template):
        raise invalid(keyword.name, value, f"give {len(template)} numbers", _where(index))
    # A number whose default is ``None`` may be left at that.
    specs = tuple(None if item is None is default else float for item, default in zip(value, template, strict=True))
    for item in itertools.compress(value, specs):
        _read_number(keyword, item, value, index, scalars)
    return specs


def _are_plain_numbers(keyword: Keyword, value: tuple[Any, ...]) -> bool:
    """Return whether a tuple has the floats that a keyword such as ``betas`` needs, each well within its limits."""
    if keyword.static or type(keyword.default) is not tuple or len(value) != len(keyword.default):
        return False
    return all([type(item) is float and keyword.low < item < keyword.high for item in value])  # noqa: C419


def _read_static(option: str, value: Any, index: int | None) -> Static:
    frozen = _frozen(value)
    try:
        hash(frozen)
    except TypeError:
        raise invalid(option, value, "use a number, a string, or a list of those", _where(index)) from None
    return Static(frozen, repr(frozen))


def _frozen(value: Any) -> Any:
    """Return ``value`` with each list, array or CPU tensor as a tuple or a number."""
    if isinstance(value, int | float | str | None):
        return value
    is_array = isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.is_cpu)
    value = value.tolist() if is_array else plain_sequence(value)
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else value


def _read_flag(option: str, value: Any, index: int | None) -> bool:
    if type(value) is not bool and (isinstance(value, Tensor) or value not in (0, 1, None)):
        raise invalid(option, value, "use True or False", _where(index))
    return bool(value)


def _read_number(keyword: Keyword, item: Any, option_value: Any, index: int | None, scalars: Scalars) -> None:
    """Check ``item``, which is ``option_value`` or one element of it, and append it to ``scalars``.

    The range of a tensor on a GPU is not checked, since reading it would wait.
    """
    number = item if type(item) is float else real_number(item)
    if number is None and _is_device_number(item):
        scalars.on_device.append((len(scalars.values), item))
        scalars.values.append(0.0)
    elif (
        number is not None
        and (keyword.low <= number < keyword.high or number == keyword.default)
        and number != -math.inf
    ):
        scalars.values.append(number)
    else:
        # A bound that is one float64 beside a round number stands for the other kind of comparison with that number.
        low, high = (_rounder(bound) for bound in (keyword.low, keyword.high))
        bounds = [f"{'at least' if low == keyword.low else 'above'} {low:g}"] * (low > -math.inf)
        bounds += [f"{'below' if high == keyword.high else 'at most'} {high:g}"] * (high < math.inf)
        wanted = "use a finite number" if item is option_value else "use finite numbers"
        raise invalid(keyword.name, option_value, ", ".join([wanted, *bounds]), _where(index))


def _rounder(bound: float) -> float:
    """Return the float64 just below ``bound`` if that is a whole number, and otherwise ``bound``."""
    below = math.nextafter(bound, -math.inf)
    return below if below.is_integer() and abs(below) < 2**31 else bound


def _is_device_number(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.numel() == 1 and not (value.is_cpu or value.is_meta or value.is_complex())


def _is_on(value: Any) -> bool:
    """Return whether an option is true or not zero. A tensor on a GPU counts as on, since reading it would wait."""
    return _is_device_number(value) or bool(value)


def _where(index: int | None) -> str:
    return "" if index is None else f" in parameter group {index}"
