"""Follow torch's default generators through a step, so that a replay draws the same numbers.

Random operators advance a generator by themselves. A step may also *rewind* one: set it to a state that it had earlier
in the same call, as activation checkpointing does to repeat a dropout. A replay then saves that state and restores it.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Generator, Tensor

from fusestep.graph.ir import FunctionCall

RNG_CHANGED = "it seeds a random generator or sets its state, or another thread draws from it"


@dataclass
class RandomUse:
    """What a recording does with the default generators. Operations are given by their indices."""

    #: Each operation with a generator that it draws from.
    draws: set[tuple[int, Generator]] = field(default_factory=set)
    #: For a generator that is rewound just before an operation, the earlier operation that saw the same state.
    rewinds: dict[tuple[int, Generator], int] = field(default_factory=dict)
    #: How far the whole step advances the offset of each GPU's generator that it rewinds.
    advances: dict[Generator, int] = field(default_factory=dict)

    def saves_and_restores(self) -> dict[int, list[FunctionCall]]:
        """Return the calls that a replay must make just before an operation, by the operation's index."""
        states: dict[Any, Tensor] = {}
        calls: dict[int, list[FunctionCall]] = defaultdict(list)
        saves = dict.fromkeys((earlier, generator) for (_, generator), earlier in self.rewinds.items())
        for index, generator in saves:
            calls[index].append(_state_call(states, index, generator, restores=False))
        for (index, generator), earlier in self.rewinds.items():
            calls[index].append(_state_call(states, earlier, generator, restores=True))
        return dict(calls)


def _state_call(states: dict[Any, Tensor], index: int, generator: Generator, restores: bool) -> FunctionCall:
    def run(_: list[Any]) -> tuple[()]:
        if restores:
            generator.set_state(states[index, generator])
        else:
            states[index, generator] = generator.get_state()
        return ()

    return FunctionCall("random state", function=run, needs_host=generator.device.type == "cpu")


class RngMonitor:
    """Fills in a ``RandomUse`` while a step is recorded, and notices any change that a replay cannot repeat."""

    def __init__(self) -> None:
        self.use = RandomUse()
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._initial = self.states()
        #: The states that a replay would have at this point.
        self._expected = dict(self._initial)
        #: The first operation just before which a generator had a state.
        self._seen: dict[tuple[Generator, bytes], int] = {}
        self._broken = False

    def states(self) -> dict[Generator, bytes]:
        return {generator: generator.get_state().numpy().tobytes() for generator in self._generators}

    def note_operation(self, index: int, before: dict[Generator, bytes]) -> None:
        """Note that an operation which may draw has run, given the generators' states just before it.

        A generator that it did not draw from is not checked, since its state made no difference.
        """
        for generator, after in self.states().items():
            if after != before[generator]:
                self._broken |= not self._catch_up(index, generator, before[generator])
                self._expected[generator] = after
                self.use.draws.add((index, generator))

    def note_stop(self, index: int) -> None:
        """Note a fused step or the return, where a replay must have the eager states although nothing draws there.

        A rewind to the call's first state is refused here. A step that ends so may as well have set a fixed state.
        """
        for generator, state in self._unexpected_states():
            self._broken |= state == self._initial[generator] or not self._catch_up(index, generator, state)
        for _, generator in self.use.rewinds:
            if generator.device.type == "cuda":
                self.use.advances[generator] = offset_in(self._expected[generator]) - offset_in(
                    self._initial[generator]
                )

    @property
    def is_replayable(self) -> bool:
        return not self._broken

    def _unexpected_states(self) -> Iterator[tuple[Generator, bytes]]:
        return ((generator, state) for generator, state in self.states().items() if state != self._expected[generator])

    def _catch_up(self, index: int, generator: Generator, state: bytes) -> bool:
        """Return whether a replay can have ``state`` just before this operation. Add a rewind if it needs one."""
        self._seen.setdefault((generator, self._expected[generator]), index)
        if state != self._expected[generator] and (generator, state) in self._seen:
            self.use.rewinds[index, generator] = self._seen[generator, state]
            self._expected[generator] = state
        return state == self._expected[generator]


def offset_in(state: bytes) -> int:
    """Return the offset in the state of a GPU's generator, which is a 64-bit seed and then that offset."""
    return int.from_bytes(state[-8:], sys.byteorder)
