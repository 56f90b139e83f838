"""Wrappers, hand edits and config files work wherever they work with torch.optim, which is the oracle."""

import copy
import io

import pytest
import torch
from harness import bits, new_gradients, on_real_devices, parameters, snapshot, twins
from wrappers import Forwarding, lookahead

import fusestep

NAMES = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Muon")


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def train(opt, steps):
    for step in steps:
        torch.manual_seed(step)
        new_gradients([param for group in opt.param_groups for param in group["params"]])
        opt.step()


def under_both(run):
    """Run ``run(library)`` for fusestep and for torch, and compare the tensors that it returns."""
    results = []
    for library in (fusestep, torch.optim):
        torch.manual_seed(0)
        results.append([tensor.detach() for tensor in run(library)])
    torch.testing.assert_close(*results)


# GradScaler


def in_fabric(opt):
    return pytest.importorskip("lightning").Fabric(accelerator="cpu").setup_optimizers(opt)


def in_lightning(opt):
    wrapper = pytest.importorskip("lightning.pytorch.core.optimizer").LightningOptimizer(opt)
    wrapper.step = lambda: opt.step()  # its own step needs a running Trainer
    return wrapper


def sharing_attributes(opt):
    wrapper = object.__new__(type("Wrapper", (type(opt),), {"step": lambda self: opt.step()}))
    vars(wrapper).update(vars(opt))
    return wrapper


WRAPPERS = [lambda opt: opt, in_fabric, in_lightning, sharing_attributes, Forwarding, lookahead]


@on_real_devices
@pytest.mark.parametrize("wrap", [*WRAPPERS, lambda opt: Forwarding(in_fabric(opt))])
def test_a_scaler_unscales_and_skips_through_any_wrapper(wrap, place):
    param = torch.nn.Parameter(torch.zeros(1, device=place))
    opt, scaler = wrap(fusestep.SGD([param], lr=0.1)), torch.amp.GradScaler(place)
    for gradient, weight, scale in ((1.0, -0.1, 65536), (torch.inf, -0.1, 32768), (1.0, -0.2, 32768)):
        param.grad = None
        scaler.scale(param.sum() * gradient).backward()
        scaler.step(opt)
        scaler.update()
        assert (param.item(), scaler.get_scale()) == (pytest.approx(weight), scale)


def test_without_a_wrapper_the_step_itself_unscales():
    (param,) = parameters("cpu", [(2,)])
    original = fusestep.SGD([param])
    for opt in (original, copy.copy(original)):
        param.grad, scaler = None, torch.amp.GradScaler("cpu")
        scaler.scale(param.sum()).backward()
        scaler.step(opt)
        assert param.grad.tolist() == [65536, 65536]


# What others keep in our state


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_lookahead_resumes_exactly(dtype, place):
    params = parameters(place, dtype=dtype)
    first = lookahead(fusestep.AdamW(params, lr=0.1), k=2)
    train(first, range(3))
    second = lookahead(fusestep.AdamW(twins(params)), k=2)
    second.load_state_dict(through_a_file(first.state_dict()))
    for opt in (first, second):
        train(opt, range(3, 7))
    assert snapshot(first._base_optimizer) == snapshot(second._base_optimizer)


@pytest.mark.parametrize(("source", "target"), [(fusestep, torch.optim), (torch.optim, fusestep)])
def test_lookahead_passes_between_the_libraries(source, target):
    params = parameters("cpu")
    first = source.AdamW(params, lr=0.1)
    train(wrapped := lookahead(first, k=2), range(3))
    second = lookahead(target.AdamW(copies := twins(params)), k=2)
    second.load_state_dict(through_a_file(first.torch_state_dict() if source is fusestep else first.state_dict()))
    for opt in (wrapped, second):
        train(opt, range(3, 7))
    torch.testing.assert_close(copies, params)


@on_real_devices
@pytest.mark.parametrize("method", ["state_dict", "torch_state_dict"])
@pytest.mark.parametrize("steps", [0, 2])
def test_any_entry_survives_a_state_dict(steps, method, place):
    params = parameters(place)
    source = fusestep.AdamW(params)
    train(source, range(steps))
    extra = {"old_p": torch.ones(5, dtype=torch.half), "nested": {"list": [torch.arange(3), 2]}, "count": 7}
    source.state[params[0]].update(extra)
    source.state["global"] = {"calls": 3}

    target = fusestep.AdamW(copies := twins(params))
    target.load_state_dict(through_a_file(getattr(source, method)()))
    for _ in range(2):
        loaded = {key: target.state[copies[0]][key] for key in extra}
        torch.testing.assert_close(loaded, extra, check_device=False)
        assert loaded["old_p"].device == loaded["nested"]["list"][0].device == params[0].device
        assert target.state["global"] == {"calls": 3}
        train(target, [5])
    assert target.state[copies[0]]["step"] == steps + 2


def test_entries_that_belong_to_no_parameter_survive_a_checkpoint(tmp_path):
    model = torch.nn.Linear(2, 2)
    source, target = fusestep.AdamW(model.parameters()), fusestep.AdamW(model.parameters())
    train(source, [0])
    source.state.update({"total": torch.ones(2), "calls": 3, "nested": {"a": torch.zeros(1)}})
    fusestep.CheckpointManager(tmp_path, model=model, optimizer=source).save()
    fusestep.CheckpointManager(tmp_path, model=model, optimizer=target).resume()
    torch.testing.assert_close(
        *({key: opt.state[key] for key in ("total", "calls", "nested")} for opt in (source, target))
    )


def test_another_optimizers_state_is_not_taken_for_a_wrappers():
    params = parameters("cpu")
    train(adam := torch.optim.Adam(params), [0])
    saved = adam.state_dict()
    with pytest.raises(fusestep.GroupMismatch, match="exp_avg_sq"):
        fusestep.Lion(params).load_state_dict(saved)
    saved["state"] = {key: {"m": entry["exp_avg"], "v": entry["exp_avg_sq"]} for key, entry in saved["state"].items()}
    with pytest.raises(fusestep.GroupMismatch, match="'m'"):
        fusestep.Adam(params).load_state_dict(saved)


def test_groups_that_torchs_loader_made_from_our_state_dict_can_be_stepped():
    def run(library):
        opt = library.AdamW(params := parameters("cpu"))
        train(opt, [0])
        torch.optim.Optimizer.load_state_dict(opt, copy.deepcopy(opt.state_dict()))  # as a wrapper's default does
        train(opt, [1])
        opt.load_state_dict(opt.state_dict())
        train(opt, [2])
        return params

    under_both(run)


# Hand edits

SGD_EDITS = {
    "a new entry": lambda opt, p: opt.state.__setitem__(p, {"momentum_buffer": torch.full_like(p, 3.0)}),
    "a new buffer": lambda opt, p: opt.state[p].update(momentum_buffer=torch.full_like(p, 3.0)),
    "a buffer of zeros": lambda opt, p: opt.state.__setitem__(p, {"momentum_buffer": torch.zeros_like(p)}),
    "no buffer": lambda opt, p: opt.state[p].pop("momentum_buffer", None),
    "a buffer of None": lambda opt, p: opt.state[p].update(momentum_buffer=None),
    "no state": lambda opt, p: opt.state.clear(),
}


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("edit", SGD_EDITS)
def test_edits_of_sgds_buffer(edit, steps, reload):
    def run(library):
        opt = library.SGD(params := parameters("cpu"), lr=0.1, momentum=0.9, dampening=0.5)
        train(opt, range(steps))
        SGD_EDITS[edit](opt, params[0])
        if reload:
            opt.load_state_dict(through_a_file(opt.state_dict()))
        train(opt, range(steps, steps + 2))
        return params

    under_both(run)


def test_momentum_that_is_switched_on_starts_at_the_gradient():
    def run(library):
        opt = library.SGD(params := parameters("cpu"), lr=0.1, dampening=0.5)
        train(opt, range(2))
        opt.param_groups[0]["momentum"] = 0.9
        train(opt, range(2, 4))
        return params

    under_both(run)


def test_a_buffer_given_after_a_skipped_first_step_is_used(device):
    (param,) = parameters(device, [(2,)])
    opt = fusestep.SGD([param], lr=1.0, momentum=0.5, nonfinite="skip")
    param.grad.fill_(torch.nan)
    opt.step()
    opt.state[param]["momentum_buffer"] = torch.full_like(param, 4.0)
    param.grad.fill_(1.0)
    opt.step()
    assert opt.state[param]["momentum_buffer"].tolist() == [3.0, 3.0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_moments_can_be_cut_and_grown_without_our_entries(in_place, dtype):
    """As renderers prune and split their points. The result is that of an optimizer given only the new moments."""
    (param,) = parameters("cpu", [(6, 3)], dtype)
    opt = fusestep.AdamW([param], lr=0.1)
    train(opt, range(2))
    for rows in ([0, 2, 5], [0, 1, 2, 0, 1]):
        entry = opt.state.pop(param)
        entry.update({key: entry[key][rows] for key in ("exp_avg", "exp_avg_sq")})
        if in_place:
            param.data, param.grad = param.data[rows], None
        else:
            param = opt.param_groups[0]["params"][0] = torch.nn.Parameter(param.detach()[rows])
        opt.state[param] = entry

        expected = fusestep.AdamW(copies := [torch.nn.Parameter(param.detach().clone())], lr=0.1)
        expected.state[copies[0]] = {key: entry[key].clone() for key in ("step", "exp_avg", "exp_avg_sq")}
        for each in (opt, expected):
            train(each, [3])
        assert bits(opt.master(param)) == bits(expected.master(copies[0]))


def test_state_that_was_cast_by_hand_trains_on():
    params = parameters("cpu", dtype=torch.bfloat16)
    opt, expected = fusestep.AdamW(params), fusestep.AdamW(copies := twins(params))
    train(opt, [0])
    train(expected, [0])
    for param, twin in zip(params, copies, strict=True):
        opt.state[param].update({key: value.float() for key, value in opt.state[param].items()})
        del expected.state[twin]["master_remainder"]
    train(opt, [1])
    train(expected, [1])
    assert list(map(bits, map(opt.master, params))) == list(map(bits, map(expected.master, copies)))


def test_state_copied_to_a_new_parameter_gets_a_counter_of_its_own():
    old, new = parameters("cpu", [(3,), (3,)])
    opt = fusestep.AdamW([old])
    opt.step()
    opt.add_param_group({"params": [new]})
    opt.state[new] = {key: value if key == "step" else value.clone() for key, value in opt.state[old].items()}
    opt.step()
    assert opt.state[old]["step"] == opt.state[new]["step"] == 2


# Names


def test_groups_with_and_without_names_can_be_mixed():
    a, b, c = parameters("cpu")
    for groups in ([[("a", a)], [b], [], [("c", c)]], [[a], [("b", b), ("c", c)]]):
        source, target = (fusestep.AdamW([{"params": list(group)} for group in groups]) for _ in range(2))
        source.step()
        target.load_state_dict(through_a_file(source.state_dict()))
        assert snapshot(target) == snapshot(source)


@pytest.mark.parametrize("names", ["xyz", "ayc", "bcd"])
def test_renamed_parameters_are_matched_by_position(names):
    params = parameters("cpu")
    source, target = (fusestep.AdamW(zip(own, params, strict=True)) for own in ("abc", names))
    source.step()
    target.check_state_dict(source.state_dict())
    with pytest.warns(fusestep.FusestepWarning, match="matched by position"):
        target.load_state_dict(source.state_dict())
    assert snapshot(target) == snapshot(source) and target.param_groups[0]["param_names"] == list(names)


def test_if_neither_names_nor_positions_fit_the_name_is_blamed():
    params = parameters("cpu")
    source, target = (
        fusestep.AdamW(zip("abc", params, strict=True)),
        fusestep.AdamW(zip("cbz", params[::-1], strict=True)),
    )
    source.step()
    with pytest.raises(fusestep.UnknownParameter, match="'a'"):
        target.load_state_dict(source.state_dict())


def test_lightnings_finetuning_adds_its_group_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Unfreeze(lightning.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.body)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.body, optimizer)

    class Module(lightning.LightningModule):
        def __init__(self, build):
            super().__init__()
            torch.manual_seed(0)
            self.body, self.head, self.build = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1), build

        def training_step(self, batch):
            return self.head(self.body(batch)).square().mean()

        def configure_optimizers(self):
            return self.build(self.head)

    def fit(build, epochs, start=None):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[Unfreeze()], **quiet)
        trainer.fit(module := Module(build), torch.utils.data.DataLoader(torch.eye(4), 2), ckpt_path=start)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.state_dict()

    def resumed(build):
        fit(build, 3)
        return fit(build, 4, tmp_path / "last.ckpt")

    expected = resumed(lambda head: torch.optim.AdamW(head.parameters(), lr=0.1))
    torch.testing.assert_close(resumed(lambda head: fusestep.AdamW(head.named_parameters(), lr=0.1)), expected)


# Options and state dicts as they come


def test_options_from_omegaconf_are_stored_as_plain_values():
    config = pytest.importorskip("omegaconf").OmegaConf.create({"betas": [0.5, 0.75], "ns": [[1.875, -1.25, 0.375]]})

    def run(library):
        params = parameters("cpu")
        opt = library.AdamW([{"params": params[:1]}, {"params": params[1:], "betas": config.betas}], betas=config.betas)
        if library is fusestep:
            opt.load_state_dict(through_a_file(opt.state_dict()))
        opt.param_groups[0]["betas"] = config.betas
        train(opt, range(2))
        return params

    under_both(run)
    muon = fusestep.Muon.for_model(torch.nn.Linear(2, 2), ns_coefficients=config.ns, adamw={"betas": config.betas})
    (group,) = through_a_file(muon.state_dict())["param_groups"]
    assert (group["betas"], group["ns_coefficients"]) == ((0.5, 0.75), ((1.875, -1.25, 0.375),))
    assert fusestep.functional.AdamWOptions(betas=config.betas).betas == (0.5, 0.75)


def test_betas_may_be_one_tensor():
    def run(library):
        train(library.Adam(params := parameters("cpu"), betas=torch.tensor([0.5, 0.75])), range(2))
        return params

    under_both(run)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_a_state_dict_of_an_older_torch_loads(name):
    later = {"amsgrad", "nesterov", "centered", "maximize", "foreach", "capturable", "differentiable", "fused"}
    later |= {"decoupled_weight_decay", *["momentum"] * (name == "RMSprop")}

    def run(library):
        train(source := getattr(torch.optim, name)(params := parameters("cpu"), lr=0.1), range(2))
        saved = copy.deepcopy(source.state_dict())
        saved["param_groups"] = [{k: v for k, v in group.items() if k not in later} for group in saved["param_groups"]]
        for entry in saved["state"].values():
            entry["step"] = int(entry["step"])
        (target := getattr(library, name)(params)).load_state_dict(saved)
        train(target, range(2, 4))
        return params

    under_both(run)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_moments_that_underflowed_in_float16_give_a_warning(dtype):
    param = torch.nn.Parameter(torch.ones(3))
    param.grad = torch.tensor([1e-4, 0.0, 1e-25])
    (source := torch.optim.Adam([param])).step()
    fusestep.Adam([param]).load_state_dict(saved := source.state_dict())  # zeros that are harmless give none

    saved["state"] = {0: {key: value.half().to(dtype) for key, value in saved["state"][0].items()}}
    with pytest.warns(fusestep.FusestepWarning, match=r"first 'w'.*float16"):
        fusestep.Adam([("w", param)]).load_state_dict(saved)


@pytest.mark.parametrize("name", NAMES)
def test_torchs_own_inputs_pass_through_state_dicts_in_every_direction(name):
    """Each optimizer trains, hands its state to the next, and so on. The result is that of torch alone."""
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_optimizers import optim_db

    (info,) = (info for info in optim_db if info.optim_cls.__name__ == name)
    for case in info.optim_inputs_func(device="cpu"):
        results = []
        for libraries in ([torch.optim] * 5, [torch.optim, fusestep, fusestep, torch.optim, fusestep]):
            torch.manual_seed(0)
            params, saved = parameters("cpu", [(4, 12)]), None
            start = [param.detach().clone() for param in params]
            for step, library in enumerate(libraries):
                opt = getattr(library, name)(params, **copy.deepcopy(case.kwargs))
                if saved is not None:
                    opt.load_state_dict(saved)
                train(opt, [step])
                saved = through_a_file(opt.state_dict())
            results.append(torch.cat([(p.detach() - s).flatten() for p, s in zip(params, start, strict=True)]))
        # torch's Muon iterates in bfloat16.
        assert torch.dist(*results) <= (0.05 if name == "Muon" else 1e-3) * results[0].norm(), case.desc


def test_the_package_stands_in_for_torch_optim():
    from fusestep.lr_scheduler import StepLR

    assert (StepLR, fusestep.Optimizer) == (torch.optim.lr_scheduler.StepLR, torch.optim.Optimizer)
    assert fusestep.swa_utils is torch.optim.swa_utils and fusestep.lr_scheduler.StepLR is StepLR
    classes = {name for name in torch.optim.__all__ if name[0].isupper()}
    assert {name for name in classes if not hasattr(fusestep, name)} == {"LBFGS"}
    with pytest.raises(AttributeError, match=r"use torch\.optim\.LBFGS"):
        _ = fusestep.LBFGS
    with pytest.raises(ImportError, match=r"use torch\.optim\.LBFGS"):
        from fusestep import LBFGS  # noqa: F401
