import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its precision and device in process-wide state."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()
