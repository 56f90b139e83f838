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
    return {
        "torch": _bytes(torch.get_rng_state()),
        **{kind: _device_states(torch.get_device_module(kind)) for kind in _device_types()},
        "python": random.getstate(),
        "numpy": {**numpy_state, "state": generator_state},
    }


def restore(saved: Mapping[str, Any]) -> None:
    """Set the generators from ``saved``, but not of devices that this machine lacks. A failure may set only some."""
    try:
        torch.set_rng_state(_tensor(saved["torch"]))
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        for kind in _device_types():
            # Every save has an entry for CUDA, but for another accelerator only if its machine had one.
            module, states = torch.get_device_module(kind), saved[kind] if kind == "cuda" else saved.get(kind, [])
            for index, state in enumerate(states[: module.device_count()]):
                if hasattr(module, "init"):
                    module.init()  # otherwise a seed that is queued until the device starts would overwrite this state
                module.set_rng_state(_tensor(state), index)
    except (KeyError, IndexError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise CheckpointMismatch(f"its random state does not fit ({error!r}); pass random=False") from error


def _device_types() -> list[str]:
    """Return ``"cuda"``, and the type of any other accelerator that this machine has, such as ``"mps"``."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or not hasattr(torch.get_device_module(accelerator.type), "get_rng_state"):
        return ["cuda"]
    return list(dict.fromkeys(["cuda", accelerator.type]))


def _device_states(module: Any) -> list[bytes]:
    """Return the generator's state of each device of one type, or nothing if torch has yet to start those."""
    is_started = not hasattr(module, "is_initialized") or module.is_initialized()
    return [_bytes(module.get_rng_state(index)) for index in range(module.device_count() * is_started)]


def _bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _tensor(state: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(state, dtype=np.uint8).copy())
