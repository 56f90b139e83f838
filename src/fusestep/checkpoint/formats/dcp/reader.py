"""Read a checkpoint folder that fusestep or torch wrote: first its structure, then the tensors that this rank needs."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fusestep.checkpoint import tree
from fusestep.checkpoint.contents import Contents
from fusestep.checkpoint.distributed import partition
from fusestep.checkpoint.formats import numpy_pickles, torch_save
from fusestep.checkpoint.formats.base import Checksum, flat_pieces
from fusestep.checkpoint.formats.dcp import index
from fusestep.errors import DamagedCheckpoint, FusestepError


class FolderReader:
    """Reads a checkpoint folder. The constructor reads no tensor data.

    ``meta_contents`` has the ``Contents`` of each rank that saved, with meta tensors in place of the data that ``fill``
    reads. Fields that were equal on several ranks are the same object. A folder that torch wrote counts as one rank's.
    """

    def __init__(self, folder: Path, folder_index: index.Index) -> None:
        self._folder = folder
        self._manifest, self._metadata = folder_index.manifest, folder_index.metadata()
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
            self.meta_contents = (
                self._meta_contents_from_manifest(self._manifest, tensors)
                if self._manifest
                else [self._meta_contents_from_metadata(tensors)]
            )

    def _meta_contents_from_manifest(
        self, manifest: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> list[Contents]:
        parts = [tree.decode(part, tensors) for part in manifest["parts"]]
        return [
            Contents.from_tree({name: parts[position] for name, position in rank_fields.items()})
            for rank_fields in manifest["ranks"]
        ]

    def _meta_contents_from_metadata(self, tensors: Mapping[str, Tensor]) -> Contents:
        """Rebuild the nested dict that torch flattened when it saved, and sort it into ``Contents``."""
        values = {**tensors, **self._read(dict.fromkeys(self._metadata.state_dict_metadata.keys() - tensors.keys()))}
        root: dict[Any, Any] = {}
        for key in filter(values.__contains__, self._metadata.state_dict_metadata):
            *outer, last = (self._metadata.planner_data or {}).get(key, (key,))
            functools.reduce(lambda node, name: node.setdefault(name, {}), outer, root)[last] = values[key]
        state_dicts = _restore_lists(root)
        while (
            len(state_dicts) == 1
            and not torch_save.has_common_key(state_dicts)
            and isinstance(inner := next(iter(state_dicts.values())), dict)
        ):
            state_dicts = inner  # unwrap a lone outer key, such as the "app" of torch's tutorial
        return torch_save.interpret(state_dicts)

    @property
    def size(self) -> int:
        paths = [self._folder / name for name in (index.NAME, *index.data_files(self._metadata))]
        return sum(path.stat().st_size for path in paths if path.is_file())

    def verify(self, rank: int = 0, ranks: int = 1) -> list[Checksum]:
        """Verify this rank's share of the data files, or all of them by default. torch's folders have no checksums."""
        checksums = []
        for name, stored in sorted((self._manifest or {"files": {}})["files"].items())[rank::ranks]:
            path = self._folder / name
            checksums.append(Checksum(name, int(stored, 16), path.is_file() and index.file_checksum(path) == stored))
        return checksums

    def merged(self, strict: bool = False) -> Contents:
        """Merge the ranks' ``meta_contents``. Where ranks differ, the first rank's value wins.

        With ``strict``, refuse an optimizer state that would join a group with other options than its own.
        """
        return partition.repartition(self.meta_contents[0], self.meta_contents[1:], partition.HeldNames(), strict)

    def contents(self, strict: bool = False) -> Contents:
        """Return ``merged(strict)`` with every tensor read in full."""
        return self.fill(self.merged(strict), functools.partial(torch.zeros_like, device="cpu"))

    def scan(self, tensor: Tensor) -> Sequence[Tensor]:
        """Read one tensor of ``merged``, and return its elements in flat pieces."""
        if tensor in self._keys:
            key, tensor = self._keys[tensor], torch.zeros_like(tensor, device="cpu")
            with _reading():
                self._read({key: tensor})
        return flat_pieces(tensor)

    def fill(self, meta: Contents, allocate: Callable[[Tensor], Tensor | None]) -> Contents:
        """Return the sketch with each meta tensor replaced by its data.

        ``allocate`` takes a meta tensor and returns the tensor to read it into, which may be a DTensor. It returns
        ``None`` for a tensor that is not needed, which becomes zeros of the right shape that take no memory.
        """
        replacements: dict[Tensor, Tensor] = {}
        to_read: dict[str, Tensor] = {}

        def replace_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf not in self._keys:
                return leaf
            if leaf not in replacements and (target := allocate(leaf)) is not None:
                replacements[leaf] = to_read[self._keys[leaf]] = target
            elif leaf not in replacements:
                replacements[leaf] = torch.zeros((), dtype=leaf.dtype, device="cpu").expand(leaf.shape)
            return replacements[leaf]

        contents = Contents(**tree.map_leaves(vars(meta), replace_leaf))
        with _reading():
            self._read(to_read)
        return contents

    def _read(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Read into the tensors of ``targets``, and return the values of its other keys. No rank waits for another."""
        planner, storage = _WeightsOnlyPlanner(), dcp.FileSystemReader(self._folder)
        planner.set_up_planner(targets, self._metadata, True)
        storage.set_up_storage_reader(self._metadata, True)
        storage.read_data(planner.create_local_plan(), planner).wait()
        return planner.values


class _WeightsOnlyPlanner(dcp.DefaultLoadPlanner):
    """A load planner that reads non-tensor values with ``weights_only=True``, and skips those that it refuses."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.values: dict[str, Any] = {}

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        with contextlib.suppress(pickle.UnpicklingError), numpy_pickles.allowed():
            loaded = torch.load(value, weights_only=True, map_location="cpu")
            self.values[read_item.dest_index.fqn] = tree.map_leaves(loaded, numpy_pickles.finished)


def _restore_lists(node: Any) -> Any:
    """Turn dicts with the keys 0 to n - 1 back into lists, and repair optimizer state dicts that torch flattened."""
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_restore_lists(node[position]) for position in range(len(node))]
    restored = {key: _restore_lists(value) for key, value in node.items()}
    if isinstance(restored.get("param_groups"), list):
        # Flattening also drops an empty ``state``, and turns its parameter ids into strings.
        ids = {str(key): key for group in restored["param_groups"] for key in group.get("params", ())}
        restored["state"] = {ids.get(key, key): entry for key, entry in restored.get("state", {}).items()}
    return restored


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Raise the assorted errors of torch's readers as ``DamagedCheckpoint``."""
    try:
        yield
    except (FusestepError, Warning, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise DamagedCheckpoint(f"it is damaged or incomplete ({type(error).__name__}: {error})") from error
