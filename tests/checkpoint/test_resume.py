"""N steps, a save, a load and M more steps equal N + M steps."""

import collections
import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import on_real_devices, python
from torch import nn
from torch.optim import lr_scheduler
from training import OURS, Net, Training, frozen

import fusestep

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]

RESUME = """
import pickle, sys, torch, fusestep
from pathlib import Path
from training import OURS, Training
results = {}
for path in Path(sys.argv[1]).glob("*.safetensors"):
    name, dtype = path.stem.split("-")
    training = Training(OURS[name], getattr(torch, dtype), sys.argv[2], seed=1)
    fusestep.load(path, **training.parts)
    results[path.stem] = training.run(3).state()
Path(sys.argv[1], "results").write_bytes(pickle.dumps(results))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@on_real_devices
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_optimizer_resumes_in_a_new_process(place, dtype, tmp_path):
    expected = {}
    for name in OURS.keys() - ({"Muon"} if dtype.is_complex else set()):
        key = f"{name}-{str(dtype).removeprefix('torch.')}"
        training = Training(OURS[name], dtype, place).run(4)
        fusestep.save(tmp_path / f"{key}.safetensors", **training.parts)
        assert training.optimizer.step_count > 0
        expected[key] = Training(OURS[name], dtype, place).run(7).state()
    search = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    python(RESUME, tmp_path, place, PYTHONPATH=search)
    assert pickle.loads((tmp_path / "results").read_bytes()) == expected


TORCH_OPTIMIZERS = ["SGD", "AdamW", "Adagrad", "NAdam", "ASGD", "Adafactor", "Rprop", "RAdam", "Adadelta"]


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_torch_optimizers_resume(name, dtype, place, path):
    def build(params):
        return getattr(torch.optim, name)(params, **({"momentum": 0.9} if name == "SGD" else {}))

    first = Training(build, dtype, place).run(3)
    fusestep.save(path, **first.parts)
    expected = first.run(3).state()
    second = Training(build, dtype, place, seed=1)
    assert fusestep.load(path, **second.parts).step == (None if name == "SGD" else 3)
    assert second.run(3).state() == expected


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
@pytest.mark.parametrize("direction", [1, -1])
def test_files_pass_between_ours_and_torch(name, direction, path):
    source, target = [getattr(fusestep, name), getattr(torch.optim, name)][::direction]
    options = {"momentum": 0.9} if name == "SGD" else {"eps": 1e-3}
    first = Training(lambda params: source(params, **options)).run(3)
    fusestep.save(path, **first.parts)
    first.run(2)
    second = Training(lambda params: target(params, **options), seed=1)
    fusestep.load(path, **second.parts)
    torch.testing.assert_close(second.run(2).model.state_dict(), first.model.state_dict())


@on_real_devices
def test_pending_gradients_are_kept_on_request(place, path):
    first = Training(device=place).run(2)
    first.backward()
    fusestep.save(path, **first.parts, gradients=True)
    expected = first.run(2).state()
    second = Training(device=place, seed=1)
    second.model.unused.grad = torch.ones_like(second.model.unused)
    assert "gradients" in fusestep.load(path, **second.parts).restored
    assert second.model.unused.grad is None and second.run(2).state() == expected


def _sequential(opt):
    warm, decay = lr_scheduler.LinearLR(opt, total_iters=2), lr_scheduler.MultiStepLR(opt, [1, 3, 3])
    return lr_scheduler.SequentialLR(opt, [warm, decay], [2])


SCHEDULERS = {
    "sequential": _sequential,
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: np.cos(np.float64(step) / 9)),
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.01, 0.1, step_size_up=2),
    "restarts": lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 2, 2),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_schedulers_resume(name, rate, path):
    def build(seed):
        training = Training(lambda params: fusestep.AdamW(params, lr=rate(0.01)), seed=seed)
        training.scheduler = training.parts["scheduler"] = SCHEDULERS[name](training.optimizer)
        return training

    first = build(0).run(3)
    fusestep.save(path, **first.parts)
    expected = frozen(first.run(4).model.state_dict())
    second = build(1)
    fusestep.load(path, **second.parts)
    assert frozen(second.run(4).model.state_dict()) == expected


def test_scaler_generators_and_other_objects(path):
    def build(seed):
        torch.manual_seed(seed)
        ema = nn.Linear(2, 2)
        things = {"ema": ema, "torch": torch.Generator().manual_seed(seed), "numpy": np.random.default_rng(seed)}
        things["second"] = torch.optim.Adam(ema.parameters())
        things["plateau"] = lr_scheduler.ReduceLROnPlateau(things["second"])
        return {"scaler": torch.amp.GradScaler("cpu", init_scale=2.0 + seed), "objects": things}

    def observe(scaler, objects):
        states = [objects[name].state_dict() for name in ("ema", "second", "plateau")]
        return frozen(
            [*states, scaler.get_scale(), torch.rand(2, generator=objects["torch"]), objects["numpy"].random()]
        )

    first, second = build(0), build(1)
    first["objects"]["ema"](torch.ones(2)).sum().backward()
    first["objects"]["second"].step()
    fusestep.save(path, **first)
    fusestep.load(path, **second)
    assert observe(**second) == observe(**first)


def test_extra_step_and_metric_come_back(path):
    extra = {"epoch": 3, "best": math.inf, "$": [1.5, None, "é\ud800"], "by id": {7: (1, 2)}, "big": 2**100}
    fusestep.save(path, extra=extra, step=12, metric=torch.tensor(0.5))
    info = fusestep.load(path)
    assert (info.extra, info.step, info.metric, info.restored, info.path) == (extra, 12, 0.5, (), path)
    fusestep.save(path)
    assert fusestep.load(path).extra == {}


def test_every_kind_of_value_survives(path):
    class Box:
        def state_dict(self):
            return getattr(self, "state", {})

        def load_state_dict(self, state):
            self.state = state

    base = torch.randn(700, 800)
    views = [base.t(), base[::2, 1::3], base[0, 0], base[:0], base[:1].expand(3, 800), torch.randn(2, 3, 2**19)[:, 1:]]
    kinds = [torch.bool, torch.uint16, torch.float8_e4m3fn, torch.complex128, torch.int8, torch.bfloat16]
    tensors = [*views, *(base[0, :5].to(dtype) for dtype in kinds), torch.randn(3, dtype=torch.complex64).conj()]
    others = [collections.Counter([3, 3]), {1, 2}, b"\0", 1j, torch.float16, torch.Size([2]), np.float32(0.1), -0.0]
    first, second = Box(), Box()
    first.state = {"tensors": tensors, "others": others, "array": np.arange(6).reshape(2, 3)}
    fusestep.save(path, objects={"box": first})
    fusestep.load(path, objects={"box": second})
    assert frozen(second.state["tensors"]) == frozen(tensors) and repr(second.state["others"]) == repr(others)
    assert second.state["array"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_the_random_state_follows_the_optimizer_unless_asked(path):
    training = Training()
    fusestep.save(path, **training.parts)
    expected = torch.rand(1)
    for options, restored in [({}, False), ({"random": True}, True), ({**training.parts, "random": False}, False)]:
        fusestep.load(path, **{"model": training.model} | options)
        assert torch.equal(torch.rand(1), expected) == restored


def test_the_safetensors_library_reads_ours_and_we_read_its(path):
    training = Training().run(1)
    fusestep.save(path, **training.parts)
    tensors = safetensors.torch.load_file(path)
    assert torch.equal(tensors["first.weight"], training.model.first.weight) and "last.weight" not in tensors
    assert "optimizer/first.bias/exp_avg" in tensors

    safetensors.torch.save_model(training.model, path)
    fresh = Net()
    fusestep.load(path, model=fresh)
    assert frozen(fresh.state_dict()) == frozen(training.model.state_dict())


def test_a_no_op_optimizer_keeps_its_rate(path):
    fusestep.save(path, optimizer=fusestep.NoOpOptimizer(0.25))
    fusestep.load(path, optimizer=(opt := fusestep.NoOpOptimizer()))
    assert opt.learning_rate == 0.25
    with pytest.raises(fusestep.GroupMismatch):
        opt.load_state_dict(Training().optimizer.state_dict())


def test_version_1_opens_whole():
    def build(seed):
        return Training(dtype=torch.bfloat16, seed=seed)

    path, training = Path(__file__).parent / "fixtures" / "version-1.safetensors", build(1)
    info = fusestep.load(path, **training.parts)
    assert (info.step, info.metric, info.extra) == (3, 0.5, {"epoch": 1})
    assert info.restored == ("model", "optimizer", "scheduler", "random", "gradients")
    stored, weight = safetensors.torch.load_file(path), training.model.first.weight
    assert frozen([weight, weight.grad]) == frozen([stored["first.weight"], stored["gradients/first.weight"]])
    for key in ("master_remainder", "exp_avg", "exp_avg_sq"):
        assert frozen(training.optimizer.state[weight][key]) == frozen(stored[f"optimizer/first.weight/{key}"])
    assert training.scheduler.last_epoch == 3 and training.optimizer.loss_scale == 65536


def test_the_random_state_of_another_accelerator_is_saved(tmp_path, monkeypatch):
    generator, model = torch.Generator().manual_seed(1), torch.nn.Linear(1, 1)
    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
        patch.setattr(torch.mps, "device_count", lambda: 1)
        patch.setattr(torch.mps, "get_rng_state", lambda device: generator.get_state())
        patch.setattr(torch.mps, "set_rng_state", lambda state, device: generator.set_state(state))
        fusestep.save(tmp_path / "run", model=model)
        expected = torch.rand(3, generator=generator)
        fusestep.load(tmp_path / "run", model=model, random=True)
        assert torch.equal(torch.rand(3, generator=generator), expected)
    assert "random" in fusestep.load(tmp_path / "run", model=model, random=True).restored  # on a machine without it
