"""Collect the gradients of one backward pass into buckets, and hold back those that may not be complete."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from fusestep.optim.state.host_gradients import HostGradients
from fusestep.optim.step.open_step import OpenStep
from fusestep.optim.step.round_plan import even_size
from fusestep.sharding import shards

#: A bucket has this share of all elements, within the two bounds. Each bucket costs the host a few launches,
#: but the copies of offloaded state keep pace with backward only if buckets are small beside the ring.
_SHARE, _FEWEST, _MOST = 1 / 32, 1 << 16, 1 << 25


def bucket_size(elements: int) -> int:
    """Return the number of elements at which a bucket is full, for a model with ``elements`` on each rank."""
    return min(max(int(elements * _SHARE), _FEWEST), _MOST)


@dataclass
class Repeats:
    """What earlier passes have shown about parameters that get their gradient in several parts.

    Under reentrant checkpointing, a weight that several segments share gets a part from each, and nothing says which
    part is the last. So the first pass that reaches a parameter only watches it.
    """

    #: Whether reentrant checkpointing has been seen.
    are_possible: bool = False
    #: The parameters that a whole pass has watched, and those that were seen to get several parts.
    watched: set[Tensor] = field(default_factory=set)
    repeated: set[Tensor] = field(default_factory=set)


class Buckets:
    """Says which gradients to take, as they arrive. ``applies`` is false if they are only sent to the host."""

    def __init__(self, step: OpenStep, repeats: Repeats, applies: bool, host_gradients: HostGradients) -> None:
        self._step, self._repeats, self._applies, self._host = step, repeats, applies, host_gradients
        self._limit = bucket_size(step.plan.even_size)
        self._arrived: set[Tensor] = set()
        #: The bucket, and the number of its elements.
        self._bucket: dict[Tensor, None] = {}
        self._size = 0
        #: The parameters that wait for the end of the pass, or for the matrices that they are stacked with.
        self._waiting: dict[Tensor, None] = {}
        #: The gradients of watched parameters, which wait on the host so that the first pass needs no more GPU memory.
        self._parked: dict[Tensor, Tensor | None] = {}
        #: Whether any gradient has left ``.grad``.
        self.has_taken = False

    def add(self, param: Tensor) -> list[Tensor]:
        """Note that a parameter's ``.grad`` was written, and return the parameters to take now."""
        repeats, is_repeat = self._repeats, param in self._arrived
        self._arrived.add(param)
        if repeats.are_possible and param in self._host.held:
            # Autograd would add each part to the sum so far, and not the parts to one another first.
            self.has_taken = True
            self._step.send([param])
        if not self._applies:
            return [] if param.grad is None else self._fill([param])
        if is_repeat:
            repeats.repeated.add(param)
            self._bucket.pop(param, None)
            self._unpark(param)
        if param in repeats.repeated:
            self._waiting[param] = None
            return []
        if repeats.are_possible and param not in repeats.watched:
            self._park(param)
            return []
        return self._fill(self._whole_stack(param))

    def rest(self) -> Iterator[list[Tensor]]:
        """Yield the buckets that are left when the pass ends. Take each before asking for the next."""
        for param in list(self._parked):
            self._unpark(param)
            yield self._fill(self._whole_stack(param))
        yield self._fill(list(self._waiting), at_once=True)
        if self._repeats.are_possible and self._applies:
            self._repeats.watched |= self._arrived

    def _fill(self, params: list[Tensor], at_once: bool = False) -> list[Tensor]:
        self._bucket |= dict.fromkeys(params)
        self._size += sum(map(even_size, params))
        if self._size < self._limit and not at_once:
            return []
        bucket, self._bucket, self._size = list(self._bucket), {}, 0
        self.has_taken |= bool(bucket)
        return bucket

    def _whole_stack(self, param: Tensor) -> list[Tensor]:
        """Return the parameter with the matrices that share its products, once all have arrived, and else nothing."""
        if (stack := self._step.plan.stacks.get(param)) is None:
            return [param]
        self._waiting[param] = None
        if not all(other in self._waiting and other not in self._repeats.repeated for other in stack):
            return []
        for other in stack:
            del self._waiting[other]
        return stack

    def _park(self, param: Tensor) -> None:
        grad, param.grad = param.grad, None
        self._parked[param] = None if grad is None else shards.like(grad, shards.local(grad).cpu())
        self.has_taken = True

    def _unpark(self, param: Tensor) -> None:
        if (parked := self._parked.pop(param, None)) is not None:
            gradient = shards.like(parked, shards.local(parked).to(shards.local(param).device))
            param.grad = gradient if param.grad is None else gradient.add_(param.grad)
