"""Run a program with one torch call for each instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusestep.backends.scratch import float64_device
from fusestep.compiler import codes
from fusestep.compiler.program import PRIMITIVES, Instruction, Program

_TORCH_NAMES = {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "shl": "bitwise_left_shift",
    "shr": "bitwise_right_shift",
}
#: The torch function for each primitive. ``apply`` handles ``convert`` and ``bitcast``, which need a dtype.
OPS: dict[str, Callable[..., Tensor]] = {
    op: getattr(torch, _TORCH_NAMES.get(op, op)) for op in PRIMITIVES if op not in ("convert", "bitcast", "block_max")
} | {"block_max": codes.block_max}
#: Large tensors are taken in pieces of this many elements, which bounds the memory of intermediate values.
PIECE = 1 << 20


def evaluate(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run a program, and return its results. Any input may be on the CPU, and the others on one device."""
    return program.run(inputs, _apply_anywhere)


def apply(op: str, dtype: torch.dtype, operands: Sequence[Tensor]) -> Tensor:
    """Apply a primitive whose result has ``dtype`` to operands on one device."""
    if op == "convert":
        return convert(operands[0], dtype)
    if op == "bitcast":
        return operands[0].view(dtype)
    if op == "div" and not dtype.is_floating_point:
        return operands[0] // operands[1]
    return OPS[op](*operands)


def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a tensor in ``dtype``. If its device lacks that, move it first: in one call, MPS would write nothing."""
    return (tensor.to(float64_device(tensor.device)) if dtype == torch.float64 else tensor).to(dtype)


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a 1D view of a dense tensor's real elements, in memory order, with its bits read as ``dtype``."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real.as_strided((real.numel(),), (1,)).view(dtype)


def _apply_anywhere(instruction: Instruction, operands: list[Tensor]) -> Tensor:
    if instruction.op == "const":
        return torch.full((), instruction.constant, dtype=instruction.dtype, device="cpu")
    if elsewhere := [operand.device for operand in operands if not operand.is_cpu]:
        is_wide = torch.float64 in (instruction.dtype, operands[-1].dtype)
        operands = [moved(operand, float64_device(elsewhere[0]) if is_wide else elsewhere[0]) for operand in operands]
    return apply(instruction.op, instruction.dtype, operands)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on ``device``. A number from the CPU is filled in there, since a copy would wait."""
    if tensor.is_cpu and not tensor.ndim and device.type != "cpu":
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    return tensor.to(device)
