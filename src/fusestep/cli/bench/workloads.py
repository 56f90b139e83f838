"""The workloads: the parameter shapes of real models. An optimizer's speed depends on nothing else in a model."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fusestep.compiler.codes import BLOCK

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Workload:
    """The parameter shapes and the options with which to time an optimizer step."""

    title: str
    shapes: Shapes
    #: The device types on which this workload runs by default.
    devices: tuple[str, ...]
    clip: bool = True
    #: Whether each step gets new gradient tensors, as it does after ``zero_grad`` and ``backward``.
    fresh_gradients: bool = False
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)
    algorithm: Literal["adamw", "signum", "functional", "portable"] = "adamw"
    state_dtype: torch.dtype = torch.float32
    master_weights: str = "exact"

    def bytes_moved(self, dtype: torch.dtype) -> float:
        """Return the least memory traffic of one step, in bytes.

        The gradient is read once, or twice with clipping. The weight with its master, and each moment, are read and
        written.
        """
        master = 4 if self.master_weights == "exact" else dtype.itemsize
        moment = self.state_dtype.itemsize + (2 / BLOCK if self.state_dtype == torch.int8 else 0)
        moments = 1 if self.algorithm == "signum" else 2
        return self.size * (dtype.itemsize * (1 + self.clip) + 2 * (master + moments * moment))

    @property
    def size(self) -> int:
        """The total number of elements in the parameters."""
        return sum(map(math.prod, self.shapes))


def _llama() -> Shapes:
    width, kv_width, hidden = 2048, 256, 5632
    attention = [(width, width), (kv_width, width), (kv_width, width), (width, width)]
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return ((32000, width), *layer * 22, (width,), (32000, width))


def _gpt2() -> Shapes:
    width = 768
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*[(width,)] * 4, *(shape for linear in linears for shape in (linear, linear[1:]))]
    return ((50257, width), (1024, width), *layer * 12, (width,), (width,))


def _lora() -> Shapes:
    """Return the shapes of rank-16 adapters on every linear layer in the blocks of Llama 3 8B."""
    width, kv_width, hidden = 4096, 1024, 14336
    linears = [(width, width), (width, kv_width)] * 2 + [(width, hidden), (width, hidden), (hidden, width)]
    return tuple(shape for fan_in, fan_out in linears * 32 for shape in ((16, fan_in), (fan_out, 16)))


def resnet50() -> Shapes:
    """Return the shapes of ResNet-50's convolutions, each with the two vectors of its batch norm, and of its head."""
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            convolutions += [(4 * width, channels, 1, 1)] * (block == 0)
            channels = 4 * width
    return (*(shape for conv in convolutions for shape in (conv, conv[:1], conv[:1])), (1000, channels), (1000,))


def _small() -> Shapes:
    rng = random.Random(0)
    return tuple((rng.randint(256, 4096),) for _ in range(1000))


def _low_precision(title: str, shapes: Shapes, device: str, state_dtype: torch.dtype, master_weights: str) -> Workload:
    """Return a workload with bfloat16 weights and the given storage options."""
    storage: dict[str, Any] = {"state_dtype": state_dtype, "master_weights": master_weights}
    return Workload(title, shapes, (device,), dtypes=(torch.bfloat16,), **storage)


def _portable(title: str, shapes: Shapes, devices: tuple[str, ...]) -> Workload:
    return Workload(f"{title}, portable", shapes, devices, dtypes=_FLOAT32, algorithm="portable")


_FLOAT32 = (torch.float32,)
WORKLOADS = {
    "llama": Workload("Llama 1.1B", _llama(), ("cuda",)),
    "llama-unclipped": Workload("Llama 1.1B, no clipping", _llama(), ("cuda",), clip=False, dtypes=_FLOAT32),
    "llama-16bit": _low_precision("Llama 1.1B, bfloat16 moments", _llama(), "cuda", torch.bfloat16, "exact"),
    "llama-8bit": _low_precision("Llama 1.1B, 8-bit moments", _llama(), "cuda", torch.int8, "exact"),
    "llama-8bit-stochastic": _low_precision(
        "Llama 1.1B, 8-bit, stochastic", _llama(), "cuda", torch.int8, "stochastic"
    ),
    "gpt2": Workload("GPT-2 124M", _gpt2(), ("cuda", "cpu")),
    "gpt2-unclipped": Workload("GPT-2 124M, no clipping", _gpt2(), ("cpu",), clip=False, dtypes=_FLOAT32),
    "gpt2-8bit": _low_precision("GPT-2 124M, 8-bit moments", _gpt2(), "cpu", torch.int8, "exact"),
    "lora": Workload("LoRA", _lora(), ("cuda",)),
    "lora-fresh": Workload("LoRA, fresh gradients", _lora(), ("cuda",), fresh_gradients=True),
    "rule": Workload("Custom rule, Llama 1.1B", _llama(), ("cuda",), dtypes=_FLOAT32, algorithm="signum"),
    "functional": Workload(
        "Functional step, 256M", ((1 << 28,),), ("cuda",), clip=False, dtypes=_FLOAT32, algorithm="functional"
    ),
    "llama-portable": _portable("Llama 1.1B", _llama(), ("cuda",)),
    "gpt2-portable": _portable("GPT-2 124M", _gpt2(), ("cuda", "cpu")),
    "lora-portable": _portable("LoRA", _lora(), ("cuda", "cpu")),
    "small": Workload("Small tensors", _small(), ("cpu",)),
    "small-fresh": Workload("Small tensors, fresh gradients", _small(), ("cpu",), fresh_gradients=True),
}
