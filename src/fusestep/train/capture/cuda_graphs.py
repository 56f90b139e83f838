"""Capture a sequence of CUDA graphs, with Python calls between them, into a memory pool that many sequences share."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.train.capture.cuda_stream import capture_stream
from fusestep.train.capture.random_state import offset_in
from fusestep.train.capture.segments import Values
from fusestep.train.capture.tracer import Unreplayable

#: One piece of a replay, called with the tensors and the scalars: a graph launch, a host segment or a fused step.
Action = Callable[[Values, Sequence[Any]], object]


class GraphPool:
    """The memory pool of one captured function.

    A graph's temporaries use whatever was free at its capture. So a tensor that stays allocated is safe from the graphs
    that are captured after it, but not from earlier ones.
    """

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._handle: Any = None

    def handle(self) -> Any:
        """Return the handle of the pool for the next graph."""
        if not self.graphs:  # a pool dies with its last graph
            self._handle = torch.cuda.graph_pool_handle()
        return self._handle


class RewoundGenerator:
    """Lets one graph rewind a GPU's generator to a state that an earlier graph of the same replay saved.

    During a capture, a generator's offset counts from wherever the graph's replay will start. So every graph is
    replayed from the offset at which the call began, and its capture first skips what the earlier graphs drew.
    """

    def __init__(self, generator: torch.Generator, advance: int) -> None:
        self._generator, self._advance = generator, advance
        self._state: Tensor | None = None
        self._first_offset = 0

    @contextlib.contextmanager
    def continuing(self) -> Iterator[Action]:
        """A context around a graph's work, inside its capture. It gives the action that must precede the graph."""
        if self._state is not None:
            self._generator.set_state(self._state)
        yield functools.partial(self._start_graph, self._state is None)
        self._state = self._generator.get_state()

    def check(self) -> None:
        """Raise unless the captured graphs advance the generator as far as the eager step did."""
        if self._state is None or offset_in(self._state.numpy().tobytes()) != self._advance:
            raise Unreplayable("it rewinds the random state, which this release of torch cannot do in a CUDA graph")

    def _start_graph(self, is_first: bool, values: Values, scalars: Sequence[Any]) -> None:
        if is_first:
            self._first_offset = self._generator.get_offset()
        else:
            self._generator.set_offset(self._first_offset)


class GraphBuilder:
    """Builds the list of actions for a replay: CUDA graphs, and the Python calls between them.

    As a context manager, it turns a ``RuntimeError`` during capture into ``Unreplayable``.

    Args:
        pool: The graphs' memory pool.
        device: Their GPU.
        generators: The generators that the work is passed as arguments.
        rewound: The GPU's default generator, if the work rewinds it.
    """

    def __init__(
        self,
        pool: GraphPool,
        device: torch.device,
        generators: Sequence[torch.Generator],
        rewound: RewoundGenerator | None,
    ) -> None:
        self.actions: list[Action] = []
        self._pool, self._device, self._rewound = pool, device, rewound
        self._generators = [generator for generator in generators if generator.device.type == "cuda"]
        self._capture = contextlib.ExitStack()
        self._is_open = False

    def __enter__(self) -> GraphBuilder:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # the pool cannot reuse memory that the eager calls left cached
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: Any) -> None:
        try:
            self.close()
            # A capture starts by zeroing the random offset on its own stream, which would race with the first replay.
            capture_stream(self._device).stream.synchronize()
        except RuntimeError as failure:
            error = error or failure
        if isinstance(error, RuntimeError):
            raise Unreplayable(f"CUDA could not capture it: {str(error).splitlines()[0]}") from error
        if self._rewound and error is None:
            self._rewound.check()

    def open(self) -> None:
        """Begin capturing a graph, unless one is being captured."""
        if not self._is_open:
            self._capture.enter_context(self._capturing())
            self._is_open = True
            if self._rewound:
                self.actions.append(self._capture.enter_context(self._rewound.continuing()))

    def close(self) -> None:
        """End the current graph, if there is one, and append its replay to the actions."""
        self._is_open = False
        self._capture.close()

    def add(self, action: Action) -> None:
        """End the current graph, and append an action that runs from Python."""
        self.close()
        self.actions.append(action)

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        graph, side_stream = torch.cuda.CUDAGraph(), capture_stream(self._device)
        for generator in self._generators:
            graph.register_generator_state(generator)
        with gc_disabled(), torch.cuda.stream(side_stream.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # true of a segment with only views
            side_stream.claim_workspaces()
            # Other threads, such as a data loader's, may go on using CUDA.
            graph.capture_begin(pool := self._pool.handle(), capture_error_mode="thread_local")
            try:
                yield
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    self._pool.graphs.clear()  # so that the next graph gets a new pool
                    side_stream.recover(graph, pool, self._generators)
                    raise
        self._pool.graphs.add(graph)
        self.actions.append(lambda values, scalars: side_stream.replay(graph))


@contextlib.contextmanager
def gc_disabled() -> Iterator[None]:
    """Pause garbage collection. Freeing an old graph would spoil a capture, and could free its pool or workspaces."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
