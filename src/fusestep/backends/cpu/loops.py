"""Emit branches, and loops over the elements of tensors, as LLVM IR."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fusestep.backends.cpu.ops import TYPES, LlvmEmitter, Register
from fusestep.compiler import codes

#: How many bytes ahead ``_load_stream`` prefetches.
_AHEAD = 512


class TensorPointer(NamedTuple):
    """A tensor in the generated code. ``base`` is the name of the pointer to its first element."""

    base: str
    dtype: torch.dtype
    #: How many elements each value serves: 1, or ``codes.BLOCK`` for the scales of 8-bit state.
    span: int


class LoopEmitter(LlvmEmitter):
    """Adds control flow to ``LlvmEmitter``. The caller emits a loop's or a branch's body inside its context."""

    def alloca(self, dtype: torch.dtype, count: int) -> str:
        """Return stack memory for ``count`` values. It is declared at the function's start, outside all loops."""
        name = f"%stack{len(self._stack)}"
        self._stack.append(f"  {name} = alloca {TYPES[dtype]}, i64 {count}, align 64")
        return name

    def _load_stream(self, tensor: TensorPointer, index: str, lanes: int) -> Register:
        """Emit the load of the values that serve ``lanes`` elements from ``index`` on."""
        at = self._index_in(tensor, index)
        return self._load_and_prefetch(tensor.base, at, tensor.dtype, lanes // tensor.span, _AHEAD)

    def _store_stream(self, value: Register, tensor: TensorPointer, index: str, lanes: int) -> None:
        self.store(self.broadcast(value, lanes // tensor.span), tensor.base, self._index_in(tensor, index))

    def _index_in(self, tensor: TensorPointer, index: str) -> str:
        return index if tensor.span == 1 else self.name(f"udiv i64 {index}, {tensor.span}")

    def _load_and_prefetch(self, base: str, index: str, dtype: torch.dtype, lanes: int, ahead: int) -> Register:
        """Emit a load, and prefetch ``ahead`` bytes past it. The CPU's own prefetcher stops at page boundaries."""
        for line in range(0, lanes * dtype.itemsize if lanes > 1 else 0, 64):
            self.prefetch(base, index, dtype, ahead + line)
        return self.load(base, index, dtype, lanes)

    @contextmanager
    def _padded(
        self, tensors: list[TensorPointer], written: list[bool], start: str, stop: str
    ) -> Iterator[list[TensorPointer]]:
        """Copy fewer than ``codes.BLOCK`` elements of each tensor to the stack, pad with zeros, and yield the copies.

        Afterwards, the copies of the ``written`` tensors are copied back.
        """
        count = self.name(f"sub i64 {stop}, {start}")
        moves, scratch = [], [self.alloca(tensor.dtype, codes.BLOCK) for tensor in tensors]
        for tensor, buffer in zip(tensors, scratch, strict=True):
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
        yield [tensor._replace(base=buffer) for tensor, buffer in zip(tensors, scratch, strict=True)]
        self.lane_mask = None
        for move in itertools.compress(moves, written):
            self.copy(*move)

    def _elements(self, start: str, stop: str, lanes: int) -> Iterator[tuple[str, int]]:
        """Emit a loop over whole vectors, then one over the remaining elements. Yield the index and lanes in each."""
        middle = self._end_of_vectors(start, stop, lanes)
        for first, last, width in ((start, middle, lanes), (middle, stop, 1))[: 1 + (lanes > 1)]:
            with self._for(first, last, width) as index:
                yield index, width

    def _end_of_vectors(self, start: str, stop: str, lanes: int) -> str:
        """Emit the index at which whole vectors from ``start`` end. ``lanes`` must be a power of two."""
        whole = self.name(f"and i64 {self.name(f'sub i64 {stop}, {start}')}, {-lanes}")
        return self.name(f"add i64 {start}, {whole}")

    @contextmanager
    def _function(self, name: str) -> Iterator[None]:
        self.add(f"define void @{name}(ptr %context) nounwind {{", "entry:")
        self._stack: list[str] = []
        self.add("")
        first_line = len(self.lines) - 1
        yield
        self.lines[first_line] = "\n".join(self._stack)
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
