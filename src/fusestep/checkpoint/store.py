"""Write ``Contents`` to a path and read them back, on one rank or several: as a file, or a folder if sharded."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.checkpoint import files, formats, late_ranks, tree
from fusestep.checkpoint.adapters.run import Run, counted_steps
from fusestep.checkpoint.adapters.shard_targets import ShardTargets
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed import partition, replicas
from fusestep.checkpoint.distributed.ranks import Ranks, is_distributed
from fusestep.checkpoint.formats.base import Reader, Writer, refuse_damage
from fusestep.checkpoint.formats.dcp import index
from fusestep.checkpoint.formats.hugging_face import layout
from fusestep.checkpoint.formats.hugging_face.reader import HuggingFaceReader
from fusestep.checkpoint.formats.native import NativeReader
from fusestep.errors import CheckpointMismatch, FusestepWarning, UnsupportedContent
from fusestep.sharding import shards

if TYPE_CHECKING:
    from fusestep.checkpoint.formats.dcp.reader import FolderReader

#: A prepared write. It takes the ranks that prepared it, perhaps in another process group for a background save.
Write = Callable[[Ranks], None]


def prepare(path: Path, contents: Contents, ranks: Ranks, snapshot: bool = False) -> Write:
    """Check that ``contents`` can be saved at ``path``, and return the function that writes them.

    With ``snapshot``, the tensors are first copied to the host, so that training can go on during the write.
    """
    is_native = formats.format_of(path) == "native"
    with files.errors_about("save", path):
        if is_native and not ranks.sharded:
            contents = replicas.gather(contents, ranks) if ranks.together else contents.replace(ranks=[])
        with ranks.fail_together():
            if ranks.sharded and not is_native:
                raise UnsupportedContent("this format has no place for shards; save a folder, and convert that")
            if not ranks.sharded and ranks.rank:
                if ranks.together or not is_native:
                    return lambda ranks: _write_together(path, lambda: None, ranks)
                own = replicas.without_shared_parts(contents)
                return functools.partial(_write_late, path, _snapshot(own) if snapshot else own)
            if snapshot:
                contents = _snapshot(contents)
            if not ranks.sharded:
                writer = formats.writer(path, contents)
                return lambda ranks: _write_together(path, lambda: _write_file(path, writer), ranks)

            from fusestep.checkpoint.formats.dcp.writer import FolderWriter  # takes a second to import

            folder = FolderWriter(contents)

    def write(ranks: Ranks) -> None:
        with files.errors_about("save", path):
            folder.write(path, ranks)

    return write


def _snapshot(contents: Contents) -> Contents:
    try:
        return Contents(**tree.host_copy(vars(contents), pinned=True))
    except Exception:
        tree.encode(contents.to_tree(), _tensor_id)  # if a value cannot be saved, this error names it
        raise


def _write_together(path: Path, write: Callable[[], None], ranks: Ranks) -> None:
    """Call ``write``, which does nothing on all ranks but the first, and raise its error on every rank."""
    with files.errors_about("save", path), ranks.fail_together():
        write()


def _write_file(path: Path, writer: Writer) -> None:
    formats.write(path, writer)
    late_ranks.remove_parts(path)


def _write_late(path: Path, own: Contents, ranks: Ranks) -> None:
    """Wait until the first rank has written the file, which it began without this rank, and add this rank's part."""
    _write_together(path, lambda: None, ranks)
    with files.errors_about("save", path):
        late_ranks.add(path, own, ranks.rank, ranks.size)


def open_any(path: Path, weights_only: bool = False) -> Reader | HuggingFaceReader | FolderReader:
    """Open a file or a folder of any format. With ``weights_only``, files that hold no weights may be passed over."""
    if layout.recognises(path):
        return HuggingFaceReader(path, weights_only)
    return open_folder(path) if path.is_dir() else formats.reader(path)


def open_folder(path: Path) -> FolderReader:
    opened = index.Index(path)  # first, so that other folders are refused without the slow import

    from fusestep.checkpoint.formats.dcp.reader import FolderReader

    return FolderReader(path, opened)


def summary(path: Path) -> Contents:
    """Return the step and the metric of a native checkpoint, without reading its tensors."""
    with files.errors_about("read", path):
        return index.Index(path).summary() if path.is_dir() else NativeReader(path, files.map_file(path)).summary()


def outline(path: Path, verify: bool) -> tuple[list[Contents], Callable[[Tensor], Tensor]]:
    """Open a checkpoint in this process alone, so that its tensors can be read one at a time.

    Return the contents of the ranks that saved it, and a function that gives the values of any tensor in them.
    """
    if not path.is_dir():
        return [formats.read(path) if verify else formats.reader(path).contents()], shards.local
    folder = open_folder(path)
    if verify:
        refuse_damage(folder.verify())

    def fetch(placeholder: Tensor) -> Tensor:
        value: Tensor = folder.fill(Contents(extra=placeholder), lambda t: torch.empty_like(t, device="cpu")).extra
        return value

    return _distinct_ranks(folder.meta_contents), fetch


def read_whole(opened: Reader | HuggingFaceReader | FolderReader, with_optimizer: bool) -> Contents:
    """Verify a result of ``open_any``, and read every tensor in full, in this process alone.

    ``with_optimizer`` says that the optimizer's state will be used, so the ranks that saved must agree on its options.
    """
    refuse_damage(opened.verify())
    if isinstance(opened, Reader | HuggingFaceReader):
        return opened.contents()
    _refuse_name_clashes(opened.meta_contents)
    return opened.contents(strict=with_optimizer)


def read(path: Path, run: Run, ranks: Ranks, weights_only: bool = False) -> Contents:
    """Verify a checkpoint, and return the contents that this rank is to load into ``run``.

    The ranks share the verifying of a folder's files. A folder is first read as contents with meta tensors, and then
    each rank reads the values of only the shards that it needs. ``weights_only`` is as in ``open_any``.
    """
    with files.errors_about("read", path):
        with ranks.fail_together():
            is_hugging_face = layout.recognises(path)
            folder = open_folder(path) if path.is_dir() and not is_hugging_face else None
            if folder is None:
                if is_hugging_face:
                    contents = read_whole(HuggingFaceReader(path, weights_only), not weights_only)
                else:
                    contents = late_ranks.read(path, ranks.rank, ranks.size)
                saved = [replicas.of_rank(contents, rank) for rank in range(replicas.count(contents))]
            else:
                refuse_damage(folder.verify(ranks.rank, ranks.size) if ranks.together else folder.verify())
                saved = folder.meta_contents
            targets = ShardTargets(run) if folder or ranks.sharded else None
        names = targets.names if targets else partition.HeldNames()
        elsewhere = names.only_on_others(ranks.gather(names)) if ranks.sharded else partition.HeldNames()
    with files.errors_about("load", path), ranks.fail_together():
        selected = _of_this_rank(saved, ranks, run)
        if targets is None:
            return selected
        # A full model gets the tensors of every saved pipeline stage. A live stage drops those of the other stages.
        selected = partition.repartition(
            selected, _distinct_ranks(saved) if folder and any(names) else (), elsewhere, run.optimizer is not None
        )
        if folder is None:
            return selected
        targets.pair(selected)
        contents = folder.fill(selected, targets.allocate)
        return contents if folder.version or contents.step else contents.replace(step=counted_steps(contents.optimizer))


def _of_this_rank(saved: Sequence[Contents], ranks: Ranks, run: Run) -> Contents:
    """Choose this rank's contents from those of the ranks that saved.

    On another number of ranks, rank ``r`` gets those of ``r`` modulo the saved number, and only a single process gets
    the random state.
    """
    rank, size = ranks.rank, ranks.size
    # A model that DDP has yet to wrap is loaded by each rank alone, but should still get that rank's random state.
    if ranks.group is None and is_distributed() and dist.get_world_size() == len(saved):
        rank, size = dist.get_rank(), len(saved)
    if size == len(saved):
        return saved[rank]
    _refuse_name_clashes(saved)
    for part, wanted in (("objects", run.objects), ("gradients", run.optimizer)):
        values = [getattr(contents, part) or {} for contents in saved] if wanted else []
        if any(
            len({repr(tree.encode(contents[key], _tensor_id)) for contents in values if key in contents}) > 1
            for key in set().union(*values)
        ):
            warnings.warn(
                f"the {part} differ among the {len(saved)} ranks that saved them. Each of these {size} gets one "
                "rank's, so the run will not continue as it would have",
                FusestepWarning,
                stacklevel=2,
            )
    contents = saved[rank % len(saved)]
    return contents if size == 1 else contents.replace(random=None)


def _tensor_id(tensor: Tensor, _: tree.Path) -> str:
    return str(id(tensor))


def _distinct_ranks(saved: Sequence[Contents]) -> list[Contents]:
    """Return one of each set of ranks that share their model, optimizer and gradients."""
    return list(
        {(id(contents.model), id(contents.optimizer), id(contents.gradients)): contents for contents in saved}.values()
    )


def _refuse_name_clashes(saved: Sequence[Contents]) -> None:
    """Refuse to merge ranks that saved different weights under one name, as the stages of a pipeline can."""
    weights: dict[str, object] = {}
    for contents in _distinct_ranks(saved) if len(saved) > 1 else ():
        for name in (contents.model or {}).keys() - set(contents.buffers or ()):
            if weights.setdefault(name, value := (contents.model or {})[name]) is not value:
                raise CheckpointMismatch(
                    f"its {len(saved)} ranks hold different weights under the name {name!r}, so it cannot be "
                    "resharded; load it on as many ranks, or give each weight a name of its own",
                    parameters=[name],
                )
