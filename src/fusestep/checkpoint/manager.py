"""``CheckpointManager``: a folder of checkpoints, with rotation, resuming and background saves."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from torch import nn
from torch.optim import Optimizer

from fusestep.checkpoint import files, names, store
from fusestep.checkpoint.adapters.run import Run
from fusestep.checkpoint.api import CheckpointInfo, restore
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed.ranks import Ranks
from fusestep.checkpoint.files import PathLike
from fusestep.checkpoint.formats.dcp import index
from fusestep.errors import (
    CheckpointError,
    DamagedCheckpoint,
    FusestepWarning,
    InvalidOption,
    InvalidState,
    UnsupportedFormat,
)
from fusestep.optim.checks import storage_problem
from fusestep.sharding import shards
from fusestep.validation import invalid

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_CHECKPOINT_NAME = re.compile(r"step-(\d{9}|[1-9]\d{9,18})(\.safetensors)?", re.ASCII)


class CheckpointManager:
    """Save numbered checkpoints in a folder, keep the latest and the best, and resume from the newest intact one.

    Checkpoints are named like ``step-000001000.safetensors``. Those of a sharded run are folders, such as
    ``step-000001000``. The manager keeps no index beside them, and leaves other files alone. Only one run at a time
    should write to a folder.

    With a DDP or a sharded model, every rank must call ``save`` and ``resume``. Leaving a ``with`` block calls
    ``wait``.

    Args:
        folder: The folder for the checkpoints. It is created if needed.
        model: The module to save and restore.
        optimizer: A fusestep optimizer, or any other whose state dict has torch's layout.
        scheduler: A learning rate scheduler.
        scaler: A ``GradScaler``.
        objects: Other things to save and restore, by name: torch and NumPy generators, and anything with
            ``state_dict`` and ``load_state_dict``.
        keep: How many of the latest checkpoints to keep, at least 1. ``None`` keeps all.
        keep_best: How many of the best checkpoints by ``metric`` to keep as well, at least 0.
        mode: ``"min"`` if the lowest metric is the best, or ``"max"`` if the highest is.
        background: Whether ``save`` returns once it has copied the state to host memory, and leaves the write to a
            thread. The next ``save``, ``resume`` or ``wait`` waits for that write and raises its error. A GPU's state
            is copied to pinned memory, up to twice its size, which torch keeps for the next save.
        process_group: The ranks that save and load together, as in ``fusestep.save``.

    Examples:
        >>> import tempfile, torch, fusestep
        >>> model = torch.nn.Linear(4, 4)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     manager = fusestep.CheckpointManager(folder, model=model, keep=1)
        ...     for step, loss in [(10, 3.0), (20, 1.0), (30, 2.0)]:
        ...         path = manager.save(step, metric=loss)
        ...     print([path.name for path in manager.checkpoints])
        ...     print(manager.best.name, manager.resume().step)
        ['step-000000020.safetensors', 'step-000000030.safetensors']
        step-000000020.safetensors 30
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        scaler: Any = None,
        objects: Mapping[str, Any] | None = None,
        keep: int | None = 3,
        keep_best: int = 1,
        mode: Literal["min", "max"] = "min",
        background: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        if keep is not None and not (type(keep) is int and keep >= 1):
            raise invalid("keep", keep, "use a whole number, at least 1, or None to keep all")
        if not (type(keep_best) is int and keep_best >= 0):
            raise invalid("keep_best", keep_best, "use a whole number, at least 0")
        if mode not in ("min", "max"):
            raise invalid("mode", mode, 'use "min" or "max"')
        self._run = Run(model, optimizer, scheduler, scaler, {} if objects is None else objects, process_group)
        self._keep, self._keep_best, self._sign = keep, keep_best, 1 if mode == "min" else -1
        self._background = background
        self._folder = files.as_path(folder, "folder", folder=True).absolute()
        with files.errors_about("use the folder", self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        #: By ``_signature``, each checkpoint's metric (NaN for none), or the error that shows it to be damaged.
        self._metric_or_damage: dict[tuple[str, int, int], float | CheckpointError] = {}
        #: The signatures of the checkpoints that are known to be intact.
        self._verified: set[tuple[str, int, int]] = set()
        #: The file that this manager last wrote or resumed from.
        self._current: Path | None = None
        #: The process groups that ``_cpu_ranks`` has created, by their use and the original ranks.
        self._cpu_ranks_by_group: dict[tuple[str, Ranks], Ranks] = {}
        self._worker = _Worker()
        weakref.finalize(self, self._worker.warn_of_failure)

    @property
    def folder(self) -> Path:
        """The absolute path of the folder that holds the checkpoints."""
        return self._folder

    @property
    def checkpoints(self) -> tuple[Path, ...]:
        """The paths of the checkpoints, oldest first, except those known to be damaged. Waits for a background save."""
        self.wait()
        return tuple(self._metrics())

    @property
    def latest(self) -> Path | None:
        """The last of ``checkpoints``, or ``None`` if there are none."""
        return next(reversed(self.checkpoints), None)

    @property
    def best(self) -> Path | None:
        """The intact checkpoint with the best metric, or ``None`` if none has a metric.

        The earliest wins a tie, and NaN is never the best. Waits for a background save.
        """
        self.wait()
        return next(filter(self._is_intact, self._best_first(self._metrics())), None)

    def save(
        self, step: int | None = None, *, metric: float | None = None, extra: Any = None, gradients: bool = False
    ) -> Path:
        """Save a checkpoint, with the global random state, then delete those that are no longer kept.

        Args:
            step: The checkpoint's number, at least 0. By default, the optimizer's step count. It must be past every
                intact checkpoint in the folder, but the step that was last saved or resumed may be saved again.
            metric: The number that ranks this checkpoint for ``keep_best``. A step that is saved again without a
                metric keeps its earlier one.
            extra: JSON values, which ``resume`` returns.
            gradients: Whether to save each parameter's ``.grad``, in the middle of an accumulation.

        Returns:
            The checkpoint's path. With ``background=True``, the checkpoint may not be there until ``wait`` returns.

        Raises:
            InvalidOption: There is no step count to use, or the step is not past the newest checkpoint, which usually
                means a forgotten ``resume()``. To go back on purpose, delete the later files.
            InvalidState: A weight holds NaN. Nothing is saved, so that no good checkpoint is pushed out.
        """
        self.wait()
        ranks = self._run.ranks()
        with files.errors_about("save in", self._folder):
            with ranks.fail_together():
                contents = self._run.to_contents(
                    random=True, gradients=gradients, step=step, metric=metric, extra=extra
                )
                _refuse_nan(contents)
            path, saved_step, metric = ranks.run_on_first(lambda: self._choose_path(contents, ranks.sharded))
        write = store.prepare(path, contents.replace(step=saved_step, metric=metric), ranks, self._background)

        def finish(ranks: Ranks) -> None:
            write(ranks)
            self._current = path
            ranks.run_on_first(lambda: self._prune(path))

        if self._background:
            self._worker.start(functools.partial(finish, self._cpu_ranks("writing", ranks)))
        else:
            finish(ranks)
        return path

    def _choose_path(self, contents: Contents, sharded: bool) -> tuple[Path, int, float | None]:
        """Return the path, the step and the metric to save under. A step saved again without a metric keeps its own."""
        if contents.step is None:
            raise InvalidOption(
                "there is no optimizer with a count of steps yet; pass `step`", option="step", value=None
            )
        path = self._folder / f"step-{contents.step:09}{'' if sharded else '.safetensors'}"
        self._refuse_earlier(contents.step)
        old_metric = self._metrics().get(path, math.nan)
        return (
            path,
            contents.step,
            old_metric if contents.metric is None and not math.isnan(old_metric) else contents.metric,
        )

    def resume(self, *, strict: bool = True) -> CheckpointInfo | None:
        """Load the newest intact checkpoint, with a warning for each damaged one that is newer.

        The global random state is restored too, and so are saved gradients if there is a model and an optimizer.

        Args:
            strict: Whether to refuse a checkpoint that lacks one of the manager's objects, or whose tensor names are
                not the model's, as in ``fusestep.load``.

        Returns:
            The checkpoint's ``step``, ``metric``, ``extra`` and so on, or ``None`` if the folder has no checkpoint.

        Raises:
            DamagedCheckpoint: Every checkpoint in the folder is damaged.
            UnsupportedFormat: The checkpoint comes from a newer release.
            CheckpointMismatch: The checkpoint does not fit the manager's objects.
        """
        self.wait()
        ranks = self._run.ranks()
        paths = ranks.run_on_first(lambda: list(self._completed()))
        for path in reversed(paths):
            try:
                contents = store.read(path, self._run, ranks)
            except (DamagedCheckpoint, UnsupportedFormat) as error:
                damage = self._metric_or_damage[_signature(path)] = _as_damage(error)
            else:
                info = restore(path, contents, self._run, ranks, contents.random is not None, None, strict)
                self._verified.add(_signature(path))
                self._current = path
                return info
            warnings.warn(f"{damage}. It is passed over", FusestepWarning, stacklevel=2)
        if paths:
            raise DamagedCheckpoint(
                f"all {len(paths)} checkpoints in {self._folder} are damaged; move them away to start afresh",
                path=self._folder,
            )
        if unfinished := ranks.run_on_first(
            lambda: [path.name for path in self._candidates() if index.is_unfinished(path)]
        ):
            warnings.warn(
                f"{', '.join(unfinished)} in {self._folder} cannot be resumed from: the save never finished, or a "
                f"copy left out the file {index.NAME}. The run starts afresh",
                FusestepWarning,
                stacklevel=2,
            )
        return None

    def include(self, name: str, thing: Any) -> None:
        """Add an entry to ``objects``, for all later calls of ``save`` and ``resume``.

        Args:
            name: The name to save it under. An entry with the same name is replaced.
            thing: A torch or NumPy generator, or anything with ``state_dict`` and ``load_state_dict``.
        """
        self._run = dataclasses.replace(self._run, objects={**self._run.objects, name: thing})

    def wait(self) -> None:
        """Wait until a background save is on disk. If it failed, raise its error, once.

        In a distributed run, call this before ``destroy_process_group``.
        """
        self._worker.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.wait()

    def _cpu_ranks(self, use: str, ranks: Ranks | None = None) -> Ranks:
        """Return the ranks in a CPU process group that is reserved for ``use``.

        The first call creates the group, so all ranks must make it together.
        """
        key = use, ranks or self._run.ranks()
        if key not in self._cpu_ranks_by_group:
            self._cpu_ranks_by_group[key] = key[1].in_new_cpu_group()
        return self._cpu_ranks_by_group[key]

    def _candidates(self) -> dict[Path, int]:
        """Return the step of each file or folder that is named like a checkpoint, oldest first."""
        with files.errors_about("list", self._folder):
            matches = [(_CHECKPOINT_NAME.fullmatch(path.name), path) for path in self._folder.iterdir()]
            steps_and_paths = [
                (int(name[1]), path) for name, path in matches if name and (path.is_file if name[2] else path.is_dir)()
            ]
            return {path: step for step, path in sorted(steps_and_paths)}

    def _completed(self) -> dict[Path, int]:
        """Return ``_candidates`` without the folders whose save never finished."""
        return {path: step for path, step in self._candidates().items() if path.suffix or index.is_complete(path)}

    def _metrics(self) -> dict[Path, float]:
        """Return the metric (NaN for none) of each checkpoint not known to be damaged. Each header is read once."""
        metrics = {}
        for path in self._completed():
            if (key := _signature(path)) not in self._metric_or_damage:
                try:
                    metric = store.summary(path).metric
                    self._metric_or_damage[key] = math.nan if metric is None else metric
                except (DamagedCheckpoint, UnsupportedFormat) as error:
                    self._metric_or_damage[key] = _as_damage(error)
            if isinstance(known := self._metric_or_damage[key], float):
                metrics[path] = known
        return metrics

    def _is_intact(self, path: Path) -> bool:
        """Return whether all checksums pass. This reads the checkpoint once, unless this manager wrote or loaded it."""
        if (key := _signature(path)) not in self._verified:
            try:
                store.verify(path)
            except (DamagedCheckpoint, UnsupportedFormat) as error:
                self._metric_or_damage[key] = _as_damage(error)
                return False
            self._verified.add(key)
        return True

    def _best_first(self, metrics: Mapping[Path, float]) -> list[Path]:
        return sorted((p for p in metrics if not math.isnan(metrics[p])), key=lambda p: self._sign * metrics[p])

    def _refuse_earlier(self, step: int) -> None:
        """Refuse a step behind the latest: its file would be the first to be deleted, and never resumed from."""
        readable = self._metrics()
        for path, saved_step in reversed(self._completed().items()):
            if (
                (saved_step > step or (saved_step == step and path != self._current))
                and path in readable
                and self._is_intact(path)
            ):
                raise InvalidOption(
                    f"step {step} is not past {path}. Call resume() before training, use another folder, "
                    "or delete the later files to go back",
                    option="step",
                    value=step,
                )

    def _prune(self, written: Path) -> None:
        """Delete the remains of interrupted saves, and the checkpoints that are neither latest nor best."""
        self._verified.add(_signature(written))
        files.remove_leftovers(self._folder, "step-*.safetensors")
        for path in itertools.takewhile(written.__ne__, self._candidates()):
            with contextlib.suppress(OSError):
                if path.is_dir() and not index.is_complete(path):
                    index.remove(path)
        metrics = self._metrics()
        if self._keep is None or len(metrics) <= self._keep:
            return
        # A damaged file must not count towards ``keep`` or ``keep_best``.
        wanted = {*itertools.islice(filter(self._is_intact, reversed(metrics)), self._keep)}
        wanted |= {*itertools.islice(filter(self._is_intact, self._best_first(metrics)), self._keep_best)}
        for path in self._metrics().keys() - wanted:
            with files.errors_about("delete", path):
                if not path.is_dir():
                    path.unlink(missing_ok=True)
                elif index.Index(path).manifest is not None:  # never delete a folder that torch wrote
                    index.remove(path)


def _refuse_nan(contents: Contents) -> None:
    """Refuse weights that hold NaN. Such checkpoints would push out those that the run can resume from."""
    weights = {name: contents.model[name] for name in names.parameter_names(contents)} if contents.model else {}
    weights = {name: shards.local(weight) for name, weight in weights.items()}
    floats = {name: w.detach() for name, w in weights.items() if w.is_floating_point() and w.itemsize > 1 and w.numel()}
    maxima = {name: weight.max() for name, weight in floats.items() if not storage_problem(weight)}  # max keeps NaN
    if with_nan := [name for name, value in maxima.items() if value.isnan()]:
        raise InvalidState(
            f"the weight {with_nan[0]!r} holds NaN, so nothing was saved and the earlier checkpoints stay; "
            "resume from one, or keep this state with fusestep.save",
            parameters=with_nan,
        )


def _signature(path: Path) -> tuple[str, int, int]:
    """Return a checkpoint's name, size and modification time, as a cache key that changes when it is rewritten."""
    with files.errors_about("read", path):
        status = (path / index.NAME if path.is_dir() else path).stat()
    return path.name, status.st_size, status.st_mtime_ns


def _as_damage(error: CheckpointError) -> CheckpointError:
    """Return ``error`` as a ``DamagedCheckpoint`` that can be cached.

    If it is about a newer format version, raise it: such a file must be neither skipped nor replaced.
    """
    if hasattr(error, "version"):
        raise error
    return DamagedCheckpoint(str(error))  # without the traceback, which keeps the file mapped


class _Worker:
    """A background thread that runs one job at a time. The interpreter waits for it before it exits."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._failure: BaseException | None = None

    def start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._failure = error
            finally:
                self._done.set()

        self._done.clear()
        thread = threading.Thread(target=run, name="fusestep-checkpoint", daemon=False)
        thread.start()
        self._thread = thread

    def wait(self) -> None:
        """Wait for the job, and raise its error, once."""
        if self._thread is not None:
            self._done.wait()  # an interrupted ``join`` can mistake a running thread for a finished one
            self._thread.join()
            self._thread = None
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def warn_of_failure(self) -> None:
        """Warn of an error that no ``wait`` has raised. This runs when the manager is collected, or at exit."""
        if self._failure is not None:
            warnings.warn(f"a background save failed: {self._failure}", FusestepWarning, stacklevel=1)
