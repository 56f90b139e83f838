"""Every error and warning of the package.

Each error also derives from the built-in that torch raises for the same mistake, so existing
``except`` clauses keep working.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self


class FusestepError(Exception):
    """The base class of every error in fusestep.

    Args:
        message: What went wrong, and what to do about it.
        parameters: The names of the parameters at fault, if any. They are kept as the tuple ``error.parameters``.
        **facts: Further details, each of which becomes an attribute of the error.
    """

    def __init__(self, message: str, *, parameters: Iterable[str] = (), **facts: Any) -> None:
        super().__init__(message)
        self.parameters = tuple(parameters)
        for name, fact in facts.items():
            setattr(self, name, fact)

    @classmethod
    def _from_messages(cls, problems: Mapping[str, str], **facts: Any) -> Self:
        """Return one error for several parameters, given each one's name and message."""
        lines = list(problems.values())
        message = lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} parameters:", *lines])
        return cls(message, parameters=problems, **facts)


class InvalidOption(FusestepError, ValueError):
    """An option is missing, unknown or out of range.

    Attributes:
        option: The option's name.
        value: The value that was refused.
    """

    option: str
    value: Any


class InvalidParameter(FusestepError, ValueError, TypeError):
    """The parameters cannot be optimized as given: there are none, or one is not a leaf or is in two groups."""


class InvalidTensor(FusestepError, RuntimeError, ValueError):
    """A step cannot work on a tensor: it is sparse or meta, say, has the wrong dtype, or shares memory with another."""


class ShapeMismatch(FusestepError, RuntimeError, ValueError):
    """A gradient, a state tensor or a saved weight does not have its parameter's shape."""


class ParameterRank(ShapeMismatch):
    """A state tensor or a saved weight does not have its parameter's number of dimensions."""


class DeviceMismatch(FusestepError, RuntimeError, ValueError):
    """Tensors that must share a device, or a device mesh, do not."""


class InvalidState(FusestepError, ValueError):
    """Optimizer state is malformed, or holds values that no run can produce, such as a negative second moment.

    It is also raised for a step or a save while the model has averaged weights in place of its training weights.
    """


class UnknownParameter(FusestepError, ValueError):
    """A tensor, or the owner of some saved state, is not one of the optimizer's parameters."""


class AliasPlacement(FusestepError, ValueError):
    """Parameters are tied on one side of a load, but differ on the other, so they cannot share a value or a state."""


class GroupMismatch(FusestepError, ValueError):
    """A state dict has other parameter groups, or comes from another kind of optimizer."""


class NonFiniteGradient(FusestepError, RuntimeError):
    """A gradient held NaN or infinity under ``nonfinite="raise"``. The step was skipped."""

    @classmethod
    def _from_gradients(cls, grads: Iterable[tuple[str, Any]], among_ranks: bool = False) -> Self:
        """Return the error for the non-finite ones among ``(name, gradient)`` pairs. This waits for the device."""
        names = [name for name, grad in grads if grad is not None and not grad.isfinite().all()]
        if not names:
            elsewhere = ", or another rank has NaN or infinity in one" * among_ranks
            return cls(f"the gradients overflow once unscaled or summed{elsewhere}; the step was skipped")
        return cls(
            f"NaN or infinity in the gradient of {', '.join(map(repr, names))}; the step was skipped, "
            'and no weight or state changed. With nonfinite="skip", training goes on past such a batch',
            parameters=names,
        )


class UnfinishedStep(FusestepError, RuntimeError):
    """Under ``in_backward`` or ``offload="all"``, a backward pass began a step that cannot go on as asked.

    That pass stopped half way, or another came before ``step()``. ``parameters`` names those already updated.
    """


class OutOfHostMemory(FusestepError, MemoryError):
    """The pinned host memory that ``offload`` needs could not be had.

    Attributes:
        needed: The number of bytes that were asked for.
    """

    needed: int


class StepOverflow(FusestepError, OverflowError, ValueError):
    """A step count would pass ``2**63 - 1``."""


class InvalidRule(FusestepError, ValueError):
    """An update rule is badly declared, or cannot be compiled into a kernel.

    Attributes:
        location: The place in the rule's source, as ``file:line``.
    """

    location: str


class GraphMismatch(FusestepError, ValueError):
    """A sequence of operations does not match a recorded graph.

    Attributes:
        index: The position of the first operation that differs.
    """

    index: int


class InvalidGraph(FusestepError, ValueError):
    """A graph, or the JSON of a graph or of bindings, is malformed or names an operator that is not allowed."""


class InvalidBindings(FusestepError, ValueError):
    """A graph's bindings are incomplete, or do not fit the graph or the runner's tensors."""


class UnknownGraph(FusestepError, LookupError, ValueError):
    """A graph runner has no graph with the id that it was given."""


class RecordingError(FusestepError, RuntimeError):
    """Code that a graph cannot hold ran under ``graph.record``, or while a CUDA graph was being captured."""


class CheckpointError(FusestepError, RuntimeError):
    """The base class of the errors about a checkpoint.

    Attributes:
        path: The checkpoint's file or folder.
    """

    path: Path


class DamagedCheckpoint(CheckpointError, ValueError):
    """A file is cut short, fails a checksum, or breaks the rules of its format."""


class UnsupportedFormat(CheckpointError, ValueError):
    """A file is not in a format that fusestep reads, or is in a newer version of one."""


class UnsupportedContent(CheckpointError, ValueError, TypeError):
    """The file format cannot hold something that was to be saved."""


class CheckpointMismatch(CheckpointError, ValueError):
    """A checkpoint is intact, but lacks a part that was asked for, or has one that does not fit the live objects."""


class CheckpointIOError(CheckpointError, OSError):
    """The operating system could not read or write a file. ``errno`` holds its error code."""


class CheckpointNotFound(CheckpointIOError, FileNotFoundError):
    """The file to load does not exist, or the folder to save in does not."""


class FusestepWarning(UserWarning):
    """The category of every warning in fusestep. Most say that work was done more slowly or less exactly than usual."""
