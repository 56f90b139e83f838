"""Generate the LLVM IR of the guard's passes, measure and decide. ``sweep_codegen.py`` has the rules' passes.

Each pass is a function ``void name(context)``, where the *context* is an array of 64-bit words that holds its
arguments. ``decide`` runs on one thread. Every thread runs the other functions, and takes blocks (see
``backends/table.py``) from a shared counter. Each block has its own partial sums, so no result depends on which thread
took which block.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from fusestep._llvm.jit import Target
from fusestep.backends import table
from fusestep.backends.cpu.half import without_half
from fusestep.backends.cpu.loops import LoopEmitter, TensorPointer
from fusestep.backends.cpu.ops import Register, vector_type
from fusestep.compiler.passes import CONTROL, SETTINGS, decide
from fusestep.compiler.program import Program
from fusestep.tensor_check.markers import ABSENT

#: How many elements a thread takes at a time.
BLOCK = 1 << 16
#: How many elements one iteration of a loop handles: a cache line of float32.
LANES = 16
#: How many bytes ahead the measure pass prefetches.
_MEASURE_AHEAD = 1024

# The fields of the context. NEXT_BLOCK, the counter that threads contend for, has a cache line to itself.
# MIRROR is the first block plus the last, so that subtracting a block from it goes through them backwards.
SCALARS, ENTRIES, ENTRY_COUNT, OWNERS, BLOCK_COUNT, CONTROL_TENSOR, SUMS, SUM_COUNT, JOBS, MIRROR = range(10)
NEXT_BLOCK = 16
CONTEXT_WORDS = 24

_T = TypeVar("_T")
_I64, _F64 = torch.int64, torch.float64


def guard_source(layout: table.TableLayout, target: Target) -> str:
    """Return the IR of the functions ``measure`` and ``decide``."""
    source = _LlvmKernels(target)
    source.measure(layout)
    source.decide(layout)
    return source.text()


def elementwise_source(program: Program, target: Target) -> str:
    """Return the IR of the function ``elementwise``, which runs a program with no table.

    The usual fields of its context are followed by the size, the addresses to read and to write, and the scalars.
    """
    source = _LlvmKernels(target)
    source.elementwise(program)
    return source.text()


def scalars_source(program: Program, target: Target) -> str:
    """Return the IR of the function ``scalars``. Its context is the inputs, then room for the results, in float64."""
    source = _LlvmKernels(target)
    source.scalars(program)
    return source.text()


class FunctionEmitter(LoopEmitter):
    """Emits a module of CPU kernels, which find their work through the context."""

    def _for_target(self, program: Program) -> Program:
        """Return the program, with float16 emulated if the CPU has no instructions for it."""
        return program if self.target.has_half else without_half(program)

    def _accumulate(self, totals: str, value: Register, reduction: str = "sum", index: str = "0") -> None:
        old = self.load(totals, index, value.dtype, value.lanes)
        self.store(self.combine(old, value, reduction), totals, index)

    def _record(self, field: int, index: str, width: int) -> str:
        """Emit the pointer to a record of ``width`` words, in the table that a field of the context points to."""
        offset = self.name(f"mul i64 {index}, {width}")
        return self.name(f"getelementptr i64, ptr {self.load_pointer('%context', field)}, i64 {offset}")

    def _owner(self, block: str) -> str:
        return self.name(f"sext {self.load(self.load_pointer('%context', OWNERS), block, torch.int32)} to i64")

    def _range(self, number: str, size: Register, block: int) -> tuple[str, str]:
        """Emit the start and the stop of one of the blocks of ``block`` elements that cover ``size``."""
        start = self.name(f"mul i64 {number}, {block}")
        return start, self.call("llvm.smin.i64", _I64, 1, self.value(f"add i64 {start}, {block}", _I64), size).name

    def _for_each(self, selector: Register, choices: Sequence[_T]) -> Iterator[_T]:
        """Yield each choice inside a branch, so that what the caller emits runs only if ``selector`` is its index."""
        for index, choice in enumerate(choices):
            with self._if(f"icmp eq {selector}, {index}"):
                yield choice

    @contextmanager
    def _blocks(self, backwards: bool = False) -> Iterator[str]:
        """Emit a loop in which a thread takes blocks from the shared counter, and yield the block's index."""
        label = self._label()
        count = self.load("%context", BLOCK_COUNT, _I64)
        counter = self.name(f"getelementptr i64, ptr %context, i64 {NEXT_BLOCK}")
        self.add(f"  br label %{label}.take", f"{label}.take:")
        taken = self.name(f"atomicrmw add ptr {counter}, i64 1 monotonic")
        with self._if(f"icmp slt i64 {taken}, {count.name}"):
            yield self.name(f"sub {self.load('%context', MIRROR, _I64)}, {taken}") if backwards else taken
            self.add(f"  br label %{label}.take", f"{label}.none:")


class _LlvmKernels(FunctionEmitter):
    """Each public method adds the function of its name."""

    def measure(self, layout: table.TableLayout) -> None:
        """Emit the function that writes each block's sum of squared, unscaled gradients to the partial sums."""
        with self._function("measure"):
            fixed = self.load(self.load_pointer("%context", SCALARS), SETTINGS.index("fixed_scale"), _F64)
            control = self.load_pointer("%context", CONTROL_TENSOR)
            scales = [fixed, self.load(control, CONTROL.index("dynamic_scale"), _F64)]
            sums = self.load_pointer("%context", SUMS)
            # Keep several vectors of sums at once, to hide the latency of the additions.
            lanes = LANES * 2
            totals = {n: self.name(f"alloca {vector_type(_F64, n)}") for n in (lanes, 1)}
            # Go backwards, so that the gradients which the update reads first are still in cache.
            with self._blocks(backwards=True) as block:
                self._prefetch_gradient(block)
                entry = self._record(ENTRIES, self._owner(block), layout.width)
                number = self.name(f"sub i64 {block}, {self.load(entry, table.MEASURE_START, _I64).name}")
                start, stop = self._range(number, self.load(entry, table.SIZE, _I64), BLOCK)
                address = self._gradient_address(self._owner(block))
                for count, total in totals.items():
                    self.add(f"  store {vector_type(_F64, count)} zeroinitializer, ptr {total}")
                with self._if(f"icmp ne {address}, {ABSENT}"):
                    for variant in self._for_each(self.load(entry, table.VARIANT, _I64), layout.variants):
                        program = self._for_target(variant.unscaled)
                        gradient = self.name(f"inttoptr {address} to ptr")
                        for index, count in self._elements(start, stop, lanes):
                            value = self._load_and_prefetch(
                                gradient, index, program.inputs[0].dtype, count, _MEASURE_AHEAD
                            )
                            value = self.convert(self.run(program, [value, *scales])[0], _F64)
                            self._accumulate(totals[count], self.value(f"fmul {value}, {value.name}", _F64, count))
                wide, tail = (self.load(total, 0, _F64, count) for count, total in totals.items())
                reduce = f"llvm.vector.reduce.fadd.v{lanes}f64"
                squares, share = self.call(reduce, _F64, 1, tail, wide), self.load(entry, table.NORM_WEIGHT, _F64)
                self.store(self.value(f"fmul {squares}, {share.name}", _F64), sums, block)

    def decide(self, layout: table.TableLayout) -> None:
        """Emit the function that updates the control tensor, and writes each entry's step count and coefficients."""
        with self._function("decide"):
            scalars, control, sums = (self.load_pointer("%context", i) for i in (SCALARS, CONTROL_TENSOR, SUMS))
            total = self.name("alloca double")
            self.add(f"  store double 0.0, ptr {total}")
            with self._for("0", self.load("%context", SUM_COUNT, _I64).name, 1) as index:
                self._accumulate(total, self.load(sums, index, _F64))
            decision = decide(
                self.run,
                self.load(total, 0, _F64),
                [self.load(scalars, i, _F64) for i in range(len(SETTINGS))],
                [self.load(control, i, _F64) for i in range(len(CONTROL))],
            )
            for position, field in enumerate(decision.control):
                self.store(field, control, position)

            not_skipped = self.name(f"fcmp oeq {decision.skipped}, 0.0")
            with self._for("0", self.load("%context", ENTRY_COUNT, _I64).name, 1) as index:
                entry = self._record(ENTRIES, index, layout.width)
                self.store(Register("0", _I64), entry, table.STEP)
                address = self._gradient_address(index)
                self.store(address, entry, table.GRADIENT)
                present = self.name(f"icmp ne {address}, {ABSENT}")
                with self._if(f"and i1 {not_skipped}, {present}"):
                    count = self.load(self.load_pointer(entry, table.COUNTER), 0, _I64)
                    step = self.value(f"add {count}, 1", _I64)
                    self.store(step, entry, table.STEP)
                    shared = [self.value(f"sitofp {step} to double", _F64), decision.unscale, decision.clip]
                    group = self.name(f"getelementptr double, ptr {scalars}, {self.load(entry, table.SCALARS, _I64)}")
                    for variant in self._for_each(self.load(entry, table.VARIANT, _I64), layout.variants):
                        group_scalars = [self.load(group, i, _F64) for i in range(variant.scalar_count)]
                        sizes = [self.load(entry, layout.first_size + i, _F64) for i in range(variant.size_count)]
                        program = self._for_target(variant.coefficients)
                        for i, value in enumerate(self.run(program, shared + group_scalars + sizes)):
                            self.store(value, entry, layout.first_coefficient + i)

    def elementwise(self, program: Program) -> None:
        program, reads = self._for_target(program), len(program.tensor_dtypes)
        with self._function("elementwise"), self._blocks() as block:
            words = itertools.count(CONTEXT_WORDS)
            size = self.load("%context", next(words), _I64)
            dtypes = (*program.tensor_dtypes, *program.output_dtypes)
            tensors = [TensorPointer(self.load_pointer("%context", next(words)), dtype, 1) for dtype in dtypes]
            scalars = [self.load("%context", next(words), _F64) for _ in program.inputs[reads:]]
            for index, lanes in self._elements(*self._range(block, size, BLOCK), LANES):
                values = [self._load_stream(tensor, index, lanes) for tensor in tensors[:reads]]
                for tensor, result in zip(tensors[reads:], self.run(program, values + scalars), strict=True):
                    self._store_stream(result, tensor, index, lanes)

    def scalars(self, program: Program) -> None:
        with self._function("scalars"):
            inputs = [self.load("%context", i, _F64) for i in range(len(program.inputs))]
            for i, result in enumerate(self.run(self._for_target(program), inputs), len(inputs)):
                self.store(result, "%context", i)

    def _prefetch_gradient(self, block: str) -> None:
        """Prefetch the start of the gradient that is measured two blocks later.

        A small gradient ends before the prefetching inside the loop can catch up.
        """
        with self._if(f"icmp sge i64 {block}, 2"):
            address = self._gradient_address(self._owner(self.name(f"sub i64 {block}, 2")))
            gradient = self.name(f"inttoptr {address} to ptr")
            for distance in range(0, _MEASURE_AHEAD, 64):
                self.prefetch(gradient, "0", torch.int16, distance)

    def _gradient_address(self, index: str) -> Register:
        return self.load(self.load_pointer("%context", ENTRIES), self.name(f"sub i64 -1, {index}"), _I64)
