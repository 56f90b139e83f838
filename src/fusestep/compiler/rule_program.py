"""Trace a rule together with what surrounds it in a step: unscaling, clipping, and the loads and stores of formats."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.compiler import noise
from fusestep.compiler.formats import Format, Storage
from fusestep.compiler.lowering import program_dtype, rule_error
from fusestep.compiler.passes import clip_factor
from fusestep.compiler.program import Extent, Program
from fusestep.compiler.rule_mode import with_shape_of
from fusestep.compiler.schedule import Operand
from fusestep.compiler.tracing import SCALAR, Input, trace_with_rank
from fusestep.errors import FusestepError
from fusestep.graph.recorder import calling_line
from fusestep.rules.laziness import is_always_lazy
from fusestep.rules.orthogonalization import Orthogonalization
from fusestep.rules.rule import Rule, Specialization, State, Static
from fusestep.rules.weight_average import moved_average

_EXTENTS = {None: Extent.ELEMENT, "rows": Extent.ROW, "columns": Extent.COLUMN, "scalar": Extent.TENSOR}


class SlotDtypes(NamedTuple):
    """The dtypes in which the workspace takes the argument of ``orthogonalize``, and gives its result."""

    argument: torch.dtype
    result: torch.dtype


class NotAMatrix(FusestepError):
    """The rule orthogonalises a parameter whose rank these options do not allow. It never reaches the user."""

    options: Orthogonalization


class RuleProgram(NamedTuple):
    """A traced rule, with the place of each input and output. ``schedule`` explains those."""

    program: Program
    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand]
    #: The parameter's tensors: the gradient, the weight, any master, the state, and any slot.
    stored: tuple[Operand, ...]
    slot: int
    orthogonalization: Orthogonalization | None
    #: Whether the program would be another for a parameter with another number of axes.
    uses_rank: bool


def extent_of(state: State, rank: int) -> Extent:
    """Return the extent of a state tensor. A vector is one row."""
    return Extent.TENSOR if state.shape == "rows" and rank < 2 else _EXTENTS[state.shape]


def trace_rule(
    rule: Rule,
    specialization: Specialization,
    rank: int,
    storage: Storage,
    grad_dtype: torch.dtype,
    slot_dtypes: SlotDtypes,
) -> RuleProgram:
    """Trace one parameter's update, from the tensors as they are stored to their new values."""
    body = _Body(rule, specialization, rank, storage, slot_dtypes)
    extents = [Extent.ELEMENT, *(extent_of(state, rank) for state in body.state)]
    tensors = [(grad_dtype, Extent.ELEMENT, 1)] + [
        (dtype, extent, span)
        for fmt, extent in zip(body.formats, extents, strict=True)
        for dtype, span in zip(fmt.dtypes, fmt.spans, strict=True)
    ]
    stored = [Operand("tensor", i, program_dtype(dtype), *rest) for i, (dtype, *rest) in enumerate(tensors)]  # type: ignore[arg-type]
    shared = [Operand("shared", i, torch.float64, Extent.OPTIMIZER) for i in range(len(rule._shared))]
    others = [*shared, *[Operand("element_index", 0, torch.int32, Extent.ELEMENT)] * storage.stochastic]
    inputs = [Input(dtype, extent) for dtype, extent, _ in tensors] + [Input(o.dtype, o.extent) for o in others]
    inputs += [Input(torch.float64, Extent.TENSOR), *[SCALAR] * (3 + specialization.scalar_count)]  # from the step on

    program, uses_rank = trace_with_rank(body, inputs, rank, body.orthogonalize)
    places: list[Operand | None] = [*stored, *others]
    places += [None] * (len(program.inputs) - len(places))
    results, shared_results = program.outputs[: len(stored) - 1], program.outputs[len(stored) - 1 :]
    for state, position in zip(rule._shared, shared_results, strict=True):
        if program.instructions[position].extent != Extent.OPTIMIZER:
            raise rule._refusal(
                f"returns a value for `{state.name}` that differs from tensor to tensor. Shared state may depend only "
                "on keywords, other shared state and global_sum; not on `step`"
            )
    # State that comes back as it was, such as Prodigy's first weights, is not written.
    changed = [
        (position, place) for position, place in zip(results, stored[1:], strict=True) if position != place.index
    ]
    changed = [*(changed or [(results[0], stored[1])]), *zip(shared_results, shared, strict=True)]
    update = Program(program.instructions, tuple(position for position, _ in changed)).with_constants({})  # pruned
    has_call = bool(update.depending_on("call"))
    slot = [Operand("tensor", len(stored), program_dtype(slot_dtypes.argument), Extent.ELEMENT)] * has_call
    return RuleProgram(
        update,
        places,
        [place for _, place in changed],
        (*stored, *slot),
        len(stored),
        body.orthogonalization if has_call else None,
        uses_rank or any(state.shape in ("rows", "columns") or state.only for state in specialization.state),
    )


class _Body:
    """The function that is traced. It takes and returns tensors as they are stored."""

    def __init__(
        self, rule: Rule, specialization: Specialization, rank: int, storage: Storage, slot_dtypes: SlotDtypes
    ) -> None:
        self._rule, self._specialization, self._rank, self._slot_dtypes = rule, specialization, rank, slot_dtypes
        self._stochastic = storage.stochastic
        self.state = specialization.state_for(rank)
        self.formats: list[Format] = [storage.weight, *storage.state]
        self.orthogonalization: Orthogonalization | None = None

    def __call__(self, grad: Tensor, *rest: Tensor) -> list[Tensor]:
        inputs = iter(rest)
        values = [fmt.load(*itertools.islice(inputs, len(fmt.dtypes))) for fmt in self.formats]
        values += itertools.islice(inputs, len(self._rule._shared))
        element_index = next(inputs) if self._stochastic else None
        step, unscale, clip, sign = itertools.islice(inputs, 4)
        is_absent = _is_negative_zero(grad.to(self.formats[0].compute_dtype)) if is_always_lazy(self._rule) else None
        # Two multiplications: folding unscale into clip would change rounding and overflow.
        grad = grad.to(self.formats[0].compute_dtype) * unscale * (clip * sign)
        if self._specialization.clips_tensors:
            grad = grad * clip_factor(grad.to(torch.float64).square().sum().sqrt(), next(inputs))
        noise_bits = [] if element_index is None else [noise.draw(step, element_index)]

        self.orthogonalization = None
        average_at = len(self.formats) - 1
        average = values.pop(average_at) if self._specialization.averages else None
        new_values = self._call_rule(grad, values, step, inputs)
        if is_absent is not None:
            new_values = [torch.where(is_absent, old, new) for old, new in zip(values, new_values, strict=True)]
        if average is not None:
            weight, warmup = self._as_kept(new_values[0], noise_bits), self._specialization.average_warmup
            new_values.insert(average_at, moved_average(average, values[0], weight, step, next(inputs), warmup))
        results: list[Tensor] = []
        for fmt, value in zip(self.formats, new_values, strict=False):
            results += fmt.store(value, *noise_bits) if fmt.stochastic else fmt.store(value)
        return [*results, *new_values[len(self.formats) :]]

    def _as_kept(self, weight: Tensor, noise_bits: Sequence[Tensor]) -> Tensor:
        """Return the new weight as the next step will load it. With no master, that is after rounding."""
        fmt = self.formats[0]
        return weight if fmt.master_key else fmt.load(*fmt.store(weight, *noise_bits[: fmt.stochastic]))

    def orthogonalize(self, matrix: Tensor, **keywords: Any) -> Tensor:
        """Stand in for ``orthogonalize``: record one call, which takes and gives the workspace's dtypes."""
        options = Orthogonalization.read(keywords)
        if self.orthogonalization is not None:
            raise rule_error(calling_line(), "calls orthogonalize twice, but a parameter has one slot in the workspace")
        if self._rank != 2 and options.other_ranks == "momentum":
            return matrix.clone()
        if self._rank < 2 or (self._rank > 2 and not options.other_ranks):
            raise NotAMatrix("the parameter is no matrix", options=options)
        self.orthogonalization = options
        argument, result = self._slot_dtypes
        limit = min(torch.finfo(argument).max, torch.finfo(matrix.dtype).max)
        finite = torch.where(matrix.isfinite(), matrix.clamp(-limit, limit), matrix)  # it must not round to infinity
        orthogonal: Tensor = torch.ops.fusestep.call(finite.to(argument), result)
        return orthogonal.to(matrix.dtype)

    def _call_rule(self, grad: Tensor, values: list[Tensor], step: Tensor, scalars: Iterator[Tensor]) -> list[Tensor]:
        """Call the rule's function. ``values`` and the result are the weight, its state, and then the shared state."""
        rule = self._rule
        keywords: dict[str, Any] = {"step": step} if rule.takes_step else {}
        for keyword, setting in zip(rule.keywords, self._specialization.keywords, strict=True):
            if isinstance(setting, tuple):
                keywords[keyword.name] = tuple(item and next(scalars) for item in setting)
            elif isinstance(setting, Static):
                keywords[keyword.name] = setting.value
            else:
                keywords[keyword.name] = next(scalars) if setting is float else setting
        names = ["param", *(state.name for state in rule.state)]
        own_state = self.state[:-1] if self._specialization.averages else self.state
        existing = [0, *(1 + rule.state.index(state) for state in (*own_state, *rule._shared))]
        given = dict(zip(existing, values, strict=True))
        param, *state = (given[i].clone() if i in given else None for i in range(len(names)))
        try:
            results = rule.function(param, grad, *state, **keywords)
        except FusestepError:
            raise
        except Exception as error:
            problem = f"failed on sample tensors with {error!r}"
            if isinstance(error, TypeError) and "tuple of ints" in str(error):
                problem = "gives sizes to torch, which needs Python ints. Use view_as, expand_as, zeros_like or keepdim"
            raise rule_error(_failing_line(rule, error), problem) from error

        results = list(results) if isinstance(results, tuple | list) else [results]
        if len(results) != len(names):
            raise rule._refusal(f"returns {len(results)} values, not {len(names)}; return {', '.join(names)}")
        return [self._like(names[i], results[i], old) for i, old in given.items()]

    def _like(self, name: str, result: Any, old: Tensor) -> Tensor:
        """Return a result with the shape and the dtype of the value that it replaces. It may be one number for all."""
        if not isinstance(result, Tensor):
            raise self._rule._refusal(f"returns {result!r} for `{name}`; return a tensor")
        if (value := with_shape_of(old, result)) is None:
            problem = "with more values or other axes than it has; declare its State(shape=...), or use keepdim=True"
            raise self._rule._refusal(f"returns `{name}` {problem}")
        return value


def _is_negative_zero(grad: Tensor) -> Tensor:
    """Return where a sparse gradient has no element, which its dense form marks with ``-0.0``."""
    return (grad == 0) & (torch.ones_like(grad).copysign(grad) < 0)


def _failing_line(rule: Rule, error: Exception) -> str:
    """Return the last ``file:line`` of the error's traceback that is in the rule's own file."""
    file, location = rule.location.rpartition(":")[0], rule.location
    traceback = error.__traceback__
    while traceback is not None:
        if traceback.tb_frame.f_code.co_filename == file:
            location = f"{file}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return location
