"""Tell whether a ``checkpoint-N`` folder of transformers' ``Trainer`` is whole.

transformers writes the files one by one, in place. If some are missing, it resumes anyway, with a new optimizer or new
random numbers. These checks cover the files that a resume reads. They read headers only, so they find a file that is
missing, empty or cut short, but not one whose numbers were changed.
"""

from __future__ import annotations

import contextlib
import json
import pickletools
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors

_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
#: The forms of the weights, in the order in which transformers prefers them.
_WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    *_ADAPTERS,
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)
#: The forms of the optimizer's state under FSDP, each with the weights that go with it.
_FSDP = {"optimizer.bin": "pytorch_model_fsdp.bin", "optimizer_0": "pytorch_model_fsdp_0"}


def steps_by_name(output: Path) -> dict[str, int]:
    """Return the step of each checkpoint folder in ``output``, oldest first."""
    matches = [re.fullmatch(r"checkpoint-(\d+)", path.name) for path in output.glob("checkpoint-*") if path.is_dir()]
    return {name: step for step, name in sorted((int(match[1]), match[0]) for match in matches if match)}


def make_room(output: Path, state: Any, limit: int, fault_of: Callable[[Path], str | None]) -> None:
    """Before a save, delete half-written folders in place of the whole ones that transformers would delete after it."""
    now, best = state.global_step, state.best_model_checkpoint
    steps = {output / name: step for name, step in steps_by_name(output).items() if step != now}
    if (excess := len(steps) + 1 - limit) <= 0:
        return
    broken = list(filter(fault_of, steps))
    if len(broken) == len(steps):  # the run's last weights may be in one, so leave those until the save is done
        broken = [folder for folder in broken if steps[folder] > now]
    for folder in [folder for folder in broken if best is None or folder.name != Path(best).name][:excess]:
        shutil.rmtree(folder, ignore_errors=True)


def fault(folder: Path, args: Any, has_scaler: bool, own_files: bool = False) -> str | None:
    """Say which file keeps a run with these ``TrainingArguments`` from resuming from ``folder``, if any does.

    With ``own_files`` the trainer saves in its own way, so only ``trainer_state.json``, written last, must exist.
    """
    if not folder.is_dir():
        return "there is no such folder"
    for path in _needed(folder, args, has_scaler):
        if not path.exists():
            if own_files and path.name != "trainer_state.json":
                continue
            return f"{path.relative_to(folder)} is missing"
        if not _is_whole(path):
            return f"{path.relative_to(folder)} is cut short or cannot be read"
    return None


def _needed(folder: Path, args: Any, has_scaler: bool) -> Iterator[Path]:
    """Yield the files that a resume reads. The caller checks each before asking for the next."""
    yield folder / "trainer_state.json"
    yield from folder.glob("config.json")
    yield from _weights(folder)

    saved = _saved_arguments(folder / "training_args.bin")
    optimizers, random_states = _existing(folder, "optimizer.pt", *_FSDP), sorted(folder.glob("rng_state*.pth"))
    has_training_state = optimizers or random_states or _existing(folder, "scheduler.pt")
    if not has_training_state and (saved.get("save_only_model") or args.save_only_model):
        return
    yield from optimizers[:1] or [folder / "optimizer.pt"]
    yield folder / "scheduler.pt"
    yield from [folder / "scaler.pt"] if has_scaler and saved.get("fp16") else folder.glob("scaler.pt")
    yield from random_states or [folder / "rng_state.pth"]
    if saved.get("num_processes") == args.world_size > 1:
        ranks = [args.process_index] if args.save_on_each_node else range(args.world_size)
        yield from (folder / f"rng_state_{rank}.pth" for rank in ranks)


def _weights(folder: Path) -> Iterator[Path]:
    """Yield the files of the model's weights: one file, an index and its shards, peft's adapters, or FSDP's."""
    found = [folder / weights for optimizer, weights in _FSDP.items() if _existing(folder, optimizer, weights)]
    found = found or _existing(folder, *_WEIGHTS)[:1]
    for place in (folder, *filter(Path.is_dir, folder.iterdir())):  # an adapter with a name has a subfolder
        if adapter := _existing(place, *_ADAPTERS, "adapter_config.json"):
            found += [adapter[0] if adapter[0].name in _ADAPTERS else place / _ADAPTERS[0]]
            found += [place / "adapter_config.json"]
    for path in found or [folder / _WEIGHTS[0]]:
        yield path
        if path.name.endswith(".index.json"):
            yield from (folder / shard for shard in sorted({*json.loads(path.read_bytes())["weight_map"].values()}))


def _existing(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def _is_whole(path: Path) -> bool:
    """Return whether a file ends where its own structure says that it should."""
    try:
        if path.is_dir():
            return _is_whole_distributed_checkpoint(path)
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safetensors.safe_open(path, "numpy")
        else:
            with path.open("rb") as file:  # torch's old format is a pickle, whose length cannot be checked
                return file.read(1) == b"\x80" or bool(zipfile.ZipFile(file).namelist())
    except (OSError, ValueError, zipfile.BadZipFile, safetensors.SafetensorError):
        return False
    return True


def _is_whole_distributed_checkpoint(folder: Path) -> bool:
    """Return whether the files of a ``torch.distributed.checkpoint`` folder hold all that its index lists."""
    from torch.distributed.checkpoint import FileSystemReader

    try:
        pieces = FileSystemReader(folder).read_metadata().storage_data.values()
    except Exception:  # a pickle that is cut short can raise almost anything
        return False
    ends: dict[str, int] = {}
    for piece in pieces:
        ends[piece.relative_path] = max(ends.get(piece.relative_path, 0), piece.offset + piece.length)
    return all((folder / name).stat().st_size >= end for name, end in ends.items())


def _saved_arguments(path: Path) -> dict[str, int]:
    """Return the bools and small integers in a pickled ``TrainingArguments``, by name, without running the pickle."""
    values: dict[str, int] = {}
    with contextlib.suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickled = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
        previous = None
        for operation, argument, _ in pickletools.genops(pickled):
            if operation.name.endswith("PUT"):  # this only numbers the object before it
                continue
            value = {"NEWTRUE": True, "NEWFALSE": False}.get(operation.name, argument)
            if isinstance(previous, str) and isinstance(value, int) and not operation.name.endswith("GET"):
                values.setdefault(previous, value)
            previous = value
    return values
