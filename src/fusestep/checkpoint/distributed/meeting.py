"""Find out which ranks take part in a save or a load, before any of them starts a collective.

After ``if rank == 0: save(...)``, the other ranks are in a barrier or a backward pass, and a collective of ours would
be paired with theirs. So the ranks meet through the process group's key-value store instead.

Each call takes a numbered *slot* in the store. The other ranks leave their ``_Arrival`` there and wait for the first
rank, which waits for them and then posts a ``_GroupDecision``:

- If all have come, they go on together, with collectives in a gloo group of their own. NCCL would send objects through
  the current GPU, which the user may never have set, and its watchdog would end the job during a long write.
- Under DDP the first rank has all the weights, so it waits only briefly and then goes on alone. It cannot know whether
  the others are late or will never come, and need not: a late rank finds the decision, and follows as ``RanksApart``.
  A rank that never made that call skips the slot when it next comes.
- Where every rank is needed, the wait ends in an error at the group's timeout, after a warning.
"""

from __future__ import annotations

import contextlib
import pickle
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import nn

from fusestep._compat import names
from fusestep._compat.process_groups import collective_count, store_of, timeout_of
from fusestep.checkpoint.distributed.digests import value_digest
from fusestep.checkpoint.distributed.ranks import IO_TIMEOUT, Failure, Ranks, collective_errors, is_distributed
from fusestep.errors import CheckpointError, CheckpointIOError, FusestepWarning
from fusestep.optim.checks import storage_problem

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_T = TypeVar("_T")

#: Seconds for which the first rank of DDP waits for the others. Results do not depend on it, only their cost does.
GRACE = 5.0
#: The same, once a program has shown that it makes calls on the first rank alone.
SHORT_GRACE = 0.2
#: Seconds after which a rank that cannot go on says whom it is waiting for.
WARN_AFTER = 30.0

#: For each group, the slot of the latest call that the first rank made alone.
_made_alone: weakref.WeakKeyDictionary[ProcessGroup, int] = weakref.WeakKeyDictionary()
#: The groups in which no other rank followed the latest such call.
_with_lone_calls: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
#: The default groups in whose store ``telling_others`` has left an error.
_with_errors: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


class _Arrival(NamedTuple):
    """What one rank has come to do."""

    function: str
    #: The path to save to, if it is valid, or the folder of a manager.
    path: str | None
    #: The file and the line of the caller, or those at which a manager was built.
    site: tuple[str, int]
    #: How many collectives the rank had started. Ranks at the same point of a program agree on it, except that gloo
    #: counts each ``send`` and ``recv`` too.
    collectives: int
    #: A hash that changes as the model trains, for when that count is of no use.
    weights: str

    def matches(self, other: _Arrival) -> bool:
        """Return whether two ranks mean the same call. Two paths from one line do, and are refused later."""
        same_path = self.path is None or other.path is None or self.path == other.path
        return self.function == other.function and (same_path or self.site == other.site)

    def repeats(self, other: _Arrival) -> bool:
        """Return whether two calls differ in nothing but their counts of collectives."""
        return bool(self.weights) and self._replace(collectives=0) == other._replace(collectives=0)


class _GroupDecision(NamedTuple):
    """How a slot's call goes on: together, apart, or not at all if there is a ``failure``."""

    call: _Arrival
    together: bool = False
    failure: Failure | None = None
    #: Whether the slot has no call after all, because a rank found that it was late for an earlier one.
    withdrawn: bool = False


@dataclass(frozen=True)
class RanksApart(Ranks):
    """The ranks of DDP, when the first has gone on without the others.

    The first rank never waits. It leaves in the store each value that it would have sent, and a late rank reads them in
    order. So a late rank gets the first one's results and errors, but the first does not get a late rank's.
    """

    slot: int = 0
    #: The first rank's values so far, each beside this rank's own.
    _exchanged: list[tuple[Any, Any]] = field(default_factory=list, compare=False)
    #: Held here because a background save may outlive the group.
    _store: Any = field(default=None, compare=False)

    @property
    def together(self) -> bool:
        return False

    @property
    def failed_alone(self) -> bool:
        first, own = self._exchanged[-1]
        return isinstance(own, Failure) and not isinstance(first, Failure)

    def record_load(self) -> None:
        if self.group is not None and self.rank == 0:
            self._store.set(f"{self.slot}/loaded", str(collective_count(self.group)))

    def gather(self, value: _T) -> list[_T]:
        """Return the first rank's value and this rank's. If the first rank has ended, its store may have gone too."""
        assert self.group is not None
        key, first = f"{self.slot}/value {len(self._exchanged)}", value
        if self.rank == 0:
            self._store.set(key, pickle.dumps(value))
        else:
            with contextlib.suppress(dist.DistNetworkError):
                if not _wait_until(lambda: self._store.check([key]), IO_TIMEOUT.total_seconds()):
                    raise CheckpointIOError("the first rank began this call, but never finished it")
                first = pickle.loads(self._store.get(key))
        self._exchanged.append((first, value))
        return [first, value]


def meet(
    ranks: Ranks,
    function: str,
    model: nn.Module | None,
    path: str | None = None,
    need_all: bool = False,
    site: tuple[str, int] | None = None,
) -> Ranks:
    """Return the ranks with which to go on: the same in a CPU group if all have come, or else ``RanksApart``.

    ``function`` names the public call. With ``need_all``, or in a sharded run, no rank goes on without the others.
    ``path`` and ``site``, by default the caller's line, tell this call from others of the same function.
    """
    if ranks.group is None or ranks.size == 1 or not _can_meet(ranks.group):
        return ranks
    need_all |= ranks.sharded
    weights = "" if need_all or model is None else _sample_of_weights(model)
    call = _Arrival(function, path, site or call_site(), collective_count(ranks.group), weights)
    meeting = _Meeting(ranks, call, need_all)
    with collective_errors():
        try:
            decision = meeting.attend()
        except dist.DistNetworkError:
            if ranks.rank == 0 or need_all:
                raise
            decision = _GroupDecision(call)  # the first rank kept the store, and has ended
    if decision.failure is not None:
        raise decision.failure.as_error()
    if not decision.together:
        return RanksApart(ranks.group, slot=meeting.slot, _store=meeting.store)
    return ranks.in_cpu_group()


@contextlib.contextmanager
def telling_others() -> Iterator[None]:
    """Leave the block's error in the store, for ranks that will wait in ``meet`` for this one.

    This is for checks that come before a rank knows with whom it would meet. It waits for nobody.
    """
    world = dist.group.WORLD if is_distributed() else None
    try:
        yield
    except Exception as error:
        if world is not None and world.size() > 1 and _can_meet(world):
            _with_errors.add(world)
            _keys_of(world).set(f"error of {world.rank()}", pickle.dumps((collective_count(world), Failure.of(error))))
        raise
    if world is not None and world in _with_errors:
        _with_errors.discard(world)
        _keys_of(world).set(f"error of {world.rank()}", pickle.dumps(None))


class _Meeting:
    """One rank's way to the decision on one call."""

    def __init__(self, ranks: Ranks, call: _Arrival, need_all: bool) -> None:
        assert ranks.group is not None
        self._group, self._rank, self._call, self._need_all = ranks.group, ranks.rank, call, need_all
        self.store = _keys_of(ranks.group)
        self.slot = 0

    def attend(self) -> _GroupDecision:
        """Go through the slots until one has a decision on this call."""
        if self._rank == 0:
            self._review_last_call()
        # The count is in the store, which outlives a restart of the processes under torchrun.
        counter = f"next slot of {self._rank}"
        # The latest slot that this rank skipped only because of its count of collectives.
        doubtful: tuple[int, _GroupDecision] | None = None
        while True:
            self.slot = self.store.add(counter, 0)
            decision = self._decision() or (self._follow(doubtful is not None) if self._rank else self._lead())
            self.store.add(counter, 1)
            if decision.withdrawn:
                if doubtful is None:
                    continue
                self.slot, decision = doubtful
            elif not decision.together and not self._is_this_call(decision.call):
                doubtful = (self.slot, decision) if self._rank and decision.call.repeats(self._call) else doubtful
                continue
            if self._rank and not decision.together:
                self.store.set(f"{self.slot}/followed", b"")
            elif not decision.together and decision.failure is None:
                _made_alone[self._group] = self.slot
            return decision

    def _is_this_call(self, call: _Arrival) -> bool:
        return call.collectives == self._call.collectives and call.matches(self._call)

    def _lead(self) -> _GroupDecision:
        """Wait for the other ranks, and decide. Under DDP, a rank that has come for another call is not waited for."""
        keys = [f"{self.slot}/call of {rank}" for rank in range(1, self._group.size())]

        def all_came() -> bool:
            return bool(self.store.check(keys))

        def absent() -> list[int]:
            return [rank for rank, key in enumerate(keys, 1) if not self.store.check([key])]

        failure = None
        if not _wait_until(all_came, SHORT_GRACE if self._group in _with_lone_calls else GRACE):
            failure = self._wait_for(absent, all_came) if self._need_all else self._error_left_by(absent())
        if failure is not None or not all_came():
            return self._decision() or self._decide(failure=failure)
        others = [call for call in map(pickle.loads, self.store.multi_get(keys)) if not call.matches(self._call)]
        if not self._need_all:
            return self._decide(together=not others)
        if other := next((call for call in others if call.function != self._call.function), None):
            error = CheckpointError(
                f"the first rank called {self._call.function}, and another {other.function}. {self._remedy()}"
            )
            return self._decide(together=True, failure=Failure.of(error))
        return self._decide(together=True)

    def _follow(self, may_be_late: bool) -> _GroupDecision:
        """Wait for the first rank. If it does not come soon, a rank that ``may_be_late`` concludes that it is."""
        self.store.set(f"{self.slot}/call of {self._rank}", pickle.dumps(self._call))
        failure = None
        if not _wait_until(lambda: self._decision() is not None, GRACE):
            if may_be_late:
                return self._decide(withdrawn=True)
            failure = self._wait_for(lambda: [0], lambda: False)
        return self._decision() or self._decide(failure=failure)

    def _wait_for(self, absent: Callable[[], list[int]], have_come: Callable[[], bool]) -> Failure | None:
        """Wait until the ranks ``have_come`` or there is a decision. If that will not happen, return why."""
        start, limit, warned = time.monotonic(), timeout_of(self._group), False
        while not (failure := self._error_left_by(absent())):
            if _wait_until(lambda: have_come() or self._decision() is not None, min(1.0, limit)):
                return None
            waited = GRACE + time.monotonic() - start
            whom = f"the ranks {absent()}" if self._rank == 0 else "the first rank or for one that it waits for"
            waiting = f"{self._call.function} has waited {waited:.0f} s for {whom}"
            # Stop a little early, before the watchdog of another rank's collective ends the job without a reason.
            if waited >= 0.9 * limit:
                return Failure.of(CheckpointIOError(f"{waiting}. {self._remedy()}"))
            if waited >= WARN_AFTER and not warned:
                warned = True
                warnings.warn(f"{waiting}, and goes on waiting. {self._remedy()}", FusestepWarning, stacklevel=2)
        return failure

    def _remedy(self) -> str:
        if self._need_all:
            return "Make this call on every rank, not under `if rank == 0`: each one has a part of the run"
        return "Make this call on every rank or on the first alone, or pass `model.module` to act on this rank alone"

    def _error_left_by(self, absent: list[int]) -> Failure | None:
        """Return an error that ``telling_others`` has left on one of these ranks, at this point of the program."""
        world = dist.group.WORLD
        assert world is not None
        store = _keys_of(world)
        for rank in (dist.get_global_rank(self._group, rank) for rank in absent):
            note = pickle.loads(store.get(key)) if store.check([key := f"error of {rank}"]) else None
            if note is not None and note[0] == collective_count(world):
                failure: Failure = note[1]
                return failure.on_rank(rank)
        return None

    def _review_last_call(self) -> None:
        """Learn whether the others followed the last call that the first rank made alone."""
        slot = _made_alone.pop(self._group, None)
        if slot is None:
            return
        if self.store.check([f"{slot}/followed"]):
            _with_lone_calls.discard(self._group)
            return
        _with_lone_calls.add(self._group)
        # A collective since then proves that the others were not merely late.
        if self.store.check([key := f"{slot}/loaded"]) and int(self.store.get(key)) != self._call.collectives:
            warnings.warn(
                "a checkpoint was loaded on the first rank alone, and DDP does not copy it to the others. If training "
                "goes on, load it on every rank, or their weights and state will differ",
                FusestepWarning,
                stacklevel=2,
            )

    def _decision(self) -> _GroupDecision | None:
        key = f"{self.slot}/decision"
        return pickle.loads(self.store.get(key)) if self.store.check([key]) else None

    def _decide(
        self, together: bool = False, failure: Failure | None = None, withdrawn: bool = False
    ) -> _GroupDecision:
        """Post a decision, and return the one that counts: that of whichever rank posted first."""
        proposal = pickle.dumps(_GroupDecision(self._call, together, failure, withdrawn))
        decision: _GroupDecision = pickle.loads(self.store.compare_set(f"{self.slot}/decision", "", proposal))
        return decision


def _can_meet(group: ProcessGroup) -> bool:
    """Return whether the group has a store and counts its collectives. MPI, for one, does neither."""
    if problem := names.problem_with("meeting through the store"):
        names.warn(problem, "every rank must make each call that saves or loads")
        return False
    return all(entry.partition(":")[2] in ("gloo", "nccl") for entry in dist.get_backend_config(group).split(","))


def _keys_of(group: ProcessGroup) -> Any:
    return store_of(group, "fusestep-checkpoint")


def _sample_of_weights(model: nn.Module) -> str:
    """Return a hash of a few of the smallest trained weights."""
    trained = [param for param in model.parameters() if param.requires_grad and not storage_problem(param)]
    return value_digest(sorted(trained, key=lambda param: param.numel())[:4], "model")


def call_site() -> tuple[str, int]:
    """Return the file and the line from which the package was called."""
    frames = traceback.walk_stack(None)
    outside = ((f, line) for f, line in frames if not f.f_globals.get("__name__", "").startswith("fusestep."))
    return next(((frame.f_code.co_filename, line) for frame, line in outside), ("", 0))


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll ``condition``, and return whether it came true in time. Unlike the store's own wait, Ctrl-C ends this."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)
    return True
