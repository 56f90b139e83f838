import gc
import importlib.util
import os
import signal
import sys
import tempfile
import types

# Workers share the cores, and OpenMP threads that spin while they wait would take them from one another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# TRL would report each trainer that a test builds to its makers.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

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

collect_ignore = ["backends/compile_for.py"]  # a script


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or each collection would go through the millions of objects of the libraries that tests import


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Run a test on each back end, and give it the device to put tensors on."""
    return use_backend(request.param, monkeypatch)


@pytest.fixture
def uncontracted(monkeypatch):
    """Keep the portable back end from using ``addcmul`` and its kin on a GPU, so that it rounds as the others do."""
    monkeypatch.setattr("fusestep.backends.portable.batches.contracts", lambda device: False)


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


@pytest.fixture(autouse=True)
def forget_compiled_code():
    """Before torch 2.11, a process that has compiled anything is never captured."""
    if torch.__version__ < "2.11" and (utils := sys.modules.get("torch._dynamo.utils")):
        utils.counters.clear()


@pytest.fixture
def timm_optim(monkeypatch):
    """Make ``timm.optim`` importable without torchvision, and put its registry back afterwards."""
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("needs timm")
    stand_ins = importlib.util.find_spec("torchvision") is None
    if stand_ins:
        sys.modules["timm"] = importlib.util.module_from_spec(spec)
        sys.modules["timm.models"] = types.SimpleNamespace(group_parameters=None)
    registry = importlib.import_module("timm.optim._optim_factory").default_registry
    monkeypatch.setattr(registry, "_optimizers", dict(registry._optimizers))
    yield sys.modules["timm.optim"]
    for name in [name for name in sys.modules if stand_ins and name.partition(".")[0] == "timm"]:
        del sys.modules[name]


@pytest.fixture
def small_rounds(monkeypatch):
    """Cut a test's model into many rounds and buckets, and let CPU parameters be offloaded as if they were on a GPU."""
    use_small_rounds(monkeypatch.setattr)


@pytest.fixture
def interpreted(request):
    """Whether ``device`` is Triton's interpreter, which is so slow that a long test should do less there."""
    return request.node.callspec.params["device"] == "triton-interpreter"
