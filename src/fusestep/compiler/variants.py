"""The compiler's entry point: from a rule to its ``Variant`` for one set of switches, storage formats and dtypes.

A *switch* is a keyword of the rule, such as ``amsgrad``, whose value is compiled into the kernel. Numeric keywords,
such as ``lr``, are *scalars*: they reach the kernel at run time, so changing one compiles nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from fusestep.compiler import formats
from fusestep.compiler.divisors import divisors
from fusestep.compiler.formats import Storage
from fusestep.compiler.lowering import rule_error
from fusestep.compiler.passes import Variant, trace_body
from fusestep.errors import FusestepError
from fusestep.rules.rule import Rule, Specialization, State

_P = ParamSpec("_P")
_T = TypeVar("_T")


def cached_per_rule(function: Callable[Concatenate[Rule, _P], _T]) -> Callable[Concatenate[Rule, _P], _T]:
    """Like ``functools.cache``, but forget a rule's results when the rule is freed."""
    results: weakref.WeakKeyDictionary[Rule, dict[Hashable, _T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(rule: Rule, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        cache, key = results.setdefault(rule, {}), (*args, *kwargs.items())
        if key not in cache:
            cache[key] = function(rule, *args, **kwargs)
        return cache[key]

    return cached


@cached_per_rule
def compile_rule(rule: Rule, specialization: Specialization, storage: Storage, grad_dtype: torch.dtype) -> Variant:
    """Trace the rule into programs. Raise ``InvalidRule`` if it does something that a kernel cannot."""
    body = functools.partial(call_rule, rule, specialization)
    return trace_body(body, specialization.scalar_count, grad_dtype, [storage.weight, *storage.state])


def compile_float32(rule: Rule, specialization: Specialization, grad_dtype: torch.dtype = torch.float32) -> Variant:
    """Call ``compile_rule`` for a weight and state that are stored in float32."""
    storage = formats.exact_storage(torch.float32, len(specialization.state))
    return compile_rule(rule, specialization, storage, grad_dtype)


@cached_per_rule
def divisor_state(rule: Rule, specialization: Specialization) -> frozenset[State]:
    """Return the state that enters the weight's update only as a divisor, as Adam's second moment does."""
    positions = divisors(compile_float32(rule, specialization).update)
    # The program's first two inputs are the gradient and the weight.
    return frozenset(state for position, state in enumerate(specialization.state, 2) if position in positions)


def call_rule(
    rule: Rule,
    specialization: Specialization,
    grad: Tensor,
    values: Sequence[Tensor],
    step: Tensor,
    scalars: Sequence[Tensor],
    **keywords: Any,
) -> list[Tensor]:
    """Call the rule's function on the tracer's sample tensors, and check what it returns.

    ``values`` and the result are the weight, followed by the state that exists under ``specialization``.
    ``scalars`` stand for the rule's numeric keywords, in order.
    """
    param, *state = values
    next_scalars = iter(scalars)
    if rule.takes_step:
        keywords["step"] = step
    for keyword, setting in zip(rule.keywords, specialization.keywords, strict=True):
        if isinstance(setting, tuple):
            keywords[keyword.name] = tuple(next(next_scalars) for _ in setting)
        else:
            keywords[keyword.name] = next(next_scalars) if setting is float else setting
    state_tensors = dict(zip(specialization.state, state, strict=True))
    try:
        results = rule.function(param, grad, *map(state_tensors.get, rule.state), **keywords)
    except FusestepError:
        raise
    except Exception as error:
        raise rule_error(_failing_line(rule, error), f"failed on sample tensors with {error!r}") from error

    results = list(results) if isinstance(results, tuple | list) else [results]
    names = ["param", *(declared.name for declared in rule.state)]
    if len(results) != len(names):
        raise rule._refusal(f"returns {len(results)} values, not {len(names)}; return {', '.join(names)}")
    exists = [True, *(declared in state_tensors for declared in rule.state)]
    for name, result, needed in zip(names, results, exists, strict=True):
        if needed and not isinstance(result, Tensor):
            raise rule._refusal(f"returns {result!r} for `{name}`; return a tensor")
    return [result for result, needed in zip(results, exists, strict=True) if needed]


def _failing_line(rule: Rule, error: Exception) -> str:
    """Return the last ``file:line`` of the error's traceback that is in the rule's own file."""
    file, location = rule.location.rpartition(":")[0], rule.location
    traceback = error.__traceback__
    while traceback is not None:
        if traceback.tb_frame.f_code.co_filename == file:
            location = f"{file}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return location
