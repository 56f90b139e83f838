"""Launch a compiled Triton kernel as ``torch.compile`` does, without Triton's analysis of the arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusestep._compat.cuda import current_stream


def public_launcher(compiled: Any, index: int) -> Callable[..., None]:
    """Like ``direct_launcher``, through Triton's own call, which takes some microseconds longer."""

    def launch(programs: int, *arguments: Any) -> None:
        with torch.cuda.device(index):
            compiled[programs, 1, 1](*arguments)

    return launch


def direct_launcher(compiled: Any, index: int) -> Callable[..., None]:
    """Load a kernel onto the current GPU, whose number is ``index``, and return a function that launches it.

    That function takes the number of programs and then the kernel's arguments, and uses the current stream.
    """
    run = compiled.run  # reading this attribute loads the module

    def launch(programs: int, *arguments: Any) -> None:
        if torch.cuda.current_device() != index:
            with torch.cuda.device(index):
                return launch(programs, *arguments)
        # Given an address, Triton need not ask the driver where a tensor lives.
        plain = [value.data_ptr() if type(value) is Tensor else value for value in arguments]
        # The three ``None`` arguments are the metadata and hooks for Triton's profiler.
        run(
            programs, 1, 1, current_stream(index), compiled.function, compiled.packed_metadata, None, None, None, *plain
        )

    return launch
