"""``Loop``, the iterator that drives a training run, and ``Callback``, the base class of its hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Literal

from torch.optim import Optimizer

from fusestep.errors import InvalidOption
from fusestep.optim.base import NoOpOptimizer
from fusestep.optim.fused import FusedOptimizer
from fusestep.optim.wrappers import unwrap
from fusestep.train.loop.callback_states import CallbackStates
from fusestep.train.loop.metrics import Metrics, as_metric
from fusestep.train.loop.position import END_OF_EPOCH, Position
from fusestep.train.loop.progress import ProgressBar
from fusestep.train.loop.signals import Interruption
from fusestep.validation import invalid, real_number

#: What has just happened when the loop runs its callbacks.
Boundary = Literal["step", "epoch", "end", "interrupt"]
#: How often a callback acts: after a number of steps, or after each epoch.
Every = int | Literal["epoch"]


class Callback:
    """Base class for the callbacks of a ``Loop``. Override the methods that you need; by default they do nothing.

    A *boundary* is a point at which the loop's body is not running: after a step, after an epoch, at the end of the
    run, or on an interrupt. The loop calls ``before_start`` and ``on_start`` once; then ``on_boundary``, ``on_report``
    and ``after_boundary`` at the boundaries; and ``close`` last. Every callback gets one hook before any gets the next.

    Examples:
        >>> class PrintStep(Callback):
        ...     def on_boundary(self, loop):
        ...         if loop.due(2):
        ...             print(loop.at, loop.step)
        >>> for _ in Loop(None, steps=3, callbacks=[PrintStep()]):
        ...     pass
        step 2
        end 3
    """

    def before_start(self, loop: Loop) -> None:
        """Run before any callback's ``on_start``. Restore a checkpoint here.

        Args:
            loop: The loop that is about to run.
        """

    def on_start(self, loop: Loop) -> None:
        """Run before the first step, once any checkpoint has been restored.

        Args:
            loop: The loop. ``loop.step`` is the step that the run starts from.
        """

    def on_boundary(self, loop: Loop) -> None:
        """Run at every boundary, before its report. Call ``loop.report`` here to add values to that report.

        Args:
            loop: The loop. ``loop.at`` is the kind of boundary, and ``loop.due`` tests for an interval.
        """

    def on_report(self, loop: Loop, metrics: Mapping[str, float]) -> None:
        """Receive a report. Only some boundaries have one.

        Args:
            loop: The loop.
            metrics: The values of this report, by name. ``loop.metrics`` also has those of earlier reports.
        """

    def after_boundary(self, loop: Loop) -> None:
        """Run at every boundary, after its report. Save here, since all callbacks have seen the report by then.

        Args:
            loop: The loop.
        """

    def close(self) -> None:
        """Release resources. This runs however the loop ends, even by ``break`` or an exception."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a checkpoint should keep for this callback. It is stored under the class's name."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the callback's state when a run resumes.

        Args:
            state: A result of ``state_dict``.
        """


class Loop:
    """An iterator over batches that counts steps, reports metrics and runs callbacks.

    You write the body of the ``for`` loop: forward, backward and ``optimizer.step()``. A *step* is one pass through
    that body, even if the optimizer skipped its update. A loop can be iterated only once.

    A *report* has the mean of each value given to ``record`` since the last report, ``steps_per_second``,
    ``items_per_second`` and the first group's ``lr``. The rates leave out the time of callbacks. With a fusestep
    optimizer, it also has ``skipped``, the number of updates skipped so far, and if the guard is on, the mean of the
    finite ``grad_norm`` values of its steps. The loop waits for the device only for a report or a checkpoint.

    Ctrl-C and SIGTERM take effect at the end of the step. ``Checkpoints`` then saves, and the loop raises
    ``KeyboardInterrupt`` or ``SystemExit(143)``. A second signal takes effect at once. An exception in the body saves
    nothing, because the step may be half done.

    However the loop ends, it stops the worker processes of its ``DataLoader``, even persistent ones. The loader starts
    new ones if it is used again. Persistent workers stay if their loader has a state dict, since they hold its place.

    Args:
        data: The batches, iterated once per epoch, such as a ``DataLoader``. ``set_epoch`` is called on it, its sampler
            and its dataset, if they have that method. With ``None``, the loop yields the number of steps done.
        optimizer: The optimizer whose learning rate, gradient norm and skips are reported. The loop never steps it.
        steps: Stop after this many steps, at least 0. Required if ``data`` is ``None``.
        epochs: Stop after this many epochs, at least 0. With ``steps`` too, the limit that comes first applies. With
            neither, the loop runs for one epoch.
        report_every: The number of steps between reports, at least 1. The end of the run also has a report.
        callbacks: ``Callback`` instances. The order of the built-in ones does not matter.
        progress: Whether to show a progress bar, if standard error is a terminal.

    Attributes:
        metrics: The latest value of each metric that has been reported, by name.

    Raises:
        InvalidOption: If an argument is not valid, the loop is iterated twice, or an epoch has no batch.

    Examples:
        >>> import torch, fusestep
        >>> model = torch.nn.Linear(4, 1)
        >>> opt = fusestep.AdamW(model.parameters(), max_grad_norm=1.0)
        >>> loop = fusestep.Loop(torch.randn(24, 4).split(8), opt, epochs=2)
        >>> for batch in loop:
        ...     loss = model(batch).square().mean()
        ...     loss.backward()
        ...     opt.step()
        ...     opt.zero_grad()
        ...     loop.record(loss=loss, items=len(batch))
        >>> loop.step, sorted(loop.metrics)
        (6, ['grad_norm', 'items_per_second', 'loss', 'lr', 'skipped', 'steps_per_second'])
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
        self._callback_states = CallbackStates(self._callbacks)

        self._optimizer, self._report_every = optimizer, report_every
        self._steps, self._epochs = steps, 1 if steps is None and epochs is None else epochs
        self._position = None if data is None else Position(data)
        self._batches_per_epoch = _length(data)
        self._metrics = Metrics()
        self._requested_report: dict[str, float] | None = None
        self._step, self._stopping, self._started = 0, False, False
        self._last_report_step = 0
        self._at: Boundary = "step"
        #: Returns a number's maximum over the ranks that save together, so that they all stop at the same step,
        #: whenever a signal reaches each. ``Checkpoints`` sets it; until then there is only this process.
        self._max_over_ranks: Callable[[int], int] = int
        self.metrics: dict[str, float] = {}

    @property
    def step(self) -> int:
        """The number of completed steps, including those before a resume."""
        return self._step

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0. It is also the number of completed epochs."""
        return self._position.epoch if self._position else 0

    @property
    def total(self) -> int | None:
        """The number of steps in the whole run, or ``None`` if ``steps`` is not set and the data has no length."""
        by_epochs = (
            None if self._epochs is None or self._batches_per_epoch is None else self._epochs * self._batches_per_epoch
        )
        return min((limit for limit in (self._steps, by_epochs) if limit is not None), default=None)

    @property
    def at(self) -> Boundary:
        """The kind of the current boundary, for callbacks: ``"step"``, ``"epoch"``, ``"end"`` or ``"interrupt"``.

        The last step has a ``"step"`` boundary like any other, before the ``"end"``.
        """
        return self._at

    def due(self, every: Every) -> bool:
        """Return whether a callback that acts at this interval should act now. At the end of the run, all should.

        Args:
            every: A number of steps, at least 1, or ``"epoch"``.
        """
        if every == "epoch":
            return self._at in ("epoch", "end")
        return self._at == "end" or (self._at == "step" and self._step % every == 0)

    def record(self, *, items: float = 0, **values: Any) -> None:
        """Record this step's metrics, without waiting for the device. The next report has their means.

        Args:
            items: The number of samples or tokens in this step, for ``items_per_second``.
            **values: Metrics by name, each a number or a tensor with one element. Tensors are detached and copied.

        Raises:
            InvalidOption: If ``items`` or a value is not a single real number.
        """
        if (count := real_number(items)) is None:
            raise invalid("items", items, "use a number")
        for name, value in {name: as_metric(name, value) for name, value in values.items()}.items():
            self._metrics.add(name, value)
        self._metrics.count(items=count)

    def report(self, **values: Any) -> None:
        """Ask for a report with extra values: at this boundary if called from ``on_boundary``, else at the next.

        Args:
            **values: Metrics by name, each a number or a tensor with one element. Unlike ``record``, this reads
                tensors at once and does not average.

        Raises:
            InvalidOption: If a value is not a single real number.
        """
        self._requested_report = (self._requested_report or {}) | {
            name: float(as_metric(name, value)) for name, value in values.items()
        }

    def stop(self) -> None:
        """End the run after this step. Unlike ``break``, this gives a last validation, report and checkpoint."""
        self._stopping = True

    def __iter__(self) -> Iterator[Any]:
        if self._started:
            raise InvalidOption("this loop has been run; make a new one", option="loop", value=None)
        self._started = True
        return self._run()

    def _run(self) -> Iterator[Any]:
        with Interruption() as interruption, contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release)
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
                    if interruption.signal is None:  # after a signal, the loader's workers may have been killed
                        raise
                    batch_lost = True
                # If any rank got no batch, none may start the step: the others would wait for it in a collective.
                if self._position and self._max_over_ranks(batch_lost):
                    interruption.received_by_any_rank(self._max_over_ranks)
                    break
                if batch is END_OF_EPOCH:
                    self._run_boundary("epoch")
                    continue
                attempts = self._attempts()
                yield batch
                del batch
                self._count_step(optimizer_stepped=self._attempts() != attempts)
                self._run_boundary("step")
            self._run_boundary("end" if self._finished() else "interrupt")
        if interruption.signal is not None:
            interruption.deliver()

    def _release(self) -> None:
        """Stop the data's workers and let go of the callbacks, once the run is over.

        A callback may refer back to the loop, as ``Checkpoints`` does through its manager. Such a cycle would keep the
        model and the data alive until Python collects garbage.
        """
        self._callback_states.release()
        self._callbacks = []
        if self._position:
            self._position.close()

    def _finished(self) -> bool:
        limits = (self._step, self._steps), (self.epoch, self._epochs)
        return self._stopping or any(limit is not None and count >= limit for count, limit in limits)

    def _attempts(self) -> int:
        """Return how often a fusestep optimizer has been asked to step."""
        core = unwrap(self._optimizer).core
        return core._guard.attempts if isinstance(core, FusedOptimizer) else 0

    def _count_step(self, optimizer_stepped: bool) -> None:
        self._step += 1
        if self._position:
            self._position.batches_done += 1
        self._metrics.count(steps=1)
        core = unwrap(self._optimizer).core
        if isinstance(core, FusedOptimizer | NoOpOptimizer):
            self._metrics.report_skips()
            if optimizer_stepped:  # while gradients accumulate, it still shows the results of its last step
                self._metrics.add("skipped", core.skipped)
                if (norm := core.grad_norm) is not None:
                    self._metrics.add("grad_norm", norm)

    def _run_boundary(self, at: Boundary) -> None:
        """Run the callbacks, and make a report if one is due or was requested."""
        self._at = at
        with self._metrics.clock_stopped():
            for callback in self._callbacks:
                callback.on_boundary(self)
        if self._requested_report is not None or (self._step > self._last_report_step and self.due(self._report_every)):
            report = self._metrics.report() | self._learning_rate() | (self._requested_report or {})
            self.metrics |= report
            self._requested_report, self._last_report_step = None, self._step
            with self._metrics.clock_stopped():
                for callback in self._callbacks:
                    callback.on_report(self, report)
        with self._metrics.clock_stopped():
            for callback in self._callbacks:
                callback.after_boundary(self)

    def _learning_rate(self) -> dict[str, float]:
        first_group = self._optimizer.param_groups[0] if self._optimizer else {}
        return {"lr": float(first_group["lr"])} if "lr" in first_group else {}

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, the place in the data, the metrics and the state of each callback.

        ``Checkpoints`` saves and restores this for you.
        """
        return {
            "step": self._step,
            "last_report": self._last_report_step,
            "position": self._position and self._position.state_dict(),
            "pending": self._metrics.state_dict(),
            "metrics": self.metrics,
            "callbacks": self._callback_states.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the loop to where it was. Callbacks may have been added or removed since the state was saved.

        Args:
            state: A result of ``state_dict``.
        """
        if self._position:
            self._position.load_state_dict(state["position"])
        self._metrics.load_state_dict(state["pending"])
        self._step, self.metrics = state["step"], dict(state["metrics"])
        self._last_report_step = state["last_report"]
        self._callback_states.load_state_dict(state["callbacks"])


class _ShowProgress(Callback):
    """The callback that keeps the ``ProgressBar`` up to date."""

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
    with contextlib.suppress(TypeError):  # a DataLoader over an IterableDataset has a __len__ that may raise
        return len(data) if isinstance(data, Sized) else None
    return None
