"""The public ``save`` and ``load``, and the ``CheckpointInfo`` that a load returns."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from fusestep.checkpoint import files, formats, health, names, store
from fusestep.checkpoint.adapters.run import Run
from fusestep.checkpoint.adapters.transaction import Transaction
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed.meeting import meet, telling_others
from fusestep.checkpoint.distributed.ranks import Ranks
from fusestep.checkpoint.files import PathLike
from fusestep.errors import FusestepWarning, InvalidOption, UnsupportedFormat
from fusestep.validation import invalid

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class CheckpointInfo:
    """The result of ``load`` and of ``CheckpointManager.resume``.

    Attributes:
        path: The file or folder that was read.
        step: The saved step, or ``None`` if the checkpoint has none.
        extra: The value that was saved as ``extra``, or an empty dict if there was none.
        metric: The saved metric, or ``None`` if the checkpoint has none.
        restored: The parts that were loaded, such as ``"model"``, ``"random"`` and ``"objects['loader']"``.
        missing: Under ``strict=False``, the parts and tensors that were asked for and that the checkpoint lacks.
        unexpected: Under ``strict=False``, the checkpoint's tensors that the model lacks.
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
    trainable_only: bool = False,
    process_group: ProcessGroup | None = None,
) -> None:
    """Save a training run as one checkpoint, with checksums. Every part is optional.

    The write is atomic: after a crash or a full disk, an earlier checkpoint at ``path`` is still intact.

    Optimizer state that ``load`` would refuse, such as a moment that holds NaN, is refused here too.

    Under DDP the first rank writes one file. Call this on every rank with the same path, to save each rank's random
    state, buffers and objects too, or on the first rank alone. A sharded run (DTensors, ``ZeroRedundancyOptimizer``, a
    ``process_group``, or parameters trained outside DDP) needs every rank, and is written as a folder of
    ``torch.distributed.checkpoint``. An error on one rank is raised on all that have made the call.

    Args:
        path: Where to write. Its parent folder must exist. The file is in the safetensors format, with no pickle in
            it, unless the suffix is ``.oam``, which chooses the model file of the OA engine. The suffixes of
            ``torch.save``, such as ``.pt``, are refused.
        model: The module whose state dict is saved. A tied tensor is stored once. Lazy and meta tensors are left out.
        optimizer: A fusestep optimizer, or any other whose state dict has torch's layout. If ``model`` is given too,
            the values of optimized parameters outside that model are also saved.
        scheduler: A learning rate scheduler.
        scaler: A ``GradScaler``. The loss scale of ``loss_scale="dynamic"`` is saved with the optimizer instead.
        objects: Other things to save, by name: torch and NumPy generators, and anything with ``state_dict`` and
            ``load_state_dict``, such as an averaged model or a stateful data loader.
        extra: JSON values, which ``load`` returns. Infinity, NaN, tuples and integer keys come back as they were.
        step: An integer of at least 0, which ``load`` returns. By default, the optimizer's step count.
        metric: A number, such as a validation loss, which ``load`` returns.
        random: Whether to save the global random generators of torch (CPU and accelerators), Python and NumPy. By
            default they are saved, except in an ``.oam`` file, which cannot hold them.
        gradients: Whether to save each parameter's ``.grad``, in the middle of an accumulation. Needs ``model``.
        positional: Whether to name the parameters ``p0``, ``p1``, ..., as OA's ``load_checkpoint`` expects. Needs a
            ``model`` without buffers.
        trainable_only: Whether to leave out the frozen weights of ``model``, such as the base under a LoRA. ``load``
            then leaves those as they are. Buffers are still saved. So is a frozen weight that has a gradient or
            optimizer state, or that was in such a checkpoint which this process saved or loaded.
        process_group: The ranks that write one folder together, such as the stages of a pipeline. By default, a
            sharded run is written by all ranks.

    Raises:
        InvalidOption: An argument has the wrong type or is out of range.
        InvalidState: The optimizer's state could not be loaded again. Nothing is written.
        UnsupportedContent: The format cannot hold something, such as a sparse buffer or an arbitrary object.
        UnsupportedFormat: ``path`` has a suffix of ``torch.save``.
        CheckpointIOError: The system could not write the checkpoint, or a rank that is needed never made the call.

    Examples:
        >>> import tempfile, torch, fusestep
        >>> model = torch.nn.Linear(4, 4)
        >>> optimizer = fusestep.AdamW(model.parameters())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fusestep.save(f"{folder}/run.safetensors", model=model, optimizer=optimizer, extra={"epoch": 3})
    """
    with telling_others():
        objects = {} if objects is None else objects
        run = Run(model, optimizer, scheduler, scaler, objects, process_group, trainable_only)
        ranks = run.ranks()
    name = None
    with contextlib.suppress(InvalidOption, UnsupportedFormat):  # they are raised below, on all ranks
        _format(target := files.as_path(path, folder=ranks.sharded))
        name = str(target)
    ranks = meet(ranks, "fusestep.save", model, name)
    with ranks.fail_together():
        target = files.as_path(path, folder=ranks.sharded)
    paths = set(ranks.gather(str(target)))
    with files.errors_about("save", target), ranks.fail_together():
        if len(paths) > 1:
            raise invalid("path", sorted(paths), "the ranks write one checkpoint, so give them all the same")
        is_oam = _format(target) == "oam"
        contents = run.to_contents(
            random=not is_oam if random is None else random, gradients=gradients, step=step, metric=metric, extra=extra
        )
        health.refuse_unloadable(contents, run)
        contents = names.to_positional(contents) if positional else contents
    write = store.prepare(target, contents, ranks)
    if is_oam and has_dynamic_scale(contents):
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
    """Restore a checkpoint into the given objects, in place. Every part is optional.

    Checksums, names and shapes are checked before anything changes, and if an object's own ``load_state_dict`` then
    fails, what was loaded is undone. Ctrl-C waits until the load is done or undone. Only a device fault during the
    final copies, or another program rewriting the file in place, can leave a load half done.

    With a DDP or a sharded model, call this on every rank. If one rank refuses the checkpoint, all do. Under DDP the
    first rank may also call it alone, to evaluate, say. Only that rank's objects then change.

    Args:
        path: A checkpoint from ``save``, a safetensors file of plain weights, an ``.oam`` file, or a folder of
            ``torch.distributed.checkpoint``, of ``save_pretrained`` or of transformers' ``Trainer``. Convert a file of
            ``torch.save`` first, with ``fusestep convert``.
        model: The module to load into. Weights are copied to whatever device and dtype each has, and names match with
            or without the prefixes of DDP and ``torch.compile``. Values for lazy and meta tensors are refused.
            Frozen weights that ``trainable_only`` or peft left out of the checkpoint stay as they are.
        optimizer: A fusestep optimizer, or any other whose state dict has torch's layout. If ``model`` is given too,
            state is matched to parameters by the model's names.
        scheduler: A learning rate scheduler of the class that was saved. Build it before you load, since its
            constructor sets the rate.
        scaler: A ``GradScaler``.
        objects: Generators and other stateful objects, under the names that were given to ``save``.
        random: Whether to restore the global random generators. By default they are restored if they were saved and
            an optimizer is loaded.
        gradients: Whether to restore ``.grad``; a parameter that had none gets ``None``. By default gradients are
            restored if they were saved and both a model and an optimizer are loaded.
        strict: Whether to refuse a checkpoint that lacks a given part, or whose tensor names are not the model's. With
            ``False``, whatever matches by name is loaded, and the result lists the rest.
        process_group: The ranks that load together, as in ``save``.

    Returns:
        The saved ``step``, ``metric`` and ``extra``, and the names of what was restored, missing and unexpected.

    Raises:
        CheckpointNotFound: There is nothing at ``path``.
        DamagedCheckpoint: The checkpoint is truncated, malformed, or fails a checksum.
        UnsupportedFormat: It is another kind of file, has a newer format version, or holds a pickled object.
        CheckpointMismatch: A part or a tensor is missing or unexpected, or the scheduler is of another class. A tensor
            or a state that does not fit raises one of the optimizer's errors, such as ``ShapeMismatch``.

    Examples:
        >>> import tempfile, torch, fusestep
        >>> trained, model = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fusestep.save(f"{folder}/run.safetensors", model=trained, step=100, extra={"epoch": 3})
        ...     info = fusestep.load(f"{folder}/run.safetensors", model=model)
        >>> info.step, info.extra, info.restored
        (100, {'epoch': 3}, ('model',))
        >>> torch.equal(model.weight, trained.weight)
        True
    """
    with telling_others():
        run = Run(model, optimizer, scheduler, scaler, {} if objects is None else objects, process_group)
        ranks = run.ranks()
    ranks = meet(ranks, "fusestep.load", model)
    with ranks.fail_together():
        source = files.as_path(path, folder=True)
        with files.errors_about("load", source):
            _format(source)
    weights_only = not random and all(part is None for part in (optimizer, scheduler, scaler))
    return restore(source, store.read(source, run, ranks, weights_only), run, ranks, random, gradients, strict)


def restore(
    path: Path, contents: Contents, run: Run, ranks: Ranks, random: bool | None, gradients: bool | None, strict: bool
) -> CheckpointInfo:
    """Load ``contents``, which were read from ``path``, into ``run``. No rank starts until all have checked them."""
    with files.errors_about("load", path):
        with ranks.fail_together():
            transaction = Transaction(contents, run, random, gradients, strict, ranks)
        transaction.commit()
    ranks.record_load()
    extra = {} if contents.extra is None else contents.extra
    name_lists = map(tuple, (transaction.restored, transaction.missing, transaction.unexpected))
    return CheckpointInfo(path, contents.step, extra, contents.metric, *name_lists)


def has_dynamic_scale(contents: Contents) -> bool:
    return any("dynamic_scale" in group for group in (contents.optimizer or {}).get("param_groups", ()))


def _format(path: Path) -> formats.FormatName:
    """Return the format that the suffix of ``path`` chooses. Refuse the suffixes of ``torch.save``."""
    if (file_format := formats.format_of(path)) == "torch":
        raise UnsupportedFormat(
            f"{path.suffix} is a suffix of torch.save, whose files are pickles. Use .safetensors; "
            "`fusestep convert` goes between the two"
        )
    return file_format
