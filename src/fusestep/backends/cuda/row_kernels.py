"""Gather and scatter the rows of a sparse gradient with a few Triton launches, and without waiting for the GPU.

The gradient's indices are sorted. The first entry of each run of equal ones *leads* that row: it adds up the run's
values in order, and moves the row of each tensor to its own place in the buffers. All other places are marked absent.
So the host need not know how many distinct rows there are.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.backends.backend import RowMover
from fusestep.backends.cuda import runtime

#: A program takes at most this many columns at a time, and adds up this many repeats of a row at a time.
_COLUMNS, _REPEATS = 256, 8
_FLOATS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32", torch.float64: "float64"}

#: Up to this many indices are sorted by one launch that compares all pairs. torch's sort takes many, for which the
#: GPU would wait longer.
_FEW_INDICES = 20480
#: In that launch, a program finds the places of this many indices.
_SORTED_AT_ONCE = 32

_SORT = f"""
@triton.jit(do_not_specialize=["count", "indices", "rows", "order"])
def fusestep_sort_rows(count: tl.int64, indices: tl.int64, rows: tl.int64, order: tl.int64):
    keys = indices.to(tl.int64).to(tl.pointer_type(tl.int64))
    first = tl.program_id(0) * {_SORTED_AT_ONCE}
    places = first + tl.arange(0, {_SORTED_AT_ONCE})
    own = tl.load(keys + places, mask=places < count, other=0).to(tl.int32)
    own_start = first // 256 * 256
    others = own_start + tl.arange(0, 256)
    theirs = tl.load(keys + others, mask=others < count, other=0).to(tl.int32)
    before = ((theirs[None, :] == own[:, None]) & (others[None, :] < places[:, None])).to(tl.int32)
    start = first * 0
    while start < count:
        others = start + tl.arange(0, 256)
        theirs = tl.load(keys + others, mask=others < count, other=2147483647).to(tl.int32)
        bound = own + (start < own_start).to(tl.int32)  # an equal index that comes earlier goes before
        before += (theirs[None, :] < bound[:, None]).to(tl.int32)
        start += 256
    rank = tl.sum(before, 1)
    tl.store(rows.to(tl.int64).to(tl.pointer_type(tl.int32)) + rank, own, mask=places < count)
    tl.store(order.to(tl.int64).to(tl.pointer_type(tl.int64)) + rank, places.to(tl.int64), mask=places < count)
"""
_LEADER = """
    place = tl.program_id(0).to(tl.int64)
    keys = rows.to(tl.int64).to(tl.pointer_type(tl.int{key_bits}))
    row = tl.load(keys + place, mask=place < count, other=-1).to(tl.int64)
    previous = tl.load(keys + place - 1, mask=(place > 0) & (place < count), other=-1).to(tl.int64)
    leads = (row != previous) & (row >= 0) & (row < {row_count})
"""
_SUM = """
    for first in range(0, {width}, {block}):
        columns = first + tl.arange(0, {block})
        total = tl.zeros(({block},), tl.{wide})
        start, more = place, leads
        while more:
            places = start + tl.arange(0, {repeats})
            same = tl.load(keys + places, mask=places < count, other=-1) == row
            sources = tl.load(order.to(tl.int64).to(tl.pointer_type(tl.int64)) + places, mask=same, other=0)
            terms = values.to(tl.int64).to(tl.pointer_type(tl.{dtype})) + sources[:, None] * {width} + columns[None, :]
            total += tl.sum(tl.load(terms, mask=same[:, None] & (columns[None, :] < {width}), other=0).to(tl.{wide}), 0)
            start, more = start + {repeats}, tl.sum(same.to(tl.int32)) == {repeats}
        bits = total.to(tl.{dtype}).to(tl.int{bits}, bitcast=True)
        negative_zero = tl.full(({block},), {lowest}, tl.int{bits})
        marked = tl.where(leads, tl.where(bits == negative_zero, tl.zeros_like(bits), bits), negative_zero)
        target = gradient.to(tl.int64).to(tl.pointer_type(tl.int{bits})) + place * {width} + columns
        tl.store(target, marked, mask=columns < {width})
"""
_COPY = """
    for first{i} in range(0, {width}, {block}):
        columns{i} = first{i} + tl.arange(0, {block})
        in_table{i} = table{i}.to(tl.int64).to(tl.pointer_type(tl.int{bits})) + row * {width} + columns{i}
        in_buffer{i} = buffer{i}.to(tl.int64).to(tl.pointer_type(tl.int{bits})) + place * {width} + columns{i}
        mask{i} = leads & (columns{i} < {width})
        tl.store(in_{to}{i}, tl.load(in_{source}{i}, mask=mask{i}), mask=mask{i})
"""


class TritonRowMover(RowMover):
    """The kernels for one table."""

    def __init__(self, row_count: int, gradient: Tensor, buffers: Sequence[Tensor]) -> None:
        self._key_dtype = torch.int32 if row_count < 2**31 else torch.int64  # half the bits sort in half the time
        self._capacity, self._gradient = len(gradient), gradient.data_ptr()
        self._buffers = [buffer.data_ptr() for buffer in buffers]
        layouts = tuple((buffer[0].numel(), 8 * buffer.itemsize) for buffer in buffers)
        kernels = runtime.load(rows_source(row_count, self._key_dtype, gradient.dtype, layouts))
        self._gather, self._scatter = (
            runtime.compile_kernel(kernel, 1, gradient.device, [1 << 40] * len(kernel.arg_names))
            for kernel in (kernels["fusestep_gather_rows"], kernels["fusestep_scatter_rows"])
        )
        self._sort = None
        if self._capacity <= _FEW_INDICES and self._key_dtype == torch.int32:
            self._sort = runtime.compile_kernel(kernels["fusestep_sort_rows"], 4, gradient.device, [1 << 40] * 4)
            self._rows, self._order = (gradient.new_empty(self._capacity, dtype=d) for d in (torch.int32, torch.int64))

    def gather(self, grad: Tensor, tables: Sequence[Tensor]) -> None:
        indices, count = grad._indices().contiguous(), grad._nnz()
        if self._sort is None:
            self._rows, self._order = indices.to(self._key_dtype).sort(stable=True)
        elif count:
            programs = -(-count // _SORTED_AT_ONCE)
            self._sort(programs, count, indices.data_ptr(), self._rows.data_ptr(), self._order.data_ptr())
        values, addresses = grad._values().contiguous(), [table.data_ptr() for table in tables]
        words = count, self._rows.data_ptr(), self._order.data_ptr(), values.data_ptr(), self._gradient
        self._arguments = *words, *addresses, *self._buffers
        self._gather(self._capacity, *self._arguments)

    def scatter(self) -> None:
        self._scatter(self._capacity, *self._arguments)


@functools.cache
def rows_source(
    row_count: int, key_dtype: torch.dtype, dtype: torch.dtype, layouts: tuple[tuple[int, int], ...]
) -> str:
    """Return the source of the kernels. ``layouts`` has each tensor's row width and bits, the weight's first."""

    def sizes(width: int, bits: int) -> dict[str, int]:
        return {"width": width, "bits": bits, "block": min(1 << (width - 1).bit_length(), _COLUMNS)}

    names = ["count", "rows", "order", "values", "gradient"]
    names += [f"{kind}{i}" for kind in ("table", "buffer") for i in range(len(layouts))]
    bits, wide = 8 * dtype.itemsize, _FLOATS[torch.promote_types(dtype, torch.float32)]
    summing = _SUM.format(
        **sizes(layouts[0][0], bits), dtype=_FLOATS[dtype], wide=wide, repeats=_REPEATS, lowest=-(1 << (bits - 1))
    )
    text = "import triton\nimport triton.language as tl\n" + _SORT
    for name, body, source, to in (("gather", summing, "table", "buffer"), ("scatter", "", "buffer", "table")):
        text += f"\n@triton.jit(do_not_specialize={names})\n"
        text += f"def fusestep_{name}_rows({', '.join(f'{word}: tl.int64' for word in names)}):"
        text += _LEADER.format(key_bits=8 * key_dtype.itemsize, row_count=row_count) + body
        text += "".join(_COPY.format(i=i, source=source, to=to, **sizes(*layout)) for i, layout in enumerate(layouts))
    return text
