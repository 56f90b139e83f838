"""Turn a graph of elementwise torch operators into a program of primitives."""

from __future__ import annotations

import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusestep.compiler.operators import ARITHMETIC, FLOATING, PREDICATES
from fusestep.compiler.program import ProgramBuilder, Value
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


def lower(
    graph: Graph, bindings: Bindings, builder: ProgramBuilder, input_values: Mapping[int, Value]
) -> dict[int, Value]:
    """Emit the graph into ``builder``, and return its outputs. Inputs and outputs are keyed by tensor id."""
    lowering = _Lowering(builder, bindings)
    for key in graph.inputs:
        if bindings.tensors[key] in input_values:
            lowering.cells[key] = _Cell(input_values[bindings.tensors[key]])
    for operation in graph.operations:
        if not isinstance(operation, Init | Drop):
            lowering.add(operation)
    return {bindings.tensors[key]: lowering.cells[key].value for key in graph.outputs}


@dataclass
class _Cell:
    """The current value of a tensor. Aliases share a cell, so that a write in place reaches them all."""

    value: Value
    #: Whether the tensor shares memory with a ``view(dtype)``. The two have separate cells, so neither may be written.
    reinterpreted: bool = False


class _Lowering:
    """Lowers the operations of one graph in order, keeping a cell for each tensor."""

    def __init__(self, builder: ProgramBuilder, bindings: Bindings) -> None:
        self.builder = builder
        self.bindings = bindings
        self.cells: dict[int, _Cell] = {}

    def add(self, operation: Operation) -> None:
        name = _functional_name(operation)
        self._check(operation, name)
        arguments = dict(operation.arguments)
        (result,) = operation.results
        if name in _ALIASES:
            self.cells[result.id] = self.cells[arguments["self"].id]
        elif name == "view":
            source = self.cells[arguments["self"].id]
            source.reinterpreted = True
            self.cells[result.id] = _Cell(source.value.bitcast(program_dtype(result.dtype)), True)
        elif operation.writes:
            if self.cells[result.id].reinterpreted:
                raise rule_error(operation.location, "writes in place through view(dtype); clone it first")
            self.cells[result.id].value = self._compute(operation, name, arguments, result.dtype)
        else:
            self.cells[result.id] = _Cell(self._compute(operation, name, arguments, result.dtype))

    def _check(self, operation: Operation, name: str) -> None:
        """Raise ``InvalidRule`` if the operator, one of its tensors or a dtype cannot be used in a kernel."""
        if name == "_local_scalar_dense":
            raise rule_error(operation.location, HOST_READ)
        tables = (ARITHMETIC, FLOATING, PREDICATES, _ALIASES, _COPIES, _FILLS, _SELECTS)
        supported = any(name in table for table in tables)
        if operation.operator == "aten.view.dtype":
            supported = len({ref.dtype.itemsize for ref in operation.tensors()}) == 1
        arguments = dict(operation.arguments)
        if name == "index_put":  # only ``x[mask] = number``
            masks = [getattr(index, "dtype", None) for index in arguments["indices"]]
            supported = masks == [torch.bool] and not arguments["values"].shape and not arguments["accumulate"]
        if not supported or arguments.get("size") or arguments.get("decimals"):
            raise rule_error(
                operation.location,
                f"uses `{name}`, which cannot be fused in this form. Each element may depend only on the same "
                "element of the inputs, through arithmetic, powers, roots, exp, log, trigonometry, abs, sign, "
                "lerp, clamp, maximum, comparisons or where; make a new tensor with zeros_like",
            )
        for ref in operation.tensors():
            if ref.status != "new" and ref.id not in self.cells:
                raise rule_error(
                    operation.location,
                    "uses a tensor that is not one of its arguments. Declare it as state, or pass a "
                    "number as a keyword",
                )
            if ref.dtype not in _SUPPORTED_DTYPES:
                raise rule_error(operation.location, f"uses {ref.dtype}; keep to the dtype of its arguments")

    def _compute(self, operation: Operation, name: str, arguments: dict[str, Any], dtype: torch.dtype) -> Value:
        """Emit the instructions for one operation, and return its result as ``dtype``."""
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
    """Return the operator's name in the tables: ``mul`` for both ``aten.mul.Tensor`` and ``aten.mul_.Scalar``."""
    namespace, name, *_ = operation.operator.split(".")
    if namespace != "aten":
        return operation.operator
    if mode := dict(operation.arguments).get("rounding_mode"):
        return f"{mode}_divide"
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
