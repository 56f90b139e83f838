"""What is particular to taking gradients during backward: when they go, what is refused, and what a failure leaves."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from harness import bits, on_real_devices, settle_autograd
from plans import ALL, IN_BACKWARD, STATE, Run, over
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep import FusestepWarning, InvalidOption, UnfinishedStep

pytestmark = pytest.mark.usefixtures("small_rounds")
taking = over([IN_BACKWARD, ALL])


def fail_at(module):
    """Make the next backward pass raise when it reaches the output of ``module``."""

    def fail(grad):
        raise torch.OutOfMemoryError("no room")

    def hook(module, inputs, output):
        output.register_hook(fail)
        handle.remove()

    handle = module.register_forward_hook(hook)


@on_real_devices
@taking
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_few_gradients_are_alive_at_once_even_on_the_first_step(plan, reentrant, place):
    model = nn.ModuleList(nn.Linear(16, 16) for _ in range(12)).to(place)
    opt, alive = fusestep.AdamW(model.parameters(), **plan), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in model.parameters()))
        )
    for _ in range(2):
        x = torch.ones(16, device=place, requires_grad=True)
        for layer in model:
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        x.sum().backward()
        assert all(param.grad is None for param in model.parameters())
        opt.step()
    assert len(alive) == 48 and max(alive) <= 2 and opt.step_count == 2


@over([IN_BACKWARD, IN_BACKWARD | STATE])
def test_a_tensor_with_a_bad_gradient_is_left_alone(plan, device):
    run, clean = (Run(device=device, width=8, nonfinite="skip", **options).train(1) for options in (plan, {}))
    before, bad = run.result(), run.model.embedding.weight

    def spoil(grad):  # in the last of its pieces
        return torch.cat([grad[:-1], grad[-1:] * math.nan])

    handle = bad.register_hook(spoil)
    (weights, state, count, _), (good_weights, good_state, _, _) = run.train(1).result(), clean.train(1).result()
    assert weights == good_weights | {"embedding.weight": before[0]["embedding.weight"]}
    assert state == good_state | {"embedding.weight": before[1]["embedding.weight"]}
    assert run.opt.skipped and run.opt.grad_norm.isnan() and count == 2

    handle.remove()
    before = run.result()[:3]
    (run.loss() * math.inf).backward()
    run.opt.step()
    assert run.opt.skipped and run.result()[:3] == before
    assert not run.train(1).opt.skipped


@on_real_devices
def test_raising_on_a_bad_gradient_names_it_and_says_that_others_were_updated(place):
    run = Run(device=place, nonfinite="raise", **IN_BACKWARD)
    handle = run.model.blocks[2][1].bias.register_hook(lambda grad: grad / 0)
    run.backward()
    with pytest.raises(fusestep.NonFiniteGradient, match="all other parameters were updated") as caught:
        run.opt.step()
    handle.remove()
    assert caught.value.parameters == ("blocks.2.1.bias",) and run.train(1).opt.step_count == 2


@on_real_devices
def test_raising_names_a_bad_gradient_on_the_host(place):
    run = Run(device=place, nonfinite="raise", **ALL)
    run.model.blocks[2][1].bias.register_hook(lambda grad: grad / 0)
    before = run.weights()
    run.backward()
    with pytest.raises(fusestep.NonFiniteGradient, match=r"'blocks\.2\.1\.bias'; the step was skipped"):
        run.opt.step()
    assert run.weights() == before


@on_real_devices
@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("accumulating", [False, True])
def test_a_second_backward_pass_raises_and_leaves_the_first_whole(reentrant, accumulating, place):
    run = Run(device=place, reentrant=reentrant, **IN_BACKWARD)
    for _ in range(2):
        run.backward()
        with pytest.raises(RuntimeError, match=r"second backward pass.*opt\.accumulating"):
            run.backward(parts=1 + accumulating)
        run.finish()
    assert run.result() == Run(device=place, reentrant=reentrant).train(2).result()


@on_real_devices
@pytest.mark.parametrize("reentrant", [None, True])
def test_a_pass_that_fails_half_way_is_reported_until_a_checkpoint_is_loaded(reentrant, place, tmp_path):
    run = Run(device=place, reentrant=reentrant, **IN_BACKWARD).train(2)
    fusestep.save(tmp_path / "run.safetensors", **run.parts)
    before = run.weights()
    fail_at(run.model.embedding)
    with pytest.raises(torch.OutOfMemoryError):
        run.backward()
    changed = {name for name, value in run.weights().items() if value != before[name]}
    save = lambda: fusestep.save(tmp_path / "run.safetensors", **run.parts)  # noqa: E731
    for action in (run.opt.step, run.backward, run.opt.state_dict, save, lambda: pickle.dumps(run.opt)):
        with pytest.raises(UnfinishedStep, match=rf"stopped half way.*updated {len(changed)} of 20") as caught:
            action()
        assert set(caught.value.parameters) == changed != set()
    fusestep.load(tmp_path / "run.safetensors", **run.parts)
    assert run.train(2).result() == Run(device=place, reentrant=reentrant).train(4).result()


@on_real_devices
@taking
def test_zero_grad_goes_on_after_a_failed_pass(plan, place):
    run = Run(device=place, **plan).train(1)
    fail_at(run.model.embedding)
    with pytest.raises(torch.OutOfMemoryError):
        run.backward()
    if plan == ALL:
        with pytest.raises(UnfinishedStep, match="No weight has changed"):
            run.opt.step()
        run.opt.zero_grad()
        assert run.train(1).result() == Run(device=place).train(2).result()
    else:
        with pytest.warns(FusestepWarning, match="stopped half way"):
            run.opt.zero_grad()
        assert run.train(1).opt.step_count == 3


@taking
def test_a_pass_that_fails_before_anything_is_taken_is_forgotten(plan, monkeypatch):
    monkeypatch.setattr("fusestep.optim.backward.buckets._FEWEST", 1 << 20)
    run = Run(**plan)
    fail_at(run.model.embedding)
    with pytest.raises(torch.OutOfMemoryError):
        run.backward()
    run.model.zero_grad()
    assert run.train(2).result() == Run().train(2).result()


def test_a_weight_that_is_newly_shared_between_reentrant_checkpoints_is_reported_once():
    run = Run(reentrant=True, **IN_BACKWARD).train(1)
    run.model.order = [0, 1, 2, 1, 0]
    with pytest.raises(UnfinishedStep, match=r"'blocks\.0.*got another gradient"):
        run.backward()
    with pytest.warns(FusestepWarning):
        run.opt.zero_grad()
    assert run.train(1).opt.step_count == 3


def test_what_comes_too_late_between_backward_and_the_step_is_reported():
    run = Run(**IN_BACKWARD)
    run.backward()
    run.opt.learning_rate = 0.5
    with pytest.warns(FusestepWarning, match="already applied the old value"):
        run.opt.step()
    run.backward()
    run.model.head.weight.grad = torch.ones_like(run.model.head.weight)
    with pytest.raises(UnfinishedStep, match=r"'embedding\.weight' has a gradient again"):
        run.opt.step()
    with pytest.warns(FusestepWarning, match="To discard a pass"):
        run.opt.zero_grad()
    assert run.opt.step_count == 2


def test_a_closure_and_autograd_grad_work():
    run = Run(**IN_BACKWARD)
    torch.autograd.grad(run.loss(), [run.model.head.weight])
    run.opt.step(run.backward)
    assert run.result() == Run().train(1).result()


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (fusestep.AdamW, {"max_grad_norm": 1.0}),
        (fusestep.AdamW, {"loss_scale": "dynamic"}),
        (fusestep.Prodigy, {}),
    ],
)
def test_what_needs_all_gradients_is_refused_with_the_way_out(build, options):
    with pytest.raises(InvalidOption, match=r'offload="all".*max_tensor_norm'):
        Run(build, **options, **IN_BACKWARD)


def test_a_limit_cannot_be_set_later_either_but_the_norm_can_be_measured():
    run = Run(max_grad_norm=math.inf, **IN_BACKWARD)
    with pytest.raises(InvalidOption, match="max_tensor_norm"):
        run.opt.max_grad_norm = 1.0
    assert run.train().result() == Run(max_grad_norm=math.inf).train().result()


def test_a_rule_with_a_global_sum_is_refused_before_any_update():
    @fusestep.rule
    def normalised(param, grad, *, lr):
        return param - lr * grad / fusestep.rules.global_sum(grad.square().sum()).sqrt()

    run = Run(fusestep.FusedOptimizer, rule=normalised, lr=0.1, **IN_BACKWARD)
    before = run.weights()
    with pytest.raises(InvalidOption, match="the rule 'normalised' needs all gradients"):
        run.backward()
    assert run.weights() == before


@on_real_devices
def test_a_grad_scaler_is_refused_before_any_update(place):
    run, scaler = Run(device=place, **IN_BACKWARD), torch.amp.GradScaler(place)
    before = run.weights()
    with pytest.raises(InvalidOption, match=r'GradScaler.*offload="all"'):
        (scaler.scale(run.loss()) / 2).backward()
    assert run.weights() == before
    run.opt.zero_grad()
    assert run.train(1).opt.step_count == 1  # a scaler that is not used does no harm


def test_unscaling_by_hand_is_refused_as_it_cannot_reach_the_host():
    run, scaler = Run(**ALL), torch.amp.GradScaler("cpu")
    before = run.weights()
    scaler.scale(run.loss()).backward()
    scaler.unscale_(run.opt)
    with pytest.raises(InvalidOption, match="unscale_ cannot reach"):
        scaler.step(run.opt)
    assert run.weights() == before


@pytest.mark.parametrize("options", [{"offload": True}, {"offload": "cpu"}, {"in_backward": "yes"}], ids=str)
def test_a_bad_keyword_is_refused(options):
    with pytest.raises(InvalidOption, match=next(iter(options))):
        Run(**options)


def test_a_group_cannot_have_a_plan_of_its_own_but_a_rule_keeps_a_keyword_of_that_name():
    with pytest.warns(FusestepWarning, match="give it to the constructor"):
        fusestep.SGD([{"params": [nn.Parameter(torch.ones(1))], "offload": "state"}])

    @fusestep.rule
    def older(param, grad, *, offload=0.5):
        return param - offload * grad

    opt = fusestep.FusedOptimizer([weight := nn.Parameter(torch.ones(1))], older, offload=0.25)
    weight.sum().backward()
    opt.step()
    assert weight.item() == 0.75


@on_real_devices
@taking
@pytest.mark.parametrize("mid_step", [False, True])
def test_hooks_do_not_keep_the_optimizer_alive_and_go_with_it(plan, mid_step, place):
    model, x = nn.Linear(16, 16, device=place), torch.ones(16, device=place)
    fusestep.AdamW(model.parameters(), max_tensor_norm=1.0, **plan).step(model(x).sum().backward)  # Triton compiles
    gc.collect()
    gc.disable()
    try:
        opt = fusestep.AdamW(model.parameters(), max_tensor_norm=1.0, **plan)
        model(x).sum().backward()
        if not mid_step:
            opt.step()
        alive, state = weakref.ref(opt), weakref.ref(opt.state[model.weight]["exp_avg"])
        del opt
        settle_autograd(place)
        assert alive() is None and state() is None
    finally:
        gc.enable()
    before = bits(model.weight)
    model(x).sum().backward()
    assert bits(model.weight) == before and model.weight.grad is not None


@pytest.mark.parametrize("newer", [{}, IN_BACKWARD], ids=str)
def test_a_newer_optimizer_takes_the_parameters_over(newer):
    run = Run(lr=100.0, **IN_BACKWARD)
    _old, run.opt = run.opt, fusestep.AdamW(run.model.parameters(), **newer)
    run.scheduler = torch.optim.lr_scheduler.StepLR(run.opt, 1, 0.9)
    assert run.train().result() == Run().train().result()


@taking
def test_parameters_that_were_swapped_by_hand_are_updated_with_a_warning_and_then_hooked(plan):
    run = Run(**plan)
    old, run.model = run.model, copy.deepcopy(run.model)
    run.opt.param_groups[0]["params"] = list(run.model.parameters())
    with pytest.warns(FusestepWarning, match="their gradients stayed in memory"):
        run.loss().backward()
        run.finish()
    assert run.train(2).result() == Run().train().result()
    old(torch.arange(3)).backward()
    assert old.head.weight.grad is not None


@taking
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))], ids=["copy", "pickle"]
)
def test_a_copy_keeps_the_plan(plan, duplicate):
    run = Run(**plan).train(1)
    run.model, run.opt = duplicate((run.model, run.opt))
    run.scheduler.optimizer = run.opt
    run.backward()
    assert run.model.head.weight.grad is None
    run.finish()
    assert run.result() == Run().train(2).result()


@on_real_devices
@taking
def test_clipping_from_outside_is_refused_and_measuring_is_not(plan, place):
    helper = torch.nn.utils.clip_grad._clip_grads_with_norm_
    run, other = Run(device=place, **plan), Run()
    for each in (run, other):
        each.backward()
    with pytest.raises(InvalidOption, match="clip_grad_norm_ finds no gradients"):
        clip_grad_norm_(run.model.parameters(), 1.0)
    clip_grad_norm_(run.model.parameters(), math.inf)
    assert clip_grad_norm_(other.model.parameters(), 0.5) > 0.5 >= clip_grad_norm_(other.model.parameters(), 1.0)
    other.finish()
    assert run.finish() is None and torch.nn.utils.clip_grad._clip_grads_with_norm_ is helper
    run.backward()
    del run, each
    gc.collect()
    assert torch.nn.utils.clip_grad._clip_grads_with_norm_ is helper


@taking
@pytest.mark.parametrize("kind", [torch.optim.SGD, fusestep.SGD])
def test_an_optimizer_whose_gradients_another_has_taken_says_so(plan, kind):
    model = nn.Linear(16, 16)
    opt, _taker = kind(model.parameters()), fusestep.SGD(model.parameters(), **plan)
    model(torch.ones(16)).sum().backward()
    with pytest.warns(FusestepWarning, match="this SGD finds no gradients"):
        opt.step()
    _taker.step()


@taking
def test_hooks_come_back_after_the_tensors_were_swapped(plan):
    run = Run(**plan)
    for param in run.model.parameters():
        torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone(), param.requires_grad))
    run.opt.zero_grad()
    run.loss().backward()
    assert run.model.head.weight.grad is None
    run.finish()
    assert run.result() == Run().train(1).result()


def test_compiled_autograd_gives_the_same_with_a_warning():
    def story(**options):
        torch.manual_seed(0)
        model = nn.Linear(16, 16)
        opt = fusestep.AdamW(model.parameters(), **options)
        for _ in range(2):
            loss = model(torch.ones(16)).square().sum()
            with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
                loss.backward()
            opt.step()
            opt.zero_grad()
        return bits(model.weight)

    with pytest.warns(FusestepWarning, match="compiled autograd"):
        assert story(**IN_BACKWARD) == story()


def test_accelerate_in_mid_accumulation_does_not_hold_back_another_loop():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    run = Run(**IN_BACKWARD)
    with accelerator.accumulate():
        run.backward()
    assert run.model.head.weight.grad is None
    run.finish()
