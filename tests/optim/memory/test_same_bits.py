"""Every memory plan gives the bits of the ordinary step."""

import functools

import pytest
import torch
from harness import bits, no_waiting, on_real_devices
from plans import ALL, EIGHT_BIT, IN_BACKWARD, STATE, Run, clipping, every_plan, over
from torch import nn

import fusestep
from fusestep.integrations._adafactor import Adafactor

pytestmark = pytest.mark.usefixtures("small_rounds")


def schedule_free(params, **options):
    (opt := fusestep.ScheduleFreeAdamW(params, **options)).train()
    return opt


OPTIMIZERS = {
    "SGD": functools.partial(fusestep.SGD, lr=0.1, momentum=0.9, dampening=0.1),
    "SGD without state": fusestep.SGD,
    "AdamW": fusestep.AdamW,
    "cautious Adam": functools.partial(fusestep.Adam, cautious=True, amsgrad=True),
    "transformers' Adafactor": functools.partial(Adafactor, lr=0.01, relative_step=False, beta1=0.9),
    "Muon": fusestep.Muon.for_model,
    "NorMuon": fusestep.NorMuon.for_model,
    **{n: getattr(fusestep, n) for n in ("RMSprop", "Adagrad", "Lion", "Adan", "Adafactor", "LAMB")},
    "NAdam with an average": functools.partial(fusestep.NAdam, ema_decay=0.9),
    "schedule-free": schedule_free,
    "StableAdamW": functools.partial(fusestep.StableAdamW, lr=0.01),
    "CAME": functools.partial(fusestep.CAME, lr=0.01),
    "LARS": functools.partial(fusestep.LARS, momentum=0.9, weight_decay=0.1),
}


def assert_same(plan, steps=3, parts=1, **options):
    expected = Run(**options).train(steps, parts).result()
    run = Run(**options, **plan).train(steps, parts)
    assert run.result() == expected
    return run


@on_real_devices
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_rule(name, place):
    options = {"build": OPTIMIZERS[name], "device": place, "dtype": torch.bfloat16, "state_dtype": torch.int8}
    for guard, plans in (({}, [IN_BACKWARD, IN_BACKWARD | STATE]), ({"max_grad_norm": 0.05}, [STATE, ALL])):
        expected = Run(**options, **guard).train().result()
        for plan in plans:
            assert Run(**options, **guard, **plan).train().result() == expected


@on_real_devices
def test_offloaded_state_gives_the_same_weights_to_evaluate(place):
    results = []
    for plan in ({}, STATE):
        run = Run(schedule_free, place, torch.bfloat16, ema_decay=0.9, **plan).train()
        with run.opt.averaged():
            averages = run.weights(), [bits(run.opt.master(param)) for param in run.model.parameters()]
        run.opt.eval()
        results.append((averages, run.result()))
    assert results[0] == results[1]


@on_real_devices
@over([STATE, ALL])
def test_prodigy_whose_sums_span_all_rounds(plan, place):
    run = assert_same(plan, steps=6, build=fusestep.Prodigy, device=place, max_grad_norm=1.0, d0=1e-4)
    assert run.opt.param_groups[0]["d"] > 1e-4


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "storage", [{}, {"state_dtype": torch.bfloat16, "master_weights": "nearest"}, EIGHT_BIT], ids=str
)
def test_every_storage_in_pieces(storage, dtype, place):
    for plan in (ALL, IN_BACKWARD | STATE):
        run = assert_same(plan, device=place, dtype=dtype, nonfinite="skip", **storage)
        (launcher,) = run.opt._plans.plan.launchers
        assert len(launcher.backend.entries) > len(launcher.params)


@over([ALL, IN_BACKWARD | STATE])
def test_every_back_end_with_accumulation(plan, device, interpreted):
    options = {"device": device, "dtype": torch.bfloat16, "width": 8, "loss_scale": 8.0, **EIGHT_BIT}
    assert_same(
        plan,
        steps=2 - interpreted,
        parts=2,
        **options,
        **({"nonfinite": "skip"} if "in_backward" in plan else clipping(plan)),
    )


@on_real_devices
@every_plan
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("parts", [1, 3])
def test_accumulation_and_checkpointing_with_shared_weights(plan, reentrant, parts, place):
    assert_same(plan, parts=parts, reentrant=reentrant, device=place, dtype=torch.bfloat16, **clipping(plan))


@on_real_devices
@every_plan
def test_freezing_new_groups_and_layers_that_come_and_go(plan, place):
    def story(**options):
        run = Run(device=place, **clipping(plan), **options).train(1)
        run.model.blocks[0].requires_grad_(False)
        run.train(1).model.frozen.requires_grad_()
        run.train(1).model.order = [0, 2]
        run.train(1).model.blocks[0].requires_grad_()
        run.model.blocks.append(nn.Linear(16, 16).to(place))
        run.model.order = [0, 1, 3]
        run.opt.add_param_group({"params": run.model.blocks[3].named_parameters(prefix="new"), "lr": 0.1})
        run.backward()
        freed = all(param.grad is None for param in run.model.parameters())
        run.finish()
        return run.result(), freed

    assert story(**plan) == (story()[0], plan != STATE)


@on_real_devices
@every_plan
def test_odd_layouts_dtypes_and_sizes(plan, place):
    def story(**options):
        torch.manual_seed(0)
        values = [torch.randn(40, 60)[:, ::2], torch.randn(30, 40).t(), torch.randn(700, dtype=torch.complex64)]
        values += [torch.randn(0, 3), torch.randn(()), torch.randn(4, 3, 8, 8).to(memory_format=torch.channels_last)]
        values += [torch.randn(900, dtype=torch.bfloat16) for _ in range(2)]
        params = [
            nn.Parameter(torch.empty_strided(v.shape, v.stride(), dtype=v.dtype, device=place).copy_(v)) for v in values
        ]
        params[-2].grad_dtype, params[-1].grad_dtype = torch.float32, None
        opt, plans = fusestep.AdamW(params, nonfinite="skip", **options), []
        for _ in range(3):
            sum(param.abs().square().sum() for param in params).backward()
            opt.step()
            opt.zero_grad()
            plans.append(opt._plans.plan)
        assert plans[0] is plans[2] and opt.step_count == 3
        return [bits(opt.master(param)) for param in params], bits(opt.grad_norm)

    assert story(**plan) == story()


@on_real_devices
@every_plan
def test_gradients_that_were_set_by_hand(plan, place):
    def story(**options):
        run = Run(device=place, **clipping(plan), **options)
        run.backward()
        run.model.unused.grad = torch.ones_like(run.model.unused)
        run.finish()
        for param in run.model.blocks.parameters():
            param.grad = param.detach().sin()
        run.finish()
        run.finish()  # with no gradient at all
        return run.result()

    assert story(**plan) == story()


@on_real_devices
@every_plan
def test_state_that_is_edited_or_a_model_that_is_cast_between_steps(plan, place):
    def story(**options):
        run = Run(device=place, **options).train(1)
        first, second = run.model.blocks[0][1].weight, run.model.blocks[1][1].weight
        run.opt.state[first]["exp_avg"].mul_(3)
        run.train(1).opt.state[first]["exp_avg"] = torch.ones_like(first)
        del run.opt.state[second]
        run.train(1).model.head.weight.data = run.model.head.weight.data * 2
        run.train(1).model.bfloat16()
        return run.train(2).result()

    assert story(**plan) == story()


@on_real_devices
@over([STATE, ALL])
@pytest.mark.parametrize("scaler", [False, True])
def test_a_whole_step_is_skipped_and_the_loss_scale_falls(plan, scaler, place):
    def story(**options):
        run = Run(device=place, **({} if scaler else {"loss_scale": "dynamic"}), **options)
        amp, scales = torch.amp.GradScaler(place, enabled=scaler), []
        for factor in (1.0, float("inf"), 1.0, 1.0):
            amp.scale(run.opt.scale(run.loss() * factor)).backward()
            amp.step(run.opt)
            amp.update()
            run.opt.zero_grad()
            scales.append(amp.get_scale() if scaler else float(run.opt.loss_scale))
        assert scales == [2**16, 2**15, 2**15, 2**15]
        return run.result()[:3]

    assert story(**plan) == story()


@on_real_devices
def test_changes_between_backward_and_the_step_reach_gradients_on_the_host(place):
    def story(**options):
        run = Run(device=place, **options).train(1)
        run.backward()
        run.opt.max_grad_norm = 0.01
        run.opt.param_groups[0].update(amsgrad=True, lr=0.1)  # which needs a new plan
        run.model.blocks[0].requires_grad_(False)  # whose gradients still count
        fusestep.set_requires_grad(run.model.blocks[1][1].weight, False)  # whose gradient does not
        run.finish()
        run.backward()
        run.opt.zero_grad()
        return run.train(1).result()

    assert story(**ALL) == story()


@pytest.mark.gpu
@every_plan
@pytest.mark.parametrize("build", [fusestep.AdamW, fusestep.Muon.for_model], ids=["AdamW", "Muon"])
def test_large_tensors_while_the_host_runs_far_ahead(plan, build, monkeypatch):
    monkeypatch.undo()  # the real sizes of rounds and buckets

    def story(**options):
        torch.manual_seed(0)
        layers = (nn.Linear(*sizes) for _ in range(6) for sizes in ((1024, 4096), (4096, 1024)))
        model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
        guard = {"nonfinite": "skip"} if "in_backward" in plan else clipping(plan)
        opt = build(
            model if build != fusestep.AdamW else model.parameters(), state_dtype=torch.int8, **guard, **options
        )
        x = torch.randn(64, 1024, device="cuda", dtype=torch.bfloat16)

        def step():
            with opt.accumulating():
                model(x).square().mean().backward()
            model(x + 1).square().mean().backward()
            opt.step()
            opt.zero_grad()

        step()
        torch.cuda._sleep(1 << 28)
        with no_waiting():
            for _ in range(2):
                step()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            step()
            state = [bits(value) for param in model.parameters() for value in opt.state[param].values()]
            return state, list(map(bits, model.parameters())), bits(opt.grad_norm)

    assert story(**plan) == story()
