"""The optimizers of ``references.py``: against their references in float64, and in all that AdamW can do."""

import copy
import inspect
import io
import math
import pickle
import warnings

import pytest
import torch
from harness import assert_follows, bits, gpu_kernels, no_waiting, on_real_devices, oracle, parameters, snapshot, twins
from references import FIRST, TABLE, Row, rows
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from training import frozen

import fusestep
from fusestep.checkpoint import conversion

SHAPES = [(), (40,), (33, 20), (3, 5, 7)]
CONVOLUTIONS = [(6, 4, 3, 3), (6, 4, 1, 1)]


def descend(params, scale=1.0):
    """Give noisy gradients of a bowl. They are related from step to step, as Prodigy's estimate needs."""
    for param in params:
        noise = torch.randn(param.shape, dtype=torch.float64).to(param.device)
        param.grad = ((param.detach() + 0.5 * noise) * scale).to(param.dtype)


def train(opt, params, steps, seed=0):
    torch.manual_seed(seed)
    for _ in range(steps):
        descend(params)
        opt.step()
    return opt


def everything(opt):
    return snapshot(opt), frozen(opt.state_dict()["param_groups"])


def check_follows(row, params, tolerance):
    opt, reference = row.ours(params), oracle(row.theirs, params)
    for step in range(6):
        if step == 3:
            opt.max_grad_norm = 8.0
        descend(params, 1 + step % 3)
        opt.step()
        reference.step(opt.max_grad_norm)
        for group in (opt.param_groups[0], reference.optimizer.param_groups[0]):
            group["lr"] = group["lr"] and group["lr"] * 0.9
    assert_follows(opt, params, reference, tolerance)

    ours, theirs = opt.torch_state_dict(), reference.optimizer.state_dict()
    for key, entry in theirs["state"].items():
        assert entry.keys() <= ours["state"][key].keys()
        for name in entry.keys() & opt.state[params[key]].keys():
            actual, expected = (torch.as_tensor(side[name]).cpu().double() for side in (ours["state"][key], entry))
            torch.testing.assert_close(actual, expected, rtol=20 * tolerance, atol=tolerance, msg=name)
    for name in theirs["param_groups"][0].keys() & {"d", "d_max", "d_hat", "d_numerator", "d_denom", "k", "step"}:
        assert float(ours["param_groups"][0][name]) == pytest.approx(float(theirs["param_groups"][0][name]), rel=1e-3)
    if row.name == "Prodigy" and row in FIRST:
        assert opt.param_groups[0]["d"] > row.options["d0"]


@rows(FIRST)
def test_follows_its_reference_on_every_back_end(row, device):
    check_follows(row, parameters(device, SHAPES), 1e-5)


@on_real_devices
@rows(TABLE)
def test_every_option_follows_the_reference_in_float64(row, place):
    check_follows(row, parameters(place, SHAPES, torch.float64), 1e-11)


@on_real_devices
@rows(FIRST)
def test_large_tensors_of_every_dtype_and_layout_follow_the_reference(row, place):
    shapes = [(300, 2100), (2100, 16), (16, 4096), (70_000,), (2, 130, 260), (24, 8, 3, 3), (4, 3, 7, 7), (40, 8, 1, 1)]
    params = parameters(place, shapes, torch.bfloat16) + parameters(place, [(200, 136), (3, 50)], torch.float16)
    for param in params[5:8]:
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    params[-2].data = params[-2].data.T.contiguous().T
    # With so many elements, one may lie within rounding of the point where a sign flips.
    opt, reference = row.ours(params, max_grad_norm=500.0), oracle(row.theirs, params, 500.0)
    for _ in range(3):
        descend(params)
        opt.step()
        reference.step()
    for param, expected in zip(params, reference.params, strict=True):
        assert ((opt.master(param).cpu() - expected).abs() > 3e-5).float().mean() < 1e-4


@rows(FIRST)
def test_takes_the_arguments_and_defaults_of_its_reference(row):
    ours, theirs = (inspect.signature(c).parameters for c in (type(row.ours(parameters("cpu"))), row.their_class()))
    if "cautious" in row.options:
        assert ours["cautious"].default is False
        return
    differences = {
        name for name in theirs if (ours[name].kind, ours[name].default) != (theirs[name].kind, theirs[name].default)
    }
    assert list(ours)[: len(theirs)] == list(theirs) and differences <= {"max_grad_norm"}


@rows(TABLE)
def test_state_dicts_go_to_the_reference_and_come_from_it(row):
    params = parameters("cpu", SHAPES[1:], torch.float64)
    params[0].data.zero_()  # prodigyopt then keeps its first weights as one number
    expected, relay = twins(params), twins(params)
    train(train(row.theirs(expected), expected, 4), expected, 2, seed=1)

    first = train(row.theirs(params), params, 4)
    second = row.ours(params)
    second.load_state_dict(first.state_dict())
    train(second, params, 2, seed=1)

    third = row.theirs(relay)
    third.load_state_dict(train(row.ours(relay), relay, 4).torch_state_dict())
    train(third, relay, 2, seed=1)
    for result in (params, relay):
        torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-9)


@on_real_devices
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.int8], ids=str)
@rows(FIRST)
def test_a_skip_changes_nothing_and_a_resumed_run_has_every_bit(
    row, state_dtype, place, narrow_small_tensors, tmp_path
):
    def start():
        torch.manual_seed(3)
        params = parameters(place, [(40,), (33, 20), CONVOLUTIONS[0]], torch.bfloat16)
        return nn.ParameterList(params), row.ours(params, max_grad_norm=5.0, state_dtype=state_dtype)

    model, opt = start()
    before = everything(train(opt, model, 3))
    model[1].grad[2, 3] = math.nan
    opt.step()
    assert opt.skipped and everything(opt) == before

    fusestep.save(tmp_path / "run.safetensors", model=model, optimizer=opt)
    torch.save([model.state_dict(), opt.state_dict()], file := io.BytesIO())
    copies = [pickle.loads(pickle.dumps((model, opt))), copy.deepcopy((model, opt)), start(), start()]
    fusestep.load(tmp_path / "run.safetensors", model=copies[2][0], optimizer=copies[2][1])
    for part, saved in zip(copies[3], torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(saved)
    expected = everything(train(opt, model, 2, seed=1))
    assert all(everything(train(other, params, 2, seed=1)) == expected for params, other in copies)


@on_real_devices
@rows([row for row in FIRST if row.name not in ("Adafactor", "ASGD")])
def test_narrow_state_stays_near_float32(row, place):
    results = []
    for state_dtype in (torch.float32, torch.int8):
        torch.manual_seed(0)
        params = parameters(place, [(100, 70), (5000,), (64, 8, 3, 3)])
        start = torch.cat([param.detach().flatten() for param in params])
        opt = train(row.ours(params, state_dtype=state_dtype), params, 8)
        results.append(torch.cat([param.detach().flatten() for param in params]) - start)
    assert any(key.endswith(":codes") for key in opt.state[params[0]])
    assert 0 < (results[1] - results[0]).norm() / results[0].norm() < (0.25 if row.name == "Lion" else 0.1)


@on_real_devices
def test_one_optimizer_mixes_them_all(place):
    singles = [row.ours(parameters(place, SHAPES[1:3])) for row in FIRST]
    groups = [
        {**opt.param_groups[0], "params": twins(opt.param_groups[0]["params"]), "rule": opt._rule} for opt in singles
    ]
    mixed = fusestep.SGD(groups)
    for step in range(3):
        for opt, group in zip(singles, groups, strict=True):
            train(opt, opt.param_groups[0]["params"], 1, step)
            torch.manual_seed(step)
            descend(group["params"])
        mixed.step()
    for opt, group in zip(singles, groups, strict=True):
        assert list(map(bits, group["params"])) == list(map(bits, opt.param_groups[0]["params"]))


@rows(FIRST)
def test_the_state_of_any_other_optimizer_is_refused(row):
    params = parameters("cpu", SHAPES[1:3])
    opt = train(row.ours(params), params, 1)
    before = everything(opt)
    for other in (other for other in FIRST if other.name != row.name):
        # Nothing in a state dict of another package tells AdamW's from RAdam's.
        for build in (other.ours, other.theirs)[: 1 if {row.name, other.name} == {"RAdam", "AdamW"} else 2]:
            source = twins(params)
            with pytest.raises((fusestep.GroupMismatch, fusestep.InvalidState, fusestep.InvalidOption)):
                opt.load_state_dict(train(build(source), source, 1).state_dict())
    assert everything(opt) == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adafactor", {"beta2_decay": 0.1}, "beta2_decay=0.1.*at most 0"),
        ("Adafactor", {"d": 0.5}, "d=0.5.*at least 1"),
        ("Adafactor", {"eps": (None, None)}, "eps="),
        ("Adafactor", {"eps": 1e-3}, "give 2 numbers"),
        ("transformers.Adafactor", {"lr": 0.1}, "relative_step=False, or no lr"),
        ("transformers.Adafactor", {"relative_step": False}, "needs a learning rate"),
        ("transformers.Adafactor", {"lr": 0.1, "relative_step": False, "warmup_init": True}, "warmup_init"),
        ("CAME", {"lr": None}, "lr=None"),
        ("CAME", {"clip_threshold": 0}, "above 0"),
        ("CAME", {"betas": (0.9, 0.9, 1.1)}, "at most 1"),
        ("LAMB", {"lr": 0.0, "corrected_weight_decay": True}, "max_lr_snapshot"),
        ("LARS", {"nesterov": True}, "nesterov"),
        ("StableAdamW", {"gradient_release": True}, "gradient_release"),
        ("Prodigy", {"slice_p": 11}, "slice_p=11.*state_dtype"),
        ("Prodigy", {"d0": 0.0}, "d0=0.0.*above 0"),
        ("Rprop", {"etas": (1.1, 1.2)}, "etas=.*below 1"),
        ("Adadelta", {"rho": 1.5}, "rho=1.5.*at most 1"),
        ("AdEMAMix", {"betas": (0.9, 0.999)}, "give 3 numbers"),
        ("Lion", {"cautious": "yes"}, "True or False"),
        ("AdamW", {"max_tensor_norm": 0}, "max_tensor_norm=0"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, options, message):
    with pytest.raises(fusestep.InvalidOption, match=message):
        next(row for row in FIRST if row.name == name).ours(parameters("cpu"), **options)


@pytest.mark.parametrize(("name", "switch"), [("Lion", "corrected_weight_decay"), ("Adan", "no_prox")])
def test_the_state_of_timm_s_optimizer_loads_unless_it_has_a_switch_that_ours_lacks(name, switch):
    row = Row(name, f"timm.optim.{name.lower()}.{name}", {"lr": 0.01, "weight_decay": 0.1})
    params = parameters("cpu", SHAPES[1:], torch.float64)
    expected = twins(params)
    train(train(row.theirs(expected), expected, 3), expected, 2, seed=1)
    (opt := row.ours(params)).load_state_dict(saved := train(row.theirs(params), params, 3).state_dict())
    train(opt, params, 2, seed=1)
    torch.testing.assert_close(params, expected, rtol=1e-9, atol=1e-9)
    saved["param_groups"][0][switch] = True
    with pytest.raises(fusestep.InvalidState, match=f"{switch}=True"):
        opt.load_state_dict(saved)


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
def test_the_state_dict_of_an_optimizer_that_has_not_stepped_trains_alike_in_torch(name):
    params = parameters("cpu")
    ours, theirs = (
        getattr(fusestep, name)(params, torch.tensor([0.25])),
        getattr(torch.optim, name)(others := twins(params)),
    )
    theirs.load_state_dict(ours.state_dict())
    train(ours, params, 2), train(theirs, others, 2)
    torch.testing.assert_close(params, others)


def test_damaged_factors_are_refused_by_name():
    params = parameters("cpu", [(6, 4)])
    opt = train(fusestep.Adafactor([("weight", params[0])]), params, 1)
    for value, message in (
        (torch.ones(4, 1), r"'row_var' for 'weight'.*needs \(6, 1\)"),
        (-torch.ones(6, 1), "negative"),
    ):
        saved = copy.deepcopy(opt.state_dict())
        saved["state"][0]["row_var"] = value
        with pytest.raises(fusestep.FusestepError, match=message):
            opt.load_state_dict(saved)


def test_factored_rules_refuse_complex_matrices_and_the_others_see_real_pairs():
    params = parameters("cpu", [(5, 3)], torch.complex64)
    with pytest.raises(fusestep.InvalidTensor, match="is complex"):
        fusestep.Adafactor(params)
    real = nn.Parameter(torch.view_as_real(params[0].detach()).clone())
    real.grad = torch.view_as_real(params[0].grad)
    for group in (params, [real]):
        fusestep.LAMB(group, caution=True).step()
    assert torch.equal(torch.view_as_real(params[0]), real)


def test_adafactor_takes_the_epsilon_of_its_arithmetic():
    params = parameters("cpu", [(9, 8), (9,)])
    expected = twins(params)
    for opt, group in ((fusestep.Adafactor(params), params), (torch.optim.Adafactor(expected), expected)):
        torch.manual_seed(0)
        descend(group, 1e-7)
        opt.step()
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-6)


def test_the_schedule_of_transformers_reads_the_rate():
    transformers = pytest.importorskip("transformers")
    rates = []
    for build in (FIRST[1].ours, FIRST[1].theirs):
        torch.manual_seed(0)
        opt = build(params := parameters("cpu"))
        for param in params:
            param.grad = None
        schedule = transformers.optimization.AdafactorSchedule(opt)
        for _ in range(2):
            train(opt, params, 1)
            schedule.step()
        rates.append(float(schedule.get_last_lr()[0]))
    assert rates[0] == pytest.approx(rates[1], rel=1e-5)


def test_stable_adamw_takes_the_betas_of_a_group_as_optimi_spells_them():
    assert fusestep.StableAdamW([{"params": parameters("cpu"), "beta2": 0.5}], 0.1).param_groups[0]["betas"] == (
        0.9,
        0.5,
    )


@pytest.mark.parametrize("limit", [None, 30.0])
def test_max_tensor_norm_clips_each_gradient_and_guards_the_step(limit, device):
    params = parameters(device, [(5,), (33, 7), (2100,)])
    params[2].grad *= 1 if limit else 1e30  # its squares overflow float32
    expected = [param.detach().cpu().double().requires_grad_() for param in params]
    for twin, param in zip(expected, params, strict=True):
        twin.grad = param.grad.cpu().double()
    norm = nn.utils.clip_grad_norm_(expected, limit or math.inf)
    for twin in expected:
        nn.utils.clip_grad_norm_(twin, 4.0)
    torch.optim.SGD(expected, lr=1.0).step()

    opt = fusestep.SGD(params, lr=1.0, max_grad_norm=limit, max_tensor_norm=1.0)
    opt.max_tensor_norm = 4.0
    opt.step()
    torch.testing.assert_close([param.detach().cpu().double() for param in params], expected, rtol=0, atol=1e-6)
    assert opt.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6) and "each tensor to norm 4" in opt.explain()
    before = snapshot(opt)
    params[0].grad[0] = math.inf
    opt.step()
    assert opt.skipped and snapshot(opt) == before and "max_tensor_norm" not in opt.state_dict()["param_groups"][0]


def test_a_rule_keeps_its_own_keyword_called_max_tensor_norm():
    own = fusestep.rule(lambda param, grad, *, max_tensor_norm: param - max_tensor_norm)
    opt = fusestep.FusedOptimizer(params := parameters("cpu", [(3,)]), own, max_tensor_norm=2.0)
    expected = params[0].detach() - 2
    opt.step()
    assert torch.equal(params[0], expected) and opt.state_dict()["param_groups"][0]["max_tensor_norm"] == 2


def test_explain_counts_the_bytes_of_every_pass_and_scratch_is_small():
    shapes = [(1024, 1024), (256, 64, 3, 3), (512, 256, 1, 1)]
    opt = fusestep.Adafactor(parameters("cpu", shapes[:1]), max_grad_norm=1.0)
    opt.step()
    assert "8 bytes held and 28 moved" in opt.explain() and "MB of scratch memory" in opt.explain()
    for shape in shapes:
        opt = fusestep.CAME(params := parameters("cpu", [shape]), lr=0.1)
        opt.step()
        assert sum(buffer.nbytes for buffer in opt._plans.plan.launchers[0].scratch) < 0.03 * params[0].nbytes


@rows(FIRST)
def test_the_result_does_not_depend_on_the_number_of_threads(row):
    results, threads = [], torch.get_num_threads()
    for count in (1, 3):
        torch.manual_seed(0)
        params = parameters("cpu", [(70_000,), (300, 2100), (3, 5, 7), ()])
        torch.set_num_threads(count)
        try:
            results.append(everything(train(row.ours(params), params, 2)))
        finally:
            torch.set_num_threads(threads)
    assert results[0] == results[1]


@on_real_devices
@rows(FIRST)
def test_a_captured_step_has_the_eager_bits(row, place):
    results = []
    for captured in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(place)
        opt = row.ours(model.parameters(), max_grad_norm=1.0)

        def step(x, model=model, opt=opt):
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()

        step = fusestep.capture(model, opt)(step) if captured else step
        for index in range(10):
            step(torch.randn(5, 6, device=place) * (math.nan if index == 8 else 1))
        results.append(everything(opt))
    assert results[0] == results[1] and step.stats.replays >= 5


@pytest.mark.gpu
@rows(FIRST)
def test_launches_do_not_grow_with_the_tensors_and_nothing_waits(row):
    launches = []
    for copies in (1, 40):
        params = parameters("cuda", [(300,), (300, 520), (8, 4, 3, 3)] * copies)
        opt = row.ours(params, max_grad_norm=1.0)
        with no_waiting():
            opt.step()
            opt.step()
        launches.append(len(gpu_kernels(opt.step)))
    assert launches[0] == launches[1] < 32


@rows(FIRST)
def test_a_checkpoint_continues_in_the_reference_and_convert_warns_where_its_file_would_not(row, tmp_path):
    model = nn.ParameterList(parameters("cpu", SHAPES[1:], torch.float64))
    opt = train(row.ours(model.parameters()), model, 3)
    fusestep.save(path := tmp_path / "run.safetensors", model=model, optimizer=opt)
    loaded, direct = copy.deepcopy(model), copy.deepcopy(model)
    fusestep.load(path, model=loaded, optimizer=(reference := row.theirs(loaded.parameters())))
    train(opt, model, 2, seed=1)
    train(reference, loaded, 2, seed=1)
    torch.testing.assert_close(list(loaded), list(model))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        conversion.convert(path, tmp_path / "run.pt", False, False)
    if not any("would misread" in str(warning.message) for warning in caught):
        (reference := row.theirs(direct.parameters())).load_state_dict(torch.load(tmp_path / "run.pt")["optimizer"])
        train(reference, direct, 2, seed=1)
        torch.testing.assert_close(list(direct), list(model))


@pytest.mark.parametrize(
    ("source", "target"),
    [(FIRST[0].ours, FIRST[1].theirs), (FIRST[1].ours, FIRST[0].theirs), (FIRST[-2].ours, torch.optim.AdamW)],
)
def test_a_checkpoint_is_refused_by_a_namesake_with_other_mathematics(source, target, tmp_path):
    params = parameters("cpu")
    fusestep.save(tmp_path / "run.safetensors", optimizer=train(source(params), params, 1))
    with pytest.raises(fusestep.GroupMismatch):
        fusestep.load(tmp_path / "run.safetensors", optimizer=target(params))


@rows(FIRST)
def test_torchs_flattened_state_dict_comes_back(row):
    model, options = nn.Linear(5, 6), StateDictOptions(flatten_optimizer_state_dict=True)
    params = list(model.parameters())
    before = snapshot(opt := train(row.ours(params), params, 2))
    set_optimizer_state_dict(model, opt, get_optimizer_state_dict(model, opt, options=options), options=options)
    assert snapshot(opt) == before


def test_a_group_may_spell_cautious_as_timm_does():
    (group,) = fusestep.AdamW([{"params": parameters("cpu"), "caution": True}]).param_groups
    assert group["cautious"] and "caution" not in group
