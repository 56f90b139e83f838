"""Programs that the CPU back end has rewritten for 16-bit lanes, against torch's operators on the originals."""

import random

import pytest
import torch

from fusestep.backends.cpu.narrowing import narrowed
from fusestep.backends.cpu.standalone import compile_elementwise
from fusestep.backends.portable.interpreter import evaluate
from fusestep.compiler import formats
from fusestep.compiler.program import COMPARISONS, Extent, ProgramBuilder
from fusestep.compiler.tracing import Input, trace

DTYPES = (torch.int8, torch.int16, torch.int16, torch.int32, torch.int32)
EDGES = (0, 1, -1, 0x7FFF, 0x8000, 0xFFFF, 0x10000, -0x10000, 0x7F00000, 0x7FFFFFFF, -(2**31))


def random_program(rng):
    builder = ProgramBuilder()
    inputs = [builder.input(dtype, Extent.ELEMENT) for dtype in DTYPES]
    values = [value.to(torch.int32) for value in inputs]

    def other():
        return rng.choice(values) if rng.random() < 0.6 else builder.const(rng.choice(EDGES), torch.int32)

    def condition():
        return rng.choice(values).call(rng.choice(COMPARISONS), other())

    makers = (
        lambda a: a.call(rng.choice(("and", "or", "xor", "add", "sub")), other()),
        lambda a: a.call(rng.choice(("shl", "shr")), rng.choice((0, 4, 15, 16, 20, 31))),
        lambda a: a & -0x10000,
        lambda a: a.call(rng.choice(COMPARISONS), b := other()).select(a, b),
        lambda a: condition().call(rng.choice(("and", "or", "xor")), condition()).select(a, other()),
    )
    for _ in range(30):
        values.append(rng.choice(makers)(rng.choice(values)))
    return builder.finish(
        [form for v in values[5:] for form in (rng.choice((v, v.to(torch.int8))), (v >> 16).to(torch.int16))]
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_keeps_its_bits(seed):
    program, size = random_program(random.Random(seed)), 1003  # whole vectors, and then single elements
    torch.manual_seed(seed)
    edges = torch.tensor(EDGES)
    inputs = [
        torch.where(
            torch.rand(size) < 0.5, edges[torch.randint(len(EDGES), (size,))], torch.randint(2**32, (size,))
        ).to(dtype)
        for dtype in DTYPES
    ]
    results = [torch.empty(size, dtype=dtype) for dtype in program.output_dtypes]
    compile_elementwise(narrowed(program))(inputs, [], results)
    for result, expected in zip(results, evaluate(program, inputs), strict=True):
        assert torch.equal(result, expected.expand(size))


@pytest.mark.parametrize("fmt", [formats.SIGNED, formats.UNSIGNED, formats.EXACT[torch.bfloat16]])
def test_a_format_loads_with_no_arithmetic_in_32_bits(fmt):
    program = narrowed(trace(lambda *stored: [fmt.load(*stored)], [Input(dtype) for dtype in fmt.dtypes]))
    assert {i.op for i in program.instructions if i.dtype.itemsize == 4} == {"join", "bitcast", "restore"}
