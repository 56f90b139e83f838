"""Each saved tensor is matched to the right live one, or the load is refused and nothing changes."""

import copy

import pytest
import safetensors.torch
import torch
from harness import bits, new_gradients, on_real_devices
from torch import nn
from training import Net, Training, frozen

import fusestep
from fusestep.checkpoint import formats
from fusestep.checkpoint.adapters.run import Run

both_kinds = pytest.mark.parametrize("kind", [fusestep.AdamW, torch.optim.AdamW], ids=["fusestep", "torch"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def stepped(model, kind, params=None, **options):
    opt = kind(model.parameters() if params is None else params, **options)
    new_gradients([p for p in model.parameters() if p.requires_grad])
    opt.step()
    opt.zero_grad()
    return {"model": model, "optimizer": opt}


def states_by_name(model, optimizer):
    found = {name: dict(optimizer.state.get(p, {})) for name, p in model.named_parameters(remove_duplicate=False)}
    return frozen({name: entry | {"step": float(entry.get("step", 0))} for name, entry in found.items()})


class Mixed(nn.Module):
    def __init__(self, one, other):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(4, 4, device=one), nn.Linear(4, 4, device=other), nn.Linear(4, 4, False)
        self.head.weight = self.a.weight
        self.conv = nn.Conv2d(3, 4, 2, device=other).to(memory_format=torch.channels_last)
        self.thawed, self.never = (nn.Parameter(torch.randn(3, device=place)) for place in (one, other))
        self.lazy, self.meta = nn.LazyLinear(2), nn.Linear(2, 2, device="meta")


@on_real_devices
@both_kinds
def test_a_split_model_loads_the_other_way_round(kind, place, path):
    def step(model, opt):
        torch.manual_seed(5)
        new_gradients([*model.a.parameters(), *model.b.parameters(), *model.conv.parameters()])
        opt.step()
        opt.zero_grad()

    source, target = Mixed("cpu", place), Mixed(place, "cpu")
    first, second = kind(source.parameters()), kind(target.parameters())
    source.thawed.grad = torch.ones(3)
    step(source, first)
    for model in (source, target):
        model.thawed.requires_grad_(False)
    with pytest.warns(fusestep.FusestepWarning, match="meta device"):
        fusestep.save(path, model=source, optimizer=first)
    addresses = [p.data_ptr() for p in target.a.parameters()]
    fusestep.load(path, model=target, optimizer=second)

    assert states_by_name(target, second) == states_by_name(source, first) and second.state[target.thawed]["step"] == 1
    for param, entry in second.state.items():
        assert (entry["exp_avg"].device, entry["exp_avg"].stride()) == (param.device, param.stride())
    assert target.never not in second.state and target.head.weight is target.a.weight
    assert target.lazy.has_uninitialized_params() and target.meta.weight.is_meta
    assert addresses == [p.data_ptr() for p in target.a.parameters()]
    step(source, first)
    step(target, second)
    torch.testing.assert_close(target.conv.weight.cpu(), source.conv.weight.cpu())


@pytest.mark.parametrize("empty", [lambda: nn.LazyLinear(2), lambda: nn.Linear(3, 2, device="meta")])
def test_values_for_a_lazy_or_meta_parameter_are_refused(empty, path):
    fusestep.save(path, model=nn.Linear(3, 2))
    with pytest.raises(fusestep.InvalidTensor, match=r"forward pass|real storage") as caught:
        fusestep.load(path, model=empty())
    assert caught.value.parameters == ("weight", "bias")


@both_kinds
def test_names_come_from_the_model(kind, path):
    source = stepped(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), kind)
    fusestep.save(path, **source)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    opt = kind(list(model.parameters())[::-1])
    fusestep.load(path, model=model, optimizer=opt)
    assert states_by_name(model, opt) == states_by_name(**source) and "param_names" not in opt.param_groups[0]


def _inner_compiled(model):
    model.first = torch.compile(model.first)
    return model


class _Parallel(nn.DataParallel):
    def __init__(self, module):
        nn.Module.__init__(self)
        self.module = module


WRAPPERS = [lambda m: m, _Parallel, torch.compile, lambda m: torch.compile(_Parallel(m)), _inner_compiled]


@pytest.mark.parametrize(("before", "after"), list(zip(WRAPPERS, WRAPPERS[1:] + WRAPPERS[:1], strict=True)))
def test_names_match_through_wrappers(before, after, path):
    source, target = before(Net()), after(Net())
    first = stepped(source, fusestep.AdamW, source.named_parameters())["optimizer"]
    second, third = (fusestep.AdamW(list(target.named_parameters())[::-1]) for _ in range(2))
    fusestep.save(path, model=source, optimizer=first)
    assert "first.weight" in safetensors.torch.load_file(path)
    fusestep.load(path, model=target, optimizer=second)
    third.load_state_dict(first.state_dict())
    for opt in (second, third):
        assert list(states_by_name(target, opt).values()) == list(states_by_name(source, first).values())

    safetensors.torch.save_model(source, path)
    plain = Net()
    fusestep.load(path, model=plain)
    assert frozen(list(plain.parameters())) == frozen(list(source.parameters()))


def test_names_match_through_real_ddp(path, tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        source = nn.ModuleDict({"g": nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), "module": nn.Linear(2, 2)})
        fusestep.save(path, model=source)
    finally:
        torch.distributed.destroy_process_group()
    assert set(safetensors.torch.load_file(path)) == {"g.weight", "g.bias", "module.weight", "module.bias"}


def _pair(tied, shape=(3, 3)):
    model = nn.ParameterDict({"emb": torch.randn(3, 3), "head": torch.randn(shape)})
    if tied:
        model["head"] = model["emb"]
    return model


@both_kinds
def test_ties_on_one_side_only(kind, path):
    tied, untied = stepped(_pair(True), kind), stepped(_pair(False), kind)
    fusestep.save(path, **tied)
    with pytest.raises(fusestep.ShapeMismatch):
        fusestep.load(path, **stepped(_pair(False, (3, 2)), kind))
    fusestep.load(path, **untied)
    assert states_by_name(**untied) == states_by_name(**tied)
    assert len({entry["exp_avg"].data_ptr() for entry in untied["optimizer"].state.values()}) == 2

    fusestep.save(path, **untied)
    fusestep.load(path, **tied)
    untied["optimizer"].state[untied["model"]["head"]]["exp_avg"].add_(1)
    fusestep.save(path, **untied)
    with pytest.raises(fusestep.AliasPlacement, match="different states"):
        fusestep.load(path, **tied)
    fusestep.save(path, model=_pair(False))
    with pytest.raises(fusestep.AliasPlacement, match="different values"):
        fusestep.load(path, model=tied["model"])


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("with_state", [True, False])
def test_float32_weights_fill_the_masters_and_come_back(dtype, with_state, place, path):
    wide = stepped(nn.Linear(40, 40), torch.optim.AdamW)
    fusestep.save(path, **(wide if with_state else {"model": wide["model"]}))
    for _ in range(2):  # the second time from the narrow model's own file
        narrow = nn.Linear(40, 40, dtype=dtype, device=place)
        opt = fusestep.AdamW(narrow.parameters())
        fusestep.load(path, model=narrow, optimizer=opt, strict=with_state)
        assert bits(opt.master(narrow.weight)) == bits(wide["model"].weight)
        opt.load_state_dict(opt.state_dict())
        fusestep.save(path, model=narrow, optimizer=opt)
    fusestep.load(path, model=(again := nn.Linear(40, 40)))
    assert bits(again.weight) == bits(wide["model"].weight)
    new_gradients(narrow.parameters())
    opt.step()
    assert opt.step_count == 1 + with_state


def test_lost_precision_warns(path):
    fusestep.save(path, **stepped(nn.Linear(4, 4), fusestep.AdamW))
    with pytest.warns(fusestep.FusestepWarning) as caught:
        fusestep.load(path, **stepped(nn.Linear(4, 4, dtype=torch.bfloat16), torch.optim.AdamW))
    assert ["lose precision" in str(caught[0].message), "rounds the state" in str(caught[1].message)] == [True] * 2


def test_parameters_outside_the_model_are_saved_too(path):
    def build():
        model, temperature = nn.Linear(2, 2), nn.Parameter(torch.randn(()))
        return temperature, stepped(model, fusestep.AdamW, [*model.parameters(), temperature])

    (saved, source), (loaded, target) = build(), build()
    fusestep.save(path, **source)
    fusestep.load(path, **target)
    assert bits(loaded) == bits(saved)


def test_strict_false_loads_the_rest(path):
    source = nn.ParameterDict({"a": torch.randn(2), "b": torch.randn(2)})
    target = nn.ParameterDict({"a": torch.randn(2), "c": torch.randn(2)})
    fusestep.save(path, model=source)
    with pytest.raises(fusestep.CheckpointMismatch, match="it lacks 'c'; the model lacks 'b'"):
        fusestep.load(path, model=target)
    info = fusestep.load(path, model=target, optimizer=fusestep.SGD(target.parameters()), strict=False)
    assert (info.missing, info.unexpected) == (("c", "optimizer"), ("b",)) and torch.equal(target["a"], source["a"])


class Versioned(Net):
    note = 0

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        if state["note"] < 0:
            raise KeyError("no negative notes")
        self.note = state["note"]


def test_a_model_with_its_own_loader_is_run_and_undone(path):
    source, target = Versioned(), Versioned()
    source.note = -1
    fusestep.save(path, model=source)
    before = frozen(target.state_dict())
    with pytest.raises(fusestep.CheckpointMismatch, match="no negative notes"):
        fusestep.load(path, model=target)
    assert frozen(target.state_dict()) == before
    source.note = 7
    fusestep.save(path, model=source)
    fusestep.load(path, model=target)
    assert frozen(target.state_dict()) == frozen(source.state_dict())


def _spoil(key, value):
    return lambda t: t.optimizer.state[t.model.first.bias].update({key: value})


def _other_optimizer(build):
    def change(training):
        training.parts["optimizer"] = build(list(training.model.parameters()))

    return change


def _transposed(training):
    training.model.unused.data = torch.zeros(1, 3)


def _other_scheduler(training):
    training.parts["scheduler"] = torch.optim.lr_scheduler.StepLR(training.optimizer, 2)


MISFITS = {
    "rank": (_transposed, fusestep.ParameterRank),
    "dtype": (lambda t: setattr(t.model.norm, "running_mean", torch.zeros(6).int()), fusestep.InvalidTensor),
    "another tensor": (lambda t: t.model.register_buffer("more", torch.ones(1)), fusestep.CheckpointMismatch),
    "short state": (_spoil("exp_avg", torch.ones(4)), fusestep.ShapeMismatch),
    "NaN state": (_spoil("exp_avg", torch.full((6,), torch.nan)), fusestep.InvalidState),
    "negative state": (_spoil("exp_avg_sq", -torch.ones(6)), fusestep.InvalidState),
    "SGD": (_other_optimizer(lambda p: torch.optim.SGD(p, momentum=0.9)), fusestep.GroupMismatch),
    "Adam": (_other_optimizer(fusestep.Adam), fusestep.GroupMismatch),
    "Lion": (_other_optimizer(fusestep.Lion), fusestep.GroupMismatch),
    "AMSGrad": (_other_optimizer(lambda p: torch.optim.AdamW(p, amsgrad=True)), fusestep.InvalidState),
    "groups": (_other_optimizer(lambda p: fusestep.AdamW([{"params": [q]} for q in p])), fusestep.GroupMismatch),
    "scheduler": (_other_scheduler, fusestep.CheckpointMismatch),
    "no optimizer": (lambda t: t.parts.pop("optimizer"), fusestep.CheckpointMismatch),
}


@both_kinds
@pytest.mark.parametrize("case", MISFITS)
def test_a_misfit_changes_nothing(case, kind, path):
    change, error = MISFITS[case]
    source = Training(kind).run(2)
    change(source)
    # ``save`` would refuse the spoiled states, but earlier releases wrote them.
    contents = Run(**source.parts).to_contents(random=True, gradients=False, step=None, metric=None, extra=None)
    formats.write(path, formats.writer(path, contents))
    target = Training(kind, seed=1).run(1)
    before = target.state(), bits(torch.get_rng_state())
    with pytest.raises(error):
        fusestep.load(path, **target.parts)
    assert (target.state(), bits(torch.get_rng_state())) == before


@both_kinds
def test_state_for_a_parameter_that_is_not_trained_here(kind, path):
    fusestep.save(path, **stepped(nn.Linear(2, 2), kind))
    model = nn.Linear(2, 2)
    with pytest.raises(fusestep.UnknownParameter, match="'bias'"):
        fusestep.load(path, model=model, optimizer=kind([model.weight]))


@both_kinds
def test_nothing_loaded_depends_on_the_file(kind, path):
    source, target = Training(kind).run(2), Training(kind, seed=1)
    fusestep.save(path, **source.parts)
    fusestep.load(path, **target.parts)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert target.state() == source.state()


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_torch_state_dict_is_what_torch_would_have(name):
    options = {"momentum": 0.9} if name == "SGD" else {}
    model = nn.Linear(4, 4, dtype=torch.bfloat16)
    params = [*model.parameters(), nn.Parameter(torch.ones(2))]
    ours = stepped(model, getattr(fusestep, name), params, loss_scale=2.0, **options)["optimizer"]
    reference = stepped(model, getattr(torch.optim, name), params, **options)["optimizer"]
    given, wanted, before = ours.torch_state_dict(), reference.state_dict(), frozen(ours.state_dict())
    assert {i: set(entry) for i, entry in given["state"].items()} == {i: set(e) for i, e in wanted["state"].items()}
    assert set(given["param_groups"][0]) - {"capturable"} == set(wanted["param_groups"][0]) - {"capturable"}
    reference.load_state_dict(copy.copy(given))
    for entry in given["state"].values():
        for value in entry.values():
            value.zero_()
    assert frozen(ours.state_dict()) == before


@pytest.mark.parametrize(("name", "shape"), [("AdamW", ()), ("Adafactor", (2, 2))])
def test_torch_state_of_any_layout_is_refused_for_another_shape(name, shape, path):
    kind = getattr(torch.optim, name)
    source = stepped(nn.ParameterList([torch.ones(shape)]), kind)["optimizer"]
    fusestep.save(path, optimizer=source, objects={"same": source})
    target = kind([nn.Parameter(torch.ones(8, 8))])
    for arguments in [{"optimizer": target}, {"objects": {"same": target}}][: 1 + (name == "AdamW")]:
        with pytest.raises(fusestep.ShapeMismatch):
            fusestep.load(path, **arguments)


def test_a_torch_optimizer_keeps_its_scalars_for_a_scalar_parameter(path):
    source, target = (
        stepped(nn.ParameterList([torch.randn((), dtype=torch.bfloat16)]), torch.optim.NAdam) for _ in "ab"
    )
    fusestep.save(path, **source)
    fusestep.load(path, **target)
    assert states_by_name(**target) == states_by_name(**source)


def test_a_parameter_outside_the_model_is_found_in_any_place_or_reported_missing(path):
    model, saved, loaded = nn.Linear(2, 2), nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1))
    fusestep.save(path, model=model, optimizer=torch.optim.SGD([*model.parameters(), saved]))
    fusestep.load(path, model=model, optimizer=(opt := torch.optim.SGD([loaded, *model.parameters()])))
    assert loaded == 0
    fusestep.save(path, model=model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(fusestep.CheckpointMismatch, match="no value for 'outside parameter 0'"):
        fusestep.load(path, model=model, optimizer=opt)


def test_masters_never_outlive_their_weights_or_vanish_in_silence(path):
    fusestep.save(path, model=(model := nn.Linear(4, 4, dtype=torch.bfloat16)))
    parts = stepped(model, fusestep.SGD)
    fusestep.load(path, **parts, strict=False)
    assert torch.equal(parts["optimizer"].master(model.weight), model.weight.float())
    fusestep.save(path, **stepped(model, fusestep.SGD))
    with pytest.warns(fusestep.FusestepWarning, match="masters"):
        fusestep.load(path, **stepped(model, torch.optim.SGD))


def test_integers_that_do_not_fit_are_refused(path):
    source, target = nn.Module(), nn.Module()
    source.register_buffer("counts", torch.tensor([300]))
    target.register_buffer("counts", torch.zeros(1, dtype=torch.int8))
    fusestep.save(path, model=source)
    with pytest.raises(fusestep.InvalidTensor, match="cannot hold"):
        fusestep.load(path, model=target)


def test_a_module_may_resize_its_own_tensors(path):
    source, target = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in "ab")
    source(torch.randn(3, 4))
    fusestep.save(path, model=source)
    fusestep.load(path, model=target)
    assert frozen(target.state_dict()) == frozen(source.state_dict())


def test_objects_are_checked_first_and_undone_exactly(path):
    class Loose:
        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    class Refusing(Loose):
        def load_state_dict(self, state):
            raise KeyError("never")

    source, target = Loose(), Loose()
    source.later = 1
    fusestep.save(path, objects={"a": source, "b": Loose(), "ema": nn.Linear(2, 2)})
    with pytest.raises(fusestep.InvalidTensor, match="forward pass"):
        fusestep.load(path, objects={"a": target, "ema": nn.LazyLinear(2)})
    with pytest.warns(fusestep.FusestepWarning, match="own state"), pytest.raises(fusestep.CheckpointMismatch):
        fusestep.load(path, objects={"a": target, "b": Refusing()})
    assert not vars(target)


def test_torch_parameters_that_share_memory(path):
    model = nn.ParameterList([torch.ones(2), torch.ones(2)])
    model[1].data = model[0].data
    fusestep.save(path, **(parts := stepped(model, torch.optim.AdamW)))
    before = states_by_name(**parts)
    fusestep.load(path, **parts)
    assert states_by_name(**parts) == before
