"""Compare a recording with the real step now and then, for the changes in Python that no cache key can see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch

from fusestep.optim.step.recorded import before_next_step
from fusestep.train.capture import pytree
from fusestep.train.capture.verify import ReplayVerifier

#: A recording's values are checked after this many replays. That takes as long as about three eager steps.
PERIOD = 1000
#: Every so many checks also record the step again. That is exact, and covers all of the step, but is far slower.
FULL_EVERY = 10


def due(replays: int) -> Literal["values", "full"] | None:
    """Return the check to make in place of a recording's next replay, given its replays and checks so far."""
    count, rest = divmod(replays + 1, PERIOD)
    return None if rest else "values" if count % FULL_EVERY else "full"


def check_values(verifier: ReplayVerifier, body: Callable[[], Any]) -> Any:
    """Take the real step, compare it with the trial replay of ``verifier``, and return its result as a replay would."""
    with before_next_step(verifier.check_at_step):
        result = body()
    verifier.check_at_end(result)
    return pytree.replace_leaves(result, lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf)


def lacks_room(device: torch.device | None) -> bool:
    """Return whether a check might not fit beside the graphs. It needs as much memory again, and a set of gradients."""
    return device is not None and torch.cuda.mem_get_info(device)[0] < 2 * torch.cuda.memory_reserved(device)
