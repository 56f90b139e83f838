"""Read and check the options of ``orthogonalize``: its polynomials, its scaling, and what counts as a matrix.

The matrix products themselves are in ``backends/matrix/``.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.validation import invalid, plain_sequence, real_number, spelled_dtype

#: The coefficients ``(a, b, c)`` of the polynomial ``a*x + b*x**3 + c*x**5``.
Quintic = tuple[float, float, float]
#: No step may take a singular value beyond this, so that the Gram matrix and its polynomial fit well in float16.
LARGEST_SINGULAR_VALUE = 8.0

#: The default, from Jordan and others (2024).
JORDAN: Quintic = (3.4445, -4.775, 2.0315)
#: Amsel, Persson, Musco and Gower, "The Polar Express" (2025). All but the last have the paper's margin of 1.01.
POLAR_EXPRESS: tuple[Quintic, ...] = (
    *(
        (a / 1.01, b / 1.01**3, c / 1.01**5)
        for a, b, c in (
            (8.28721201814563, -23.595886519098837, 17.300387312530933),
            (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
            (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
            (3.3184196573706015, -2.488488024314874, 0.51004894012372),
            (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
            (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
            (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
        )
    ),
    (1.875, -1.25, 0.375),
)

#: For each ``adjust_lr_fn``, the factor on the learning rate as a function of the matrix's rows and columns.
_GAINS: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys((None, "original"), lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "none": lambda rows, columns: 1.0,
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "adjust_lr_fn": tuple(_GAINS),
    "ns_dtype": (None, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    "eps_mode": ("clamp", "root"),
    "other_ranks": (None, "flatten", "batch", "momentum"),
}


@dataclass(frozen=True)
class Iteration:
    """A Newton-Schulz iteration: normalise a matrix, then apply a polynomial to its singular values at each step.

    The matrix is first divided by ``max(hypot(norm, softening), floor)``, which covers both values of ``eps_mode``.
    """

    steps: tuple[Quintic, ...]
    #: How many steps in a row may be taken on the Gram matrix alone before its rounding errors show.
    max_gram_steps: int
    floor: float
    softening: float


@dataclass(frozen=True)
class Orthogonalization:
    """The checked options of one group for orthogonalising. ``Muon`` explains them; ``dtype`` is its ``ns_dtype``."""

    iteration: Iteration
    adjust_lr_fn: str | None
    dtype: torch.dtype | None
    other_ranks: str | None

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Orthogonalization:
        """Check the keywords of ``orthogonalize``."""
        options = {**options, "ns_dtype": spelled_dtype(options["ns_dtype"])}
        for option, choices in _CHOICES.items():
            if not isinstance(options[option], str | torch.dtype | None) or options[option] not in choices:
                raise invalid(option, options[option], f"use one of {', '.join(map(repr, choices))}")
        eps, count = real_number(options["eps"]), options["ns_steps"]
        if eps is None or not 0 <= eps < 1e19:
            raise invalid("eps", options["eps"], "use a number, at least 0 and below 1e19")
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or not 0 <= int(count) < 100:
            raise invalid("ns_steps", count, "use a whole number from 0 to 99")
        polynomials = _read_polynomials(options["ns_coefficients"])
        steps = (polynomials + polynomials[-1:] * int(count))[: int(count)]
        rounding_error = 1e-7 if options["ns_dtype"] in (torch.float32, torch.float64) else 0.009
        if not _is_stable(steps, rounding_error):
            growth = f"in {count} steps, they or rounding can take a singular value beyond {LARGEST_SINGULAR_VALUE:g}"
            remedy = 'use ones that converge from 0 to 1.01, such as "polar_express"'
            raise invalid("ns_coefficients", options["ns_coefficients"], f"{growth}; {remedy}")
        # Only Jordan's coefficients are known to bear runs of three. In float16, Polar Express then overshoots by 10%.
        run = 3 if polynomials == (JORDAN,) else 2
        iteration = Iteration(steps, run, *((eps, 0.0) if options["eps_mode"] == "clamp" else (0.0, math.sqrt(eps))))
        return cls(iteration, options["adjust_lr_fn"], options["ns_dtype"], options["other_ranks"])

    def problem(self, param: Tensor) -> str | None:
        """Return why Muon cannot update the parameter under these options, or ``None`` if it can."""
        if param.is_complex():
            return "is complex, and Muon is defined for real matrices; give it to AdamW"
        if param.ndim == 2 or self.other_ranks == "momentum" or (param.ndim > 2 and self.other_ranks):
            return None
        remedy = 'set other_ranks to "flatten" or "batch"' if param.ndim > 2 else "give it to AdamW"
        return f"has shape {tuple(param.shape)}, but Muon takes 2D matrices; use Muon.for_model, or {remedy}"

    def stacked_axes(self, shape: Sequence[int]) -> int | None:
        """Return how many leading axes index a stack of matrices: 0 for one matrix, and ``None`` if there is none."""
        if 0 in shape or (len(shape) != 2 and self.other_ranks == "momentum"):
            return None
        return len(shape) - 2 if self.other_ranks == "batch" else 0

    def gain(self, rows: int, columns: int) -> float:
        """Return the factor by which ``adjust_lr_fn`` multiplies the learning rate of such a matrix."""
        return _GAINS[self.adjust_lr_fn](rows, columns)


def _read_polynomials(value: Any) -> tuple[Quintic, ...]:
    """Return ``ns_coefficients``, in any form that it may be given, as a tuple of triples."""
    if isinstance(value, str) and value == "polar_express":
        return POLAR_EXPRESS
    value = plain_sequence(value)
    rows = value.tolist() if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.is_cpu) else value
    rows = rows if isinstance(rows, tuple | list) and rows and isinstance(rows[0], tuple | list) else [rows]
    polynomials = []
    for row in rows:
        a, b, c = map(real_number, row) if isinstance(row, tuple | list) and len(row) == 3 else (None,) * 3
        if a is None or b is None or c is None or not math.isfinite(a + b + c):
            wanted = 'use three finite numbers, a list with three for each step, or "polar_express"'
            raise invalid("ns_coefficients", value, wanted)
        polynomials.append((a, b, c))
    return tuple(polynomials)


@functools.lru_cache(maxsize=64)
def _is_stable(steps: tuple[Quintic, ...], rounding_error: float) -> bool:
    """Return whether singular values up to 1 stay within ``LARGEST_SINGULAR_VALUE`` through all the steps.

    Before each step, rounding is assumed to enlarge them by the fraction ``rounding_error``.
    """
    largest = 1.0
    for a, b, c in steps:
        values = np.linspace(0, largest * (1 + rounding_error), 4001)
        largest = float(np.abs(a * values + b * values**3 + c * values**5).max())
        if not largest <= LARGEST_SINGULAR_VALUE:
            return False
    return True
