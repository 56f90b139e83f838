"""Emit branches, and loops over the elements of tensors, as LLVM IR."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fusestep.backends.cpu.ops import TYPES, LlvmEmitter, Register
from fusestep.compiler import codes
from fusestep.compiler.program import Program

#: How many bytes ahead ``_map`` prefetches.
_AHEAD = 512


class TensorPointer(NamedTuple):
    """A tensor in the generated code. ``base`` is the name of the pointer to its first element."""

    base: str
    dtype: torch.dtype
    #: How many elements each value serves: 1, or ``codes.BLOCK`` for the scales of 8-bit state.
    span: int


class LoopEmitter(LlvmEmitter):
    """Adds control flow to ``LlvmEmitter``. The caller emits a loop's or a branch's body inside its context."""

    def _map(
        self,
        program: Program,
        reads: list[TensorPointer],
        others: list[Register],
        writes: list[TensorPointer],
        index: str,
        lanes: int,
    ) -> None:
        """Emit the work on ``lanes`` elements: load ``reads``, run the program with ``others``, store to ``writes``."""
        values = [
            self._load_and_prefetch(t.base, self._index_in(t, index), t.dtype, lanes // t.span, _AHEAD) for t in reads
        ]
        for tensor, result in zip(writes, self.run(program, values + others), strict=True):
            self.store(self.broadcast(result, lanes // tensor.span), tensor.base, self._index_in(tensor, index))

    def _index_in(self, tensor: TensorPointer, index: str) -> str:
        return index if tensor.span == 1 else self.name(f"udiv i64 {index}, {tensor.span}")

    def _load_and_prefetch(self, base: str, index: str, dtype: torch.dtype, lanes: int, ahead: int) -> Register:
        """Emit a load, and prefetch ``ahead`` bytes past it. The CPU's own prefetcher stops at page boundaries."""
        for line in range(0, lanes * dtype.itemsize if lanes > 1 else 0, 64):
            self.prefetch(base, index, dtype, ahead + line)
        return self.load(base, index, dtype, lanes)

    @contextmanager
    def _padded(
        self, tensors: list[TensorPointer], scratch: list[str], start: str, stop: str
    ) -> Iterator[list[TensorPointer]]:
        """Copy fewer than ``codes.BLOCK`` elements of each tensor to ``scratch``, pad with zeros, and yield the copies.

        Afterwards, every copy but the first, which is the gradient, is written back.
        """
        count = self.name(f"sub i64 {stop}, {start}")
        moves = []
        for tensor, buffer in zip(tensors, scratch, strict=False):
            source = self.name(
                f"getelementptr {TYPES[tensor.dtype]}, ptr {tensor.base}, i64 {self._index_in(tensor, start)}"
            )
            size = self.name(f"mul i64 {count if tensor.span == 1 else 1}, {tensor.dtype.itemsize}")
            self.store(Register("zeroinitializer", tensor.dtype, codes.BLOCK), buffer, 0)
            self.copy(buffer, source, size)
            moves.append((source, buffer, size))
        lanes = self.consecutive(Register("0", torch.int32), codes.BLOCK)
        limit = self.broadcast(self.value(f"trunc i64 {count} to i32", torch.int32), codes.BLOCK)
        self.lane_mask = self.value(f"icmp slt {lanes}, {limit.name}", torch.bool, codes.BLOCK)
        yield [tensor._replace(base=buffer) for tensor, buffer in zip(tensors, scratch, strict=False)]
        self.lane_mask = None
        for move in moves[1:]:
            self.copy(*move)

    def _elements(self, start: str, stop: str, lanes: int) -> Iterator[tuple[str, int]]:
        """Emit a loop over whole vectors, then one over the remaining elements. Yield the index and lanes in each."""
        middle = self._end_of_vectors(start, stop, lanes)
        for first, last, width in ((start, middle, lanes), (middle, stop, 1)):
            with self._for(first, last, width) as index:
                yield index, width

    def _end_of_vectors(self, start: str, stop: str, lanes: int) -> str:
        """Emit the index at which whole vectors from ``start`` end. ``lanes`` must be a power of two."""
        whole = self.name(f"and i64 {self.name(f'sub i64 {stop}, {start}')}, {-lanes}")
        return self.name(f"add i64 {start}, {whole}")

    @contextmanager
    def _function(self, name: str) -> Iterator[None]:
        self.add(f"define void @{name}(ptr %context) nounwind {{", "entry:")
        yield
        self.add("  ret void", "}")

    @contextmanager
    def _if(self, condition: str) -> Iterator[None]:
        label = self._label()
        self.add(f"  br i1 {self.name(condition)}, label %{label}.then, label %{label}.end", f"{label}.then:")
        yield
        self.add(f"  br label %{label}.end", f"{label}.end:")

    @contextmanager
    def _for(self, start: str, stop: str, stride: int) -> Iterator[str]:
        label = self._label()
        index = f"%{label}.index"
        self.add(f"  br label %{label}.enter", f"{label}.enter:", f"  br label %{label}.test", f"{label}.test:")
        self.add(f"  {index} = phi i64 [{start}, %{label}.enter], [%{label}.moved, %{label}.next]")
        with self._if(f"icmp slt i64 {index}, {stop}"):
            yield index
            self.add(f"  br label %{label}.next", f"{label}.next:")
            self.add(f"  %{label}.moved = add i64 {index}, {stride}", f"  br label %{label}.test", f"{label}.none:")

    def _label(self) -> str:
        return f"b{len(self.lines)}"
