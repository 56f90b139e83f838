"""The loop."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Literal

from torch.optim import Optimizer

from fusestep.errors import InvalidOption
from fusestep.optim.base import NoOpOptimizer
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.wrappers import unwrap
from fusestep.train.loop.metrics import Metrics, as_metric
from fusestep.train.loop.position import END_OF_EPOCH, Position
from fusestep.train.loop.progress import ProgressBar
from fusestep.train.loop.signals import Interruption
from fusestep.validation import invalid, real_number

Boundary = Literal["step", "epoch", "end", "interrupt"]
#: A number of steps, or each epoch.
Every = int | Literal["epoch"]


class Callback:
    """Override what you need. The methods are listed in the order of their calls."""

    def before_start(self, loop: Loop) -> None:
        """The place to resume."""

    def on_start(self, loop: Loop) -> None:
        """``loop.step`` is where the run starts."""

    def on_boundary(self, loop: Loop) -> None:
        """Between two steps. ``loop.due`` says whether a cadence has come round."""

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        """At a boundary that has a report."""

    def after_boundary(self, loop: Loop) -> None:
        """The place to save, since every other callback has had its turn."""

    def close(self) -> None:
        """However the loop ends."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this callback."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of ``state_dict``."""


class Loop:
    """Iterate over it to get batches. Your body takes the step.

    >>> import fusestep
    >>> loop = Loop([2.0, 4.0], fusestep.NoOpOptimizer(), epochs=3)
    >>> for batch in loop:
    ...     loop.record(loss=batch)
    >>> loop.step, loop.metrics["loss"]
    (6, 3.0)

    Args:
        data: batches, read once for each epoch. With ``None``, the loop yields the number of steps done.
        optimizer: whose rate, norm and skips are reported.
        steps, epochs: it ends at whichever comes first. With neither, after one epoch.
        report_every: how many steps a report covers. Only a report waits for the device.
        progress: show a bar, if standard error is a terminal.
    """

    def __init__(
        self,
        data: Iterable[Any] | None,
        optimizer: Optimizer | None = None,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        report_every: int = 50,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
    ) -> None:
        for option, value, lowest in (("steps", steps, 0), ("epochs", epochs, 0), ("report_every", report_every, 1)):
            if not (type(value) is int and value >= lowest) and (value is not None or lowest):
                raise invalid(option, value, f"use a whole number, at least {lowest}")
        if data is None and (steps is None or epochs is not None):
            raise invalid("steps", steps, "a loop with no data needs steps, and has no epochs")
        if data is not None and not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise invalid("data", type(data), "pass the batches, or None")
        if not isinstance(optimizer, Optimizer | None):
            raise invalid("optimizer", type(optimizer), "pass an optimizer, or None")
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise invalid("callbacks", callback, "derive each from fusestep.callbacks.Callback")
        if progress:
            self._callbacks.append(_ShowProgress())

        self._optimizer, self._report_every = optimizer, report_every
        self._steps, self._epochs = steps, 1 if steps is None and epochs is None else epochs
        self._position = None if data is None else Position(data)
        self._batches_per_epoch = _length(data)
        self._metrics = Metrics()
        self._requested_report: dict[str, float] | None = None
        self._step, self._stopping, self._started = 0, False, False
        self._last_report_step = 0
        self._at: Boundary = "step"
        #: A number's maximum over the ranks that save together. They must stop at one step, whenever a signal comes.
        self._max_over_ranks: Callable[[int], int] = int
        #: The latest value of everything that has been reported.
        self.metrics: dict[str, float] = {}

    @property
    def step(self) -> int:
        """How many times the body has run to its end, over all resumes."""
        return self._step

    @property
    def epoch(self) -> int:
        """From 0."""
        return self._position.epoch if self._position else 0

    @property
    def total(self) -> int | None:
        """The steps of the whole run, if that can be known."""
        by_epochs = (
            None if self._epochs is None or self._batches_per_epoch is None else self._epochs * self._batches_per_epoch
        )
        return min((limit for limit in (self._steps, by_epochs) if limit is not None), default=None)

    @property
    def at(self) -> Boundary:
        """For callbacks: what the boundary follows. The last step has a boundary of its own before ``"end"``."""
        return self._at

    def due(self, every: Every) -> bool:
        """For callbacks: whether this boundary is one of that cadence. The end is one of every cadence."""
        if every == "epoch":
            return self._at in ("epoch", "end")
        return self._at == "end" or (self._at == "step" and self._step % every == 0)

    def record(self, *, items: float = 0, **values: Any) -> None:
        """Note numbers or one-element tensors, without waiting. A report has their means.

        ``items`` is how many samples or tokens the step took, for ``items_per_second``.
        """
        if (count := real_number(items)) is None:
            raise invalid("items", items, "use a number")
        for name, value in {name: as_metric(name, value) for name, value in values.items()}.items():
            self._metrics.add(name, value)
        self._metrics.count(items=count)

    def report(self, **values: Any) -> None:
        """Have a report at this boundary, or the next, with these values in it."""
        self._requested_report = (self._requested_report or {}) | {
            name: float(as_metric(name, value)) for name, value in values.items()
        }

    def stop(self) -> None:
        """End after this step, as if it were the last. Unlike ``break``, this validates and saves."""
        self._stopping = True

    def __iter__(self) -> Iterator[Any]:
        if self._started:
            raise InvalidOption("this loop has been run; make a new one", option="loop", value=None)
        self._started = True
        return self._run()

    def _run(self) -> Iterator[Any]:
        with Interruption() as interruption, contextlib.ExitStack() as cleanup:
            for callback in self._callbacks:
                cleanup.callback(callback.close)
                callback.before_start(self)
            for callback in self._callbacks:
                callback.on_start(self)
            self._metrics.restart_clock()
            while not self._finished() and not interruption.received_by_any_rank(self._max_over_ranks):
                batch_lost = False
                try:
                    batch = self._position.next() if self._position else self._step
                except Exception:
                    if interruption.signal is None:  # which may have killed a data loader's workers
                        raise
                    batch_lost = True
                if self._position and self._max_over_ranks(batch_lost):
                    interruption.received_by_any_rank(self._max_over_ranks)
                    break
                if batch is END_OF_EPOCH:
                    self._run_boundary("epoch")
                    continue
                yield batch
                del batch
                self._count_step()
                self._run_boundary("step")
            self._run_boundary("end" if self._finished() else "interrupt")
        if interruption.signal is not None:
            interruption.deliver()

    def _finished(self) -> bool:
        limits = (self._step, self._steps), (self.epoch, self._epochs)
        return self._stopping or any(limit is not None and count >= limit for count, limit in limits)

    def _count_step(self) -> None:
        self._step += 1
        if self._position:
            self._position.batches_done += 1
        self._metrics.count(steps=1)
        core = unwrap(self._optimizer).core
        if isinstance(core, FusedOptimizer | NoOpOptimizer):
            self._metrics.add("skipped", core.skipped)
            if (norm := core.grad_norm) is not None:
                self._metrics.add("grad_norm", norm)

    def _run_boundary(self, at: Boundary) -> None:
        self._at = at
        started = time.perf_counter()
        for callback in self._callbacks:
            callback.on_boundary(self)
        self._metrics.exclude_time(time.perf_counter() - started)
        if self._requested_report is not None or (self._step > self._last_report_step and self.due(self._report_every)):
            report = self._metrics.report() | self._learning_rate() | (self._requested_report or {})
            self.metrics |= report
            self._requested_report, self._last_report_step = None, self._step
            for callback in self._callbacks:
                callback.on_report(self, report)
        started = time.perf_counter()
        for callback in self._callbacks:
            callback.after_boundary(self)
        self._metrics.exclude_time(time.perf_counter() - started)

    def _learning_rate(self) -> dict[str, float]:
        first_group = self._optimizer.param_groups[0] if self._optimizer else {}
        return {"lr": float(first_group["lr"])} if "lr" in first_group else {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "last_report": self._last_report_step,
            "position": self._position and self._position.state_dict(),
            "pending": self._metrics.state_dict(),
            "metrics": self.metrics,
            "callbacks": {name: callback.state_dict() for name, callback in self._named_callbacks()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Callbacks may have been added or removed since."""
        if self._position:
            self._position.load_state_dict(state["position"])
        self._metrics.load_state_dict(state["pending"])
        self._step, self.metrics = state["step"], dict(state["metrics"])
        self._last_report_step = state["last_report"]
        for name, callback in self._named_callbacks():
            if name in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][name])

    def _named_callbacks(self) -> Iterator[tuple[str, Callback]]:
        seen: Counter[str] = Counter()
        for callback in self._callbacks:
            seen[class_name := type(callback).__name__] += 1
            yield f"{class_name} {seen[class_name]}", callback


class _ShowProgress(Callback):
    """Keeps a ``ProgressBar`` up to date."""

    def __init__(self) -> None:
        self._bar = ProgressBar()

    def on_start(self, loop: Loop) -> None:
        self._bar.start(loop.step, loop.total)

    def on_boundary(self, loop: Loop) -> None:
        self._bar.show_step(loop.step)

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        self._bar.show_metrics(loop.metrics)

    def close(self) -> None:
        self._bar.stop()


def _length(data: Any) -> int | None:
    with contextlib.suppress(TypeError):  # a loader over a stream has a ``__len__`` that raises
        return len(data) if isinstance(data, Sized) else None
    return None
