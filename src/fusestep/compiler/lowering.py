"""Turn a graph of torch operators into a program of primitives."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusestep.compiler.operators import ARITHMETIC, FLOATING, PREDICATES
from fusestep.compiler.program import Extent, ProgramBuilder, Value
from fusestep.compiler.reductions import REDUCTIONS, Reducer
from fusestep.compiler.samples import SampleShape
from fusestep.errors import InvalidRule
from fusestep.graph import Bindings, Drop, Graph, Init, Operation, Slot, TensorRef

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_SUPPORTED_DTYPES = (
    torch.bool,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
    *_HALF_DTYPES,
)
_ALIASES = {"detach", "alias"}
#: Views that may add or remove axes of size 1, repeat a value along an axis, or flatten a whole tensor.
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "expand"}
_GLOBAL_SUM, _CALL = "fusestep.global_sum.default", "fusestep.call.default"
#: Operators whose result is a copy of one argument, and that argument's name.
_COPIES = {
    "clone": "self",
    "_to_copy": "self",
    "copy": "src",
    "fill": "value",
    "full_like": "fill_value",
    "scalar_tensor": "s",
    "full": "fill_value",
}
#: Operators that fill their result with a constant, and that constant.
_FILLS = {"zeros_like": 0, "zero": 0, "ones_like": 1, "empty_like": 0, "zeros": 0, "ones": 1}
#: Operators that choose between two values, and the names of the condition, the value if true, and the value if false.
_SELECTS = {
    "where": ("condition", "self", "other"),
    "masked_fill": ("mask", "value", "self"),
    "index_put": ("indices", "values", "self"),
}
_NON_OPERANDS = ("rounding_mode", "decimals", "out")
_OTHERS = {_GLOBAL_SUM, _CALL, "lift_fresh"}
_KNOWN = {
    *ARITHMETIC,
    *FLOATING,
    *PREDICATES,
    *REDUCTIONS,
    *_ALIASES,
    *_RESHAPES,
    *_COPIES,
    *_FILLS,
    *_SELECTS,
    *_OTHERS,
}

_CANNOT_FUSE = (
    "which cannot be fused in this form. A rule may use elementwise arithmetic; sum, mean, norm, amax and amin over a "
    "whole tensor or its last two axes; and orthogonalize. It cannot index, transpose, multiply or decompose "
    "matrices, or draw random numbers. Make a new tensor with zeros_like"
)
HOST_READ = (
    "reads a tensor's value in Python, but a rule's tensors and numbers only get their values inside "
    "the kernel. Choose with torch.where(condition, a, b) instead of `if`, use tensor methods "
    "(x.sqrt(), x.clamp(min=a)) instead of math, min and max, or make the keyword a bool or a string"
)


def rule_error(location: str, problem: str) -> InvalidRule:
    """Return an ``InvalidRule`` that says "the rule <problem>" and quotes the code at ``location``, a ``file:line``."""
    file, _, number = location.rpartition(":")
    source = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
    quote = f"\n    {source}" if source else ""
    return InvalidRule(f"{location}: the rule {problem}{quote}", location=location)


def program_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a program holds values of ``dtype``: int16 for bfloat16, and otherwise the same."""
    return torch.int16 if dtype == torch.bfloat16 else dtype


def check_operator(operator: str, location: str) -> None:
    """Raise ``InvalidRule`` if no form of this operator, such as ``aten.mul.Tensor``, can be fused."""
    name = _short_name(operator)
    if name == "_local_scalar_dense":
        raise rule_error(location, HOST_READ)
    if name not in _KNOWN:
        raise rule_error(location, f"uses `{name.removeprefix('_')}`, {_CANNOT_FUSE}")


@dataclass
class _Cell:
    """The current value of a tensor. Aliases share a cell, so that a write in place reaches them all."""

    value: Value
    #: Whether the tensor shares memory with a ``view(dtype)``. The two have separate cells, so neither may be written.
    reinterpreted: bool = False


class Lowering:
    """Lowers the operations of one graph in order, keeping a cell for each tensor.

    ``sizes`` are the run-time scalars for the parameter's number of elements, and then for the size of each axis.
    """

    def __init__(self, builder: ProgramBuilder, bindings: Bindings, shape: SampleShape, sizes: Sequence[Value]) -> None:
        self.builder, self.bindings, self._shape, self._sizes = builder, bindings, shape, sizes
        self.cells: dict[int, _Cell] = {}
        self._global_sums = 0
        #: Whether an operation named an axis, so that the program is only right for parameters of this rank.
        self.uses_rank = False

    def run(self, graph: Graph, input_values: Mapping[int, Value]) -> dict[int, Value]:
        """Emit the graph, and return its outputs. Inputs and outputs are keyed by tensor id."""
        for key in graph.inputs:
            if self.bindings.tensors[key] in input_values:
                self.cells[key] = _Cell(input_values[self.bindings.tensors[key]])
        for operation in graph.operations:
            if not isinstance(operation, Init | Drop):
                self._add(operation)
        return {self.bindings.tensors[key]: self.cells[key].value for key in graph.outputs}

    def _add(self, operation: Operation) -> None:
        name, arguments = _functional_name(operation), dict(operation.arguments)
        self._check(operation, name, arguments)
        (result,) = operation.results
        if operation.operator == "aten.view.dtype":
            source = self.cells[arguments["self"].id]
            source.reinterpreted = True
            self.cells[result.id] = _Cell(source.value.bitcast(program_dtype(result.dtype)), True)
        elif name in _ALIASES or name in _RESHAPES:
            self.uses_rank |= name in _RESHAPES
            self.cells[result.id] = self.cells[arguments["self"].id]
        elif operation.writes:
            if self.cells[result.id].reinterpreted:
                raise rule_error(operation.location, "writes in place through view(dtype); clone it first")
            self.cells[result.id].value = self._compute(operation, name, arguments, result)
        else:
            self.cells[result.id] = _Cell(self._compute(operation, name, arguments, result))

    def _check(self, operation: Operation, name: str, arguments: Mapping[str, Any]) -> None:
        """Raise ``InvalidRule`` if this form of the operator, one of its tensors or a dtype cannot be fused."""
        extents = [self._extent(ref) for ref in operation.tensors()]
        supported = len(operation.results) == 1 and not arguments.get("decimals")
        if operation.operator == "aten.view.dtype":
            supported = len({ref.dtype.itemsize for ref in operation.tensors()}) == 1
        elif name in _RESHAPES:
            supported = name == "expand" or len(set(extents)) == 1
        elif name == "index_put":  # only ``x[mask] = number``
            masks = [(index.dtype, index.shape) for index in arguments["indices"] if index is not None]
            is_mask = masks == [(torch.bool, arguments["self"].shape)]
            supported = is_mask and not arguments["values"].shape and not arguments["accumulate"]
        elif name in ("max", "min") and not supported:
            raise rule_error(operation.location, f"uses `{name}` along an axis, which also finds indices; use a{name}")
        elif name == _CALL and extents[0] != Extent.ELEMENT:
            raise rule_error(operation.location, "gives orthogonalize a tensor that is not shaped like the parameter")
        elif arguments.get("size"):
            supported = False
        if not supported or None in extents:
            raise rule_error(operation.location, f"uses `{name}`, {_CANNOT_FUSE}")
        for ref in operation.tensors():
            if ref.status != "new" and ref.id not in self.cells:
                raise rule_error(
                    operation.location,
                    "uses a tensor that is not one of its arguments. Declare it as state, or pass a "
                    "number as a keyword",
                )
            if ref.dtype not in _SUPPORTED_DTYPES:
                raise rule_error(operation.location, f"uses {ref.dtype}; keep to the dtype of its arguments")

    def _compute(self, operation: Operation, name: str, arguments: dict[str, Any], result: TensorRef) -> Value:
        """Emit the instructions for one operation, and return its result."""
        dtype = result.dtype
        if name in REDUCTIONS:
            return self._reduce(operation, name, arguments, result)
        if name == _GLOBAL_SUM:
            return self._global_sum(operation, self._read(arguments["self"], dtype))
        if name == _CALL:
            argument = self.cells[arguments["self"].id].value
            return self.builder.apply("call", program_dtype(dtype), argument, extent=Extent.ELEMENT)
        if name in _COPIES:
            return self._read(arguments[_COPIES[name]], dtype)
        if name in _FILLS:
            return _convert(self.builder.const(_FILLS[name], torch.int64), torch.int64, dtype)
        if name in _SELECTS:
            condition, then, otherwise = (arguments[key] for key in _SELECTS[name])
            condition = condition[0] if isinstance(condition, tuple) else condition
            chosen = self._read(then, dtype), self._read(otherwise, dtype)
            return self._read(condition, torch.bool).select(*chosen)

        operands = [value for key, value in arguments.items() if key not in _NON_OPERANDS]
        common = self._promoted(operands) if name in PREDICATES else dtype
        if common in _HALF_DTYPES or (name in FLOATING and not common.is_floating_point):
            raise rule_error(operation.location, f"computes `{name}` in {common}; convert with .float() first")
        values = [None if operand is None else self._read(operand, common) for operand in operands]
        return (ARITHMETIC.get(name) or FLOATING.get(name) or PREDICATES[name])(*values).to(dtype)

    def _reduce(self, operation: Operation, name: str, arguments: dict[str, Any], result: TensorRef) -> Value:
        operand = arguments["self"]
        if operand.dtype in _HALF_DTYPES:
            raise rule_error(operation.location, f"computes `{name}` in {operand.dtype}; convert with .float() first")
        self.uses_rank |= arguments.get("dim") not in (None, ())
        source, target = self._extent(operand), self._extent(result)
        assert source is not None and target is not None
        rank = len(self._shape.sizes)
        axes = set(target.reduced_axes(rank)) - set(source.reduced_axes(rank))
        sizes = self._sizes[:1] if len(axes) == rank else [self._sizes[1 + axis] for axis in sorted(axes)]
        count = functools.reduce(Value.__mul__, sizes, self.builder.const(1, torch.float64))
        # Flags are counted in float32, which is exact within the part of a tensor that is summed before widening.
        is_wide = operand.dtype not in (torch.float32, torch.bool) or arguments.get("dtype") == torch.float64
        value = self._read(operand, torch.float64 if is_wide else torch.float32)
        options = {key: self.bindings.scalars[v.index] if isinstance(v, Slot) else v for key, v in arguments.items()}
        reduced = REDUCTIONS[name](Reducer(source, target, count), value, options)
        return _convert(reduced, reduced.dtype, result.dtype)

    def _global_sum(self, operation: Operation, term: Value) -> Value:
        if self.builder.finish([term]).depending_on("call"):
            raise rule_error(
                operation.location,
                "takes a global_sum of something that depends on orthogonalize, but the workspace holds the results "
                "of only a few matrices at a time",
            )
        self._global_sums += 1
        number = str(self._global_sums - 1)
        return self.builder.apply("global_sum", term.dtype, term, literal=number, extent=Extent.OPTIMIZER)

    def _extent(self, ref: TensorRef) -> Extent | None:
        return self._shape.extent_of([self.bindings.shapes[dimension] for dimension in ref.shape])

    def _read(self, operand: TensorRef | Slot, dtype: torch.dtype) -> Value:
        """Return a tensor's current value, or a literal number as a constant, converted to ``dtype``."""
        if isinstance(operand, Slot):
            number = self.bindings.scalars[operand.index]
            assert not isinstance(number, complex)  # it would have made a complex result
            source = torch.float64 if isinstance(number, float) else torch.int64
            value = self.builder.const(number, source)
        else:
            value, source = self.cells[operand.id].value, operand.dtype
        return _convert(value, source, dtype)

    def _promoted(self, operands: list[TensorRef | Slot]) -> torch.dtype:
        """Return the dtype to which torch promotes the one or two operands of a predicate."""
        stand_ins: list[Any] = [
            self.bindings.scalars[operand.index]
            if isinstance(operand, Slot)
            else torch.empty((1,) * len(operand.shape), dtype=operand.dtype, device="cpu")
            for operand in operands
        ]
        return torch.result_type(stand_ins[0], stand_ins[-1])


def _functional_name(operation: Operation) -> str:
    """Return the operation's name in the tables."""
    mode = dict(operation.arguments).get("rounding_mode")
    return f"{mode}_divide" if mode else _short_name(operation.operator)


def _short_name(operator: str) -> str:
    """Return ``mul`` for both ``aten.mul.Tensor`` and ``aten.mul_.Scalar``."""
    namespace, name, *_ = operator.split(".")
    if namespace != "aten":
        return operator
    return name if name.endswith("__") else name.removesuffix("_")


def _convert(value: Value, source: torch.dtype, dtype: torch.dtype) -> Value:
    """Convert ``value`` from ``source`` to ``dtype``. On either side, bfloat16 is held as its bits in an int16."""
    if source == dtype:
        return value
    if source == torch.bfloat16:
        value = (value.to(torch.int32) << 16).bitcast(torch.float32)
    elif torch.float16 in (source, dtype):
        value = value.to(torch.float32)
    return _to_bfloat16(value.to(torch.float32)) if dtype == torch.bfloat16 else value.to(dtype)


def _to_bfloat16(value: Value) -> Value:
    """Round a float32 to the nearest bfloat16, with ties to even, and return its bits."""
    bits = value.bitcast(torch.int32)
    nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return value.is_nan().select(0x7FC0, nearest_even).to(torch.int16)
