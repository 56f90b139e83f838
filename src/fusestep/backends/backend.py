"""The interface of a back end: all the parameters of one device, stepped together."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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

    @functools.cached_property
    def tensors(self) -> list[Tensor | None]:
        """Listed on demand, since compiled kernels need only the addresses."""
        return self.list_tensors()


class Traffic(NamedTuple):
    """The bytes for each element of one parameter, which ``explain`` reports."""

    entry: TableEntry
    gradient: float
    #: The weight and its state. A step reads them once and writes them once.
    stored: float
    #: What else a step moves, and a few words on why.
    extra: float = 0.0
    note: str = ""


class Launcher(ABC):
    """What a step asks of one device. It calls ``bind``, ``measure`` if it takes a norm, ``apply`` and ``finish``.

    A launcher compiles its kernels when it is made, so that a step cannot fail half way for want of one. It keeps no
    reference to the operands, so that state which the user moves or deletes is really freed.
    """

    device: torch.device
    #: How ``explain`` names the back end.
    description: str
    #: Whether ``measure`` and ``apply`` only launch kernels, with the same arguments on every step. A CUDA graph can
    #: then hold them.
    launches_repeat = False

    @abstractmethod
    def bind(self, operands: Operands) -> None:
        """Send this step's addresses and scalars to where the kernels read them."""

    @abstractmethod
    def measure(self, operands: Operands, control: Tensor) -> Tensor:
        """Return float64 partial sums of the squares of the unscaled gradients. Write only scratch memory."""

    def total(self, sums: Tensor, message: Tensor) -> None:
        """Write this rank's sum of squares and a count of 1 to ``message``, ready for the all-reduce."""
        torch.sum(sums, 0, keepdim=True, out=message.fill_(1)[:1])

    @abstractmethod
    def apply(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        """Decide whether to skip and how far to clip, and update every parameter. ``sums`` is ``None`` with no norm."""

    def finish(self) -> None:  # noqa: B027
        """Do the host's work that can wait until all kernels are launched."""

    def launch_key(self, operands: Operands) -> Hashable:
        """Return a key that is equal for two steps with the same launches. Used only if ``launches_repeat``."""
        return None

    @abstractmethod
    def traffic(self) -> Iterator[Traffic]:
        """Yield the bytes that a step holds and moves for each parameter."""

    def notes(self) -> list[str]:
        """Return further lines for ``explain``."""
        return []


class Backend(Launcher):
    """Runs the compiler's programs on one kind of device. An instance serves the parameters of one device.

    To add a back end, subclass this and return the class from ``selection.backend_for``. ``plain_torch.py`` is the
    shortest example.
    """

    def __init__(self, device: torch.device, entries: Sequence[TableEntry], scalar_count: int) -> None:
        self.device = device
        self.entries = entries
        self.scalar_count = scalar_count

    @classmethod
    @abstractmethod
    def elementwise(cls, program: Program, device: torch.device) -> Elementwise:
        """Compile a program for the functional step: one launch, with no table and no allocation."""

    @classmethod
    def matrix_ops(cls, device: torch.device) -> MatrixOps:
        """Return the matrix products to orthogonalise with on this device. By default they are torch's."""
        return MatrixOps(torch.float16 if device.type == "cuda" else torch.float32)

    def hold(self, buffer: Tensor) -> None:
        """Keep ``buffer`` alive, like the back end's own scratch memory, for as long as queued kernels may use it."""

    def apply(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self.decide(operands, control, sums)
        self.update(operands, control, range(len(self.entries)))

    @abstractmethod
    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        """Write the norm and the skip flag to ``control``, and work out each entry's new count and coefficients."""

    @abstractmethod
    def update(self, operands: Operands, control: Tensor, entries: range) -> None:
        """Update the parameters of these entries, unless ``decide`` set the skip flag."""

    def traffic(self) -> Iterator[Traffic]:
        for entry in self.entries:
            gradient, *stored = entry.variant.bytes_per_element
            yield Traffic(entry, gradient, sum(stored))


def float64_home(device: torch.device) -> torch.device:
    """Where the float64 words of a step on ``device`` live. Apple's GPUs have no such type."""
    return torch.device("cpu") if device.type == "mps" else device
