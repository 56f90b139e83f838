"""Join the files of a Hugging Face folder into one ``Contents``. Each file is read by the reader of its own format."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from fusestep.checkpoint import files, formats
from fusestep.checkpoint.contents import Contents, is_optimizer_state
from fusestep.checkpoint.formats.base import Checksum, Reader, flat_pieces
from fusestep.checkpoint.formats.hugging_face import layout
from fusestep.checkpoint.formats.torch_save import TorchReader
from fusestep.errors import DamagedCheckpoint, UnsupportedFormat


class HuggingFaceReader:
    """Reads a folder of ``save_pretrained`` or of a ``Trainer``, or an index and its shards. Call ``verify`` first.

    With ``weights_only``, only the weights and the trainer's JSON state are read, so other files may be damaged.
    """

    version = None

    def __init__(self, path: Path, weights_only: bool = False) -> None:
        self._path, self._layout = path, layout.find(path, weights_only)
        self.format = "Trainer checkpoint" if self._layout.trainer_state else "Hugging Face folder"
        self._readers: dict[Path, Reader] = {}
        #: The files in which ``verify`` found no checksums.
        self.unchecked: list[str] = []

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self._layout.all_files if path.is_file())

    @property
    def unread(self) -> list[str]:
        """The names of the folder's other files and subfolders, such as ``config.json`` and ``training_args.bin``."""
        read = {path.relative_to(self._layout.folder).parts[0] for path in self._layout.all_files}
        entries = self._path.iterdir() if self._path.is_dir() else ()
        return sorted(path.name for path in entries if path.name not in read and not path.name.startswith("."))

    def verify(self) -> list[Checksum]:
        """Open every file and return all their checksums. Raise one error for all that are missing or cut short."""
        missing = [path for path in self._layout.all_files if not path.is_file()]
        problems = [f"{self._name(path)} is missing" for path in missing]
        checksums: list[Checksum] = []
        for path in (path for path in self._layout.tensor_files if path not in missing):
            with files.errors_about("read", path):
                try:
                    self._readers[path] = formats.reader(path)
                    found = self._readers[path].verify()
                except DamagedCheckpoint as error:
                    problems.append(f"{self._name(path)}: {error}")
                    continue
            checksums += [checksum._replace(name=f"{self._name(path)}: {checksum.name}") for checksum in found]
            self.unchecked += [] if found else [self._name(path)]
        if problems:
            raise DamagedCheckpoint("; ".join(problems), problems=problems)
        return checksums

    def contents(self) -> Contents:
        """Return what the files hold. ``trainer_state.json`` becomes ``extra``, and gives the step."""
        parts: dict[str, Any] = {part: self._state_dict(path, part) for part, path in self._layout.states.items()}
        random = [self._random_state(path) for path in self._layout.random]
        state = layout.read_json(self._layout.trainer_state) if self._layout.trainer_state else None
        step = (state or {}).get("global_step")
        return Contents(
            model=self._weights(),
            **parts,
            random=random[0] if random else None,
            ranks=[{"random": other} for other in random[1:]] or None,
            extra=state,
            step=step if type(step) is int and 0 <= step < 2**63 else None,
        )

    def scan(self, tensor: Tensor) -> Iterable[Tensor]:
        """Yield the elements of a tensor of ``contents`` in flat pieces, as ``Reader.scan`` does."""
        owner = next((reader for reader in self._readers.values() if reader.holds(tensor)), None)
        return owner.scan(tensor) if owner else flat_pieces(tensor)

    def _weights(self) -> dict[str, Any]:
        shards = {}
        for path in self._layout.weights:
            with files.errors_about("read", path):
                if (shard := self._readers[path].contents().model) is None:
                    raise DamagedCheckpoint("it holds no weights")
                shards[path] = shard
        for name, path in self._layout.shard_of.items():
            if name not in shards[path]:
                raise DamagedCheckpoint(f"{self._name(path)} lacks {name!r}, which the index places in it")
        # Like transformers, keep a tensor that the index omits. If several shards have one, the index decides.
        everything = {name: value for shard in shards.values() for name, value in shard.items()}
        return everything | {name: shards[path][name] for name, path in self._layout.shard_of.items()}

    def _state_dict(self, path: Path, part: str) -> dict[str, Any]:
        reader = self._readers[path]
        assert isinstance(reader, TorchReader)  # the file has one of torch's suffixes
        with files.errors_about("read", path):
            value = reader.unpickled()
            if not isinstance(value, dict) or (part == "optimizer" and not is_optimizer_state(value)):
                raise UnsupportedFormat(f"it does not hold the {part}'s state dict in torch's layout", intact=True)
        return value

    def _random_state(self, path: Path) -> dict[str, Any]:
        """Return a ``Trainer``'s random state, in the layout of ``adapters/randomness.py``."""
        saved = self._state_dict(path, "random generator")
        gpus = saved.get("cuda", [])  # a list in a distributed run, and otherwise the one GPU's state
        with files.errors_about("read", path):
            try:
                return {
                    "torch": saved["cpu"].numpy().tobytes(),
                    "cuda": [state.numpy().tobytes() for state in ([gpus] if isinstance(gpus, Tensor) else gpus)],
                    "python": saved["python"],
                    "numpy": saved["numpy"],
                }
            except (KeyError, AttributeError, TypeError) as error:
                raise UnsupportedFormat(f"it is not a Trainer's random state ({error!r})", intact=True) from None

    def _name(self, path: Path) -> str:
        return path.relative_to(self._layout.folder).as_posix()
