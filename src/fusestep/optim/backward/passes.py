"""Follow one backward pass from the hooks that it calls: which of them belong to it, and when it has ended.

Reentrant checkpointing runs a nested ``backward`` for each segment. Those belong to the pass around them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from fusestep._compat.autograd import BackwardCall, after_graph_task, graph_task


class BackwardPass:
    """A pass that is running. It calls ``on_end`` when the outermost ``backward`` ends, and never if that fails.

    It keeps no node alive, so that the activations of a failed pass are freed.
    """

    def __init__(self, call: BackwardCall, on_end: Callable[[], None]) -> None:
        #: The calls of ``backward`` that are known to belong to it.
        self.tasks = {graph_task()}
        self._on_end, self._token = on_end, object()
        self._handles: list[RemovableHandle] = []
        for root in call.roots:
            metadata: Any = root.metadata
            metadata[self._token] = True
        if call.has_nested:  # the end can be awaited only from within the outermost call, so wait for its next node
            self._handles = [node.register_prehook(self._await_end) for node in nodes(call.roots)]
        else:
            self._await_end()

    def adopts(self, call: BackwardCall) -> bool:
        """Return whether the running call, which is not among ``tasks`` yet, belongs to this pass. If so, add it."""
        marks: list[Any] = [root.metadata for root in call.roots]
        if belongs := call.has_nested and any(self._token in metadata for metadata in marks):
            self.tasks.add(graph_task())
        return belongs

    def _await_end(self, *_: object) -> None:
        for handle in self._handles:
            handle.remove()
        self.tasks.add(graph_task())
        after_graph_task(self._on_end)


def nodes(roots: Sequence[Node]) -> Iterator[Node]:
    """Yield each node of a graph once."""
    seen, stack = set(roots), list(roots)
    while stack:
        yield (node := stack.pop())
        new = {following for following, _ in node.next_functions if following is not None} - seen
        seen |= new
        stack += new


def may_reenter(call: BackwardCall) -> bool:
    """Return whether the graph has reentrant checkpoints: torch's, or another library's that is named like them."""
    return any("checkpoint" in type(node).__name__.lower() for node in nodes(call.roots))
