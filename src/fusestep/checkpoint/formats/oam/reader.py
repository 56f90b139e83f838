"""Read an ``.oam`` file, checking every size and offset in it before use."""

from __future__ import annotations

import functools
import itertools
import math
import mmap
import operator
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.formats.base import Checksum, Reader, Span, is_shape
from fusestep.checkpoint.formats.oam import layout, optimizers
from fusestep.checkpoint.formats.oam.checksum import fnv1a, of_chunks
from fusestep.checkpoint.formats.oam.layout import BLOCK, Encoding, Section
from fusestep.errors import DamagedCheckpoint, UnsupportedFormat


class OamReader(Reader):
    """Reads versions 1 to 3. Quantized weights are returned as float32."""

    title, format = "an OA model file", "oam"
    version: int

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        super().__init__(path, data)
        if not layout.MAGIC.startswith(data[:4]):
            raise UnsupportedFormat(f"it is not an OA model file: it starts with {data[:16]!r}")
        _require(len(data) >= layout.HEADER.size, f"it has only {len(data)} bytes; it was cut short")
        _, self.version, count, size, self._checksum = layout.HEADER.unpack_from(data)
        if not 1 <= self.version <= layout.VERSION:
            raise UnsupportedFormat(
                f"it has .oam version {self.version}, and this release reads 1 to {layout.VERSION}; "
                "it is damaged, or needs a newer fusestep",
                version=self.version,
            )
        _require(size == len(data), f"it has {len(data):,} bytes, but its header says {size:,}; was it cut short?")
        _require(1 <= count <= layout.MAX_SECTIONS, f"its header claims {count} sections")
        head = bytearray(data[: 64 + 64 * count])
        _require(len(head) == 64 + 64 * count, "its table of sections runs past its end")
        table = list(layout.TABLE_ENTRY.iter_unpack(head[64:]))
        head[layout.FILE_CHECKSUM] = bytes(8)
        computed = fnv1a(head) if self.version > 1 else functools.reduce(operator.xor, (entry[-1] for entry in table))
        _require(computed == self._checksum, "it is damaged: its header fails its checksum; use another copy")
        self._sections = self._locate_sections(table)

    @staticmethod
    def recognises(data: mmap.mmap) -> bool:
        return data[:4] == layout.MAGIC

    def verify(self) -> list[Checksum]:
        return [Checksum("header", self._checksum, True), *self.check_spans(list(self._sections.values()), of_chunks)]

    def contents(self) -> Contents:
        config, progress = (self.data[s.start : s.end] for s in map(self._sections.__getitem__, _REQUIRED))
        layout.check_config(config)
        layout.check_progress(progress)
        weights, buffers = self._read_tensors(Section.WEIGHTS), self._read_tensors(Section.STATE)
        if shared := sorted(weights.keys() & buffers.keys()):
            raise UnsupportedFormat(f"{shared[0]!r} is both a weight and a buffer, which a torch model cannot have")
        _, step, _, _, _, metric, _, _ = layout.PROGRESS.unpack(progress)
        contents = Contents(
            model=weights | buffers,
            buffers=list(buffers),
            step=step if step > 0 else None,
            metric=optimizers.shortest_decimal(metric) or None,
            oam={"config": config, "progress": progress},
        )
        return self._with_optimizer(contents, weights) if Section.OPTIMIZER in self._sections else contents

    def _locate_sections(self, table: list[tuple[int, ...]]) -> dict[Section, Span]:
        """Check the table of sections, and return the bytes that each section spans."""
        sections: dict[Section, Span] = {}
        for code, compression, start, size, compressed, checksum in table:
            _require(1 <= code <= len(Section), f"it has a section of the unknown type {code}")
            section = Section(code)
            _require(section not in sections, f"its {section.title} is repeated")
            _require(not compression and not compressed, f"its {section.title} claims to be compressed")
            _require(layout.PAGE <= start <= len(self.data) - size, f"its {section.title} lies outside its data")
            sections[section] = Span(section.title, start, start + size, checksum)
        for section in _REQUIRED:
            _require(section in sections, f"it has no {section.title}")
        _require(_are_disjoint((span.start, span.end) for span in sections.values()), "two of its sections overlap")
        return sections

    def _read_tensors(self, section: Section) -> dict[str, Tensor]:
        """Return the tensors of the Weights or the State section by name, or none if the file lacks the section."""
        if (span := self._sections.get(section)) is None:
            return {}
        entries_start = span.start + layout.TENSOR_COUNT.size
        _require(entries_start <= span.end, f"its {span.name} is too short")
        count, zero = layout.TENSOR_COUNT.unpack_from(self.data, span.start)
        data_start = entries_start + count * layout.TENSOR_ENTRY.size
        _require(data_start <= span.end and not zero, f"its {span.name} is too short for its entries, or malformed")
        entries = list(layout.TENSOR_ENTRY.iter_unpack(self.data[entries_start:data_start]))
        _require(all(data_start + e[1] + e[2] <= span.end for e in entries), f"a tensor lies outside its {span.name}")
        _require(_are_disjoint((e[1], e[1] + e[2]) for e in entries), f"two tensors of its {span.name} overlap")

        tensors: dict[str, Tensor] = {}
        for field, position, size, code, rank, encoding, block, zero, *extents in entries:
            name, shape = layout.text(field, "a tensor's name"), extents[:rank]
            _require(bool(name) and name not in tensors, f"the tensor name {name!r} is empty or repeated")
            _require(code < len(layout.DTYPES), f"{name!r} has the unknown element type {code}")
            _require(rank <= layout.MAX_RANK and not zero and is_shape(shape), f"the entry of {name!r} is malformed")
            dtype, elements = layout.DTYPES[code], math.prod(shape)
            if encoding == Encoding.DENSE and not block:
                _require(size == elements * dtype.itemsize, f"the size of {name!r} does not fit its shape")
                tensors[name] = self.tensor(data_start + position, dtype, shape)
            else:
                allowed = self.version >= 3 and section == Section.WEIGHTS and dtype == torch.float32 and elements > 0
                known = encoding in (Encoding.Q4, Encoding.Q8) and block == BLOCK
                _require(allowed and known, f"{name!r} has an encoding that is unknown, or not allowed there")
                tensors[name] = self._dequantized(name, data_start + position, size, encoding, elements).view(shape)
        return tensors

    def _dequantized(self, name: str, start: int, size: int, encoding: int, elements: int) -> Tensor:
        """Decode a Q4 or Q8 tensor to flat float32. All of its codes come first, and then each block's scale."""
        blocks = -(-elements // BLOCK)
        code_bytes = blocks * (BLOCK // 2 if encoding == Encoding.Q4 else BLOCK)
        _require(size == code_bytes + 4 * blocks, f"the size of {name!r} does not fit its shape")
        codes = self.tensor(start, torch.int8, [code_bytes])
        if encoding == Encoding.Q4:
            codes = torch.stack([codes & 15, (codes >> 4) & 15], dim=1) - 7
        scales = self.tensor(start + code_bytes, torch.float32, [blocks, 1])
        return (codes.view(blocks, BLOCK) * scales).view(-1)[:elements]

    def _with_optimizer(self, contents: Contents, weights: dict[str, Tensor]) -> Contents:
        span = self._sections[Section.OPTIMIZER]
        arrays_start = span.start + layout.OPTIMIZER.size
        _require(arrays_start <= span.end, "its Optimizer section is too short")
        field, *numbers, elements = layout.OPTIMIZER.unpack_from(self.data, span.start)
        header = optimizers.OptimizerHeader(layout.text(field, "the optimizer's kind"), *numbers)
        if header.kind not in optimizers.ARRAYS:
            raise UnsupportedFormat(f"its optimizer is {header.kind!r}; only {', '.join(optimizers.ARRAYS)} are read")
        keys = optimizers.ARRAYS[header.kind]
        fits = span.end - arrays_start == 4 * elements * len(keys) and (bool(keys) or not elements)
        _require(fits, "the size of its Optimizer section does not fit its kind and its count of elements")
        _require(header.steps >= 0, f"its optimizer has done {header.steps} steps")
        arrays = {
            key: self.tensor(arrays_start + 4 * elements * i, torch.float32, [elements]) for i, key in enumerate(keys)
        }
        return optimizers.attach(contents, header, arrays, weights)


_REQUIRED = (Section.CONFIG, Section.PROGRESS)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise DamagedCheckpoint(problem)


def _are_disjoint(spans: Iterable[tuple[int, int]]) -> bool:
    """Return whether no two ``(start, end)`` ranges overlap. Empty ranges do not count."""
    ordered = sorted(span for span in spans if span[0] < span[1])
    return all(a[1] <= b[0] for a, b in itertools.pairwise(ordered))
