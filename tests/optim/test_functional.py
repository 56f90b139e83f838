"""The out-of-place step."""

import dataclasses
import math

import pytest
import torch
from harness import bits, gpu_kernels, needs_grad_dtype, no_waiting, on_real_devices, oracle, parameters, randn

import fusestep
from fusestep._compat.profiler import cpu_allocations
from fusestep.backends.cpu import threads
from fusestep.functional import (
    AdamWOptions,
    AdamWState,
    StepControl,
    adamw_step,
    gradient_stats,
    guarded_adamw_step,
)

PLAIN = AdamWOptions()


def entry(device="cpu", shape=(4, 3), step=5):
    param, grad, first, second = (randn(shape, torch.float32, device) for _ in range(4))
    return param, grad, AdamWState.from_parts(step, first, second.abs())


@needs_grad_dtype
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.4, 0.5), "weight_decay": 0.3}])
def test_follows_torch_and_equals_the_optimizer(options, dtype, device, uncontracted):
    (param,) = parameters(device, [(3, 1031)])
    param.grad_dtype = None
    opt = fusestep.AdamW([param], lr=0.01, loss_scale=3.0, **options)
    reference = oracle(torch.optim.AdamW, [param], loss_scale=3.0, lr=0.01, **options)
    weight, state = param.detach().clone(), None
    for step in range(1, 5):
        param.grad = randn(param.shape, dtype, device)
        weight, state, updated = adamw_step(weight, param.grad, state, AdamWOptions(0.01, **options), StepControl(3.0))
        opt.step()
        reference.step()
        assert updated and state.step == step
    torch.testing.assert_close(weight.cpu().double(), reference.params[0].detach(), rtol=5e-6, atol=5e-6)
    assert bits(weight) == bits(param)
    for moment, key in zip(state.into_parts()[1:], ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), strict=True):
        assert bits(moment) == bits(opt.state[param][key]) if key in opt.state[param] else moment is None


@pytest.mark.parametrize("size", [1, 1024, 70_001])
def test_inputs_are_left_alone_even_if_aliased_and_unaligned(size, device):
    shared = torch.rand(size + 1, device=device, requires_grad=True)[1:]
    before = bits(shared), shared._version
    update = adamw_step(shared, shared, AdamWState.from_parts(1, shared, shared), PLAIN)
    copies = [shared.detach().clone() for _ in range(4)]
    expected = adamw_step(*copies[:2], AdamWState.from_parts(1, *copies[2:]), PLAIN)
    assert (bits(shared), shared._version) == before and bits(update.param) == bits(expected.param)
    assert not update.param.requires_grad and update.param.data_ptr() != shared.data_ptr()


def test_defaults_are_those_of_torch():
    defaults = torch.optim.AdamW(parameters("cpu")).defaults
    assert all(getattr(PLAIN, f.name) == defaults[f.name] for f in dataclasses.fields(PLAIN) if f.init)
    assert dataclasses.replace(PLAIN, lr=0.5) == AdamWOptions(lr=0.5)


def counted(action, device, monkeypatch):
    """Run ``action``, and count its kernel launches and its allocations."""
    action()
    if device == "cuda":
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        with no_waiting():
            action()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"] - before
        return len(gpu_kernels(action)), allocations
    sizes, launch = [], threads.launch
    monkeypatch.setattr(threads, "launch", lambda *call: [sizes.extend(call[2:]), launch(*call)])
    allocations = sum(size > 0 for size in cpu_allocations(action))
    return len(sizes), allocations


@on_real_devices
@pytest.mark.parametrize(("first", "amsgrad"), [(False, False), (True, False), (True, True)])
def test_one_launch_and_only_the_results_are_allocated(first, amsgrad, place, monkeypatch):
    param, grad, state = entry(place)
    arguments = param, grad, None if first else state, AdamWOptions(amsgrad=amsgrad)
    assert counted(lambda: adamw_step(*arguments), place, monkeypatch) == (1, 3 + amsgrad)


@on_real_devices
@pytest.mark.parametrize(("shape", "skip"), [((0, 3), False), ((4, 3), True)])
def test_an_empty_tensor_or_a_skip_does_nothing(shape, skip, place, monkeypatch):
    param, grad, state = entry(place, shape)
    control = StepControl(skip_update=skip)
    for given in (state, None):
        update = adamw_step(param, grad, given, PLAIN, control)
        assert update.param is param and update.state is given and not update.updated
    assert counted(lambda: adamw_step(param, grad, state, PLAIN, control), place, monkeypatch) == (0, 0)


def _freed(tensor):
    tensor.untyped_storage().resize_(44)
    return tensor


def _state(**changes):
    return lambda p, g, s: (p, g, dataclasses.replace(s, **changes))


REFUSALS = {
    "dtype torch.bfloat16": (lambda p, g, s: (p.bfloat16(), g, s), fusestep.InvalidTensor),
    "gradient.*float64": (lambda p, g, s: (p, g.double(), s), fusestep.InvalidTensor),
    "gradient.*sparse": (lambda p, g, s: (p, g.to_sparse(), s), fusestep.InvalidTensor),
    "gradient.*NoneType": (lambda p, g, s: (p, None, s), fusestep.InvalidTensor),
    "quantized": (
        lambda p, g, s: (torch._make_per_tensor_quantized_tensor(p.char(), 1, 0), g, s),
        fusestep.InvalidTensor,
    ),
    "not contiguous": (lambda p, g, s: (p.T.contiguous().T, g, s), fusestep.InvalidTensor),
    "gradient.*not contiguous": (lambda p, g, s: (p, g[:1].expand(4, 3), s), fusestep.InvalidTensor),
    "gradient.*too small": (lambda p, g, s: (p, _freed(g), s), fusestep.InvalidTensor),
    "second_moment.*too small": (lambda p, g, s: (p, g, [s, _freed(s.second_moment)][0]), fusestep.InvalidTensor),
    "first_moment.*float16": (_state(first_moment=torch.ones(4, 3).half()), fusestep.InvalidTensor),
    r"gradient.*\(12,\)": (lambda p, g, s: (p, g.flatten(), s), fusestep.ShapeMismatch),
    r"second_moment.*\(3, 4\)": (_state(second_moment=torch.ones(3, 4)), fusestep.ShapeMismatch),
    "amsgrad=True": (_state(max_second_moment=torch.ones(4, 3)), fusestep.InvalidState),
    "not an AdamWState": (lambda p, g, s: (p, g, s.into_parts()), fusestep.InvalidState),
}


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_come_before_any_launch(message, skip, monkeypatch):
    spoil, error = REFUSALS[message]
    bad, control = spoil(*entry()), StepControl(skip_update=skip)
    monkeypatch.setattr(threads, "launch", None)
    with pytest.raises(error, match=message):
        adamw_step(*bad, PLAIN, control)
    with pytest.raises(error, match=message) as caught:
        guarded_adamw_step([entry(), bad], PLAIN, control)
    assert caught.value.parameters == ("entries[1]",)


@pytest.mark.parametrize(
    "make",
    [
        lambda: AdamWOptions(lr=-1.0),
        lambda: AdamWOptions(betas=(0.9, 1.0)),
        lambda: AdamWOptions(eps=math.nan),
        lambda: AdamWOptions(weight_decay=math.inf),
        lambda: AdamWOptions(amsgrad="yes"),
        lambda: StepControl(gradient_scale=0.0),
        lambda: StepControl(gradient_scale=math.inf),
        lambda: StepControl(skip_update=torch.tensor(True)),
        lambda: adamw_step(*entry(), {"lr": 0.1}),
        lambda: adamw_step(*entry(), PLAIN, 2.0),
        lambda: guarded_adamw_step([], PLAIN, max_grad_norm=0),
        lambda: guarded_adamw_step([], PLAIN, nonfinite="ignore"),
        lambda: gradient_stats([], -1.0),
    ],
)
def test_bad_options(make):
    with pytest.raises(fusestep.InvalidOption):
        make()


def test_state_parts():
    first, second = torch.full((2,), math.nan), -torch.ones(2)  # the data is not looked at
    state = AdamWState.from_parts(7, first, second)
    assert [id(part) for part in state.into_parts()[1:]] == [id(first), id(second), id(None)] and state.step == 7
    for step in (0, -1, 1.0, True, torch.tensor(1)):
        with pytest.raises(fusestep.InvalidState):
            AdamWState.from_parts(step, first, second)
    with pytest.raises(fusestep.ShapeMismatch):
        AdamWState.from_parts(1, first, second, torch.ones(3))
    with pytest.raises(fusestep.InvalidState, match="amsgrad=False"):
        adamw_step(first, first, state, AdamWOptions(amsgrad=True))


def test_the_count_stops_at_the_largest_int64():
    param, grad, state = entry(step=2**63 - 2)
    update = adamw_step(param, grad, state, PLAIN)
    assert update.state.step == 2**63 - 1 and update.param.isfinite().all()
    with pytest.raises(fusestep.StepOverflow):
        adamw_step(param, grad, update.state, PLAIN)
    with pytest.raises(OverflowError):
        entry(step=2**63)


def test_guarded_step_equals_the_guarded_optimizer(device, uncontracted):
    params = parameters(device, [(5,), (0,), (9000,)])
    opt = fusestep.AdamW(params, max_grad_norm=0.5, loss_scale=8.0)
    updates = [(param.detach().clone(), None) for param in params]
    for _ in range(2):
        entries = [(update[0], param.grad, update[1]) for update, param in zip(updates, params, strict=True)]
        updates, stats, skipped = guarded_adamw_step(iter(entries), PLAIN, StepControl(8.0), max_grad_norm=0.5)
        opt.step()
        assert not skipped and stats.finite and stats.norm == opt.grad_norm
    assert [bits(update.param) for update in updates] == [bits(param) for param in params]
    assert [update.updated for update in updates] == [True, False, True]


def test_guarded_step_skips_or_raises_for_all(device):
    entries = [entry(device) for _ in range(3)]
    entries[1][1][2, 2] = math.inf
    result = guarded_adamw_step(entries, PLAIN)
    assert result.skipped and not result.stats.finite
    assert all(
        u.param is e[0] and u.state is e[2] and not u.updated for u, e in zip(result.updates, entries, strict=True)
    )
    with pytest.raises(fusestep.NonFiniteGradient) as caught:
        guarded_adamw_step(entries, PLAIN, nonfinite="raise")
    assert caught.value.parameters == ("entries[1]",)
    assert guarded_adamw_step(entries, PLAIN, StepControl(skip_update=True))[1:] == (None, True)


def test_gradient_stats(device):
    grads = [randn((9000,), dtype, device) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    for scale in (1.0, 1e-25):
        stats = gradient_stats(grads, scale)
        assert stats.finite and stats.norm.item() == pytest.approx(
            torch.cat(grads).double().norm().item() / scale, rel=1e-6
        )
    grads[2][-1] = math.nan
    assert not gradient_stats(grads).finite
    assert gradient_stats([]) == (0, True)
    with pytest.raises(fusestep.InvalidTensor, match=r"grads\[1\]"):
        gradient_stats([grads[0], grads[1][::2]])


@pytest.mark.gpu
def test_devices_must_agree_within_an_entry_but_not_between_entries():
    near, far = entry("cpu"), entry("cuda")
    for mixed in ((near[0], far[1], None), (*far[:2], near[2])):
        with pytest.raises(fusestep.DeviceMismatch):
            adamw_step(*mixed, PLAIN)
    result = guarded_adamw_step([near, far], PLAIN, max_grad_norm=1.0)
    assert result.stats.norm.item() == pytest.approx(math.hypot(near[1].norm(), far[1].norm()), rel=1e-6)


@pytest.mark.gpu
def test_work_goes_on_the_current_stream_without_waiting():
    param, grad, state = entry("cuda", (5000,))
    expected = adamw_step(param, grad * 2, state, PLAIN).param, gradient_stats([grad * 2]).norm
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side), no_waiting():
        torch.cuda._sleep(200_000_000)
        late = grad * 2
        found = adamw_step(param, late, state, PLAIN).param, gradient_stats([late]).norm
    side.synchronize()
    assert all(map(torch.equal, found, expected))
