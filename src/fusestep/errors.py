"""Every error and warning of the package.

Each error also derives from the built-in that torch raises for the same mistake, so existing
``except`` clauses keep working.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self


class FusestepError(Exception):
    """The base of all errors. ``parameters`` names those at fault; other facts are attributes too."""

    def __init__(self, message: str, *, parameters: Iterable[str] = (), **facts: Any) -> None:
        super().__init__(message)
        self.parameters = tuple(parameters)
        for name, fact in facts.items():
            setattr(self, name, fact)

    @classmethod
    def _from_messages(cls, problems: Mapping[str, str], **facts: Any) -> Self:
        """One error for several parameters, from a sentence about each."""
        lines = list(problems.values())
        message = lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} parameters:", *lines])
        return cls(message, parameters=problems, **facts)


class InvalidOption(FusestepError, ValueError):
    """An option is missing, unknown or out of range."""

    option: str
    value: Any


class InvalidParameter(FusestepError, ValueError, TypeError):
    """The parameters cannot be optimized as they were given."""


class InvalidTensor(FusestepError, RuntimeError, ValueError):
    """A tensor's dtype, layout or storage is one that a step cannot work on."""


class ShapeMismatch(FusestepError, RuntimeError, ValueError):
    """A gradient or a state does not have its parameter's shape."""


class ParameterRank(ShapeMismatch):
    """A state does not have its parameter's number of dimensions."""


class DeviceMismatch(FusestepError, RuntimeError, ValueError):
    """Tensors that must share a device do not."""


class InvalidState(FusestepError, ValueError):
    """A state has the wrong parts, or values that no run can produce."""


class UnknownParameter(FusestepError, ValueError):
    """A saved state belongs to no live parameter."""


class AliasPlacement(FusestepError, ValueError):
    """Names that are tied on one side of a load cannot share one state on the other."""


class GroupMismatch(FusestepError, ValueError):
    """A state dict comes from another grouping or another kind of optimizer."""


class NonFiniteGradient(FusestepError, RuntimeError):
    """A gradient held NaN or infinity under ``nonfinite="raise"``. The step was skipped."""

    @classmethod
    def _among(cls, grads: Iterable[tuple[str, Any]], among_ranks: bool = False) -> Self:
        """Finds the gradients at fault, by name. Waits for their devices."""
        names = [name for name, grad in grads if grad is not None and not grad.isfinite().all()]
        if not names:
            elsewhere = ", or another rank has NaN or infinity in one" * among_ranks
            return cls(f"the gradients overflow once unscaled or summed{elsewhere}; the step was skipped")
        return cls(
            f"NaN or infinity in the gradient of {', '.join(map(repr, names))}; the step was skipped, "
            'and no weight or state changed. With nonfinite="skip", training goes on past such a batch',
            parameters=names,
        )


class StepOverflow(FusestepError, OverflowError, ValueError):
    """A count of steps would pass 2**63 - 1."""


class InvalidRule(FusestepError, ValueError):
    """An update rule cannot become a kernel. ``location`` is ``file:line``."""

    location: str


class GraphMismatch(FusestepError, ValueError):
    """Operations do not fit a graph. ``index`` is the position of the first that differs."""

    index: int


class InvalidGraph(FusestepError, ValueError):
    """A graph, or the JSON of a graph or of bindings, is malformed or names an operator that is not allowed."""


class InvalidBindings(FusestepError, ValueError):
    """Bindings are incomplete, or do not fit their graph or the runner's tensors."""


class UnknownGraph(FusestepError, LookupError, ValueError):
    """A runner has no graph with this id."""


class RecordingError(FusestepError, RuntimeError):
    """Something ran during ``record``, or the capture of a CUDA graph, that a graph cannot hold."""


class CheckpointError(FusestepError, RuntimeError):
    """The base of the errors about a checkpoint file. ``path`` is that file."""

    path: Path


class DamagedCheckpoint(CheckpointError, ValueError):
    """A file is cut short, fails a checksum, or breaks the rules of its format."""


class UnsupportedFormat(CheckpointError, ValueError):
    """A file is of another kind, or of a newer version of the format."""


class UnsupportedContent(CheckpointError, ValueError, TypeError):
    """The format has no place for something that was to be saved."""


class CheckpointMismatch(CheckpointError, ValueError):
    """A whole file lacks a part that was asked for, or has one that does not fit."""


class CheckpointIOError(CheckpointError, OSError):
    """The system could not read or write a file. ``errno`` is its code."""


class CheckpointNotFound(CheckpointIOError, FileNotFoundError):
    """There is no such file, or no such folder to write it in."""


class FusestepWarning(UserWarning):
    """The work was done, but more slowly or less exactly than usual."""
