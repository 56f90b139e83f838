"""AdamW as a pure function, for code that keeps its own state."""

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
