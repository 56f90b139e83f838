"""``save`` and ``load``."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from fusestep.checkpoint import files, formats, names, store
from fusestep.checkpoint.adapters.run import Run
from fusestep.checkpoint.adapters.transaction import Transaction
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed.ranks import Ranks
from fusestep.checkpoint.files import PathLike
from fusestep.errors import FusestepWarning, UnsupportedFormat
from fusestep.validation import invalid

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class CheckpointInfo:
    """What ``load`` found.

    ``step`` and ``metric`` are ``None`` if they were not saved, and ``extra`` is then an empty dict.
    ``restored`` lists the parts that were loaded. Under ``strict=False``, ``missing`` has the parts and tensors
    that the file lacks, and ``unexpected`` the tensors that the model lacks.
    """

    path: Path
    step: int | None
    extra: Any
    metric: float | None
    restored: tuple[str, ...]
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]


def save(
    path: PathLike,
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    scaler: Any = None,
    objects: Mapping[str, Any] | None = None,
    extra: Any = None,
    step: int | None = None,
    metric: float | None = None,
    random: bool | None = None,
    gradients: bool = False,
    positional: bool = False,
    process_group: ProcessGroup | None = None,
) -> None:
    """Write one file with checksums. An earlier file at ``path`` stays whole until the new one is.

    The suffix ``.oam`` chooses OA's format; otherwise the file is safetensors. With a sharded or a DDP model, every
    rank must call. A sharded run is written as a folder of ``torch.distributed.checkpoint``.

    Args:
        scaler: a ``GradScaler``. A fusestep optimizer's own loss scale is part of its state.
        objects: by name, generators and anything else with ``state_dict`` and ``load_state_dict``.
        extra: JSON values, which ``load`` gives back.
        step: by default, the optimizer's count.
        random: the global generators of torch, Python and NumPy. By default, wherever the format has a place.
        gradients: also keep ``.grad``, to save in the middle of an accumulation.
        positional: name the parameters ``p0``, ``p1``, ..., as OA's ``load_checkpoint`` expects.
        process_group: the ranks that write one folder between them. By default all, if the run is sharded.
    """
    run = Run(model, optimizer, scheduler, scaler, {} if objects is None else objects, process_group)
    ranks = run.ranks()
    target = files.as_path(path, folder=ranks.sharded)
    with files.blaming("save", target), ranks.together():
        if len(paths := set(ranks.gather(str(target)))) > 1:
            raise invalid("path", sorted(paths), "the ranks write one checkpoint, so give them all the same")
        is_native = _format(target) == "native"
        contents = run.to_contents(
            random=is_native if random is None else random, gradients=gradients, step=step, metric=metric, extra=extra
        )
        contents = names.to_positional(contents) if positional else contents
    write = store.prepare(target, contents, ranks)
    if not is_native and has_dynamic_scale(contents):
        warnings.warn("an .oam file has no place for the dynamic loss scale", FusestepWarning, stacklevel=2)
    write(ranks)


def load(
    path: PathLike,
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    scaler: Any = None,
    objects: Mapping[str, Any] | None = None,
    random: bool | None = None,
    gradients: bool | None = None,
    strict: bool = True,
    process_group: ProcessGroup | None = None,
) -> CheckpointInfo:
    """Check the whole file and how it fits, then restore the parts that are given; or change nothing.

    Args:
        random: restore the global generators. By default, when an optimizer is loaded.
        gradients: restore ``.grad``. By default, when it was saved and a model and an optimizer are loaded.
        strict: refuse a file that lacks a given part, or whose names are not the model's.
        process_group: as in ``save``. If one of its ranks refuses the checkpoint, all do.
    """
    source = files.as_path(path, folder=True)
    run = Run(model, optimizer, scheduler, scaler, {} if objects is None else objects, process_group)
    ranks = run.ranks()
    with files.blaming("load", source):
        _format(source)
    return restore(source, store.read(source, run, ranks), run, ranks, random, gradients, strict)


def restore(
    path: Path, contents: Contents, run: Run, ranks: Ranks, random: bool | None, gradients: bool | None, strict: bool
) -> CheckpointInfo:
    with files.blaming("load", path):
        with ranks.together():
            transaction = Transaction(contents, run, random, gradients, strict, ranks)
        transaction.commit()
    extra = {} if contents.extra is None else contents.extra
    name_lists = map(tuple, (transaction.restored, transaction.missing, transaction.unexpected))
    return CheckpointInfo(path, contents.step, extra, contents.metric, *name_lists)


def has_dynamic_scale(contents: Contents) -> bool:
    return any("dynamic_scale" in group for group in (contents.optimizer or {}).get("param_groups", ()))


def _format(path: Path) -> formats.Format:
    if (file_format := formats.format_of(path)) == "torch":
        raise UnsupportedFormat(
            f"{path.suffix} is a suffix of torch.save, whose files are pickles. Use .safetensors; "
            "`fusestep convert` goes between the two"
        )
    return file_format
