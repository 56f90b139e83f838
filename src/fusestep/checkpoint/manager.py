"""``CheckpointManager``: a folder of checkpoints, with rotation, resuming and background saves."""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from torch import nn
from torch.optim import Optimizer

from fusestep._compat.process_groups import before_destroy
from fusestep.checkpoint import files, health, store
from fusestep.checkpoint.adapters.run import Run
from fusestep.checkpoint.api import CheckpointInfo, restore
from fusestep.checkpoint.catalog import Catalog, is_damage, layout_of
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed.meeting import call_site, meet, telling_others
from fusestep.checkpoint.distributed.ranks import IO_TIMEOUT, Ranks
from fusestep.checkpoint.files import PathLike
from fusestep.checkpoint.formats.dcp import index
from fusestep.checkpoint.health import Health
from fusestep.errors import (
    CheckpointError,
    CheckpointIOError,
    DamagedCheckpoint,
    FusestepError,
    FusestepWarning,
    InvalidOption,
)
from fusestep.validation import invalid

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class CheckpointManager:
    """Save numbered checkpoints in a folder, keep the latest and the best, and resume from the newest usable one.

    Checkpoints are named like ``step-000001000.safetensors``. Those of a sharded run are folders, such as
    ``step-000001000``. The manager keeps no index beside them, and leaves other files alone. Only one run at a time
    should write to a folder.

    A good checkpoint is never given up for a bad one. ``save`` refuses a run that has diverged. A checkpoint that is
    damaged or diverged does not count towards ``keep``, and one from a newer release or another model is never deleted.

    With a sharded model, every rank must call ``save`` and ``resume``. Under DDP, either every rank or the first alone
    may, as with ``fusestep.save`` and ``fusestep.load``. Leaving a ``with`` block calls ``wait``.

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
        trainable_only: Whether to leave out the frozen weights of ``model``, as in ``fusestep.save``. The folder's
            whole checkpoints are then never deleted.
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
        trainable_only: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        with telling_others():
            if keep is not None and not (type(keep) is int and keep >= 1):
                raise invalid("keep", keep, "use a whole number, at least 1, or None to keep all")
            if not (type(keep_best) is int and keep_best >= 0):
                raise invalid("keep_best", keep_best, "use a whole number, at least 0")
            if mode not in ("min", "max"):
                raise invalid("mode", mode, 'use "min" or "max"')
            objects = {} if objects is None else objects
            self._run = Run(model, optimizer, scheduler, scaler, objects, process_group, trainable_only)
            self._folder = files.as_path(folder, "folder", folder=True).absolute()
            with files.errors_about("use the folder", self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
        self._keep, self._keep_best, self._background = keep, keep_best, background
        self._catalog = Catalog(self._folder, self._run, 1 if mode == "min" else -1)
        #: The process groups that ``_cpu_ranks`` has created, by their use and the original ranks.
        self._cpu_ranks_by_group: dict[tuple[str, Ranks], Ranks] = {}
        #: Where it was built. With the folder, that tells this manager's calls from another's on other ranks.
        self._site = call_site()
        self._worker = _Worker()
        weakref.finalize(self, self._worker.warn_of_failure)

    @property
    def folder(self) -> Path:
        """The absolute path of the folder that holds the checkpoints."""
        return self._folder

    @property
    def checkpoints(self) -> tuple[Path, ...]:
        """The paths of the checkpoints, oldest first, but none known to be unusable. Waits for a background save."""
        self.wait()
        return tuple(self._catalog.metrics())

    @property
    def latest(self) -> Path | None:
        """The last of ``checkpoints``, or ``None`` if there are none."""
        return next(reversed(self.checkpoints), None)

    @property
    def best(self) -> Path | None:
        """The usable checkpoint with the best metric, or ``None`` if none has a metric.

        The earliest wins a tie, and NaN is never the best. Waits for a background save.
        """
        self.wait()
        return next(self._catalog.best_first(), None)

    def save(
        self, step: int | None = None, *, metric: float | None = None, extra: Any = None, gradients: bool = False
    ) -> Path:
        """Save a checkpoint, with the global random state, then delete those that are no longer kept.

        Args:
            step: The checkpoint's number, at least 0. By default, the optimizer's step count. It must be past every
                usable checkpoint in the folder, but the step that was last saved or resumed may be saved again.
            metric: The number that ranks this checkpoint for ``keep_best``. A step that is saved again without a
                metric keeps its earlier one.
            extra: JSON values, which ``resume`` returns.
            gradients: Whether to save each parameter's ``.grad``, in the middle of an accumulation.

        Returns:
            The checkpoint's path. With ``background=True``, the checkpoint may not be there until ``wait`` returns.

        Raises:
            InvalidOption: There is no step count to use, or the step is not past the newest checkpoint, which usually
                means a forgotten ``resume()``. To go back on purpose, delete the later files.
            InvalidState: The run has diverged: a weight or the optimizer's state holds NaN, a trained weight that is
                finite in an earlier checkpoint holds infinity, or the state could not be loaded again. Nothing is
                saved, so that no good checkpoint is pushed out.
        """
        ranks = self._meet("CheckpointManager.save")
        with files.errors_about("save in", self._folder):
            with ranks.fail_together():
                contents = self._run.to_contents(
                    random=True, gradients=gradients, step=step, metric=metric, extra=extra
                )
                health.check_layout(contents, self._run)
                own = health.examine(contents, self._run), layout_of([contents])
            healths, layouts = zip(*ranks.gather(own), strict=True)
            found, layout = Health.of_ranks(list(healths)), {k: v for each in layouts for k, v in each.items()}
            chosen = ranks.run_on_first(lambda: self._accept(contents, found, ranks.sharded))
            if fault := own[0].fault:  # only on a late rank, which the first could not hear
                raise fault.error(", so this rank's own objects and random state were not added to the checkpoint")
        saved_step, metric = chosen or (contents.step, metric)  # a late rank has no answer if the first has ended
        path = self._path_for(saved_step, ranks.sharded)
        write = store.prepare(path, contents.replace(step=saved_step, metric=metric), ranks, self._background)

        def finish(ranks: Ranks) -> None:
            ranks.run_on_first(lambda: self._catalog.make_way(path, layout))
            write(ranks)
            if ranks.rank == 0:
                self._catalog.adopt(path, found)
            ranks.run_on_first(lambda: self._catalog.prune(path, layout, self._keep, self._keep_best))

        if self._background:
            self._worker.start(functools.partial(finish, self._cpu_ranks("writing", ranks)))
        else:
            finish(ranks)
        return path

    def _meet(self, function: str) -> Ranks:
        """Return the ranks that make this call, once each has finished its background save."""
        with telling_others():
            ranks = self._run.ranks()
        self._worker.join()
        ranks = meet(ranks, function, self._run.model, str(self._folder), site=self._site)
        with ranks.fail_together():
            self.wait()
        return ranks

    def _path_for(self, step: int | None, sharded: bool) -> Path:
        if step is None:
            raise InvalidOption(
                "there is no optimizer with a count of steps yet; pass `step`", option="step", value=None
            )
        return self._folder / f"step-{step:09}{'' if sharded else '.safetensors'}"

    def _accept(self, contents: Contents, found: Health, sharded: bool) -> tuple[int, float | None]:
        """Return the step and the metric to save under, or refuse. A step saved again keeps its metric by default."""
        path = self._path_for(contents.step, sharded)
        assert contents.step is not None
        if fault := self._catalog.fault(contents.step + 1, found):  # this step's own earlier checkpoint counts too
            mask = ". If it is a mask, freeze it or make it a buffer" if found.fault is None else ""
            raise fault.error(
                ", so nothing was saved and the earlier checkpoints stay; resume from one, or keep these weights with "
                f"fusestep.save(path, model=model){mask}"
            )
        self._catalog.refuse_earlier(contents.step)
        old_metric = self._catalog.metrics().get(path, math.nan)
        return contents.step, old_metric if contents.metric is None and not math.isnan(old_metric) else contents.metric

    def resume(self, *, strict: bool = True) -> CheckpointInfo | None:
        """Load the newest checkpoint that can be used, with a warning for each newer one.

        A checkpoint is passed over, and changes nothing, if it is damaged or unreadable, holds a diverged run, does not
        fit the manager's objects, or comes from a newer release. It is not deleted. When the run reaches its step
        again, one that is damaged or holds NaN is replaced, and any other gets the prefix ``passed-over-1-``.

        The global random state is restored too, and so are saved gradients if there is a model and an optimizer.

        Args:
            strict: Whether to refuse a checkpoint that lacks one of the manager's objects, or whose tensor names are
                not the model's, as in ``fusestep.load``.

        Returns:
            The checkpoint's ``step``, ``metric``, ``extra`` and so on, or ``None`` if the folder has no checkpoint.

        Raises:
            DamagedCheckpoint: Every checkpoint in the folder is damaged.
            FusestepError: No checkpoint can be used. This is the error of the newest that is not damaged, such as
                ``CheckpointMismatch``, ``InvalidState``, or ``UnsupportedFormat`` for one from a newer release.
        """
        ranks = self._meet("CheckpointManager.resume")
        steps = ranks.run_on_first(self._catalog.completed)
        if steps is None:
            raise CheckpointIOError("the first rank has ended, so this one cannot know which checkpoint it resumed")
        info, errors = None, {}
        for path in reversed(steps):
            try:
                info = self._resume_from(path, ranks, strict)
                break
            except FusestepError as error:
                # The bare class stands for another rank's error that is not ours, which ends that rank's search.
                if type(error) is CheckpointError or ranks.failed_alone:
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold a copy of the checkpoint
                errors[path] = error
        for path, cause in errors.items():
            self._catalog.reject(path, cause, passed_over=info is not None)
        for path, cause in errors.items():
            if info is not None or is_damage(cause):
                subject = "" if str(path) in str(cause) else f"cannot resume from {path}: "
                warnings.warn(f"{subject}{cause}. It is passed over", FusestepWarning, stacklevel=2)
        if info is not None:
            return info
        if errors:
            raise next((cause for cause in errors.values() if not is_damage(cause)), None) or DamagedCheckpoint(
                f"all {len(errors)} checkpoints in {self._folder} are damaged; move them away to start afresh. "
                f"The newest: {next(iter(errors.values()))}",
                path=self._folder,
            )
        if unfinished := ranks.run_on_first(
            lambda: [path.name for path in self._catalog.candidates() if index.is_unfinished(path)]
        ):
            warnings.warn(
                f"{', '.join(unfinished)} in {self._folder} cannot be resumed from: the save never finished, or a "
                f"copy left out the file {index.NAME}. The run starts afresh",
                FusestepWarning,
                stacklevel=2,
            )
        return None

    def _resume_from(self, path: Path, ranks: Ranks, strict: bool) -> CheckpointInfo:
        contents = store.read(path, self._run, ranks)
        with ranks.fail_together():
            own = health.examine(contents, self._run)
        found = Health.of_ranks(ranks.gather(own))
        ranks.run_on_first(lambda: self._catalog.refuse_diverged(path, found))
        info = restore(path, contents, self._run, ranks, contents.random is not None, None, strict)
        has_more = self._run.trainable_only and contents.omitted is None  # later saves will lack its frozen weights
        self._catalog.adopt(path, found, layout_of([contents]) if has_more else None)
        return info

    def include(self, name: str, thing: Any) -> None:
        """Add an entry to ``objects``, for all later calls of ``save`` and ``resume``.

        Args:
            name: The name to save it under. An entry with the same name is replaced.
            thing: A torch or NumPy generator, or anything with ``state_dict`` and ``load_state_dict``.
        """
        with telling_others():
            self._run = self._catalog.run = dataclasses.replace(self._run, objects={**self._run.objects, name: thing})

    def wait(self) -> None:
        """Wait until a background save is on disk. If it failed, raise its error, once.

        ``destroy_process_group`` and the end of the program wait too, but only this raises the error.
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
        ranks = ranks or meet(self._run.ranks(), "Checkpoints", None, need_all=True)
        if not ranks.together or ranks.group is None:  # they use no collectives
            return ranks
        if (use, ranks) not in self._cpu_ranks_by_group:
            self._cpu_ranks_by_group[use, ranks] = ranks.in_new_cpu_group(IO_TIMEOUT if use == "writing" else None)
            before_destroy(self._worker.join)
        return self._cpu_ranks_by_group[use, ranks]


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

    def join(self) -> None:
        """Wait for the job, and keep its error for ``wait``."""
        if self._thread is not None:
            self._done.wait()  # an interrupted ``join`` can mistake a running thread for a finished one
            self._thread.join()
            self._thread = None

    def wait(self) -> None:
        """Wait for the job, and raise its error, once."""
        self.join()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def warn_of_failure(self) -> None:
        """Warn of an error that no ``wait`` has raised. This runs when the manager is collected, or at exit."""
        if self._failure is not None:
            warnings.warn(f"a background save failed: {self._failure}", FusestepWarning, stacklevel=1)
