"""The options of one run of the benchmark."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console


@dataclass(frozen=True)
class Settings:
    """The user's choices, passed to each study."""

    device: torch.device
    #: How many times to time each contender. The slow studies use fewer.
    steps: int
    #: Where checkpoints are written. ``None`` means the system's temporary folder.
    folder: Path | None
    #: The console for progress messages.
    log: Console
