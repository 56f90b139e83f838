"""The ranks that save or load together, and the collectives that make an error on one an error on all."""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fusestep._compat.process_groups import is_destroyed
from fusestep.errors import CheckpointError, CheckpointIOError, FusestepError
from fusestep.sharding import meshes

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_T = TypeVar("_T")

#: How long a rank waits while another reads or writes. A rank that has died is noticed at once, by its connections.
IO_TIMEOUT = timedelta(hours=12)
#: By the default group and then by ranks: the groups of ``in_cpu_group``, each with the one that it stands in for.
_stand_ins: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], dict[Any, weakref.ref[ProcessGroup]]]]
_stand_ins = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Ranks:
    """The processes that share one checkpoint. All of them must call the same methods in the same order.

    With no ``group``, it is this process alone. ``sharded`` says that the ranks hold different tensors, and so write a
    folder rather than a file.
    """

    group: ProcessGroup | None = None
    sharded: bool = False

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def together(self) -> bool:
        """Whether all the ranks are here, so that each can wait for the others. See ``meeting.RanksApart``."""
        return True

    @property
    def failed_alone(self) -> bool:
        """Whether the latest error of ``fail_together`` was one that the first rank has gone on without."""
        return False

    def record_load(self) -> None:
        """Note that a load has changed the live objects, which matters only if other ranks may never do the same."""

    def gather(self, value: _T) -> list[_T]:
        """Return every rank's ``value``, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with collective_errors():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_first(self, value: _T) -> list[_T]:
        """Return every rank's ``value`` on the first rank, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size * (self.rank == 0)
        with collective_errors():
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def run_on_first(self, action: Callable[[], _T]) -> _T:
        """Call ``action`` on the first rank only. Every rank gets its result, or its error."""
        with self.fail_together():
            result: Any = action() if self.rank == 0 else None
        first_result: _T = self.gather(result)[0]
        return first_result

    @contextlib.contextmanager
    def fail_together(self) -> Iterator[None]:
        """Run the block, then wait for the other ranks. If it raises on any rank, it raises on all."""
        if self.size == 1:
            yield
            return
        try:
            yield
        except Exception as error:
            with contextlib.suppress(CheckpointIOError):
                self.gather(Failure.of(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if isinstance(failure, Failure):
                raise failure.on_rank(rank).as_error()

    def in_cpu_group(self) -> Ranks:
        """Return the same ranks in the gloo group that stands in for theirs. A destroyed group passes its own on."""
        assert self.group is not None and dist.group.WORLD is not None
        by_ranks = _stand_ins.setdefault(dist.group.WORLD, {})
        owners = by_ranks.setdefault(tuple(dist.get_process_group_ranks(self.group)), {})
        own = (group for group, owner in owners.items() if owner() is self.group)
        free = (group for group, owner in owners.items() if is_destroyed(owner()))
        stand_in = next(own, None) or next(free, None) or self.in_new_cpu_group().group
        owners[stand_in] = weakref.ref(self.group)
        return Ranks(stand_in, self.sharded)

    def in_new_cpu_group(self, timeout: timedelta | None = IO_TIMEOUT) -> Ranks:
        """Return the same ranks in a new gloo group. A ``timeout`` of ``None`` means torch's default.

        Its collectives need no GPU and cannot interleave with those of training, even from another thread.
        """
        if self.group is None:
            return self
        _pause_at_exit()
        try:
            return Ranks(meshes.new_group(dist.get_process_group_ranks(self.group), "gloo", timeout), self.sharded)
        except RuntimeError as error:
            raise CheckpointIOError(
                f"the ranks could not connect through gloo ({error}); set GLOO_SOCKET_IFNAME to their network interface"
            ) from error

    def all_reduce_max(self, number: int) -> int:
        """Return the maximum of ``number`` over the ranks. They must come from ``in_new_cpu_group``."""
        if self.size == 1:
            return number
        maximum = torch.tensor(int(number), device="cpu")
        with collective_errors():
            dist.all_reduce(maximum, dist.ReduceOp.MAX, self.group)
        return int(maximum)


@functools.cache
def _pause_at_exit() -> None:
    """Let go of the GIL for a moment before the interpreter ends.

    A thread of gloo needs it to free the last collective's tensors, and aborts the process if it gets it too late.
    """
    atexit.register(time.sleep, 0.05)


class Failure(NamedTuple):
    """An error reduced to values that can be pickled and sent to the other ranks."""

    error_type: type[FusestepError]
    message: str
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: Exception) -> Failure:
        if not isinstance(error, FusestepError):
            return cls(CheckpointError, f"{type(error).__name__}: {error}", {})
        sendable = ("parameters", "path", "missing", "unexpected", "option", "version", "errno")
        return cls(type(error), str(error), {name: getattr(error, name) for name in sendable if hasattr(error, name)})

    def on_rank(self, rank: int) -> Failure:
        return self._replace(message=f"on rank {rank}: {self.message}")

    def as_error(self) -> FusestepError:
        return self.error_type(self.message, **self.attributes)


@contextlib.contextmanager
def collective_errors() -> Iterator[None]:
    """Turn the failure of a collective into a ``CheckpointIOError``: a rank has died, or the group was destroyed."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not is_distributed():
            raise CheckpointIOError("the process group was destroyed or aborted") from error
        if isinstance(error, ValueError | FusestepError):
            raise
        raise CheckpointIOError(f"another rank has ended or does not answer ({error})") from error
