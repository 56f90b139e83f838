"""Compile programs for the functional step, which passes its operands with each call instead of in a table."""

from __future__ import annotations

import array
import struct
from collections.abc import Callable, Sequence

from torch import Tensor

from fusestep._llvm import jit
from fusestep.backends.backend import Elementwise
from fusestep.backends.cpu import codegen, threads, vector_math
from fusestep.compiler.program import Program


def compile_scalars(program: Program) -> Callable[[Sequence[float]], list[float]]:
    """Compile a program whose inputs and results are float64 scalars into a function on Python floats."""
    library = jit.Library(codegen.scalars_source(program, jit.host()), jit.host(), vector_math.symbols())
    address, input_count, results = library.address("scalars"), len(program.inputs), [0.0] * len(program.outputs)

    def run(scalars: Sequence[float], _keep_loaded: jit.Library = library) -> list[float]:
        assert len(scalars) == input_count
        context = array.array("d", [*scalars, *results])
        threads.launch(address, context.buffer_info()[0])
        return context[input_count:].tolist()

    return run


def compile_elementwise(program: Program) -> Elementwise:
    """Compile a program into a function that applies it to every element of dense CPU tensors."""
    library = jit.Library(codegen.elementwise_source(program, jit.host()), jit.host(), vector_math.symbols())
    address = library.address("elementwise")

    def run(
        reads: Sequence[Tensor], scalars: Sequence[float], writes: Sequence[Tensor], _keep_loaded: jit.Library = library
    ) -> None:
        size = reads[0].numel()
        context = array.array("q", bytes(8 * codegen.CONTEXT_WORDS))
        context[codegen.BLOCK_COUNT] = -(-size // codegen.BLOCK)
        context.extend([size, *(tensor.data_ptr() for tensor in (*reads, *writes))])
        context.frombytes(struct.pack(f"{len(scalars)}d", *scalars))
        threads.launch(address, context.buffer_info()[0], size)

    return run
