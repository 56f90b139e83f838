"""Convert to and from float16 in integer arithmetic, for CPUs that have no instructions to do so.

On such a CPU, LLVM would call helper functions that the process may lack, and the call would crash.
"""

from __future__ import annotations

import torch

from fusestep.compiler.program import Instruction, Program, ProgramBuilder, Value

#: The difference between the exponent biases of float32 and float16, at the position of float32's exponent.
_REBIAS = (127 - 15) << 23


def without_half(program: Program) -> Program:
    """Return an equivalent program in which every float16 value is held as the int16 with the same bits."""
    builder = ProgramBuilder()

    def stored_as(dtype: torch.dtype) -> torch.dtype:
        return torch.int16 if dtype == torch.float16 else dtype

    def apply(instruction: Instruction, operands: list[Value]) -> Value:
        source = program.instructions[instruction.operands[0]].dtype if operands else None
        if instruction.op == "const" and instruction.dtype == torch.float16:
            return _narrow(builder.const(instruction.constant, torch.float32))
        if instruction.op == "convert" and torch.float16 in (source, instruction.dtype):
            return _widen(operands[0]) if source == torch.float16 else _narrow(operands[0])
        if instruction.op == "bitcast":
            return operands[0].bitcast(stored_as(instruction.dtype))
        return (
            builder.apply(instruction.op, stored_as(instruction.dtype), *operands)
            if operands
            else builder.copy(instruction, [])
        )

    inputs = [builder.input(stored_as(spec.dtype), spec.extent) for spec in program.inputs]
    return builder.finish(program.run(inputs, apply))


def _widen(half: Value) -> Value:
    """Convert the bits of a float16 to a float32."""
    bits = half.to(torch.int32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.to(torch.float32) * 2.0**-24).bitcast(torch.int32)
    normal = (magnitude > 0x7BFF).select((magnitude << 13) | 0x7F800000, (magnitude << 13) + _REBIAS)
    return ((magnitude < 0x400).select(subnormal, normal) | ((bits & 0x8000) << 16)).bitcast(torch.float32)


def _narrow(single: Value) -> Value:
    """Round a float32 to the nearest float16, with ties to even, and return its bits."""
    bits = single.bitcast(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    # Next to 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
    subnormal = (single.call("abs") + 0.5).bitcast(torch.int32) - 0x3F000000
    normal = (magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    finite = (magnitude < 0x38800000).select(subnormal, (normal > 0x7C00).select(0x7C00, normal))
    return (single.is_nan().select(0x7E00, finite) | ((bits >> 16) & 0x8000)).to(torch.int16)
