"""AdamW as a pure function, for code that keeps its own state.

``adamw_step`` updates one parameter out of place, and ``guarded_adamw_step`` updates several with clipping and a check
for NaN. They run outside autograd on the current stream, and their results equal those of ``fusestep.AdamW`` exactly.
"""

from fusestep.optim.functional import (
    AdamWOptions,
    AdamWState,
    AdamWUpdate,
    GradientStats,
    GuardedUpdate,
    StepControl,
    adamw_step,
    gradient_stats,
    guarded_adamw_step,
)

__all__ = [
    "AdamWOptions",
    "AdamWState",
    "AdamWUpdate",
    "GradientStats",
    "GuardedUpdate",
    "StepControl",
    "adamw_step",
    "gradient_stats",
    "guarded_adamw_step",
]
