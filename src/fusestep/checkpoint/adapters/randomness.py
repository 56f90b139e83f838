"""Get and set the state of the global random generators of torch, Python and NumPy."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.errors import CheckpointMismatch


def capture() -> dict[str, Any]:
    """Return the generators' state. It has no tensors, so that a file of only a model holds only the model's."""
    numpy_state = np.random.get_state(legacy=False)
    generator_state = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in numpy_state["state"].items()}
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {
        "torch": _bytes(torch.get_rng_state()),
        "cuda": list(map(_bytes, gpus)),
        "python": random.getstate(),
        "numpy": {**numpy_state, "state": generator_state},
    }


def restore(saved: Mapping[str, Any]) -> None:
    """Set the generators from ``saved``, skipping GPUs that this machine lacks. A failure may leave only some set."""
    try:
        torch.set_rng_state(_tensor(saved["torch"]))
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        for index, state in enumerate(saved["cuda"][: torch.cuda.device_count()]):
            torch.cuda.init()  # otherwise a seed that is queued until CUDA starts would overwrite this state
            torch.cuda.set_rng_state(_tensor(state), index)
    except (KeyError, IndexError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise CheckpointMismatch(f"its random state does not fit ({error!r}); pass random=False") from error


def _bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _tensor(state: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(state, dtype=np.uint8).copy())
