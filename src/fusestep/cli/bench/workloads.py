"""The tensor shapes of real models. Only shapes matter to an optimizer."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Literal

import torch

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Workload:
    """``fresh`` gives each step new gradient tensors, as ``zero_grad`` and ``backward`` do."""

    title: str
    shapes: Shapes
    devices: tuple[str, ...]
    clip: bool = True
    fresh: bool = False
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)
    contest: Literal["adamw", "signum", "functional"] = "adamw"

    def bytes_moved(self, dtype: torch.dtype) -> int:
        """The gradient is read once, or twice to clip. The master and each moment are read and written."""
        moments = 1 if self.contest == "signum" else 2
        return self.size * (dtype.itemsize * (1 + self.clip) + 8 * (1 + moments))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))


def _llama() -> Shapes:
    width, keys, hidden = 2048, 256, 5632
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return ((32000, width), *layer * 22, (width,), (32000, width))


def _gpt2() -> Shapes:
    width = 768
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*[(width,)] * 4, *(shape for linear in linears for shape in (linear, linear[1:]))]
    return ((50257, width), (1024, width), *layer * 12, (width,), (width,))


def _lora() -> Shapes:
    """Rank 16 on every linear layer of Llama 3 8B."""
    width, keys, hidden = 4096, 1024, 14336
    linears = [(width, width), (width, keys)] * 2 + [(width, hidden), (width, hidden), (hidden, width)]
    return tuple(shape for fan_in, fan_out in linears * 32 for shape in ((16, fan_in), (fan_out, 16)))


def _small() -> Shapes:
    draw = random.Random(0)
    return tuple((draw.randint(256, 4096),) for _ in range(1000))


_FLOAT32 = (torch.float32,)
#: ``devices`` are those on which a workload runs by default.
WORKLOADS = {
    "llama": Workload("Llama 1.1B", _llama(), ("cuda",)),
    "llama-unclipped": Workload("Llama 1.1B, no clipping", _llama(), ("cuda",), clip=False, dtypes=_FLOAT32),
    "gpt2": Workload("GPT-2 124M", _gpt2(), ("cuda", "cpu")),
    "gpt2-unclipped": Workload("GPT-2 124M, no clipping", _gpt2(), ("cpu",), clip=False, dtypes=_FLOAT32),
    "lora": Workload("LoRA", _lora(), ("cuda",)),
    "lora-fresh": Workload("LoRA, fresh gradients", _lora(), ("cuda",), fresh=True),
    "rule": Workload("Custom rule, Llama 1.1B", _llama(), ("cuda",), dtypes=_FLOAT32, contest="signum"),
    "functional": Workload(
        "Functional step, 256M", ((1 << 28,),), ("cuda",), clip=False, dtypes=_FLOAT32, contest="functional"
    ),
    "small": Workload("Small tensors", _small(), ("cpu",)),
    "small-fresh": Workload("Small tensors, fresh gradients", _small(), ("cpu",), fresh=True),
}
