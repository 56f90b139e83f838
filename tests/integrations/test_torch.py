"""The parts of torch that use an optimizer: schedulers, ``GradScaler``, hooks, the profiler and ``torch.compile``."""

import copy
import warnings

import pytest
import torch
from harness import assert_follows, new_gradients, on_real_devices, oracle, parameters
from torch.optim import lr_scheduler as schedules
from torch.optim.optimizer import register_optimizer_step_post_hook

import fusestep

SCHEDULES = {
    "OneCycle": lambda opt: schedules.OneCycleLR(opt, 0.1, total_steps=12),
    "Cyclic": lambda opt: schedules.CyclicLR(opt, 0.01, 0.1, step_size_up=3),
    "Plateau": lambda opt: schedules.ReduceLROnPlateau(opt, patience=1),
    "Cosine": lambda opt: schedules.CosineAnnealingLR(opt, 8),
    "Lambda": lambda opt: schedules.LambdaLR(opt, lambda step: step / 10),
    "Sequential": lambda opt: schedules.SequentialLR(
        opt, [schedules.LinearLR(opt, total_iters=3), schedules.ExponentialLR(opt, 0.5)], [3]
    ),
    "SWA": lambda opt: torch.optim.swa_utils.SWALR(opt, 0.01, anneal_epochs=4),
}


@on_real_devices
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("RMSprop", {"eps": 0.1})])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedulers(schedule, name, options, place):
    if schedule == "Sequential" and torch.__version__ < "2.10":
        pytest.skip("with a tensor for a rate, this torch's scheduler overwrites its own initial rate")
    params = parameters(place)
    opt = getattr(fusestep, name)(params, lr=torch.tensor(0.0625, device=place), **options)
    reference = oracle(getattr(torch.optim, name), params, lr=0.0625, **options)
    schedulers = [SCHEDULES[schedule](optimizer) for optimizer in (opt, reference.optimizer)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # they warn if they miss a step, or find it replaced
        for _ in range(10):
            new_gradients(params)
            opt.step()
            reference.step()
            for scheduler in schedulers:
                scheduler.step(*[1.0] * (schedule == "Plateau"))
    assert opt.learning_rate == pytest.approx(reference.optimizer.param_groups[0]["lr"], rel=1e-5)
    assert_follows(opt, params, reference)


def test_a_scheduler_goes_on_through_a_skip_and_survives_a_load():
    params = parameters("cpu")
    opt = fusestep.AdamW(params, lr=1.0, nonfinite="skip")
    scheduler = schedules.StepLR(opt, 1, gamma=0.5)
    opt.load_state_dict(opt.state_dict())
    params[0].grad.fill_(torch.nan)
    opt.step()
    scheduler.step()
    assert opt.skipped and opt.learning_rate == 0.5


def _models(place):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to(place)
    return model, copy.deepcopy(model), torch.randn(32, 8, device=place)


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_grad_scaler(dtype, place):
    ours, theirs, x = _models(place)
    scales = []
    for model, opt in (
        (ours, fusestep.SGD(ours.parameters(), lr=0.01, momentum=0.9)),
        (theirs, torch.optim.SGD(theirs.parameters(), lr=0.01, momentum=0.9)),
    ):
        scaler = torch.amp.GradScaler(place, init_scale=2.0**20)
        for _ in range(10):
            with torch.autocast(place, dtype):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
        scales.append(scaler.get_scale())
    assert scales[0] == scales[1] and (scales[0] < 2**20) == (dtype == torch.float16)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-4)


def test_a_group_added_later_starts_its_own_count(device):
    params = parameters(device)
    opt = fusestep.AdamW(params[:1], lr=0.1, max_grad_norm=1.0)
    reference = oracle(lambda copies: torch.optim.AdamW(copies[:1], lr=0.1), params, max_grad_norm=1.0)
    params[1].grad = params[2].grad = None
    opt.step()
    reference.step()
    opt.add_param_group({"params": params[1:], "lr": 0.3})
    reference.optimizer.add_param_group({"params": reference.params[1:], "lr": 0.3})
    new_gradients(params)
    opt.step()
    reference.step()
    assert_follows(opt, params, reference)


def test_global_hooks_and_the_profiler_see_each_step_once():
    class Logging(fusestep.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    for opt in (fusestep.AdamW(parameters("cpu")), Logging(parameters("cpu"))):
        seen = []
        with register_optimizer_step_post_hook(lambda *call, seen=seen: seen.append(call[0])):
            opt.step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            opt.step()
        labels = [event.name for event in profile.events() if event.name.startswith("Optimizer.step")]
        assert seen == [opt] and labels == [f"Optimizer.step#{type(opt).__name__}.step"]


def test_a_step_inside_backward():
    ours, theirs, x = _models("cpu")
    for param in ours.parameters():
        opt = fusestep.AdamW([param])
        param.register_post_accumulate_grad_hook(lambda _, opt=opt: opt.step() or opt.zero_grad())
    torch_opt = torch.optim.AdamW(theirs.parameters())
    for model in (ours, theirs):
        model(x).sum().backward()
    torch_opt.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@on_real_devices
@pytest.mark.parametrize("compiled", ["model", "function"])
def test_torch_compile(compiled, place):
    torch.compiler.reset()
    ours, theirs, x = _models(place)
    opt = fusestep.AdamW(ours.parameters(), max_grad_norm=0.1, loss_scale="dynamic")
    torch_opt = torch.optim.AdamW(theirs.parameters())
    net = torch.compile(ours) if compiled == "model" else ours

    def train(x):
        opt.zero_grad()
        opt.scale(net(x).square().mean()).backward()
        opt.step()
        return opt.grad_norm

    step = torch.compile(train) if compiled == "function" else train
    for index in range(5):
        opt.learning_rate = torch_opt.param_groups[0]["lr"] = 0.01 / (1 + index)
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            norm = step(x)
        torch_opt.zero_grad()
        theirs(x).square().mean().backward()
        assert norm.item() == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1).item(), rel=1e-3)
        torch_opt.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_functional_step_inside_torch_compile():
    options = fusestep.functional.AdamWOptions()

    def step(param):
        return fusestep.functional.adamw_step(param, param.cos(), None, options).param * 2

    param = torch.randn(5)
    assert torch.equal(torch.compile(step, backend="eager")(param), step(param))


@pytest.mark.parametrize("rate", [1e-3, torch.tensor(1e-3)])
def test_a_schedule_may_overshoot_zero_by_rounding(rate):
    params = parameters("cpu")
    opt = fusestep.AdamW(params, lr=copy.deepcopy(rate))
    scheduler = schedules.LinearLR(opt, 0.1, 0.0, 4)
    for _ in range(6):
        opt.step()
        scheduler.step()
    assert opt.learning_rate == pytest.approx(0, abs=1e-10) and opt.learning_rate >= 0
    opt.load_state_dict(opt.state_dict())
    opt.param_groups[0]["lr"] = -1e-6
    with pytest.raises(fusestep.InvalidOption):
        opt.step()
