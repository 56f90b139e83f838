import weakref

import pytest

from fusestep.backends import pinned


@pytest.fixture
def pinning(monkeypatch):
    """Treat a stand-in device as a GPU, for which memory must be pinned. Returns a function for the bytes since."""
    monkeypatch.setattr(pinned, "is_pinned_for", lambda tensor, device: device.type == "cuda" and tensor.is_pinned())
    monkeypatch.setattr(pinned, "_alive", weakref.WeakSet())  # an earlier test's memory may be freed at any time
    return pinned.pinned_bytes
