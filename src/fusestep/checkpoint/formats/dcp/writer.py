"""Write a checkpoint folder: every rank writes its shards through torch, and then the first rank writes the index."""

from __future__ import annotations

import copy
import dataclasses
import json
import secrets
import shutil
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fusestep.checkpoint import files, tree
from fusestep.checkpoint.contents import Contents, tie_key
from fusestep.checkpoint.distributed.digests import tensor_digest
from fusestep.checkpoint.distributed.ranks import Ranks, collective_errors
from fusestep.checkpoint.formats.dcp import index
from fusestep.errors import CheckpointIOError, UnsupportedContent, UnsupportedFormat
from fusestep.optim.checks import Problems, storage_problem
from fusestep.optim.state.matching import names_by_id, saved_names
from fusestep.sharding import meshes, shards


class FolderWriter:
    """Writes one rank's contents to a folder. The constructor refuses what cannot be saved, and does not communicate.

    Tensors get the keys that torch would give to ``{"model": ..., "optimizer": ...}``, so torch can load them too.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        groups = contents.optimizer["param_groups"] if contents.optimizer else ()
        self._param_names = names_by_id(groups)
        self._keys: dict[Hashable, str] = {}
        self._tensors: dict[str, Tensor] = {}
        #: Maps each further name of a tied weight to the key under which it is stored.
        self._aliases: dict[str, str] = {}
        self._problems = Problems()
        tree.encode(contents.to_tree(), self._add)
        self._problems.raise_any()
        self._options = {
            f"optimizer.param_groups.{position}.{option}": value
            for position, group in enumerate(groups)
            for option, value in {**group, "params": saved_names(group) or group["params"]}.items()
            if not isinstance(value, Tensor)
        }

    def _add(self, tensor: Tensor, path: tree.Path) -> str:
        """Collect the tensor at ``path`` in the contents, and return its key. ``tree.encode`` calls this."""
        if path[:2] == ("optimizer", "state") and len(path) > 2:
            path = (*path[:2], self._param_names.get(path[2], path[2]), *path[3:])
        key = ".".join(map(str, path))
        if tie_key(tensor) in self._keys:
            self._aliases |= {key: self._keys[tie_key(tensor)]} if path[0] == "model" else {}
            return self._keys[tie_key(tensor)]
        while key in self._tensors:
            key += "'"
        if problem := _tensor_problem(tensor):
            self._problems.add(UnsupportedContent, key, f"{key!r} {problem}, which cannot be saved")
        self._keys[tie_key(tensor)], self._tensors[key] = key, tensor
        return key

    def write(self, folder: Path, ranks: Ranks) -> None:
        """Write the folder. Every rank must call this.

        An earlier checkpoint in ``folder`` stays intact, and is the one that loads, until its index is replaced.
        """
        data_folder = folder / ranks.run_on_first(lambda: _new_subfolder(folder))
        try:
            stored_keys = self._stored_keys(ranks)
            with ranks.fail_together():
                if not data_folder.is_dir():
                    raise CheckpointIOError("this rank does not see the first rank's folder; use a shared file system")
            self._write_data(data_folder, stored_keys, ranks)
            with ranks.fail_together():
                files_to_hash = sorted(data_folder.glob("*.distcp"))[ranks.rank :: ranks.size]
                checksums = {f"{data_folder.name}/{path.name}": index.file_checksum(path) for path in files_to_hash}
                encoded = tree.encode(self._contents.to_tree(), lambda t, _: stored_keys[self._keys[tie_key(t)]])
        except Exception:
            if ranks.rank == 0:
                shutil.rmtree(data_folder, ignore_errors=True)
            raise
        aliases = {alias: stored_keys[key] for alias, key in self._aliases.items()}
        reports = ranks.gather_on_first(
            (checksums, aliases, {name: json.dumps(part) for name, part in encoded.items()})
        )
        ranks.run_on_first(lambda: _complete(data_folder, reports))

    def _stored_keys(self, ranks: Ranks) -> dict[str, str]:
        """Return the key under which each of this rank's tensors is stored. Every rank must call this.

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
        gathered = ranks.gather((global_rank, holders))
        holders_by_key: dict[str, dict[tuple[int, ...], None]] = defaultdict(dict)
        for _, rank_holders in gathered:
            for key, holder in rank_holders.items():
                holders_by_key[key][holder] = None
        with ranks.fail_together():
            if absent := {rank for holder in holders.values() for rank in holder} - {rank for rank, _ in gathered}:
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
        return stored_keys

    def _write_data(self, data_folder: Path, stored_keys: Mapping[str, str], ranks: Ranks) -> None:
        items = dict(self._options) if ranks.rank == 0 else {}
        items |= {stored_keys[key]: tensor.detach() for key, tensor in self._tensors.items()}
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            with collective_errors():
                dcp.save(
                    items, storage_writer=dcp.FileSystemWriter(data_folder), planner=planner, process_group=ranks.group
                )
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


def _new_subfolder(folder: Path) -> str:
    """Create the subfolder for this save's data files, and return its name."""
    if folder.exists() and not folder.is_dir():
        raise UnsupportedFormat("it is a file, and a sharded run is saved as a folder; choose another name")
    folder.mkdir(exist_ok=True)
    if not index.is_complete(folder):
        index.remove_data(folder)
    (folder / (name := f"fusestep-{secrets.token_hex(6)}")).mkdir()
    return name


def _complete(data_folder: Path, reports: Sequence[tuple[dict[str, str], dict[str, str], dict[str, str]]]) -> None:
    """Complete the save on the first rank: write the index, and then delete the data of earlier saves.

    torch wrote its metadata inside ``data_folder``. The index takes it over, with paths from the checkpoint's folder
    and with entries for the aliases of tied weights. ``reports`` has, for each rank, its share of the checksums, its
    aliases, and each field of its contents as JSON.
    """
    metadata = index.read_metadata((data_folder / index.NAME).read_bytes())
    metadata.storage_meta.checkpoint_id = None  # keep this machine's path out of the file
    aliases: dict[str, list[str]] = defaultdict(list)
    for alias, key in {alias: key for _, names, _ in reversed(reports) for alias, key in names.items()}.items():
        if alias not in metadata.state_dict_metadata:
            metadata.state_dict_metadata[alias] = metadata.state_dict_metadata[key]
            aliases[key].append(alias)
    for location, info in list(metadata.storage_data.items()):
        moved = copy.copy(info)
        moved.relative_path = f"{data_folder.name}/{info.relative_path}"
        for key in (location.fqn, *aliases.get(location.fqn, ())):
            metadata.storage_data[dataclasses.replace(location, fqn=key)] = moved

    parts: dict[str, int] = {}
    manifest: dict[str, Any] = {
        "files": {name: checksum for checksums, _, _ in reports for name, checksum in checksums.items()},
        "ranks": [
            {name: parts.setdefault(text, len(parts)) for name, text in fields.items()} for _, _, fields in reports
        ],
    }
    if manifest["files"].keys() < index.data_files(metadata):
        raise CheckpointIOError("not every rank's file could be seen; use a shared file system")
    (data_folder / index.NAME).unlink()
    for synced in (data_folder, data_folder.parent, data_folder.parent.parent):
        files.sync_folder(synced)
    index.write(data_folder.parent, metadata, manifest | {"parts": list(map(json.loads, parts))})
    index.remove_data(data_folder.parent, keep=data_folder.name)
