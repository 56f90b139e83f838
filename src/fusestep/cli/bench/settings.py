"""What the user chose for a run of the benchmark."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console


@dataclass(frozen=True)
class Settings:
    """``folder`` is where files are written, if not the system's temporary one."""

    device: torch.device
    steps: int
    folder: Path | None
    log: Console
