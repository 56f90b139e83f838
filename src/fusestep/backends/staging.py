"""Give each offloaded tensor, or piece of one, its place in the ring, and point the kernels there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.backend import Operands
from fusestep.backends.matrix.schedule import Memory, aligned
from fusestep.backends.portable.interpreter import flat
from fusestep.backends.ring import CudaRing, Mirror, Ring
from fusestep.backends.rounds import WHOLE, Piece
from fusestep.tensor_check.markers import ABSENT, ON_HOST

#: A kernel's order of addition depends on where a gradient starts within this many bytes, so the ring keeps that.
_VECTOR = 16


class Staging:
    """The ring of one device, and what goes where in it.

    Args:
        rounds: The pieces of each round.
        on_host: The offloaded tensors, by position. For a gradient, this is where it is kept once it has been sent.
        count: The number of positions, with those of the pieces.
        device: The device of the parameters.
    """

    def __init__(
        self, rounds: Sequence[Sequence[Piece]], on_host: Mapping[int, Tensor], count: int, device: torch.device
    ) -> None:
        self.host_bytes = sum(tensor.nbytes for tensor in on_host.values())
        as_bytes = {position: flat(tensor, torch.uint8) for position, tensor in on_host.items()}
        #: By position: the step's tensor that it is part of, and which bytes of that it has.
        self._sources, self._parts = np.arange(count), [WHOLE] * count
        contents: list[list[tuple[Piece, int, Tensor, int]]] = [[] for _ in rounds]
        for items, pieces in zip(contents, rounds, strict=True):
            for piece in pieces:
                for position, source, part in zip(piece.positions, piece.sources, piece.parts, strict=True):
                    self._sources[position], self._parts[position] = source, part
                    if source in as_bytes:
                        host = as_bytes[source][part]
                        items.append((piece, position, host, len(host) + _VECTOR * (source == piece.param)))
        self._offsets = np.array([part.start for part in self._parts], dtype=np.int64)

        sizes = [sum(aligned(size) for *_, size in items) for items in contents]
        self.ring = (CudaRing if device.type == "cuda" else Ring)(sizes, device)
        #: By position. A gradient's place has ``_VECTOR`` spare bytes.
        self._mirrors: dict[int, Mirror] = {}
        self._state_by_entry: dict[int, list[Mirror]] = defaultdict(list)
        self._addresses, self._is_state = np.zeros(count, dtype=np.int64), np.zeros(count, dtype=bool)
        for memory, items in zip(map(Memory, self.ring.places), contents, strict=True):
            for piece, position, host, size in items:
                mirror = self._mirrors[position] = Mirror(host, memory.take([size], torch.uint8))
                self._addresses[position] = mirror.device.data_ptr()
                if position != piece.positions[0]:
                    self._state_by_entry[piece.entry].append(mirror)
                    self._is_state[position] = True
        #: By position of a whole gradient: how far into its place each of its pieces starts.
        self._shifts = np.zeros(count, dtype=np.int64)

    def state(self, pieces: Iterable[Piece]) -> list[Mirror]:
        return [mirror for piece in pieces for mirror in self._state_by_entry[piece.entry]]

    def gradients(self, pieces: Iterable[Piece]) -> list[Mirror]:
        return [self._shifted(piece.positions[0]) for piece in pieces]

    def align_like(self, param: int, gradient: Tensor) -> None:
        """Have a parameter's gradient aligned in the ring as it was where backward put it."""
        self._shifts[param] = gradient.data_ptr() % _VECTOR

    def staged(self, operands: Operands) -> Operands:
        """Return the operands with a position for each piece, and with the ring's addresses for what is offloaded."""
        whole = operands.addresses[self._sources]
        in_ring = self._is_state | (whole == ON_HOST)
        addresses = np.where(in_ring, self._addresses + self._shifts[self._sources], whole + self._offsets)
        addresses[whole == ABSENT] = ABSENT

        def tensor_at(position: int) -> Tensor | None:
            if in_ring[position] and position in self._mirrors:  # a tensor that is cut has places only for its pieces
                return self._shifted(position).device
            tensor, part = operands.tensors[self._sources[position]], self._parts[position]
            return tensor if tensor is None or part is WHOLE else flat(tensor, torch.uint8)[part]

        return Operands(addresses, operands.scalars, lambda: list(map(tensor_at, range(len(whole)))), operands.moved)

    def _shifted(self, position: int) -> Mirror:
        (host, place), shift = self._mirrors[position], int(self._shifts[self._sources[position]])
        return Mirror(host, place[shift : shift + len(host)])
