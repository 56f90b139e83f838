"""An optimizer inside other libraries' wrappers resumes bit for bit, by every route."""

import inspect
import itertools
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from cluster import local_shard, on_ranks
from harness import on_real_devices
from torch import nn
from training import frozen
from wrappers import SAM, FastAndSlow, Forwarding, Noisy, SharingSAM, lookahead

import fusestep
from fusestep.checkpoint import formats
from fusestep.checkpoint.contents import added_state
from fusestep.checkpoint.conversion import convert
from fusestep.errors import CheckpointMismatch, FusestepWarning, UnsupportedContent
from fusestep.optim.wrappers import layers_of

pytestmark = pytest.mark.filterwarnings("error::fusestep.errors.FusestepWarning")
FIXTURES = Path(__file__).parent / "fixtures"


def _accelerated(optimizer):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    return accelerate.optimizer.AcceleratedOptimizer(optimizer, device_placement=False)


def _lightning(optimizer):
    wrapper = pytest.importorskip("lightning.pytorch.core.optimizer").LightningOptimizer(optimizer)
    wrapper.step = optimizer.step  # its own needs a Trainer
    return wrapper


def _fabric(optimizer):
    return pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu").setup_optimizers(optimizer)


WRAPPERS = {
    "timm": lambda params, build: lookahead(build(params), k=2),
    "SAM": SAM,
    "sharing SAM": SharingSAM,
    "fast and slow": lambda params, build: FastAndSlow(build(params)),
    "forwarding": lambda params, build: Forwarding(build(params)),
    "extra key": lambda params, build: Noisy(build(params)),
    "nested": lambda params, build: Noisy(build(params), nested=True),
    "accelerate": lambda params, build: _accelerated(build(params)),
    "Lightning": lambda params, build: _lightning(build(params)),
    "Fabric": lambda params, build: _fabric(build(params)),
    "many": lambda params, build: _accelerated(Noisy(FastAndSlow(SAM(params, lambda g: lookahead(build(g), k=2))))),
}
CORES = {
    "ours": (fusestep.AdamW, torch.float32),
    "ours in 8 bits": (lambda params: fusestep.AdamW(params, state_dtype=torch.int8), torch.bfloat16),
    "torch": (torch.optim.NAdam, torch.bfloat16),
}


class Run:
    def __init__(self, wrapper, core="ours", seed=0, device="cpu", width=64, shard=lambda model: model):
        torch.manual_seed(seed)
        build, dtype = CORES[core]
        self.like = {"dtype": dtype, "device": device}
        self.model = shard(nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)).to(**self.like))
        groups = [{"params": list(self.model[i].parameters())} for i in (0, 2)]
        self.optimizer = WRAPPERS.get(wrapper, wrapper)(groups, build)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.as_objects = {"model": self.model, "objects": {"opt": self.optimizer, "scheduler": self.scheduler}}
        self.x = torch.randn(4, width, generator=torch.Generator().manual_seed(0)).to(**self.like)

    def backward(self):
        self.model(self.x).float().square().mean().backward()

    def run(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step(self.backward)
            self.model.zero_grad()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of the order of the calls, which some wrappers hide
                self.scheduler.step()
        return self

    def state(self):
        """Return the weights and each layer's state, read without any ``state_dict`` of an optimizer."""
        params, layers = list(self.model.parameters()), layers_of(self.optimizer)
        states = [[dict(layer.state.get(param, {})) for param in params] for layer in layers]
        for entry in itertools.chain(*states):
            entry.update({key: local_shard(value) for key, value in entry.items() if isinstance(value, torch.Tensor)})
        rates = [[group["lr"] for group in layer.param_groups] for layer in layers]
        return frozen([list(map(local_shard, params)), states, rates, getattr(layers[-1], "step_count", None)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize(
    ("wrapper", "core"), [*itertools.product(WRAPPERS, ["ours in 8 bits", "torch"]), ("many", "ours")]
)
def test_wrappers_resume_by_every_route(wrapper, core, path):
    first = Run(wrapper, core).run(3)
    fusestep.save(path, **first.parts)
    fusestep.save(path.with_stem("objects"), **first.as_objects)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "its 8-bit moments stay packed")
        convert(path, path.with_suffix(".pt"), False, False)
    convert(path.with_suffix(".pt"), path.with_stem("converted"), False, False)
    fusestep.CheckpointManager(path.parent / "managed", **first.parts).save(3)
    at_the_save, expected = first.state(), first.run(1).state()
    routes = [
        lambda run: fusestep.load(path, **run.parts),
        lambda run: fusestep.load(path.with_stem("objects"), **run.as_objects),
        lambda run: fusestep.load(path.with_stem("converted"), **run.parts),
        lambda run: fusestep.CheckpointManager(path.parent / "managed", **run.parts).resume(),
    ]
    for load, run in [*((load, Run(wrapper, core, seed=1)) for load in routes), (routes[0], first)]:
        load(run)
        assert run.state() == at_the_save
        assert run.run(1).state() == expected


@on_real_devices
@pytest.mark.parametrize("core", ["ours in 8 bits", "torch"])
def test_a_wrappers_state_goes_to_its_parameters_in_any_order(core, place, path):
    def reversed_order(groups, build):
        return FastAndSlow(lookahead(build([{"params": group["params"][::-1]} for group in groups]), k=2))

    first = Run(lambda groups, build: FastAndSlow(lookahead(build(groups), k=2)), core, device=place).run(3)
    fusestep.save(path, **first.parts)
    second = Run(reversed_order, core, seed=1, device=place)
    fusestep.load(path, **second.parts)
    assert second.run(2).state() == first.run(2).state()


@on_ranks(2)
def test_wrappers_resume_from_a_sharded_folder(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    mesh = init_device_mesh("cpu", (2,))
    options = {"shard": lambda model: fully_shard(model, mesh=mesh)}
    cases = [("timm", "ours", "parts"), ("SAM", "ours", "as_objects"), ("fast and slow", "torch", "parts")]
    for wrapper, core, route in cases:
        first, second = Run(wrapper, core, **options).run(3), Run(wrapper, core, seed=1, **options)
        fusestep.save(tmp_path / route, **getattr(first, route))
        fusestep.load(tmp_path / route, **getattr(second, route))
        assert second.run(1).state() == first.run(1).state(), (wrapper, core, route)

    alone = Run("fast and slow", "torch", seed=1)
    fusestep.load(tmp_path / "parts", **alone.parts)
    assert alone.optimizer.state[alone.model[0].weight]["slow"].shape == (64, 64)

    def around_zero(groups, build):
        return FastAndSlow(ZeroRedundancyOptimizer(groups, torch.optim.AdamW))

    with pytest.warns(FusestepWarning, match="around ZeroRedundancyOptimizer is not saved"):
        fusestep.save(tmp_path / "zero", **Run(around_zero).run(2).parts)


@pytest.mark.parametrize("core", ["ours", "torch"])
def test_a_run_may_gain_or_lose_a_wrapper(core, path):
    def bare(groups, build):
        return build(groups)

    for before, after in [(bare, "SAM"), ("accelerate", bare), (bare, "timm"), (bare, "Lightning")]:
        first, second = Run(before, core).run(2), Run(after, core, seed=1)
        fusestep.save(path, **first.parts)
        fusestep.load(path, **second.parts)
        assert second.state()[1][-1] == first.state()[1][-1]
    fusestep.save(path, **Run("fast and slow", core).run(2).parts)
    with pytest.warns(FusestepWarning, match="the state of the wrapper FastAndSlow is left out"):
        fusestep.load(path, **Run(bare, core).parts)


@pytest.mark.parametrize("core", ["ours", "torch"])
@pytest.mark.parametrize("route", ["parts", "as_objects"])
def test_a_wrapper_that_refuses_changes_nothing(core, route, path):
    class Refusing(Forwarding):
        def load_state_dict(self, state_dict):
            if state_dict["mood"] != self.mood:
                raise ValueError("not today")

        def state_dict(self):
            return {**self.inner.state_dict(), "mood": self.mood}

    def build(mood, steps):
        run = Run(lambda groups, build: Refusing(Noisy(FastAndSlow(SAM(groups, build)))), core, seed=steps).run(steps)
        run.optimizer.mood = mood
        return run

    fusestep.save(path, **getattr(build("good", 2), route))
    run = build("bad", 3)
    with pytest.raises(CheckpointMismatch, match="not today"):
        fusestep.load(path, **getattr(run, route))
    assert run.run(2).state() == build("bad", 3).run(2).state()


def test_what_cannot_be_saved_is_reported_at_the_save(path):
    run = Run("fast and slow").run(2)
    fusestep.save(path, **run.parts)
    assert added_state(formats.read(path).optimizer) == ["the state of FastAndSlow"]
    run.optimizer.backup = [param.detach().clone() for param in run.model.parameters()]
    with pytest.warns(FusestepWarning, match="keeps tensors in `backup` that are not saved"):
        fusestep.save(path, **run.parts)
    del run.optimizer.backup
    run.optimizer.state["clock"] = object()
    with pytest.raises(UnsupportedContent, match="clock"):
        fusestep.save(path, **run.parts)

    class Both(torch.optim.Optimizer):
        def __init__(self, groups, build):
            super().__init__(groups, {"lr": 0.1})
            self.parts = [build([group]) for group in self.param_groups]

        def step(self, closure):
            for part in self.parts:
                part.step()

    with pytest.warns(FusestepWarning, match="leaves out state of the optimizers inside it"):
        fusestep.save(path, **Run(Both, "torch").run(1).parts)


@pytest.mark.parametrize("core", ["ours", "torch"])
@pytest.mark.parametrize("route", ["parts", "as_objects"])
def test_what_others_keep_in_the_state_survives(core, route, path):
    first, second = (Run(lambda groups, build: build(groups), core, seed) for seed in (0, 1))
    first.model[2].bias.requires_grad_(False)
    added = {"wide": torch.rand(3, 5), "whole": torch.arange(2), "label": "text", "count": torch.tensor(0.1)}
    for param in first.run(1).model[2].parameters():
        first.optimizer.state[param].update(added)
    others = {"calls": 7, "average": torch.rand(3), "table": {"a": 1}}
    first.optimizer.state.update(others)
    fusestep.save(path, **getattr(first, route))
    convert(path, path.with_suffix(".pt"), False, False)
    convert(path.with_suffix(".pt"), path, False, False)
    fusestep.load(path, **getattr(second, route))
    for param in second.model[2].parameters():
        assert frozen({key: second.optimizer.state[param][key] for key in added}) == frozen(added)
    assert frozen({key: second.optimizer.state[key] for key in others}) == frozen(others)
    if route == "parts":
        assert torch.load(path.with_suffix(".pt"))["optimizer"]["state"]["calls"] == 7


@pytest.mark.parametrize("wrapper", ["timm", "SAM", "extra key"])
def test_what_the_first_release_saved_still_loads(wrapper):
    run, expected = Run(wrapper, "torch", seed=1, width=2), Run(wrapper, "torch", width=2).run(3)
    file = FIXTURES / f"version-1-wrapper-{wrapper.replace(' ', '-')}.safetensors"
    if wrapper == "SAM":
        with pytest.warns(FusestepWarning, match="only the state of the wrapper SAM"):
            fusestep.load(file, **run.parts)
    else:
        fusestep.load(file, **run.parts)
    _assert_close(run, expected, layers=1 if wrapper == "SAM" else 2)


def test_a_file_with_wrapper_records_still_loads():
    run = Run("many", seed=1, width=2)
    fusestep.load(FIXTURES / "wrapper-records.safetensors", **run.parts)
    _assert_close(run.run(1), Run("many", width=2).run(4), layers=6)


def _assert_close(run, expected, layers):
    """Compare the weights and the outer layers' state. Another machine wrote the file, so the last bits may differ."""

    def values(run):
        params = list(run.model.parameters())
        return params, [[layer.state.get(p, {}) for p in params] for layer in layers_of(run.optimizer)[:layers]]

    torch.testing.assert_close(values(run), values(expected), rtol=0.05, atol=1e-4, check_dtype=False)
    assert all(layer.param_groups[0] is run.optimizer.param_groups[0] for layer in layers_of(run.optimizer))


@pytest.mark.parametrize("core", ["ours", "torch"])
@pytest.mark.parametrize(("saved_with", "loaded_with"), list(itertools.product([True, False], repeat=2)))
def test_named_and_unnamed_groups_resume_together(core, saved_with, loaded_with, path):
    def mixed(groups, build):
        optimizer = build(groups)
        optimizer.param_groups[0]["param_names"] = ["weight", "bias"]  # the layer's own names, not the model's
        return FastAndSlow(optimizer)

    first, second = Run(mixed, core).run(3), Run(mixed, core, seed=1)
    fusestep.save(path, **first.parts | ({} if saved_with else {"model": None}))
    second.model.load_state_dict(first.model.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fusestep.load(path, **second.parts | ({} if loaded_with else {"model": None}), strict=False)
    messages = [str(warning.message) for warning in caught if warning.category is FusestepWarning]
    assert ["by position" in message for message in messages] == [True] * (saved_with and not loaded_with)
    assert second.run(2).state() == first.run(2).state()
    assert [group.get("param_names") for group in second.optimizer.param_groups] == [["weight", "bias"], None]


def test_moments_that_underflowed_warn_in_torchs_optimizers_too(path):
    param = nn.Parameter(torch.ones(3))
    optimizer, param.grad = torch.optim.Adam([param]), torch.full((3,), 1e-3)
    optimizer.step()
    optimizer.state[param].update({key: optimizer.state[param][key].half() for key in ("exp_avg", "exp_avg_sq")})
    fusestep.save(path, optimizer=optimizer)
    with pytest.warns(FusestepWarning, match="second moments of 1 parameters"):
        fusestep.load(path, optimizer=torch.optim.Adam([param]))


@pytest.mark.parametrize("core", ["ours", "torch"])
def test_ctrl_c_leaves_the_old_run_or_the_new(core, path):
    def load_with_ctrl_c(run, at_call):
        calls = itertools.count()

        def interrupt(frame, event, argument):
            code = frame.f_code  # Python drops an exception that is raised while it closes a generator
            if "adapters" in code.co_filename and not code.co_flags & inspect.CO_GENERATOR and next(calls) == at_call:
                signal.raise_signal(signal.SIGINT)

        previous = sys.gettrace()
        sys.settrace(interrupt)
        try:
            fusestep.load(path, **run.parts)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        return next(calls)

    saved = Run("fast and slow", core, width=2).run(2)
    fusestep.save(path, **saved.parts)
    calls, outcomes = load_with_ctrl_c(Run("fast and slow", core, width=2), None), set()
    for at_call in range(calls - 1, 0, -calls // 12):
        run = Run("fast and slow", core, seed=1, width=2)
        old = run.state()
        load_with_ctrl_c(run, at_call)
        outcomes.add([(old, 0), (saved.state(), 2)].index((run.state(), run.scheduler.last_epoch)))
    assert outcomes == {0, 1}
