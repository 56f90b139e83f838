"""Read a folder, ours or torch's, in two passes: what it holds, and then the parts that this rank needs."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fusestep.checkpoint import tree
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed import partition
from fusestep.checkpoint.formats import torch_save
from fusestep.checkpoint.formats.base import Checksum
from fusestep.checkpoint.formats.dcp import index
from fusestep.errors import DamagedCheckpoint, FusestepError


class FolderReader:
    """``sketches`` has the contents of each rank that saved, with meta tensors. They share what was equal."""

    def __init__(self, folder: Path, opened: index.Index) -> None:
        self._folder = folder
        self._manifest, self._metadata = opened.manifest, opened.metadata()
        self.format = "distributed checkpoint" if self._manifest is None else "fusestep folder"
        self.version = None if self._manifest is None else self._manifest["version"]
        with _reading():
            records = self._metadata.state_dict_metadata.items()
            tensors = {
                key: torch.empty(record.size, dtype=record.properties.dtype, device="meta")
                for key, record in records
                if isinstance(record, dcp.TensorStorageMetadata)
            }
            self._keys = {tensor: key for key, tensor in tensors.items()}
            self.sketches = self._ours(self._manifest, tensors) if self._manifest else [self._theirs(tensors)]

    def _ours(self, manifest: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[Contents]:
        parts = [tree.decode(part, tensors) for part in manifest["parts"]]
        return [Contents.from_tree({name: parts[place] for name, place in own.items()}) for own in manifest["ranks"]]

    def _theirs(self, tensors: Mapping[str, Tensor]) -> Contents:
        values = {**tensors, **self._read(dict.fromkeys(self._metadata.state_dict_metadata.keys() - tensors.keys()))}
        root: dict[Any, Any] = {}
        for key in filter(values.__contains__, self._metadata.state_dict_metadata):
            *outer, last = (self._metadata.planner_data or {}).get(key, (key,))
            functools.reduce(lambda node, name: node.setdefault(name, {}), outer, root)[last] = values[key]
        found = _with_lists(root)
        while (
            len(found) == 1
            and not torch_save.names_a_part(found)
            and isinstance(inner := next(iter(found.values())), dict)
        ):
            found = inner  # such as the "app" of torch's tutorial
        return torch_save.interpret(found)

    @property
    def size(self) -> int:
        paths = [self._folder / name for name in (index.NAME, *index.data_files(self._metadata))]
        return sum(path.stat().st_size for path in paths if path.is_file())

    def verify(self, rank: int = 0, ranks: int = 1) -> list[Checksum]:
        """Read one rank's share of the files in full."""
        found = []
        for name, stored in sorted((self._manifest or {"files": {}})["files"].items())[rank::ranks]:
            path = self._folder / name
            found.append(Checksum(name, int(stored, 16), path.is_file() and index.file_checksum(path) == stored))
        return found

    def contents(self, strict: bool = False) -> Contents:
        """Every tensor in full. Of what differs from rank to rank, the first rank's. ``strict`` is as in ``dealt``."""
        whole = functools.partial(torch.zeros_like, device="cpu")
        return self.fill(partition.dealt(self.sketches[0], self.sketches[1:], partition.Names(), strict), whole)

    def fill(self, sketch: Contents, room: Callable[[Tensor], Tensor | None]) -> Contents:
        """Read each tensor into the ``room`` given for it. One with none is unused, and gets only a shape."""
        made: dict[Tensor, Tensor] = {}
        wanted: dict[str, Tensor] = {}

        def place(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf not in self._keys:
                return leaf
            if leaf not in made and (target := room(leaf)) is not None:
                made[leaf] = wanted[self._keys[leaf]] = target
            elif leaf not in made:
                made[leaf] = torch.zeros((), dtype=leaf.dtype, device="cpu").expand(leaf.shape)
            return made[leaf]

        contents = Contents(**tree.map_leaves(vars(sketch), place))
        with _reading():
            self._read(wanted)
        return contents

    def _read(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Fills the tensors, and returns the other values. No rank waits for another here."""
        planner, storage = _Planner(), dcp.FileSystemReader(self._folder)
        planner.set_up_planner(targets, self._metadata, True)
        storage.set_up_storage_reader(self._metadata, True)
        storage.read_data(planner.create_local_plan(), planner).wait()
        return planner.values


class _Planner(dcp.DefaultLoadPlanner):
    """Passes over a value that only running its code could build."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.values: dict[str, Any] = {}

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        with contextlib.suppress(pickle.UnpicklingError):
            self.values[read_item.dest_index.fqn] = torch.load(value, weights_only=True, map_location="cpu")


def _with_lists(node: Any) -> Any:
    """torch turns the items of a list into keys that are numbers."""
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[position]) for position in range(len(node))]
    found = {key: _with_lists(value) for key, value in node.items()}
    if isinstance(found.get("param_groups"), list):
        # It drops an empty state too, and turns ids into text.
        ids = {str(key): key for group in found["param_groups"] for key in group.get("params", ())}
        found["state"] = {ids.get(key, key): entry for key, entry in found.get("state", {}).items()}
    return found


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """torch's readers raise what they like."""
    try:
        yield
    except (FusestepError, Warning, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise DamagedCheckpoint(f"it is damaged or incomplete ({type(error).__name__}: {error})") from error
