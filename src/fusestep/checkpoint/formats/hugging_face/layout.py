"""Find the files of a Hugging Face folder: which hold the weights, which the rest of a run, and which are missing."""

from __future__ import annotations

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusestep.checkpoint import files
from fusestep.checkpoint.formats.dcp import index
from fusestep.errors import DamagedCheckpoint, UnsupportedFormat

TRAINER_STATE = "trainer_state.json"
_INDEX_SUFFIX = ".index.json"
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_MODELS = ("model.safetensors", "pytorch_model.bin", "diffusion_pytorch_model.safetensors")
#: The forms of the weights. Where a folder has several, the first counts, as in ``from_pretrained``.
_WEIGHTS = (*(name + end for name in _MODELS for end in ("", _INDEX_SUFFIX)), *_ADAPTERS, "pytorch_model_fsdp.bin")
_SHARDS = "*-?????-of-?????.*"
_CHECKPOINTS = "checkpoint-[0-9]*"
#: Either of these shows that a ``Trainer`` wrote the folder.
_TRAINER_FILES = (TRAINER_STATE, "training_args.bin")
#: Subfolders in which DeepSpeed and FSDP keep their shards. They are not read.
_ENGINE_FOLDERS = ("global_step[0-9]*", "pytorch_model_fsdp_[0-9]*")
#: The names of the file that holds each part's state dict. The second name for an optimizer is FSDP's.
_STATE_FILES = {
    "optimizer": ("optimizer.pt", "optimizer.bin"),
    "scheduler": ("scheduler.pt",),
    "scaler": ("scaler.pt",),
}


@dataclass(frozen=True)
class FolderLayout:
    """The files to read. One that should be there is listed even if it is missing."""

    folder: Path
    #: The file of the weights, or all their shards.
    weights: list[Path]
    #: The index of the shards, if there are any, and the shard in which it places each tensor.
    index: Path | None = None
    shard_of: dict[str, Path] = field(default_factory=dict)
    #: The file of each state dict, by the name of its part in ``Contents``.
    states: dict[str, Path] = field(default_factory=dict)
    #: The random state of each rank.
    random: list[Path] = field(default_factory=list)
    trainer_state: Path | None = None

    @property
    def tensor_files(self) -> list[Path]:
        return [*self.weights, *self.states.values(), *self.random]

    @property
    def all_files(self) -> list[Path]:
        return [*self.tensor_files, *filter(None, (self.index, self.trainer_state))]


def recognises(path: Path) -> bool:
    """Return whether ``path`` is an index of shards, or a folder with any file that Hugging Face's libraries write."""
    if not path.is_dir():
        return path.name.endswith(_INDEX_SUFFIX)
    signs = (*_WEIGHTS, *_TRAINER_FILES, _SHARDS, _CHECKPOINTS, "adapter_config.json")
    return not index.is_complete(path) and not index.is_unfinished(path) and bool(_matching(path, *signs))


def find(path: Path, weights_only: bool) -> FolderLayout:
    """Return the layout of a folder, or of only the shards if ``path`` is their index.

    With ``weights_only``, the files of the optimizer, the scheduler, the scaler and the random state are left out.
    """
    folder, weights = (path, _weights_file(path)) if path.is_dir() else (path.parent, path)
    fields: dict[str, Any] = {"weights": [weights]}
    if weights.name.endswith(_INDEX_SUFFIX):
        shard_of = _read_index(weights)
        fields = {"weights": sorted(set(shard_of.values())), "index": weights, "shard_of": shard_of}
    if path.is_dir():
        fields["trainer_state"] = next(iter(_matching(folder, TRAINER_STATE)), None)
        fields |= {} if weights_only else _training_files(folder)
    return FolderLayout(folder, **fields)


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file."""
    with files.errors_about("read", path):
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise DamagedCheckpoint(f"it is cut short, or is not valid JSON ({error})") from None
        if not isinstance(value, dict):
            raise DamagedCheckpoint(f"it holds a {type(value).__name__}, not a JSON object")
        return value


def _weights_file(folder: Path) -> Path:
    """Return the file that holds the weights or lists their shards. If there is none, say what the folder is."""
    if found := _matching(folder, *_WEIGHTS):
        return found[0]
    if shards := _matching(folder, _SHARDS):
        raise DamagedCheckpoint(f"it has the shard {shards[0].name}, but the *{_INDEX_SUFFIX} that lists it is missing")
    if steps := [path for path in _matching(folder, _CHECKPOINTS) if path.is_dir()]:
        newest = max(steps, key=lambda path: (len(path.name), path.name))
        raise UnsupportedFormat(
            f"it is a Trainer's output folder; choose a checkpoint in it, such as the newest, {newest}", intact=True
        )
    adapters = _matching(folder, *(f"*/{name}" for name in _ADAPTERS))  # peft puts a named adapter in a subfolder
    if len(adapters) == 1:
        return adapters[0]
    if adapters:
        raise UnsupportedFormat(f"it has several adapters; choose one, such as {adapters[0].parent}", intact=True)
    if engine := _matching(folder, *_ENGINE_FOLDERS):
        raise UnsupportedFormat(
            f"its weights are the shards of DeepSpeed or FSDP, in {engine[0].name}; merge those first", intact=True
        )
    expected = _ADAPTERS[0] if _matching(folder, "adapter_config.json") else _WEIGHTS[0]
    raise DamagedCheckpoint(f"it has no weights: {expected} is missing")


def _read_index(path: Path) -> dict[str, Path]:
    """Return the shard of each tensor. A shard may be a symbolic link, as it is in the cache of the Hub."""
    names = read_json(path).get("weight_map")
    with files.errors_about("read", path):
        if not isinstance(names, dict) or not names or not all(isinstance(name, str) for name in names.values()):
            raise DamagedCheckpoint("it has no weight_map that gives each tensor's file")
        if outside := [name for name in names.values() if not files.is_inside(name)]:
            raise DamagedCheckpoint(f"it names a file outside the folder, {outside[0]!r}")
    return {tensor: path.parent / name for tensor, name in names.items()}


def _training_files(folder: Path) -> dict[str, Any]:
    """Return the fields of ``FolderLayout`` for the files that resume a run.

    A ``Trainer`` writes all of them or none, the scaler's apart. So if its folder has some, the others are missing.
    """
    states = {part: found[0] for part, names in _STATE_FILES.items() if (found := _matching(folder, *names))}
    by_rank = (folder / f"rng_state_{rank}.pth" for rank in itertools.count())
    random_files = _matching(folder, "rng_state*.pth")
    random = _matching(folder, "rng_state.pth") or list(itertools.takewhile(Path.exists, by_rank))
    if not (states or random_files) or not _matching(folder, *_TRAINER_FILES) or _matching(folder, *_ENGINE_FOLDERS):
        return {"states": states, "random": random}
    return {
        "states": {part: folder / _STATE_FILES[part][0] for part in ("optimizer", "scheduler")} | states,
        "random": random if random_files else [folder / "rng_state.pth"],
        "trainer_state": folder / TRAINER_STATE,
    }


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]
