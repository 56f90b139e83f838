"""The compiler's entry point: from a rule to its ``Variant`` for one set of switches, storage formats and dtypes.

A *switch* is a keyword of the rule, such as ``amsgrad``, whose value is compiled into the kernel. Numeric keywords,
such as ``lr``, are *scalars*: they reach the kernel at run time, so changing one compiles nothing. A parameter's number
of axes, its *rank*, is a switch too, and its sizes are scalars.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from fusestep.compiler import formats
from fusestep.compiler.divisors import divisors
from fusestep.compiler.formats import Storage
from fusestep.compiler.passes import Variant, unscaling
from fusestep.compiler.program import REDUCING, Extent
from fusestep.compiler.rule_program import NotAMatrix, SlotDtypes, trace_rule
from fusestep.compiler.schedule import WRITE_SHARED, schedule
from fusestep.compiler.unrolling import unroll
from fusestep.rules.orthogonalization import Orthogonalization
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


class Traits(NamedTuple):
    """What a rule does with parameters of one rank, whatever their dtypes and storage."""

    #: The rank to compile for. Ranks that the rule treats alike get the same one, and so share their kernels.
    rank: int
    #: The options of its call of ``orthogonalize``, if it makes one.
    orthogonalization: Orthogonalization | None = None
    #: Whether it reduces at all.
    reduces: bool = False
    #: Whether it tells rows and columns apart.
    has_axes: bool = False
    #: Whether it reduces a value over a whole tensor that depends on the result of ``orthogonalize``.
    sums_after_call: bool = False
    #: For each of its sums over the whole optimizer, how many others that one must wait for.
    global_sums: tuple[int, ...] = ()
    #: The state that enters the weight's update only as a divisor, as Adam's second moment does.
    divisors: frozenset[State] = frozenset()


@cached_per_rule
def traits_of(rule: Rule, specialization: Specialization, rank: int) -> Traits:
    """Trace the rule in float32, and describe it. Raise ``InvalidRule`` if it does something that a kernel cannot."""
    for_any_rank = _traits_for_any_rank(rule, specialization)
    if for_any_rank:
        return for_any_rank[0]
    state = specialization.state_for(rank)
    storage = formats.exact_storage(torch.float32, len(state))
    try:
        traced = _trace(rule, specialization, rank, storage, torch.float32, _FLOAT32_SLOT)
    except NotAMatrix as error:
        return Traits(rank, error.options)  # the caller knows the parameter's name, and refuses it
    if traced.orthogonalization and traced.orthogonalization.other_ranks == "flatten" and rank > 2:
        return traits_of(rule, specialization, 2)

    _, passes = schedule(traced.program, traced.inputs, traced.outputs, traced.slot)
    stages = {out.index: step.phase.stage for step in passes for out in step.outputs if out.kind == "global_sum"}
    code, after_call = traced.program.instructions, traced.program.depending_on("call")
    extents = {i.extent for i in code} | {i.source for i in code if i.op in REDUCING}
    found = divisors(traced.program)
    traits = Traits(
        rank,
        traced.orthogonalization,
        any(instruction.op in REDUCING for instruction in code),
        any(extent not in (Extent.OPTIMIZER, Extent.TENSOR, Extent.ELEMENT) for extent in extents),
        any(code[position].op in REDUCING and code[position].extent.uniform for position in after_call),
        tuple(stages.get(index, -1) for index in range(max(stages, default=-1) + 1)),
        # The program's first two inputs are the gradient and the weight.
        frozenset(declared for position, declared in enumerate(state, 2) if position in found),
    )
    if not traced.uses_rank:
        for_any_rank.append(traits)
    return traits


@cached_per_rule
def _traits_for_any_rank(rule: Rule, specialization: Specialization) -> list[Traits]:
    """Return a list that holds the rule's traits, once a trace has shown that they do not depend on the rank."""
    return []


_FLOAT32_SLOT = SlotDtypes(torch.float32, torch.float32)
_trace = cached_per_rule(trace_rule)


@cached_per_rule
def compile_rule(
    rule: Rule,
    specialization: Specialization,
    rank: int,
    storage: Storage,
    grad_dtype: torch.dtype,
    slot_dtypes: SlotDtypes | None = None,
    unrolled: tuple[int, int] | None = None,
) -> Variant:
    """Trace the rule, and cut it into passes. ``rank`` is that of its ``Traits``.

    ``slot_dtypes`` is needed if it calls ``orthogonalize``. With ``unrolled``, the variant is for tensors whose last
    two axes have just those sizes.
    """
    traced = _trace(rule, specialization, rank, storage, grad_dtype, slot_dtypes or _FLOAT32_SLOT)
    program, inputs, outputs = traced.program, traced.inputs, traced.outputs
    if unrolled:
        program, inputs, outputs = unroll(program, inputs, outputs, unrolled)
    coefficients, passes = schedule(program, inputs, outputs, traced.slot)
    passes = tuple(step for step in passes if step.phase.stage != WRITE_SHARED)
    unscaled = unscaling(grad_dtype, storage.weight.compute_dtype)
    return Variant(unscaled, coefficients, passes, traced.stored, 1 + specialization.scalar_count, unrolled)


@cached_per_rule
def compile_shared_update(rule: Rule, specialization: Specialization, rank: int) -> Variant:
    """Return the variant that writes the state which the rule keeps for the whole optimizer, and nothing else."""
    storage = formats.exact_storage(torch.float32, len(specialization.state_for(rank)))
    traced = _trace(rule, specialization, rank, storage, torch.float32, _FLOAT32_SLOT)
    coefficients, passes = schedule(traced.program, traced.inputs, traced.outputs, traced.slot)
    unscaled = unscaling(torch.float32, torch.float32)
    return Variant(unscaled, coefficients, passes[-1:], traced.stored[:1], 1 + specialization.scalar_count)
