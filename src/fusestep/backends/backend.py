"""The interface between a step and a back end, which updates all the parameters of one device together.

A step has three passes, whose arithmetic is in ``compiler/passes.py``: measure, decide and update. They share
``control``, a float64 tensor with the fields ``CONTROL``, which holds the norm, the skip flag and the loss scale.
"""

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

#: A compiled program over dense tensors of one size. It takes the tensors to read, the scalars, and the tensors to
#: write.
Elementwise = Callable[[Sequence[Tensor], Sequence[float], Sequence[Tensor]], None]


@dataclass(frozen=True)
class TableEntry:
    """The description of one parameter from which a back end updates it.

    The parameter's tensors are dense and have the same strides. Each holds ``size`` real elements, except the scales of
    8-bit state, which hold one value for each block of elements.
    """

    #: The programs to run on this parameter.
    variant: Variant
    size: int
    #: Where the scalars of the parameter's group start in ``Operands.scalars``.
    scalars_start: int
    #: Positions in ``Operands.tensors``: the step counter, the gradient, then the tensors that the variant writes.
    tensors: tuple[int, ...]
    #: The weight of this gradient's squares in the norm, so that a replica on several ranks counts once in all. At 0,
    #: the measure pass does not read the gradient.
    norm_weight: float = 1.0
    #: The index given to the first element. Stochastic rounding draws its noise from each element's index.
    noise_offset: int = 0


@dataclass
class Scalars:
    """The run-time numbers of a step: the guard's ``SETTINGS``, then each group's hyperparameters."""

    values: list[float]
    #: The position and tensor of each scalar that lives on a device. It is copied, never read, so the host need not
    #: wait.
    on_device: list[tuple[int, Tensor]] = field(default_factory=list)

    def write_device_values(self, target: Tensor) -> None:
        """Copy each scalar of ``on_device`` to its position in ``target``."""
        for position, tensor in self.on_device:
            target[position].copy_(tensor.detach().reshape(()))


@dataclass
class Operands:
    """The inputs that may change from step to step. An entry whose gradient is ``None`` is not updated."""

    #: The address of each of ``tensors``, or ``ABSENT`` for ``None``.
    addresses: npt.NDArray[np.int64]
    scalars: Scalars
    list_tensors: Callable[[], list[Tensor | None]]
    #: Whether any address other than a gradient's may differ from the last step's.
    moved: bool = False

    @functools.cached_property
    def tensors(self) -> list[Tensor | None]:
        """The tensors themselves. They are listed on demand, since compiled kernels need only the addresses."""
        return self.list_tensors()


class Traffic(NamedTuple):
    """The memory traffic of one parameter, in bytes for each element, as ``explain`` reports it."""

    entry: TableEntry
    gradient: float
    #: The weight and its state. A step reads them once and writes them once.
    stored: float
    #: Any other bytes that a step moves. ``note`` says why, in a few words.
    extra: float = 0.0
    note: str = ""


class Launcher(ABC):
    """Runs the kernels of a step on one device.

    A step calls ``bind``, then ``measure`` if it takes a norm, then ``apply`` and ``finish``.

    A launcher compiles its kernels in its constructor, so that a step cannot fail half way on a compilation. It keeps
    no reference to the operands, so that state which the user moves or deletes is really freed.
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
        """Return the matrix products that Muon uses on this device. By default they are torch's."""
        return MatrixOps(torch.float16 if device.type == "cuda" else torch.float32)

    def hold(self, buffer: Tensor) -> None:
        """Keep ``buffer`` alive, like the back end's own scratch memory, for as long as queued kernels may use it."""

    def apply(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        self.decide(operands, control, sums)
        self.update(operands, control, range(len(self.entries)))

    @abstractmethod
    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        """Write the norm and the skip flag to ``control``, and compute each entry's new step count and coefficients."""

    @abstractmethod
    def update(self, operands: Operands, control: Tensor, entries: range) -> None:
        """Update the parameters of these entries, unless ``decide`` set the skip flag."""

    def traffic(self) -> Iterator[Traffic]:
        for entry in self.entries:
            gradient, *stored = entry.variant.bytes_per_element
            yield Traffic(entry, gradient, sum(stored))


def float64_device(device: torch.device) -> torch.device:
    """Return the device for the float64 tensors of a step on ``device``. Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device
