"""The plain torch back end, which runs on any device: each primitive is one torch call, and nothing is fused."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusestep.backends.backend import Backend, Elementwise, Operands, float64_device
from fusestep.compiler import codes
from fusestep.compiler.passes import CONTROL, SETTINGS, Variant, decide
from fusestep.compiler.program import PRIMITIVES, Instruction, Program

_TORCH_NAMES = {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "shl": "bitwise_left_shift",
    "shr": "bitwise_right_shift",
}
#: The torch function for each primitive. ``evaluate`` handles ``convert`` and ``bitcast``, which need a dtype.
OPS: dict[str, Callable[..., Tensor]] = {
    op: getattr(torch, _TORCH_NAMES.get(op, op)) for op in PRIMITIVES if op not in ("convert", "bitcast", "block_max")
} | {"block_max": codes.block_max}
#: Tensors are updated in pieces of this many elements, which bounds the memory of a program's intermediate values.
PIECE = 1 << 20


def evaluate(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run a program on tensors, and return its results. Constants are made on the device of the first input."""
    device = inputs[0].device

    def apply(instruction: Instruction, operands: list[Tensor]) -> Tensor:
        if instruction.op == "const":
            return torch.full((), instruction.constant, dtype=instruction.dtype, device=device)
        if instruction.op == "convert":
            return operands[0].to(instruction.dtype)
        if instruction.op == "bitcast":
            return operands[0].view(instruction.dtype)
        if operands[0].device != device and any(operand.ndim for operand in operands):
            operands = [operand.to(device) for operand in operands]
        return OPS[instruction.op](*operands)

    return program.run(inputs, apply)


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a 1D view of a dense tensor's real elements, in memory order, as a ``dtype`` of the same width."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real.as_strided((real.numel(),), (1,)).view(dtype)


class TorchBackend(Backend):
    """Interprets the programs with torch operations, one parameter after another."""

    description = "plain torch (not fused)"

    @classmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        def run(reads: Sequence[Tensor], scalars: Sequence[float], writes: Sequence[Tensor]) -> None:
            scalar_tensors = torch.tensor(scalars, dtype=torch.float64, device="cpu").unbind()
            tensors = map(flat, (*reads, *writes), (*program.tensor_dtypes, *program.output_dtypes))
            for pieces in zip(*(tensor.split(PIECE) for tensor in tensors), strict=True):
                results = evaluate(program, [*pieces[: len(reads)], *scalar_tensors])
                for target, result in zip(pieces[len(reads) :], results, strict=True):
                    target.copy_(result)

        return run

    def bind(self, operands: Operands) -> None:
        values = torch.tensor(operands.scalars.values, dtype=torch.float64, device="cpu")
        self._scalars = values.pin_memory() if self.device.type == "cuda" else values  # so that the copy does not wait
        self._scalars = self._scalars.to(float64_device(self.device), non_blocking=self.device.type == "cuda")
        operands.scalars.write_device_values(self._scalars)

    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        scales = self._scalars[SETTINGS.index("fixed_scale")], control[CONTROL.index("dynamic_scale")]
        sums = [torch.zeros_like(scales[0])]
        for index, entry in enumerate(self.entries):
            if entry.norm_weight and (tensors := self._tensors(operands, index)):
                for piece in tensors[1].split(PIECE):
                    (squares,) = evaluate(entry.variant.square, [piece.to(control.device), *scales])
                    sums.append(squares.sum() * entry.norm_weight)
        return torch.stack(sums)

    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        squares = control.new_zeros(()) if sums is None else sums.sum()
        decision = decide(evaluate, squares, self._scalars[: len(SETTINGS)].unbind(), control.unbind())
        self._not_skipped = (decision.skipped == 0).to(self.device)
        #: The new step count and the coefficients of each entry that has a gradient, by the entry's index.
        self._decided: dict[int, tuple[Tensor, list[Tensor]]] = {}
        for index, entry in enumerate(self.entries):
            if tensors := self._tensors(operands, index):
                step = (tensors[0] + 1).to(control.device).to(torch.float64)
                scalars = self._scalars[entry.scalars_start : entry.scalars_start + entry.variant.scalar_count]
                coefficients = evaluate(entry.variant.coefficients, [step, decision.unscale, decision.clip, *scalars])
                self._decided[index] = tensors[0] + self._not_skipped, coefficients
        control.copy_(torch.stack(list(decision.control)))

    def update(self, operands: Operands, control: Tensor, entries: range) -> None:
        for index in filter(self._decided.__contains__, entries):
            (counter, *tensors), (count, coefficients) = self._tensors(operands, index), self._decided[index]
            entry = self.entries[index]
            splits = (tensor.split(PIECE // span) for tensor, span in zip(tensors, entry.variant.spans, strict=True))
            for start, pieces in zip(itertools.count(entry.noise_offset, PIECE), zip(*splits, strict=True)):
                self._update_piece(entry.variant, pieces, start, coefficients)
            counter.copy_(count)

    def _update_piece(self, variant: Variant, pieces: Sequence[Tensor], start: int, coefficients: list[Tensor]) -> None:
        size, spans = len(pieces[0]), variant.spans
        inputs = [p if span == 1 else codes.repeat_per_element(p, size) for p, span in zip(pieces, spans, strict=True)]
        if variant.takes_element_index:
            inputs.append(torch.arange(start, start + size, device=self.device).to(torch.int32))
        results = evaluate(variant.update, [*inputs, *coefficients])
        # A result may alias an input, so nothing is written until every new value has been computed.
        chosen = [torch.where(self._not_skipped, new, old) for new, old in zip(results, inputs[1:], strict=False)]
        for target, result, span in zip(pieces[1:], chosen, spans[1:], strict=True):
            target.copy_(result[::span])

    def _tensors(self, operands: Operands, index: int) -> list[Tensor]:
        """Return an entry's step counter and then its flattened tensors, or an empty list if it has no gradient."""
        entry = self.entries[index]
        present = [tensor for i in entry.tensors if (tensor := operands.tensors[i]) is not None]
        return (
            [present[0], *map(flat, present[1:], entry.variant.stored_dtypes)]
            if len(present) == len(entry.tensors)
            else []
        )
