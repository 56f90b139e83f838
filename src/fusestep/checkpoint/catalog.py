"""``Catalog``: what a manager knows of the checkpoints in its folder, and which of them it may count on or delete."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fusestep.checkpoint import files, health, late_ranks, names, store
from fusestep.checkpoint.adapters.run import Run
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.formats.dcp import index
from fusestep.checkpoint.health import Fault, Health
from fusestep.errors import (
    CheckpointError,
    DamagedCheckpoint,
    FusestepError,
    InvalidOption,
    InvalidState,
    UnsupportedFormat,
)

_CHECKPOINT_NAME = re.compile(r"step-(\d{9}|[1-9]\d{9,18})(\.safetensors)?", re.ASCII)

#: The name and the shape of each of a model's parameters, and the class of its optimizer under the name ``None``.
#: The empty name marks a ``trainable_only`` checkpoint.
Layout = Mapping[str | None, object]


@dataclass
class _Record:
    """What is known of one checkpoint. It is learnt as it is needed, since reading all of a file is slow."""

    #: NaN for none.
    metric: float = math.nan
    #: Set once the checksums have passed and the values have been examined.
    health: Health | None = None
    #: ``None`` until it is read, and for a checkpoint that is known to be the run's own.
    layout: Layout | None = None
    #: Whether it is damaged, or its values are of no use.
    broken: bool = False
    #: The error that shows it to be of possible use to someone else: it is unreadable, from a newer release or
    #: another run, or has a weight that became infinite. It is then never deleted or overwritten.
    foreign: FusestepError | None = None
    #: Whether the run has been resumed from an earlier checkpoint in spite of it.
    passed_over: bool = False

    def reject(self, error: FusestepError) -> None:
        if self.broken or is_damage(error):
            self.broken = True
        else:  # a copy without the traceback, which keeps the file mapped
            self.foreign = type(error)(str(error), **vars(error))


class Catalog:
    """The checkpoints in a folder. Only *usable* ones, which the run could resume from, are counted or deleted.

    ``sign`` is 1 if the lowest metric is the best, and -1 otherwise. No method communicates with other ranks.
    """

    def __init__(self, folder: Path, run: Run, sign: int) -> None:
        self.folder, self.run, self._sign = folder, run, sign
        self._records: dict[tuple[str, int, int], _Record] = {}
        #: The checkpoint that was last written or resumed from.
        self._current: Path | None = None

    def candidates(self) -> dict[Path, int]:
        """Return the step of each file or folder that is named like a checkpoint, oldest first."""
        with files.errors_about("list", self.folder):
            matches = [(_CHECKPOINT_NAME.fullmatch(path.name), path) for path in self.folder.iterdir()]
            steps_and_paths = [
                (int(name[1]), path) for name, path in matches if name and (path.is_file if name[2] else path.is_dir)()
            ]
            return {path: step for step, path in sorted(steps_and_paths)}

    def completed(self) -> dict[Path, int]:
        """Return ``candidates`` without the folders whose save never finished."""
        return {path: step for path, step in self.candidates().items() if not _is_incomplete(path)}

    def metrics(self) -> dict[Path, float]:
        """Return the metric (NaN for none) of each checkpoint not known to be unusable. Each header is read once."""
        records = {path: self._record(path) for path in self.completed()}
        return {path: record.metric for path, record in records.items() if not (record.broken or record.foreign)}

    def best_first(self) -> Iterator[Path]:
        """Yield the usable checkpoints that have a metric, the best first."""
        metrics = {path: metric for path, metric in self.metrics().items() if not math.isnan(metric)}
        return filter(self._is_usable, sorted(metrics, key=lambda path: self._sign * metrics[path]))

    def adopt(self, path: Path, found: Health, layout: Layout | None = None) -> None:
        """Record that the run has just been saved to ``path`` or resumed from it.

        It counts as one of the run's own, which may be deleted, unless it is given a ``layout`` that says otherwise.
        """
        self._records[_signature(path)] = _Record(self._record(path).metric, found, layout)
        self._current = path

    def reject(self, path: Path, error: FusestepError, passed_over: bool) -> None:
        """Record that a resume could not use ``path``, and whether it then found another."""
        record = self._record(path)
        if passed_over or is_damage(error):
            record.reject(error)
            record.passed_over = passed_over

    def refuse_diverged(self, path: Path, found: Health) -> None:
        """Raise if what was ``found`` in the checkpoint at ``path`` makes it useless, and remember that."""
        if fault := self.fault(int(path.stem.removeprefix("step-")), found):
            record = self._record(path)
            error = InvalidState(f"cannot resume from {path}: {fault.phrase}", parameters=fault.parameters)
            if found.fault:
                record.broken = True
            else:  # the infinity may be a mask that was set in mid-run, so the checkpoint must not be lost
                record.reject(error)
                record.passed_over = True
            raise error

    def fault(self, step: int, found: Health) -> Fault | None:
        """Return why a checkpoint of ``step`` is useless, or ``None``.

        Infinity in a trained weight is taken for a mask, unless that weight is finite in an earlier checkpoint.
        """
        if found.fault or not found.infinite_weights:
            return found.fault
        for path in reversed([path for path, saved_step in self.completed().items() if saved_step < step]):
            earlier = self._health(path)
            if earlier and (labels := found.infinite_weights & earlier.finite):
                return Fault(f"{min(labels)} holds infinity, which it did not in {path.name}")
        return None

    def refuse_earlier(self, step: int) -> None:
        """Refuse a step behind the latest: its file would be the first to be deleted, and never resumed from."""
        for path, saved_step in reversed(self.completed().items()):
            if saved_step < step or (saved_step == step and path == self._current):
                continue
            usable, record = self._is_usable(path), self._record(path)
            if record.foreign and not record.passed_over:
                raise record.foreign
            if usable:
                raise InvalidOption(
                    f"step {step} is not past {path}. Call resume() before training, use another folder, "
                    "or delete the later files to go back",
                    option="step",
                    value=step,
                )

    def make_way(self, path: Path, layout: Layout) -> None:
        """Rename the checkpoint at ``path`` if someone may need it, before one of ``layout`` is written there."""
        if not path.exists() or _is_incomplete(path):
            return
        record = self._record(path)
        if (not self._has_layout(path, layout) and record.layout is not None) or record.foreign:
            spare = (path.with_name(f"passed-over-{number}-{path.name}") for number in itertools.count(1))
            with files.errors_about("rename", path):
                path.rename(next(name for name in spare if not name.exists()))

    def prune(self, written: Path, layout: Layout, keep: int | None, keep_best: int) -> None:
        """Delete the remains of interrupted saves, and the checkpoints of this run that are neither latest nor best.

        ``layout`` is that of the checkpoint that was just ``written``.
        """
        files.remove_leftovers(self.folder, "step-*.safetensors")
        for path in itertools.takewhile(written.__ne__, self.candidates()):
            with contextlib.suppress(OSError):
                if _is_incomplete(path):
                    index.remove(path)
        if keep is None or len(self.metrics()) <= keep:
            return
        ours = [path for path in reversed(self.metrics()) if self._has_layout(path, layout)]
        wanted = _first(filter(self._is_usable, ours), keep)
        wanted |= _first(filter(ours.__contains__, self.best_first()), keep_best)
        # Nothing tells whether a buffer or a frozen weight is meant to be non-finite, so keep it as it was before too.
        for label in (self._health(written) or Health()).nonfinite:
            finite = (path for path in ours if label in (self._health(path) or Health()).finite)
            wanted |= _first(filter(self._is_usable, finite), keep)
        for path in self.metrics().keys() & set(ours) - wanted:
            with files.errors_about("delete", path):
                if not path.is_dir():
                    path.unlink(missing_ok=True)
                    late_ranks.remove_parts(path)
                elif index.Index(path).manifest is not None:  # never delete a folder that torch wrote
                    index.remove(path)

    def _record(self, path: Path) -> _Record:
        if (key := _signature(path)) not in self._records:
            record = _Record()
            try:
                metric = store.summary(path).metric
                record.metric = math.nan if metric is None else metric
            except CheckpointError as error:
                record.reject(error)
            self._records[key] = record
        return self._records[key]

    def _health(self, path: Path) -> Health | None:
        """Return what the checkpoint's values are like, or ``None`` if it cannot be used. It is read at most once."""
        record = self._record(path)
        if record.health is None and not (record.broken or record.foreign):
            try:
                with files.errors_about("read", path):
                    saved, fetch = store.outline(path, verify=True)
                    record.health = Health.of_ranks([health.examine(each, self.run, fetch) for each in saved])
                record.layout = layout_of(saved)
            except CheckpointError as error:
                record.reject(error)
        return None if record.broken or record.foreign else record.health

    def _is_usable(self, path: Path) -> bool:
        if found := self._health(path):
            with contextlib.suppress(InvalidState):
                self.refuse_diverged(path, found)
        return self._health(path) is not None

    def _has_layout(self, path: Path, layout: Layout) -> bool:
        """Return whether a checkpoint is of the model and the optimizer that ``layout`` describes."""
        record = self._record(path)
        if record.layout is None and record.health is None:
            try:
                with files.errors_about("read", path):
                    record.layout = layout_of(store.outline(path, verify=False)[0])
            except CheckpointError as error:
                record.reject(error)
                return False
        return record.layout in (None, layout)


def _first(paths: Iterable[Path], count: int) -> set[Path]:
    return set(itertools.islice(paths, count))


def layout_of(saved: Iterable[Contents]) -> Layout:
    """Return what tells one run's checkpoints from another's, given the contents of the ranks that saved."""
    layout: dict[str | None, object] = {}
    for contents in saved:
        layout |= {name: tuple((contents.model or {})[name].shape) for name in names.parameter_names(contents)}
        layout |= {None: contents.kinds.get("optimizer")} if contents.optimizer else {}
        if contents.omitted is not None:
            # Freezing or thawing a weight leaves the layout as it is. A whole checkpoint has another, so that it is
            # never deleted for these: it may have the only copy of the frozen weights.
            layout |= {name: tuple(shape) for name, shape in contents.omitted.items()}
            layout[""] = "trainable only"
    return layout


def is_damage(error: FusestepError) -> bool:
    """Return whether an error shows a checkpoint to be damaged. One of a newer format version is not."""
    return isinstance(error, DamagedCheckpoint | UnsupportedFormat) and not hasattr(error, "version")


def _is_incomplete(path: Path) -> bool:
    """Return whether ``path`` is a folder without an index. One that may not be looked into is not known to be."""
    with contextlib.suppress(PermissionError):
        return path.is_dir() and not index.is_complete(path)
    return False


def _signature(path: Path) -> tuple[str, int, int]:
    """Return a checkpoint's name, size and modification time, as a cache key that changes when it is rewritten."""
    try:
        status = (path / index.NAME if path.is_dir() else path).stat()
    except OSError:  # reading it will fail too, and say why
        return path.name, -1, -1
    return path.name, status.st_size, status.st_mtime_ns
