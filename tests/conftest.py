import os
import signal
import sys
import tempfile

# Workers share the cores, and OpenMP threads that spin while they wait would take them from one another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

# Triton reads this when it is imported. With a GPU present, the kernels run there instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="fusestep-tests-")
os.environ["FUSESTEP_CACHE_DIR"] = _cache.name
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

from harness import BACKENDS, use_backend, use_small_rounds  # noqa: E402


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Run a test on each back end, and give it the device to put tensors on."""
    return use_backend(request.param, monkeypatch)


@pytest.fixture
def narrow_small_tensors(monkeypatch):
    """Let ``state_dtype`` apply to tensors as small as those of the tests."""
    monkeypatch.setattr("fusestep.optim.state.storage.FEWEST_NARROW", 8)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Reset the precision and device that accelerate keeps in process-wide state, after each test."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()


@pytest.fixture
def small_rounds(monkeypatch):
    """Cut a test's model into many rounds and buckets, and let CPU parameters be offloaded as if they were on a GPU."""
    use_small_rounds(monkeypatch.setattr)


@pytest.fixture
def interpreted(request):
    """Whether ``device`` is Triton's interpreter, which is so slow that a long test should do less there."""
    return request.node.callspec.params["device"] == "triton-interpreter"
