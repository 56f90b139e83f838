"""The ranks that save or load together, and how they come to fail together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fusestep.errors import CheckpointError, CheckpointIOError, FusestepError
from fusestep.sharding import meshes

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_T = TypeVar("_T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Ranks:
    """With no ``group``, this process alone. Every method must be called by all the ranks, in the same order.

    ``sharded`` says that they hold different tensors, and so write a folder.
    """

    group: ProcessGroup | None = None
    sharded: bool = False

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def gather(self, value: _T) -> list[_T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with while_all_live():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_first(self, value: _T) -> list[_T]:
        """Empty on every other rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size * (self.rank == 0)
        with while_all_live():
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def first(self, action: Callable[[], _T]) -> _T:
        """Only the first rank acts. All get its result, or its error."""
        with self.together():
            result: Any = action() if self.rank == 0 else None
        first_result: _T = self.gather(result)[0]
        return first_result

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        if self.size == 1:
            yield
            return
        try:
            yield
        except Exception as error:
            with contextlib.suppress(CheckpointIOError):
                self.gather(_Failure.of(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if isinstance(failure, _Failure):
                raise failure.error_type(f"on rank {rank}: {failure.message}", **failure.attributes)

    def in_new_cpu_group(self) -> Ranks:
        """The same ranks in a new group, which needs no GPU and is in nobody's way, even from another thread."""
        if self.group is None:
            return self
        return Ranks(meshes.new_group(dist.get_process_group_ranks(self.group), "gloo"), self.sharded)

    def highest(self, number: int) -> int:
        """For ranks ``in_new_cpu_group``."""
        if self.size == 1:
            return number
        maximum = torch.tensor(int(number), device="cpu")
        with while_all_live():
            dist.all_reduce(maximum, dist.ReduceOp.MAX, self.group)
        return int(maximum)


class _Failure(NamedTuple):
    """An error in a form that can be sent."""

    error_type: type[FusestepError]
    message: str
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        if not isinstance(error, FusestepError):
            return cls(CheckpointError, f"{type(error).__name__}: {error}", {})
        sendable = ("parameters", "path", "missing", "unexpected", "option", "version", "errno")
        return cls(type(error), str(error), {name: getattr(error, name) for name in sendable if hasattr(error, name)})


@contextlib.contextmanager
def while_all_live() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not is_distributed():
            raise CheckpointIOError("the process group was destroyed; call the manager's wait() first") from error
        if isinstance(error, ValueError | FusestepError):
            raise
        raise CheckpointIOError(f"another rank has ended or does not answer ({error})") from error
