"""Counters, run-time scalars, updates in place, ties, and changes between steps."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from harness import assert_follows, bits, needs_grad_dtype, new_gradients, oracle, parameters, snapshot

import fusestep


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.3})])
def test_gradients_may_come_late_and_go(name, options, device):
    params = parameters(device)
    opt = getattr(fusestep, name)(params, lr=0.05, max_grad_norm=3.0, **options)
    reference = oracle(getattr(torch.optim, name), params, max_grad_norm=3.0, lr=0.05, **options)
    for present in ([0], [0, 1], [1], [0, 2], [1, 2], [0, 1, 2]):
        opt.zero_grad()
        new_gradients([params[i] for i in present])
        before = [(bits(param), param._version) for param in params]
        opt.step()
        reference.step()
        assert [i for i, p in enumerate(params) if (bits(p), p._version) != before[i]] == present
    assert_follows(opt, params, reference)
    assert [opt.state[param]["step"].item() for param in params] == [4, 4, 3] and opt.step_count == 6


def test_counters_are_exact_beyond_floating_point(device):
    (param,) = parameters(device, [(3,)])
    opt = fusestep.AdamW([param])
    opt.step()
    counter = opt.state[param]["step"]
    counter.fill_(2**53)
    opt.step()
    assert (counter.dtype, counter.device, counter.item()) == (torch.int64, device, 2**53 + 1)


def test_bias_correction_is_in_float64(device):
    param = torch.nn.Parameter(torch.zeros(1, device=device))
    param.grad = torch.ones_like(param)
    fusestep.Adam([param], lr=1.0, betas=(1 - 1e-9, 1 - 1e-10), eps=0.0).step()  # both are 1 in float32
    assert param.item() == pytest.approx(-1.0, rel=1e-6)


def test_new_scalars_and_new_gradient_tensors_need_no_new_plan(device, monkeypatch):
    params = parameters(device)
    opt = fusestep.Adam(params, max_grad_norm=1.0)
    reference = oracle(torch.optim.Adam, params, max_grad_norm=1.0)
    opt.step()
    reference.step()
    monkeypatch.setattr("fusestep.optim.step.plan_cache.Plan", None)
    for change in ({"lr": 0.1}, {"betas": [0.5, 0.6]}, {"weight_decay": 1}, {"eps": 0.1}, {"maximize": True}):
        for optimizer in (opt, reference.optimizer):
            optimizer.param_groups[0].update(change)
        new_gradients(params)
        params[0].grad = None if "eps" in change else params[0].grad
        opt.step()
        reference.step()
    assert_follows(opt, params, reference)


def test_momentum_may_be_switched_on_and_off(device):
    params = parameters(device)
    opt, reference = fusestep.SGD(params, lr=0.1), oracle(torch.optim.SGD, params, lr=0.1)
    for momentum in (0.0, 0.9, 0.9, 0.0, 0.5):
        for optimizer in (opt, reference.optimizer):
            optimizer.param_groups[0]["momentum"] = momentum
        opt.step()
        reference.step()
    assert_follows(opt, params, reference)


def test_an_infinite_weight_stays_infinite_without_decay(device):
    param = torch.nn.Parameter(torch.tensor([-torch.inf, 1.0], device=device))
    param.grad = torch.zeros_like(param)
    fusestep.Adam([param]).step()
    assert param.tolist() == [-torch.inf, 1.0]


def test_storage_stays_and_a_stale_backward_raises(device):
    (param,) = parameters(device, [(8,)])
    opt = fusestep.AdamW([param])
    address, loss = param.data_ptr(), (param * param).sum()
    opt.step()
    assert param.data_ptr() == address
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tied_parameter_is_updated_and_counted_once(device):
    params = parameters(device)
    opt = fusestep.AdamW([*params, params[0]], lr=0.1, max_grad_norm=1.0)
    reference = oracle(torch.optim.AdamW, params, max_grad_norm=1.0, lr=0.1)
    opt.step()
    assert opt.grad_norm.item() == pytest.approx(reference.step().item(), rel=1e-6)
    assert_follows(opt, params, reference)
    assert opt.state[params[0]]["step"] == 1


@needs_grad_dtype
def test_a_gradient_may_have_another_dtype(device):
    (param,) = parameters(device, [(1100,)], torch.bfloat16)
    opt, reference = fusestep.AdamW([param], lr=0.1), oracle(torch.optim.AdamW, [param], lr=0.1)
    param.grad = None
    param.grad_dtype = None
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        param.grad = torch.randn(1100).to(device, dtype)
        opt.step()
        reference.step()
    assert_follows(opt, [param], reference)


@pytest.mark.parametrize("edit", ["clear", "delete", "new tensors"])
def test_a_user_may_reset_state(edit, device):
    params = parameters(device)
    opt = fusestep.AdamW(params, lr=0.1)
    opt.step()
    for param in params:
        if edit == "clear":
            opt.state[param].clear()
        elif edit == "delete":
            del opt.state[param]
        else:
            zeros = {key: torch.zeros(param.shape, dtype=torch.float64) for key in ("exp_avg", "exp_avg_sq")}
            opt.state[param].update(zeros, step=torch.tensor(0.0))
    reference = oracle(torch.optim.AdamW, params, lr=0.1)
    new_gradients(params)
    opt.step()
    reference.step()
    assert_follows(opt, params, reference)


def test_nothing_keeps_dropped_state_or_gradients_alive(device):
    params = parameters(device)
    opt = fusestep.AdamW(params, max_grad_norm=1.0)
    opt.step()
    held = [weakref.ref(params[0].grad), weakref.ref(opt.state[params[0]]["exp_avg"])]
    opt.zero_grad()
    opt.state.clear()
    gc.collect()
    assert [ref() for ref in held] == [None, None]


def test_replaced_data_and_swapped_parameters_are_followed(device):
    params = parameters(device, [(40,), (40,)])
    opt = fusestep.SGD(params[:1], lr=1.0)
    opt.step()
    old = params[0].data
    before = old.clone()
    params[0].data = torch.zeros_like(old)
    opt.step()
    assert torch.equal(params[0], -params[0].grad) and torch.equal(old, before)

    expected = params[1].detach() - params[1].grad
    opt.param_groups[0]["params"][0] = params[1]
    opt.step()
    assert torch.equal(params[1], expected) and torch.equal(params[0], -params[0].grad)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_state_follows_a_model_that_is_cast(dtype, device):
    model = torch.nn.Linear(4, 3, device=device, dtype=torch.bfloat16 if dtype == torch.float16 else None)
    params = list(model.parameters())
    opt, reference = fusestep.AdamW(params, lr=0.1), oracle(torch.optim.AdamW, params, lr=0.1)
    for _ in range(2):
        new_gradients(params)
        opt.step()
        reference.step()
        assert_follows(opt, params, reference)
        model.to(dtype)
        for param, twin in zip(params, reference.params, strict=True):
            twin.data.copy_(param)
    assert ("master_remainder" in opt.state[params[0]]) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
def test_a_copy_continues_alike_and_apart(clone, device):
    params = parameters(device, dtype=torch.bfloat16)
    opt = fusestep.AdamW(params, max_grad_norm=0.5, loss_scale="dynamic")
    opt.step()
    twin, before = clone(opt), snapshot(opt)
    for param, other in zip(params, twin.param_groups[0]["params"], strict=True):
        other.grad = param.grad
    twin.step()
    assert snapshot(opt) == before
    opt.step()
    assert snapshot(opt) == snapshot(twin) and twin.max_grad_norm == 0.5 and twin.state


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_the_first_step_works_under_any_ambient_mode(mode, device):
    @fusestep.rule(state=["total"])
    def fresh(param, grad, total, *, lr):  # a new rule, so that it is traced under the mode
        return param - lr * (total + grad.square()), total + grad.square()

    param = torch.nn.Parameter(torch.zeros(3, device=device))
    param.grad = torch.full_like(param, 2.0)
    with mode():
        opt = fusestep.FusedOptimizer([param], fresh, lr=1.0, max_grad_norm=100.0)
        opt.step()
    opt.step()
    opt.state[param]["total"].zero_()
    assert param.tolist() == [-12.0] * 3


def test_explain_gives_back_end_kernels_and_bytes():
    params = [*parameters("cpu", [(1000,)], torch.bfloat16), torch.nn.Parameter(torch.zeros(8)[::2])]
    params[1].grad = torch.ones(4)
    opt = fusestep.AdamW(zip(("a", "gaps"), params, strict=True), max_grad_norm=1.0)
    assert "no kernels yet" in opt.explain()
    opt.step()
    for fact in ("LLVM", "measure, decide, update", "14 bytes held and 28 moved", "16 bytes held and 32 moved", "gaps"):
        assert fact in opt.explain()


def test_a_norm_that_was_started_early_is_dropped_if_the_state_has_changed(device):
    """A GPU starts on the norm while the host still checks the state."""
    params = parameters(device)
    opt = fusestep.AdamW(params, max_grad_norm=1.0)
    reference = oracle(torch.optim.AdamW, params, max_grad_norm=1.0)
    for change in (None, "refused", "replaced", None):
        new_gradients(params)
        state, before = opt.state.get(params[1]), snapshot(opt)
        if change == "refused":
            kept, state["exp_avg"] = state["exp_avg"], state["exp_avg"][:2]
            norm = opt.grad_norm
            with pytest.raises(fusestep.ShapeMismatch):
                opt.step()
            state["exp_avg"] = kept
            assert snapshot(opt) == before and opt.grad_norm == norm
        elif change == "replaced":
            state["exp_avg"] = state["exp_avg"].clone()
        opt.step()
        assert float(opt.grad_norm) == pytest.approx(float(reference.step()), rel=1e-6)
    assert_follows(opt, params, reference)
