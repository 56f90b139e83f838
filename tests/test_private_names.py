"""A release of torch or Triton that lacks a private name loses one feature, with a warning."""

import json
import types

import pytest
import torch
from capturing import compare, train_on
from harness import needs_triton, python

import fusestep
from fusestep._compat import names

#: Deletes names from torch, and then imports fusestep and trains.
WITHOUT = """
import json, pkgutil, sys, warnings, torch, torch._dynamo
for path in sys.argv[1:]:
    owner, _, name = path.rpartition(".")
    delattr(pkgutil.resolve_name(owner), name)
torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: step)  # torch's own uses some of them
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import fusestep
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    opt = fusestep.SGD(model.parameters(), lr=1.0, nonfinite="skip", in_backward=True)

    @fusestep.capture(model, opt)
    def step(x):
        opt.zero_grad()
        model(x).sum().backward()
        opt.step()

    for _ in range(5):
        step(torch.ones(1))
    opt.load_state_dict(opt.state_dict())
print(json.dumps([model.weight.item(), [str(w.message) for w in caught if w.category is fusestep.FusestepWarning]]))
"""


@pytest.mark.parametrize("feature", names.NEEDED)
def test_this_torch_has_every_name(feature):
    assert names.problem_with(feature) is None


def test_without_private_names_the_import_and_the_step_work():
    missing = [
        "torch._C._autograd._profiler_enabled",
        "torch._C._dispatch_keys",
        "torch._C._dynamo.eval_frame.get_eval_frame_callback",
        "torch._C._functorch.is_functorch_wrapped_tensor",
        "torch._compile._disable_dynamo",
        "torch._is_functional_tensor",
        "torch._weights_only_unpickler",
        "torch.autograd.graph._engine_run_backward",
        "torch.optim.optimizer._global_optimizer_post_hooks",
        "torch.optim.optimizer._global_optimizer_pre_hooks",
        "torch.overrides._get_current_function_mode_stack",
    ]
    weight, messages = json.loads(python(WITHOUT, *missing))
    assert weight == -5
    for loss in ("gradients stay in .grad", "microseconds longer", "eagerly"):
        assert any(loss in message for message in messages), messages


def test_without_torchs_unpickler_a_pickle_is_refused_by_name(tmp_path, monkeypatch):
    from typer.testing import CliRunner

    from fusestep.cli.app import app

    torch.save({"weight": torch.ones(1)}, tmp_path / "run.pt")
    monkeypatch.setattr(names, "problem_with", lambda feature: "torch has no unpickler")
    assert "torch has no unpickler" in " ".join(
        CliRunner().invoke(app, ["inspect", str(tmp_path / "run.pt")]).output.split()
    )


@needs_triton
def test_a_triton_with_another_launcher_is_called_in_the_public_way(monkeypatch):
    from fusestep.backends.cuda import runtime

    class Compiled:
        def __getitem__(self, grid):
            return lambda *arguments: launches.append(grid)

    launches, kernel = [], types.SimpleNamespace(warmup=lambda *_, **__: Compiled())
    monkeypatch.setattr(runtime, "_launcher", runtime._launcher)
    monkeypatch.setattr(runtime, "load", lambda source: {"fusestep_trial": kernel})
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    with pytest.warns(fusestep.FusestepWarning, match="launches kernels in another way"):
        assert runtime.triton_problem(torch.device("cpu")) is None
    assert launches == [(1, 1, 1)]


@pytest.mark.gpu
def test_steps_work_through_the_public_launcher(monkeypatch):
    from fusestep.backends.cuda import runtime

    monkeypatch.setattr(runtime, "_launcher", runtime.public_launcher)
    param = torch.zeros(4, device="cuda", requires_grad=True)
    param.grad = torch.ones_like(param)
    fusestep.SGD([param], lr=1.0, max_grad_norm=1.0).step()
    assert param.tolist() == pytest.approx([-0.5] * 4, rel=1e-5)


def test_a_torch_that_cannot_record_compiled_code_runs_it_eagerly(monkeypatch):
    monkeypatch.setattr("fusestep._compat.launches._RECOMPILES_UNDER_A_MODE", True)

    def define(bench):
        model = torch.compile(bench.model, backend="eager")
        return lambda x: train_on(bench.opt, model(x).square().mean())

    assert compare("cpu", define, warns="cannot record; use 2.11").replays == 0
