"""Write version 3 of ``.oam``, with the same order and padding of sections as OA's own files."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from fusestep.checkpoint import masters, names
from fusestep.checkpoint.contents import Contents, added_state, tie_key
from fusestep.checkpoint.formats.base import Writer
from fusestep.checkpoint.formats.oam import checksum, layout, optimizers
from fusestep.checkpoint.formats.oam.layout import Section
from fusestep.checkpoint.formats.oam.optimizers import ADVICE, OptimizerHeader
from fusestep.checkpoint.formats.sequential import Part, write_in_order
from fusestep.checkpoint.tensor_bytes import HostBuffer
from fusestep.errors import FusestepWarning, UnsupportedContent
from fusestep.optim.checks import Problems, storage_problem
from fusestep.optim.state import packing
from fusestep.optim.state.counters import read_count
from fusestep.optim.state.tensor_spec import StateTensorSpec, check_tensor
from fusestep.rules.state_keys import MASTER_KEYS, SEED


class _TensorData(NamedTuple):
    """A tensor to be written in ``dtype``. If ``param_state`` holds a master weight for it, that is written instead."""

    tensor: Tensor
    dtype: torch.dtype
    param_state: Mapping[str, Any] | None = None

    def chunks(self, staging: HostBuffer) -> Iterator[memoryview]:
        return staging.chunks(masters.full_value(self.tensor, self.param_state or {}), self.dtype)

    @property
    def size(self) -> int:
        return self.tensor.numel() * self.dtype.itemsize


class OamWriter(Writer):
    """Writes a model, and optionally its optimizer.

    With an optimizer, the Weights section holds the optimizer's parameters in float32. Without one, it holds the
    model's parameters in their own dtypes. Every other tensor of the model goes in the State section.
    """

    def __init__(self, contents: Contents) -> None:
        for part in contents.parts:
            if part not in ("model", "optimizer"):
                raise UnsupportedContent(f"an .oam file has no place for `{part}`; use a .safetensors file")
        if contents.model is None:
            raise UnsupportedContent("an .oam file holds a model; pass one")
        if contents.omitted:
            raise UnsupportedContent(
                "an .oam file holds a whole model, and trainable_only leaves weights out; use a .safetensors file"
            )
        tensors = _checked_tensors(contents.model)
        records = {"config": layout.DEFAULT_CONFIG, "progress": layout.DEFAULT_PROGRESS} | (contents.oam or {})
        layout.check_config(records["config"])
        layout.check_progress(records["progress"])
        progress = list(layout.PROGRESS.unpack(records["progress"]))
        progress[1] = contents.step or 0
        if contents.metric is not None:
            progress[5] = torch.tensor(contents.metric, dtype=torch.float32, device="cpu").item()

        self._sections: dict[Section, Sequence[bytes | _TensorData]] = {Section.CONFIG: [records["config"]]}
        if contents.optimizer is None:
            weights = {
                name: _TensorData(tensors[name], tensors[name].dtype) for name in names.parameter_names(contents)
            }
        else:
            param_states = _param_states(contents, tensors)
            header = _optimizer_header(contents, param_states)
            progress[4] = header.lr
            weights = {name: _TensorData(tensors[name], torch.float32, entry) for name, entry in param_states.items()}
            self._sections[Section.OPTIMIZER] = _optimizer_section(header, param_states, tensors)
            if added := added_state(contents.optimizer):
                warnings.warn(
                    f"an .oam file has no place for {added[0]}, so the run will not resume exactly; use .safetensors",
                    FusestepWarning,
                    stacklevel=2,
                )
        buffers = {name: _TensorData(tensor, tensor.dtype) for name, tensor in tensors.items() if name not in weights}
        if buffers and weights and names.are_positional(tensors):
            raise UnsupportedContent(f"positional names leave no place for a parameter that is not trained{ADVICE}")
        for section, section_tensors in ((Section.WEIGHTS, weights), (Section.STATE, buffers)):
            if section_tensors:
                self._sections[section] = _tensor_section(section_tensors)
        self._sections[Section.PROGRESS] = [layout.PROGRESS.pack(*progress)]

    def write(self, file: BinaryIO) -> None:
        pieces = itertools.chain(*self._sections.values())
        staging = HostBuffer(piece.tensor for piece in pieces if isinstance(piece, _TensorData))

        def chunks(section: Section) -> Iterator[bytes | memoryview]:
            for piece in self._sections[section]:
                yield from [piece] if isinstance(piece, bytes) else piece.chunks(staging)

        # Each section is two parts: its bytes, and its padding, which has no checksum.
        parts: list[Part] = []
        places, end = [], layout.PAGE
        for section in sorted(self._sections):
            size = sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in self._sections[section])
            padding = -size % layout.PAGE if section in (Section.WEIGHTS, Section.STATE) else 0
            parts += [functools.partial(chunks, section), functools.partial(_zeros, padding)]
            places.append((section, 0, end, size, 0))
            end += size + padding

        def header(checksums: list[int]) -> bytes:
            table = [
                layout.TABLE_ENTRY.pack(*place, value) for place, value in zip(places, checksums[::2], strict=True)
            ]
            head = bytearray(layout.HEADER.pack(layout.MAGIC, layout.VERSION, len(table), end, 0) + b"".join(table))
            head[layout.FILE_CHECKSUM] = checksum.fnv1a(head).to_bytes(8, "little")
            return bytes(head).ljust(layout.PAGE, b"\0")

        write_in_order(file, header, parts, checksum.of_chunks)


def _zeros(count: int) -> list[bytes]:
    return [bytes(count)]


def _checked_tensors(model: Mapping[str, Any]) -> dict[str, Tensor]:
    problems = Problems()
    for name, value in model.items():
        if problem := _tensor_problem(name, value):
            problems.add(UnsupportedContent, name, f"an .oam file has no place for {name!r}, which {problem}")
    problems.raise_any()
    return dict(model)


def _tensor_problem(name: str, value: Any) -> str | None:
    """Return why the format cannot hold an entry of the model, as the end of an error message, or ``None``."""
    if not isinstance(value, Tensor):
        return "is not a tensor"
    if problem := storage_problem(value):
        return problem.partition(";")[0]
    if value.dtype not in layout.DTYPES:
        return f"has dtype {value.dtype}"
    if value.ndim > layout.MAX_RANK:
        return f"has more than {layout.MAX_RANK} dimensions"
    encoded = name.encode(errors="replace")
    valid = 0 < len(encoded) < 128 and b"\0" not in encoded and encoded.decode() == name
    return None if valid else "needs a name of 1 to 127 bytes of text"


def _tensor_section(tensors: Mapping[str, _TensorData]) -> list[bytes | _TensorData]:
    """Return the pieces of a Weights or State section: the table of entries, and then each tensor."""
    entries, position = [layout.TENSOR_COUNT.pack(len(tensors), 0)], 0
    for name, data in tensors.items():
        extents = [*data.tensor.shape, *[0] * layout.MAX_RANK][: layout.MAX_RANK]
        dtype_and_rank = layout.DTYPES.index(data.dtype), data.tensor.ndim
        entries.append(layout.TENSOR_ENTRY.pack(name.encode(), position, data.size, *dtype_and_rank, 0, 0, 0, *extents))
        position += data.size
    return [b"".join(entries), *tensors.values()]


def _param_states(contents: Contents, tensors: Mapping[str, Tensor]) -> dict[str, Mapping[str, Any]]:
    """Return the optimizer state of each trained parameter, by name and in the model's order.

    Tensors cannot share bytes in this format, so a tied weight is listed under each of its names.
    """
    assert contents.optimizer is not None
    by_identity: dict[Hashable, Mapping[str, Any]] = {}
    problems = Problems()
    for key, name in names.optimizer_names(contents).items():
        if name not in tensors:
            problems.add(UnsupportedContent, name, f"the optimizer has {name!r}, but the model does not{ADVICE}")
        elif tensors[name].dtype not in (torch.float32, torch.bfloat16, torch.float16):
            problems.add(UnsupportedContent, name, f"{name!r} is {tensors[name].dtype}; OA trains in float32{ADVICE}")
        # A frozen parameter with no state is left out, and so is written as a buffer.
        elif (entry := contents.optimizer["state"].get(key, {})) or name not in (contents.frozen or ()):
            by_identity[tie_key(tensors[name])] = entry
    problems.raise_any()
    return {name: by_identity[tie_key(tensor)] for name, tensor in tensors.items() if tie_key(tensor) in by_identity}


def _optimizer_header(contents: Contents, param_states: Mapping[str, Mapping[str, Any]]) -> OptimizerHeader:
    """Return the one header that describes all groups. Refuse groups or step counts that differ."""
    assert contents.optimizer is not None
    problems = Problems()
    # torch's SGD and Muon keep no step count. Use the checkpoint's step, and at least 1 if there is any state.
    assumed_steps = max(contents.step or 0, int(any(map(_has_tensors, param_states.values()))))
    groups = [group for group in contents.optimizer["param_groups"] if group["params"]]
    has_counts = any("step" in entry for entry in param_states.values()) or any("betas" in group for group in groups)
    counts = {
        name: read_count(name, entry.get("step", 0), problems) if has_counts else assumed_steps
        for name, entry in param_states.items()
    }
    problems.raise_any()
    steps = max(counts.values(), default=0)
    headers = {optimizers.describe(group, contents.kinds.get("optimizer"), steps) for group in groups}
    if len(headers) != 1:
        what = "groups with differing options" if headers else "an optimizer with no parameters"
        raise UnsupportedContent(f"an .oam file has no place for {what}{ADVICE}")
    if behind := [name for name, count in counts.items() if count != steps]:
        raise UnsupportedContent(
            f"an .oam file has one count of steps, but {behind[0]!r} has done {counts[behind[0]]} of {steps}{ADVICE}",
            parameters=behind,
        )
    return headers.pop()


def _has_tensors(entry: Mapping[str, Any]) -> bool:
    """Return whether a parameter's state has any tensor other than its master weight and its rounding seed."""
    return any(isinstance(value, Tensor) for key, value in entry.items() if key not in (SEED, *MASTER_KEYS))


def _optimizer_section(
    header: OptimizerHeader, param_states: Mapping[str, Mapping[str, Any]], tensors: Mapping[str, Tensor]
) -> list[bytes | _TensorData]:
    """Return the pieces of the Optimizer section: the header, and then each state key's tensors in float32."""
    keys = optimizers.ARRAYS[header.kind]
    elements = sum(tensors[name].numel() for name in param_states) if keys else 0
    pieces: list[bytes | _TensorData] = [layout.OPTIMIZER.pack(header.kind.encode(), *header[1:], elements)]
    problems, zero = Problems(), torch.zeros((), device="cpu")
    for key, (name, entry) in itertools.product(keys, param_states.items()):
        value: Any = packing.gathered(entry).get(key) if header.steps else zero.expand(tensors[name].shape)
        check_tensor(name, value, tensors[name], StateTensorSpec(key, torch.float32), problems)
        if isinstance(value, packing.Packed) and name not in problems:
            value = packing.unpack(value, device=zero.device)
        pieces.append(_TensorData(value, torch.float32))
    problems.raise_any()
    return pieces
