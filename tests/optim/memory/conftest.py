import gc

import pytest

from fusestep.backends import pinned


@pytest.fixture
def pinning(monkeypatch):
    """Treat a stand-in device as a GPU, for which memory must be pinned. Returns a function for the bytes since."""
    monkeypatch.setattr(pinned, "is_pinned_for", lambda tensor, device: device.type == "cuda" and tensor.is_pinned())
    gc.collect()
    before = pinned.pinned_bytes()
    return lambda: pinned.pinned_bytes() - before
