"""The interface of a back end: all the parameters of one device, stepped together."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fusestep.backends.matrix_ops import MatrixOps
from fusestep.compiler.passes import Variant
from fusestep.compiler.program import Program

#: Runs a program over dense tensors of one size: (tensors to read, numbers, tensors to write).
Elementwise = Callable[[Sequence[Tensor], Sequence[float], Sequence[Tensor]], None]


@dataclass(frozen=True)
class TableEntry:
    """One parameter. Its tensors are dense, laid out alike, and hold ``size`` real elements each,
    or a scale for each block of them.

    ``tensors`` are positions in ``Operands.tensors``: the counter, the gradient, then those that the
    variant writes. ``scalars`` is where its group's numbers start in ``Operands.scalars``.
    """

    variant: Variant
    size: int
    scalars: int
    tensors: tuple[int, ...]
    #: What its gradient's squares count for in the norm. At 0 they are not read.
    share: float = 1.0
    #: The number of its first element, from which a variant may draw noise.
    noise_offset: int = 0


@dataclass
class Scalars:
    """The settings, then each group's numbers. One held by a device is copied there, never read."""

    values: list[float]
    on_device: list[tuple[int, Tensor]] = field(default_factory=list)

    def write_device_values(self, target: Tensor) -> None:
        for position, tensor in self.on_device:
            target[position].copy_(tensor.detach().reshape(()))


@dataclass
class Operands:
    """What may change from step to step. A row whose gradient is ``None`` is left alone."""

    addresses: npt.NDArray[np.int64]
    scalars: Scalars
    list_tensors: Callable[[], list[Tensor | None]]
    #: Whether any address but a gradient's may differ from the last step's.
    moved: bool = False
    #: The partial sums of the norm, if the step's one batch has been bound and measured already.
    sums: Tensor | None = None

    @functools.cached_property
    def tensors(self) -> list[Tensor | None]:
        """Listed on demand, since compiled kernels need only the addresses."""
        return self.list_tensors()


class Backend(ABC):
    """Compiles when it is made, so that a step cannot fail half way for want of a kernel.

    A step calls ``bind``, then ``measure`` if it is guarded, then ``apply`` and ``finish``. A batch keeps no reference
    to the operands, so that state which the user moves or deletes is really freed.
    """

    #: How ``explain`` names the back end.
    description: str
    #: Whether ``measure`` and ``apply`` only launch kernels, with the same arguments on every step.
    launches_repeat = False

    def __init__(self, device: torch.device, entries: Sequence[TableEntry], scalar_count: int) -> None:
        self.device = device
        self.entries = entries
        self.scalar_count = scalar_count

    @classmethod
    @abstractmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        """Compile a program for use outside any batch: one launch, with no table and no allocation."""

    @classmethod
    def matrix_ops(cls, device: torch.device) -> MatrixOps:
        """The operations of a matrix stage."""
        return MatrixOps(torch.float16 if device.type == "cuda" else torch.float32)

    def hold(self, workspace: Tensor) -> None:  # noqa: B027
        """Treat memory that a step's other launches use like the batch's own."""

    def launch_key(self, operands: Operands) -> Hashable:
        """Where launches repeat, steps with equal keys have the same ones."""
        return None

    @abstractmethod
    def bind(self, operands: Operands) -> None:
        """Take this step's addresses and numbers."""

    @abstractmethod
    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        """Float64 partial sums of the squared, unscaled gradients."""

    def total(self, sums: Tensor, message: Tensor) -> None:
        """Write two words: the total of ``sums``, and 1."""
        torch.sum(sums, 0, keepdim=True, out=message.fill_(1)[:1])

    def apply(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self.decide(operands, control, sums)
        self.update(operands, control, range(len(self.entries)))

    @abstractmethod
    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        """Write the verdict on the total of ``sums`` to ``control``, and work out each row's step and coefficients."""

    @abstractmethod
    def update(self, operands: Operands, control: Tensor, entries: range) -> None:
        """Update these rows, unless the verdict was a skip."""

    def finish(self) -> None:  # noqa: B027
        """Host work that can wait until everything is launched."""


def float64_home(device: torch.device) -> torch.device:
    """Where the float64 words of a step on ``device`` live. Apple's GPUs have no such type."""
    return torch.device("cpu") if device.type == "mps" else device
