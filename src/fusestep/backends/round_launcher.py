"""Run one device's share of a step under a memory plan: round by round, with offloaded tensors passing through a ring.

The kernels, the table and the order of its entries are those of the ordinary step, which is why the bits are too. Only
the addresses differ, and each launch takes the entries of one round.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.backend import Backend, Operands, TableEntry
from fusestep.backends.launcher import Exchange, Launcher
from fusestep.backends.matrix.workspace import LocalWorkspace, Workspace
from fusestep.backends.portable.interpreter import flat
from fusestep.backends.rounds import Piece, cut
from fusestep.backends.staging import Staging
from fusestep.compiler.passes import SETTINGS
from fusestep.compiler.schedule import AFTER_CALL, BEFORE_CALL, WRITE, WRITE_SHARED
from fusestep.tensor_check.markers import ABSENT, ON_HOST


class RoundLayout(NamedTuple):
    """How a ``RoundLauncher`` divides its work. A parameter's index in the plan is also its gradient's position."""

    #: By parameter: the key of its round, which is the same on every rank.
    keys: Mapping[int, Hashable]
    #: By parameter, if it may be cut: the most elements in a piece.
    piece_sizes: Mapping[int, int]
    #: The offloaded tensors, by position. For a gradient, this is where it is kept once it has been sent.
    on_host: Mapping[int, Tensor]
    #: Whether a round runs without any gradient, because other ranks may need this one in its collectives.
    runs_idle: bool


class _RoundOfPieces(NamedTuple):
    key: Hashable
    pieces: Sequence[Piece]
    #: For matrices: the index of the round among those of all workspaces.
    matrices: int | None


class RoundLauncher(Launcher):
    """A ``Launcher`` that can update any subset of its parameters, and that brings in what is offloaded.

    A gradient whose address is ``ON_HOST`` must have gone there through ``send``, of this launcher or an earlier one.
    """

    def __init__(
        self,
        make_backend: Callable[[Sequence[TableEntry]], Backend],
        entries: Sequence[TableEntry],
        workspaces: Sequence[tuple[Workspace, Sequence[TableEntry]]],
        tensor_count: int,
        exchange: Exchange | None,
        layout: RoundLayout,
    ) -> None:
        self._layout = layout
        of_params = [entry for entry in entries if entry.param is not None]
        own, plain, count = cut(of_params, layout.piece_sizes, tensor_count)
        own += [replace(entry, tensors=(count, count)) for entry in entries if entry.param is None]
        in_workspaces = (entry for _, held in workspaces for entry in held)
        matrices = {index: Piece.whole(index, entry) for index, entry in enumerate(in_workspaces, len(own))}
        #: A library may round a product differently in a stack of another height, so a stack keeps all its matrices.
        self._fixed_slots = np.array([type(w) is LocalWorkspace for w, held in workspaces for _ in held], dtype=bool)
        super().__init__(make_backend, own, workspaces, count, exchange)

        self.rounds: list[_RoundOfPieces] = []
        for (key, _), equal in itertools.groupby(plain, lambda piece: (layout.keys[piece.param], piece.parts[0].start)):
            self.rounds.append(_RoundOfPieces(key, list(equal), None))
        for index, round_ in enumerate(self._workspace_rounds):
            pieces = [matrices[entry] for entry in round_.indices]
            self.rounds.append(_RoundOfPieces(layout.keys[pieces[0].param] if pieces else None, pieces, index))
        #: By parameter, in the order of the table: its entries, and the indices of its rounds.
        self._entries_of: dict[int, range] = {}
        self._rounds_of: dict[int, list[int]] = {}
        for index, listed in enumerate(self.rounds):
            for entry, param, *_ in listed.pieces:
                self._entries_of[param] = range(self._entries_of.get(param, [entry])[0], entry + 1)
                self._rounds_of.setdefault(param, []).append(index)
        self.params = list(self._entries_of)

        self.staging = None
        if layout.on_host:
            self.staging = Staging([round_.pieces for round_ in self.rounds], layout.on_host, count, self.device)
            self.backend.hold(self.staging.ring.buffer)
            self.backend.avoid_copy_engines()
        #: The gradients on the host whose squares are in the back end's sums, and the loss scale of those.
        self._measured: dict[int, float] = {}

    # The steps of a ``Launcher``

    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        self.measure_only(self.params, operands, control)
        return self.backend.sums

    def run_stage(self, operands: Operands, stage: int) -> None:
        self._run_each_round(operands, [stage])

    def update(self, operands: Operands, stage: int) -> None:
        self._run_each_round(operands, [stage, WRITE, BEFORE_CALL, AFTER_CALL])
        if WRITE_SHARED in self._stages:
            self._run(self._extended(operands), WRITE_SHARED, self._all_entries)

    def _run_each_round(self, operands: Operands, stages: Sequence[int]) -> None:
        extended, addresses, staging = self._extended(operands), operands.addresses.tolist(), self.staging
        with_gradients = [param for param in self.params if addresses[param] != ABSENT]
        for index in range(len(self.rounds)) if self._layout.runs_idle else self._rounds_with(with_gradients):
            key, pieces, matrices = self.rounds[index]
            present = [piece for piece in pieces if addresses[piece.param] != ABSENT]
            entries = range(present[0].entry, present[-1].entry + 1) if present else range(0)
            if staging:
                state = staging.state(present)
                staging.ring.load(index, state + staging.gradients(p for p in present if addresses[p.param] == ON_HOST))
            for stage in stages:
                self._run(extended, stage, entries, key)
                if stage == BEFORE_CALL and matrices is not None:
                    for action in self._workspace_rounds[matrices].actions:
                        action()
            if staging:
                staging.ring.store(index, state if WRITE in stages else ())

    # Some of the parameters

    def __contains__(self, param: int) -> bool:
        return param in self._rounds_of

    @property
    def stacks(self) -> list[list[int]]:
        """The parameters of each round of a workspace."""
        return [[piece.param for piece in pieces] for _, pieces, matrices in self.rounds if matrices is not None]

    def measure_only(self, params: Sequence[int], operands: Operands, control: Tensor) -> None:
        """Bring the partial sums of these parameters up to date. A gradient on the host was measured as it left."""
        extended, addresses, scale = self._extended(operands), operands.addresses.tolist(), _fixed_scale(operands)
        for entries in self._runs([param for param in params if addresses[param] != ON_HOST]):
            self.backend.measure(extended, control, entries)
        # Unless the plan or the scale has changed since. A GradScaler's scale is known only in the step.
        stale = {param for param in params if addresses[param] == ON_HOST and self._measured.get(param) != scale}
        for index in self._rounds_with(stale):
            assert self.staging is not None
            pieces = [piece for piece in self.rounds[index].pieces if piece.param in stale]
            self.staging.ring.load(index, self.staging.gradients(pieces))
            self._measure_pieces(pieces, extended, control)
            self.staging.ring.store(index, ())

    def squares(self, params: Collection[int]) -> Tensor:
        """After ``measure_only``: return the sum of squares of each of ``self.params``, with 0 for the others."""
        sums = self.backend.sums
        result, place = sums.new_zeros(len(self.params)), 0
        for is_wanted, run in itertools.groupby(self.params, params.__contains__):
            start, place = place, place + len(list(run))
            if is_wanted and len(sums):
                offsets = self._sum_offsets[start : place + 1]
                result[start:place] = torch.segment_reduce(sums, "sum", offsets=offsets, unsafe=True)
        return result

    def keep_only(self, flags: Tensor) -> None:
        """Between ``bind`` and ``decide``: leave each of ``self.params`` alone whose flag is false."""
        self.backend.keep_only(flags.index_select(0, self._owners))

    def send(self, gradients: Mapping[int, Tensor], held: Collection[int], operands: Operands, control: Tensor) -> None:
        """Measure dense gradients and copy them to the host. Those in ``held`` are first added to what is there.

        ``operands`` must have these gradients ``ON_HOST``. The device adds, so the sum is the one that autograd gives.
        """
        staging = self.staging
        assert staging is not None
        for param in gradients.keys() - held:
            staging.align_like(param, gradients[param])
        self.bind(operands)
        extended = self._extended(operands)
        for index in self._rounds_with(gradients):
            pieces = [piece for piece in self.rounds[index].pieces if piece.param in gradients]
            mirrors = staging.gradients(pieces)
            staging.ring.load(index, [mirror for p, mirror in zip(pieces, mirrors, strict=True) if p.param in held])
            for piece, (_, target) in zip(pieces, mirrors, strict=True):
                source, dtype = flat(gradients[piece.param], torch.uint8)[piece.parts[0]], gradients[piece.param].dtype
                if piece.param in held:
                    target.view(dtype.to_real()).add_(source.view(dtype.to_real()))
                else:
                    target.copy_(source)
            self._measure_pieces(pieces, extended, control)
            staging.ring.store(index, mirrors)
        self._measured |= dict.fromkeys(gradients, _fixed_scale(operands))
        self.backend.finish()

    def _measure_pieces(self, pieces: Sequence[Piece], extended: Operands, control: Tensor) -> None:
        for entries in _joined(range(piece.entry, piece.entry + 1) for piece in pieces):
            self.backend.measure(extended, control, entries)

    def _rounds_with(self, params: Collection[int]) -> list[int]:
        return sorted({index for param in params for index in self._rounds_of[param]})

    def _runs(self, params: Sequence[int]) -> list[range]:
        return _joined(sorted(map(self._entries_of.__getitem__, params), key=lambda entries: entries.start))

    @functools.cached_property
    def _sum_offsets(self) -> Tensor:
        """Where the partial sums of each of ``params`` start, and where the last end."""
        starts = [self.backend.sum_starts[entries.start] for entries in self._entries_of.values()]
        return self._indices([*starts, self.backend.sum_starts[-1]])

    @functools.cached_property
    def _owners(self) -> Tensor:
        """For each entry, its place in ``params``."""
        return self._indices([place for place, entries in enumerate(self._entries_of.values()) for _ in entries])

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device="cpu").to(self.backend.sums.device, non_blocking=True)

    def _present(self, operands: Operands) -> np.ndarray:
        return np.asarray(super()._present(operands) | self._fixed_slots)

    def _extended(self, operands: Operands, moved: bool = False) -> Operands:
        return super()._extended(self.staging.staged(operands) if self.staging else operands, moved)


def _joined(ranges: Iterable[range]) -> list[range]:
    """Join those of the ascending ranges that touch."""
    result: list[range] = []
    for item in ranges:
        result.append(range(result.pop().start, item.stop) if result and result[-1].stop == item.start else item)
    return result


def _fixed_scale(operands: Operands) -> float:
    """Return the loss scale that the host supplies. One on the device is NaN, which equals no other."""
    position = SETTINGS.index("fixed_scale")
    return math.nan if position in dict(operands.scalars.on_device) else operands.scalars.values[position]
