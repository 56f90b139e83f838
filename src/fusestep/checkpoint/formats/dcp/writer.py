"""Write a checkpoint folder: every rank writes its shards through torch, and then the first rank writes the index."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import shutil
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fusestep.checkpoint import files, tree
from fusestep.checkpoint.contents import Contents, tie_key
from fusestep.checkpoint.distributed.digests import tensor_digest
from fusestep.checkpoint.distributed.ranks import Ranks, collective_errors
from fusestep.checkpoint.formats.dcp import index, nesting
from fusestep.errors import CheckpointIOError, UnsupportedContent, UnsupportedFormat
from fusestep.optim.checks import Problems, storage_problem
from fusestep.sharding import meshes, shards


class _Report(NamedTuple):
    """What a rank tells the first rank once its data is written."""

    #: Its share of the data files' checksums.
    checksums: dict[str, str]
    #: The stored key that each further key of a tied tensor stands for.
    aliases: dict[str, str]
    #: Each key's path in the nested contents.
    paths: dict[str, tree.Path]
    #: Each field of its contents, as JSON.
    fields: dict[str, str]


class FolderWriter:
    """Writes one rank's contents to a folder. The constructor refuses what cannot be saved, and does not communicate.

    Values get the keys that torch would give to ``{"model": ..., "optimizer": ...}``, so torch can load them too.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._keys: dict[Hashable, str] = {}
        self._tensors: dict[str, Tensor] = {}
        #: Maps each further key of a tied tensor to the key under which it is stored.
        self._aliases: dict[str, str] = {}
        #: What is not a tensor, by key. Only torch's tools read these.
        self._values: dict[str, Any] = {}
        self._paths: dict[str, tree.Path] = {}
        self._problems = Problems()
        tensors: list[tuple[tree.Path, Tensor]] = []

        def collect(tensor: Tensor, path: tree.Path) -> str:
            tensors.append((path, tensor))
            return ""

        tree.encode(contents.to_tree(), collect)  # also refuses cycles and unsupported objects
        self._groups = nesting.group_summaries(contents)
        for path, leaf in nesting.leaves(contents):
            self._add(path, leaf)
        for path, tensor in tensors:
            if tie_key(tensor) not in self._keys:  # it lies inside a value that is pickled whole
                self._add((nesting.key_of(path),), tensor)
        self._problems.raise_any()

    def _add(self, path: tree.Path, leaf: Any) -> None:
        """Collect the tensor or other value at ``path``, under a key of its own."""
        key = nesting.key_of(path)
        while key in self._paths:
            key += "'"
        self._paths[key] = path
        if not isinstance(leaf, Tensor):
            self._values[key] = leaf
        elif tie_key(leaf) in self._keys:
            self._aliases[key] = self._keys[tie_key(leaf)]
        else:
            if problem := _tensor_problem(leaf):
                self._problems.add(UnsupportedContent, key, f"{key!r} {problem}, which cannot be saved")
            self._keys[tie_key(leaf)], self._tensors[key] = key, leaf

    def write(self, folder: Path, ranks: Ranks) -> None:
        """Write the folder. Every rank must call this.

        An earlier checkpoint in ``folder`` stays intact, and is the one that loads, until its index is replaced.
        """
        with contextlib.ExitStack() as running:
            data_folder = folder / ranks.run_on_first(lambda: _new_subfolder(folder, running))
            reports = ranks.gather_on_first(self._write_share(data_folder, ranks))
            ranks.run_on_first(lambda: _complete(data_folder, reports, running))

    def _write_share(self, data_folder: Path, ranks: Ranks) -> _Report:
        """Write this rank's data. Every rank must call this."""
        try:
            stored_keys, items = self._items(ranks)
            with ranks.fail_together():
                if not data_folder.is_dir():
                    raise CheckpointIOError("this rank does not see the first rank's folder; use a shared file system")
            _write_data(data_folder, items, ranks)
            with ranks.fail_together():
                files_to_hash = sorted(data_folder.glob("*.distcp"))[ranks.rank :: ranks.size]
                checksums = {f"{data_folder.name}/{path.name}": index.file_checksum(path) for path in files_to_hash}
                encoded = tree.encode(self._contents.to_tree(), lambda t, _: stored_keys[self._keys[tie_key(t)]])
        except Exception:
            if ranks.rank == 0:
                shutil.rmtree(data_folder, ignore_errors=True)
            raise
        aliases = {alias: stored_keys[key] for alias, key in self._aliases.items()}
        paths = {key: path for key, path in self._paths.items() if ranks.rank == 0 or key not in self._values}
        return _Report(checksums, aliases, paths, {name: json.dumps(part) for name, part in encoded.items()})

    def _items(self, ranks: Ranks) -> tuple[dict[str, str], dict[str, Any]]:
        """Return each of this rank's tensors' stored keys, and what it stores, by key. Every rank must call this.

        torch assumes that tensors with the same key on several ranks are replicas, and stores any one of them. So their
        digests are compared, and a tensor that differs from the first holder's gets the suffix ``@rank<n>``. A *holder*
        is the ranks that hold one copy between them: a DTensor's mesh, or a single rank.
        """
        with collective_errors():
            global_rank = dist.get_rank()
        holders = {
            key: tuple(meshes.ranks_of(t.device_mesh)) if shards.is_dtensor(t) else (global_rank,)
            for key, t in self._tensors.items()
        }
        gathered = ranks.gather((global_rank, holders, self._groups))
        holders_by_key: dict[str, dict[tuple[int, ...], None]] = defaultdict(dict)
        for _, rank_holders, _ in gathered:
            for key, holder in rank_holders.items():
                holders_by_key[key][holder] = None
        with ranks.fail_together():
            if absent := {rank for holder in holders.values() for rank in holder} - {rank for rank, _, _ in gathered}:
                raise UnsupportedContent(f"the ranks {sorted(absent)} hold shards, but are not in the process group")
            local_digests = {
                key: tensor_digest(tensor) for key, tensor in self._tensors.items() if len(holders_by_key[key]) > 1
            }
        digests = dict(ranks.gather((global_rank, local_digests)))
        stored_keys = {key: key for key in self._tensors}
        for key in local_digests:
            values = {holder: [digests[rank].get(key) for rank in holder] for holder in holders_by_key[key]}
            position, first = next((i, h) for i, h in enumerate(values) if values[h] == values[holders[key]])
            stored_keys[key] = f"{key}@rank{first[0]}" if position else key
        items: dict[str, Any] = {stored_keys[key]: tensor.detach() for key, tensor in self._tensors.items()}
        if ranks.rank == 0:  # its values stand for all, but must not displace a tensor that another rank has there
            joined = nesting.joined_groups(self._contents, [groups for _, _, groups in gathered])
            items |= {key: joined.get(key, value) for key, value in self._values.items() if key not in holders_by_key}
        return stored_keys, items


def _write_data(data_folder: Path, items: dict[str, Any], ranks: Ranks) -> None:
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    # Copying ahead would wait only for the current GPU, which need not be the one that holds the tensors.
    writer = dcp.FileSystemWriter(data_folder, per_thread_copy_ahead=0)
    try:
        with collective_errors():
            dcp.save(items, storage_writer=writer, planner=planner, process_group=ranks.group)
    except dcp.CheckpointException as failure:  # a BaseException, which callers' ``except Exception`` would miss
        rank, (cause, _) = next(iter(failure.failures.items()))
        reason = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        raise CheckpointIOError(f"on rank {rank}: {reason}", errno=getattr(reason, "errno", None)) from failure


def _tensor_problem(tensor: Tensor) -> str | None:
    """Return why a tensor cannot be saved, as part of an error message, or ``None``."""
    if shards.is_partial(tensor):
        return "is a partial sum"
    if shards.is_dtensor(tensor) and not shards.is_regular(tensor):
        return f"is {shards.describe(tensor)} whose shard here is no box of it"
    problem = storage_problem(shards.local(tensor))
    return problem and problem.partition(";")[0]


def _new_subfolder(folder: Path, running: contextlib.ExitStack) -> str:
    """Create the subfolder for this save's data files, and return its name. It is in use until ``running`` closes."""
    if folder.exists() and not folder.is_dir():
        raise UnsupportedFormat("it is a file, and a sharded run is saved as a folder; choose another name")
    folder.mkdir(exist_ok=True)
    index.remove_data(folder)
    return running.enter_context(index.new_data_folder(folder)).name


def _complete(data_folder: Path, reports: Sequence[_Report], running: contextlib.ExitStack) -> None:
    """Complete the save on the first rank: write the index, and then delete the data of earlier saves.

    torch wrote its metadata inside ``data_folder``. The index takes it over, with paths from the checkpoint's folder
    and with the aliases of tied tensors and the nesting of the keys. ``reports`` has each rank's.
    """
    metadata = index.read_metadata((data_folder / index.NAME).read_bytes())
    metadata.storage_meta.checkpoint_id = None  # keep this machine's path out of the file
    aliases: dict[str, list[str]] = defaultdict(list)
    for alias, key in {alias: key for report in reversed(reports) for alias, key in report.aliases.items()}.items():
        if alias not in metadata.state_dict_metadata:
            metadata.state_dict_metadata[alias] = metadata.state_dict_metadata[key]
            aliases[key].append(alias)
    for location, info in list(metadata.storage_data.items()):
        moved = copy.copy(info)
        moved.relative_path = f"{data_folder.name}/{info.relative_path}"
        for key in (location.fqn, *aliases.get(location.fqn, ())):
            metadata.storage_data[dataclasses.replace(location, fqn=key)] = moved
    metadata.planner_data = nesting.merge_paths(metadata.state_dict_metadata, [report.paths for report in reports])

    parts: dict[str, int] = {}
    manifest: dict[str, Any] = {
        "files": {name: checksum for report in reports for name, checksum in report.checksums.items()},
        "ranks": [
            {name: parts.setdefault(text, len(parts)) for name, text in report.fields.items()} for report in reports
        ],
    }
    if manifest["files"].keys() < index.data_files(metadata):
        raise CheckpointIOError("not every rank's file could be seen; use a shared file system")
    (data_folder / index.NAME).unlink()
    for synced in (data_folder, data_folder.parent, data_folder.parent.parent):
        files.sync_folder(synced)
    index.write(data_folder.parent, metadata, manifest | {"parts": list(map(json.loads, parts))})
    running.close()
    index.remove_data(data_folder.parent)
