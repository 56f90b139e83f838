"""The interface between a step and a back end, which updates all the parameters of one device together.

A step measures the gradients, decides, and then runs the passes of its rules as jobs (see ``sweeps.py``). The first two
share ``control``, a float64 tensor with the fields ``CONTROL``, which holds the norm, the skip flag and the loss scale.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fusestep.backends.matrix_ops import MatrixOps
from fusestep.backends.memory_shape import MemoryShape
from fusestep.backends.scratch import Buffer
from fusestep.backends.sweeps import Blocking, Job, Sweep
from fusestep.compiler.passes import Variant
from fusestep.compiler.program import Program

#: A compiled program over dense tensors of one size. It takes the tensors to read, the scalars, and the tensors to
#: write.
Elementwise = Callable[[Sequence[Tensor], Sequence[float], Sequence[Tensor]], None]


class EntryLinks(NamedTuple):
    """The memory through which a parameter's passes reach those of other parameters and ranks, by operand index."""

    shared: Sequence[Buffer] = ()
    #: Each sum over the whole optimizer, and this parameter's term of it.
    global_sums: Sequence[Buffer] = ()
    terms: Sequence[Buffer] = ()
    #: The place in an all-reduce's message of each reduction that crosses ranks.
    messages: Mapping[int, Buffer] = {}


@dataclass(frozen=True)
class TableEntry:
    """The description of one parameter from which a back end updates it.

    The parameter's tensors are dense, and their axes lie in memory in the same order. A complex element counts as two.
    """

    #: The programs to run on this parameter.
    variant: Variant
    #: If the rule does not tell rows from columns, all elements are in one row.
    shape: MemoryShape
    #: Where the scalars of the parameter's group start in ``Operands.scalars``.
    scalars_start: int
    #: Positions in ``Operands.tensors``: the step counter, then the variant's ``stored``.
    tensors: tuple[int, ...]
    #: The weight of this gradient's squares in the norm, so that a replica on several ranks counts once in all. At 0,
    #: the measure pass does not read the gradient.
    norm_weight: float = 1.0
    #: The index given to the first element. Stochastic rounding draws its noise from each element's index.
    noise_offset: int = 0
    #: The ``size_count`` sizes that the variant's coefficients need. They are those of the whole tensor, not a shard's.
    sizes: tuple[float, ...] = ()
    links: EntryLinks = field(default_factory=EntryLinks)
    #: The index of the parameter in the plan, or ``None`` for an entry that writes the state of the whole optimizer.
    param: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape[:5])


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


#: Runs some jobs: those of them that belong to a range of the entries.
JobLaunch = Callable[[Operands, range], None]


class RowMover(ABC):
    """Moves the rows that a sparse gradient has between a table's tensors and dense buffers with fewer rows."""

    @abstractmethod
    def gather(self, grad: Tensor, tables: Sequence[Tensor]) -> None:
        """Fill one place in the buffers for each distinct index. Mark the gradient's other places as absent."""

    @abstractmethod
    def scatter(self) -> None:
        """Write back the rows of the last ``gather``."""


class Backend(ABC):
    """Runs the compiler's programs on one kind of device. An instance serves the parameters of one device.

    ``launcher.py`` calls its methods in order. To add a back end, subclass this and return the class from
    ``selection.backend_for``.
    """

    #: How ``explain`` names the back end.
    description: str
    #: Whether a step only launches kernels, with the same arguments every time. A CUDA graph can then hold them.
    launches_repeat = False
    #: The measure pass's float64 partial sums, and where those of each entry start. The last start is their number.
    sums: Tensor
    sum_starts: Sequence[int]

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
        """Return the matrix products for ``orthogonalize`` on this device. By default they are torch's."""
        return MatrixOps(torch.float16 if device.type == "cuda" else torch.float32)

    @classmethod
    def row_mover(cls, row_count: int, gradient: Tensor, buffers: Sequence[Tensor]) -> RowMover | None:
        """Return any kernels for contiguous real tables. They take no more indices than the buffers have rows."""
        return None

    @abstractmethod
    def blocking(self, sweep: Sweep, shape: MemoryShape) -> Blocking:
        """Return the size of the blocks in which to run a flat or a tiled sweep."""

    @abstractmethod
    def compile(self, jobs: Sequence[Job]) -> list[JobLaunch]:
        """Compile jobs that do not depend on one another. The number of launches must not grow with theirs.

        A launch leaves a parameter alone if it has no gradient, or if ``decide`` set the skip flag.
        """

    def hold(self, buffer: Tensor) -> None:  # noqa: B027
        """Keep ``buffer`` alive, like the back end's own scratch memory, for as long as queued kernels may use it."""

    def avoid_copy_engines(self) -> None:  # noqa: B027
        """Make ``bind`` send its values another way than large copies go, where it would have to wait behind those."""

    @abstractmethod
    def bind(self, operands: Operands) -> None:
        """Send this step's addresses and scalars to where the kernels read them."""

    @abstractmethod
    def measure(self, operands: Operands, control: Tensor, entries: range) -> None:
        """Write the squares of these entries' unscaled gradients, in partial sums, to their places in ``sums``."""

    @abstractmethod
    def keep_only(self, flags: Tensor) -> None:
        """Until the next ``bind``, treat each entry whose flag is false as if it had no gradient, without waiting."""

    def total(self, sums: Tensor, message: Tensor) -> None:
        """Write this rank's sum of squares and a count of 1 to ``message``, ready for the all-reduce."""
        torch.sum(sums, 0, keepdim=True, out=message.fill_(1)[:1])

    @abstractmethod
    def decide(self, operands: Operands, control: Tensor, sums: Tensor | None) -> None:
        """Write the norm and the skip flag to ``control``, and compute each entry's new step count and coefficients.

        ``sums`` is ``None`` if the step takes no norm.
        """

    def finish(self) -> None:  # noqa: B027
        """Do the host's work that can wait until all kernels are launched."""
