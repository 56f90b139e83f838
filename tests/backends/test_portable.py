"""``backend="torch"``: choosing it, its cost in calls and memory, and a device without float64."""

import math
import pickle
import random
import warnings

import pytest
import torch
from capturing import compare
from harness import assert_follows, needs_triton, new_gradients, on_real_devices, oracle, parameters, python, twins
from torch.utils._python_dispatch import TorchDispatchMode
from without_float64 import DEVICE, WithoutFloat64

import fusestep
from fusestep import functional
from fusestep.backends import selection
from fusestep.backends.portable import batches
from fusestep.backends.portable.launch import TorchBackend
from fusestep.cli.bench.machine import peak_memory

NAMES = ["SGD", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "ASGD", "Rprop", "RMSprop", "Adagrad", "Lion", "Adan"]
NAMES += ["AdEMAMix", "ScheduleFreeAdamW", "Adafactor", "CAME", "LAMB", "LARS", "StableAdamW", "Prodigy", "Muon"]
SHAPES = [(33, 7), (65, 64), (8, 16)]


@on_real_devices
def test_the_keyword_chooses_it_for_one_optimizer_and_its_copies(place):
    params = parameters(place)
    opt, other = fusestep.AdamW(params, backend="torch", max_grad_norm=1.0), fusestep.AdamW(parameters(place))
    reference = oracle(torch.optim.AdamW, params, max_grad_norm=1.0)
    copy = pickle.loads(pickle.dumps(opt))
    new_gradients(copy.param_groups[0]["params"])
    for each in (opt, other, copy, reference):
        each.step()
    assert_follows(opt, params, reference)
    assert ["portable" in each.explain() for each in (opt, other, copy)] == [True, False, True]
    assert "backend" not in opt.state_dict()["param_groups"][0]
    with pytest.raises(fusestep.InvalidOption, match='use "torch"'):
        fusestep.AdamW(params, backend="triton")


def test_it_updates_tensors_that_were_made_for_inference():
    params = parameters("cpu")
    opt, reference = fusestep.AdamW(params, backend="torch"), oracle(torch.optim.AdamW, params)
    for _ in range(2):
        opt.step()
        reference.step()
        with torch.inference_mode():
            opt.state[params[0]].update({key: value.clone() for key, value in opt.state[params[0]].items()})
    assert_follows(opt, params, reference)


def test_a_rule_may_have_a_keyword_of_that_name():
    @fusestep.rule
    def shift(param, grad, *, backend=1.0):
        return param + backend

    (param,) = parameters("cpu", [(1,)])
    expected = (param + 2).item()
    fusestep.FusedOptimizer([param], shift, backend=2.0).step()
    assert param.item() == expected


def test_another_device_gets_it_with_one_warning(monkeypatch):
    monkeypatch.setattr(selection, "_chosen", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [selection.backend_for(torch.device("xpu", 0)) for _ in range(2)] == [TorchBackend] * 2
    assert len(caught) == 1 and "'xpu:0' with torch's own operators" in str(caught[0].message)


@needs_triton
def test_a_triton_that_cannot_build_its_launcher_is_passed_over(monkeypatch):
    from fusestep.backends.cuda import runtime

    def compile_kernel(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(selection, "_chosen", {})
    monkeypatch.setattr(runtime, "compile_kernel", compile_kernel)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    with pytest.warns(fusestep.FusestepWarning, match="Failed to find C compiler"):
        assert selection.backend_for(torch.device("cuda", 0)) is TorchBackend


@pytest.mark.gpu
def test_a_gpu_with_no_c_compiler_steps_and_says_why(tmp_path):
    code = """
import torch, warnings, fusestep
warnings.showwarning = lambda message, *_: print(message)
param = torch.zeros(3, device="cuda", requires_grad=True)
param.grad = torch.ones_like(param)
fusestep.SGD([param], lr=0.5).step()
print(param.tolist())
"""
    printed = python(code, CC=str(tmp_path / "no-compiler"), TRITON_CACHE_DIR=str(tmp_path))
    assert "Triton cannot run a kernel here" in printed and "[-0.5, -0.5, -0.5]" in printed


@on_real_devices
def test_capture_replays_around_it(place):
    assert compare(place, backend="torch").replays == 5


class Calls(TorchDispatchMode):
    """Counts the operators that are not views."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_number_of_calls_does_not_grow_with_that_of_tensors(dtype):
    counts = []
    for size in (2, 200):
        opt = fusestep.AdamW(parameters("cpu", [(5, 3)] * size, dtype), max_grad_norm=1.0, backend="torch")
        opt.step()
        with Calls() as calls:
            opt.step()
        counts.append(calls.count)
    assert counts[0] == counts[1] < 250


@on_real_devices
@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "loss_scale": 4.0}], ids=str)
def test_temporaries_do_not_grow_with_the_model(options, place, monkeypatch):
    for name in ("_CPU_BATCH", "_FOREACH_BATCH", "_JOINED_BATCH"):
        monkeypatch.setattr(batches, name, 1 << 15)
    monkeypatch.setattr("fusestep.backends.portable.launch._MEASURED_AT_ONCE", 1 << 15)
    params = parameters(place, [(1 << 16,)] * 32)
    opt = fusestep.AdamW(params, max_grad_norm=1.0, backend="torch", **options)
    opt.step()
    assert peak_memory(opt.step, torch.device(place)) < sum(param.nbytes for param in params) / 4


def random_rule(rng):
    """Return a rule whose results reuse and swap its inputs, as would trip a careless update in place."""
    operations = [torch.add, torch.sub, torch.mul, lambda a, b: a / (b.abs() + 1), lambda a, b: a + 0.5 * b]
    operations += [lambda a, b: a - 0.25 * a * b, lambda a, b: b] + [torch.maximum] * rng.randrange(2)
    steps = [(rng.choice(operations), rng.randrange(4 + i), rng.randrange(4 + i)) for i in range(rng.randrange(7))]
    picks = [rng.randrange(4 + len(steps)) for _ in range(3)]

    def update(param, grad, first, second, *, lr):
        values = [param, grad, first, second]
        for operation, a, b in steps:
            values.append(operation(values[a], values[b] * lr if (a + b) % 3 == 0 else values[b]))
        return tuple(values[pick] for pick in picks)

    return update


@pytest.mark.parametrize("contracts", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_random_rules_give_what_they_do_on_plain_tensors(seed, contracts, monkeypatch):
    monkeypatch.setattr(batches, "contracts", lambda device: contracts)
    monkeypatch.setattr(batches, "_CPU_BATCH", 64)
    update, params = random_rule(random.Random(seed)), parameters("cpu", [(5,), (3, 4), (150,)])
    opt = fusestep.FusedOptimizer(params, fusestep.rule(state=["first", "second"])(update), lr=1.0, backend="torch")
    opt.step()
    for lr in (1.0, 0.5):
        opt.param_groups[0]["lr"] = lr
        live = [(param.detach(), opt.state[param]["first"], opt.state[param]["second"]) for param in params]
        before = [[tensor.normal_().clone() for tensor in tensors] for tensors in live]
        grads = [param.grad.clone() for param in params]
        opt.step()
        expected = [update(w, grad, *state, lr=lr) for (w, *state), grad in zip(before, grads, strict=True)]
        torch.testing.assert_close((live, [param.grad for param in params]), (expected, grads), rtol=1e-5, atol=1e-5)


def test_the_norm_of_large_and_small_tensors_together():
    params = parameters("cpu", [(3,), (1100, 1000), (7, 5)], torch.bfloat16)
    opt = fusestep.SGD(params, max_grad_norm=1.0, backend="torch")
    opt.step()
    expected = torch.cat([param.grad.double().flatten() for param in params]).norm().item()
    assert opt._guard.field("norm").item() == pytest.approx(expected, rel=1e-12)


def test_the_stand_in_refuses_what_mps_does():
    with WithoutFloat64():
        tensor = torch.ones(2).to(DEVICE)
        assert tensor.device == DEVICE and (tensor + 1).cpu().double().tolist() == [2, 2]
        for mistake in (
            tensor.double,
            lambda: torch.zeros((), dtype=torch.float64, device=DEVICE),
            lambda: tensor.to("cpu", torch.float64),
            lambda: torch.zeros(2, dtype=torch.float64).copy_(tensor),
            lambda: tensor + torch.ones(2),
        ):
            with pytest.raises(AssertionError):
                mistake()


def train(name, params, grads, **options):
    opt = getattr(fusestep, name)(params, lr=0.01, **options)
    getattr(opt, "train", lambda: None)()
    for step in grads:
        for param, grad in zip(params, step, strict=True):
            param.grad = grad.to(param.device)
        opt.step()
    return opt


CASES = [(name, torch.float32, {"max_grad_norm": 1.0}) for name in NAMES] + [
    ("AdamW", torch.bfloat16, {"state_dtype": torch.int8, "max_tensor_norm": 1.0, "ema_decay": 0.9}),
    ("AdamW", torch.bfloat16, {"state_dtype": torch.int8, "master_weights": "stochastic", "nonfinite": "skip"}),
    ("AdamW", torch.float16, {"loss_scale": "dynamic", "cautious": True}),
]


@pytest.mark.parametrize(("name", "dtype", "options"), CASES, ids=str)
def test_a_device_without_float64_trains_saves_and_resumes(name, dtype, options, tmp_path):
    expected = parameters("cpu", SHAPES, dtype)
    grads = [[torch.randn_like(param) for param in expected] for _ in range(4)]
    grads[1][2][0, 0] = math.nan
    with WithoutFloat64():
        params = [param.detach().to(DEVICE).requires_grad_() for param in twins(expected)]
        opt = train(name, params, grads, backend="torch", **options)
        norm = opt.grad_norm
        fusestep.save(tmp_path / "run", optimizer=opt)
        fusestep.load(tmp_path / "run", optimizer=opt)
        assert opt.step_count == 3 and all(opt.state[param]["step"].device == DEVICE for param in params)
        found = [opt.master(param).cpu() for param in params], norm
    reference = train(name, expected, grads, **options)
    tolerance = 1e-5 if dtype == torch.float32 and name != "Muon" else 1e-3
    wanted = list(map(reference.master, expected)), reference.grad_norm
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.filterwarnings("ignore:fusestep steps parameters")
@pytest.mark.parametrize("scale", [0.0, 1e-44, 1e-25, 1e25, math.inf])
def test_without_float64_the_norm_keeps_its_range(scale):
    grad = torch.randn(1000) * scale
    with WithoutFloat64():
        on_device = grad.to(DEVICE)
        opt = train("SGD", [torch.zeros_like(on_device).requires_grad_()], [[grad]], max_grad_norm=1.0)
        assert opt._guard.field("norm").item() == pytest.approx(grad.double().norm().item(), rel=1e-6, abs=0)
        ones = torch.ones_like(on_device)
        update = functional.adamw_step(ones, ones, None, functional.AdamWOptions(0.1))
        assert update.param.device == DEVICE and (update.param < 1).all()
