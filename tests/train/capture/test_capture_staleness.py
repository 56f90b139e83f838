"""A change between calls gives the eager result at once, or is found by the periodic check."""

import collections
import itertools
import os
import random
import types
import warnings

import numpy as np
import pytest
import torch
from harness import bits, on_real_devices
from torch import nn

import fusestep
from fusestep.train.capture import audit

pytestmark = [on_real_devices, pytest.mark.filterwarnings("ignore:.*torch.jit")]
Space = types.SimpleNamespace


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.factors, self.dropout = 2.0, [1.0, 2.0], nn.Dropout()
        self.register_buffer("offset", torch.ones(()))

    def forward(self, x):
        return self.dropout(x) * self.factor * self.factors[0] + self.offset


# Each case takes the model. It returns a function of the model's output and the argument, and a change to make.


def item_moves_to_the_next_list(model):
    model.active, model.pending = [0], [1, 2]
    return lambda y, x: y[:, model.active], lambda: model.active.append(model.pending.pop(0))


def key_is_renamed(model):
    weights = {"a": 2.0}
    return lambda y, x: y * weights.get("a", 1.0), lambda: weights.update(b=weights.pop("a"))


def configuration_that_the_model_also_holds(model):
    model.cfg = cfg = Space(train=Space(loss=Space(weight=1.0)))
    return lambda y, x: y * cfg.train.loss.weight, lambda: setattr(cfg.train.loss, "weight", 3.0)


def deep_item(model):
    tree = {"a": {"b": [{"c": {"d": [1.0]}}]}}
    return lambda y, x: y * tree["a"]["b"][0]["c"]["d"][0], lambda: tree["a"]["b"][0]["c"].update(d=[3.0])


def variable_becomes_another_known_list(model):
    holder = Space(first=[1.0], second=[3.0])
    holder.chosen = holder.first
    return lambda y, x: y * holder.chosen[0] + holder.first[0] + holder.second[0], lambda: setattr(
        holder, "chosen", holder.second
    )


def attribute_of_a_parameter(model):
    model[0].weight.gain = 1.0
    return lambda y, x: y * model[0].weight.gain, lambda: setattr(model[0].weight, "gain", 3.0)


def new_attribute_of_a_parameter(model):
    return lambda y, x: y * getattr(model[0].bias, "gain", 1.0), lambda: setattr(model[0].bias, "gain", 3.0)


def attribute_of_a_function(model):
    def scale(y):
        return y * scale.gain

    scale.gain = 1.0
    return lambda y, x: scale(y), lambda: setattr(scale, "gain", 3.0)


def default_of_a_function(model):
    def scale(y, gain=1.0):
        return y * gain

    return lambda y, x: scale(y), lambda: setattr(scale, "__defaults__", (3.0,))


def method_of_a_class(model):
    class Head(nn.Module):
        def forward(self, y):
            return y

    head = Head()
    return lambda y, x: head(y), lambda: setattr(Head, "forward", lambda self, y: y * 3)


def owner_of_a_builtin_method(model):
    get = (table := {"gain": 1.0}).get
    return lambda y, x: y * get("gain"), lambda: table.update(gain=3.0)


def key_that_is_a_tuple(model):
    table = {(0, 1): 3.0}
    return lambda y, x: y * table.get((0, 1), 1.0), lambda: table.update({(0, 2): table.pop((0, 1))})


def attribute_takes_the_place_of_another(model):
    holder = Space(spare=0)
    return lambda y, x: y * getattr(holder, "gain", 1.0), lambda: vars(holder).update(
        gain=vars(holder).popitem()[1] + 3
    )


def attribute_of_a_container(model):
    table = collections.OrderedDict()
    table.gain = 1.0
    return lambda y, x: y * table.gain, lambda: setattr(table, "gain", 3.0)


def bytes_in_place(model):
    flags = bytearray(b"\1")
    return lambda y, x: y * flags[0], lambda: flags.__setitem__(0, 3)


def scripted(change, trace=False):
    def case(model):
        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript")
        part = Scaled().to(model[0].weight.device)
        model.part = nn.ModuleList([torch.jit.trace(part.eval(), part.offset * 2) if trace else torch.jit.script(part)])
        return lambda y, x: model.part[0](y), lambda: change(model.part[0])

    return case


def own_state(make, draw):
    def case(model):
        source = make()
        return lambda y, x: y * (3.0 if draw(source) > 0.9 else 1.0), lambda: None

    return case


CAUGHT = {
    **{
        case.__name__: case
        for case in (
            item_moves_to_the_next_list,
            key_is_renamed,
            configuration_that_the_model_also_holds,
            deep_item,
            variable_becomes_another_known_list,
            attribute_of_a_parameter,
            new_attribute_of_a_parameter,
            attribute_of_a_function,
            default_of_a_function,
            method_of_a_class,
            owner_of_a_builtin_method,
            bytes_in_place,
            key_that_is_a_tuple,
            attribute_takes_the_place_of_another,
            attribute_of_a_container,
        )
    },
    "scripted eval": scripted(lambda part: part.eval()),
    "scripted number": scripted(lambda part: setattr(part, "factor", 5.0)),
    "scripted list": scripted(lambda part: setattr(part, "factors", [5.0])),
    "scripted buffer": scripted(lambda part: setattr(part, "offset", part.offset * 3)),
    "traced buffer": scripted(lambda part: setattr(part, "offset", part.offset * 3), trace=True),
}
SELF_CHANGING = {
    "Random": own_state(lambda: random.Random(0), lambda source: source.random()),
    "its method": own_state(lambda: random.Random(0).random, lambda source: source()),
    "Generator": own_state(lambda: np.random.default_rng(0), lambda source: source.random()),
    "RandomState": own_state(lambda: np.random.RandomState(0), lambda source: source.rand()),
    "count": own_state(itertools.count, lambda source: next(source) / 8),
    "iterator": own_state(lambda: iter(range(99)), lambda source: next(source) / 8),
}


def story(case, place, captured, before=6, after=6, argument=lambda x, changed: x):
    """Return the bits of each loss, the statistics, and the warnings."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(4, 3)]).to(place)
    opt = fusestep.SGD(model.parameters(), lr=1e-3)
    rest, change = case(model)

    def step(x):
        opt.zero_grad()
        loss = rest(model[0](x), x).square().mean()
        loss.backward()
        opt.step()
        return loss

    step, losses = fusestep.capture(model, opt)(step) if captured else step, []
    with warnings.catch_warnings(record=True) as caught, torch.jit.optimized_execution(False):
        warnings.simplefilter("always", fusestep.FusestepWarning)
        for index in range(before + after):
            if index == before:
                change()
            loss = step(argument(torch.randn(5, 4, device=place), index >= before))
            assert not (captured and step.stats.replays and loss.requires_grad)
            losses.append(bits(loss))
    messages = [str(warning.message) for warning in caught if warning.category is fusestep.FusestepWarning]
    return losses, getattr(step, "stats", None), messages


@pytest.mark.parametrize("name", CAUGHT)
def test_a_change_is_recorded_at_once(name, place):
    losses, stats, messages = story(CAUGHT[name], place, True)
    assert losses == story(CAUGHT[name], place, False)[0] != story(CAUGHT[name], place, False, 12, 0)[0]
    assert (stats.recordings, stats.replays, messages) == (4, 7, [])


@pytest.mark.parametrize("name", SELF_CHANGING)
def test_a_body_with_a_generator_of_its_own_runs_eagerly(name, place):
    losses, stats, messages = story(SELF_CHANGING[name], place, True, after=20)
    assert losses == story(SELF_CHANGING[name], place, False, after=20)[0]
    assert stats.replays == 0 and len(messages) == 1 and "it changes the state of" in messages[0]


def test_attributes_of_a_tensor_argument_count_if_the_code_names_them(place):
    counter = itertools.count()

    def tagged(x, changed):
        x.gains, x.serial = [3.0 if changed else 1.0], next(counter)
        return x

    def case(model):
        return lambda y, x: y * x.gains[0], lambda: None

    losses, stats, messages = story(case, place, True, argument=tagged)
    assert losses == story(case, place, False, argument=tagged)[0] and (stats.replays, messages) == (7, [])


def test_what_the_code_never_names_may_change_freely(place):
    def case(model):
        model.stats, model.emit = {"train": {"loss": {"last": 0}}}, [].append
        model.config = Space(run=Space(state=Space(count=0)))
        holder = Space(gain=2.0, config=model.config, prefetcher=random.Random(0))

        def change():
            model.stats["train"]["loss"]["last"] = model.config.run.state.count = 1
            model.emit(1)

        return lambda y, x: y * holder.gain, change

    assert story(case, place, True)[1].replays == 9


def test_an_attribute_of_the_optimizer_is_watched_and_a_returned_number_is_checked(place, short_period):
    model = nn.Linear(4, 1).to(place)
    opt = fusestep.SGD(model.parameters())

    @fusestep.capture(model, opt)
    def step():
        return model.bias.detach() * opt.gain, os.getenv("GAIN")

    for opt.gain in [1.0] * 4 + [0.0] * 4:
        assert bool(step()[0]) == bool(opt.gain)
    os.environ["GAIN"] = "2"
    with pytest.warns(fusestep.FusestepWarning, match="its results differ"):
        assert [step()[1] for _ in range(6)] == ["1", "1", "2", "2", "2", "2"]


def hidden(value):
    def case(model):
        os.environ["GAIN"] = "1"
        return lambda y, x: y * float(os.getenv("GAIN")), lambda: os.environ.update(GAIN=value)

    return case


@pytest.fixture
def short_period(monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    monkeypatch.setattr(audit, "PERIOD", 5)
    monkeypatch.setattr(audit, "FULL_EVERY", 3)


@pytest.mark.parametrize("room", [True, False])
def test_periodic_checks_change_nothing(room, place, short_period, monkeypatch):
    monkeypatch.setattr(audit, "lacks_room", lambda device: not room)
    case = scripted(lambda part: None)  # with dropout
    losses, stats, messages = story(case, place, True, after=17)
    assert losses == story(case, place, False, after=17)[0] and not messages
    assert (stats.reasons["a periodic check"], stats.recordings, stats.replays) == (4, 3, 16)


@pytest.mark.parametrize(
    ("value", "found_at", "cause"), [("3", 7, "gradients differ"), ("1.00001", 17, "Python number")]
)
def test_a_periodic_check_finds_what_no_key_sees(value, found_at, cause, place, short_period):
    losses, stats, messages = story(hidden(value), place, True, after=20)
    stale = story(hidden("1"), place, False, after=20)[0]
    assert losses[6] == stale[6] and all(map(bytes.__ne__, losses[found_at:], stale[found_at:]))
    assert len(messages) == 1 and "earlier replays may have been stale" in messages[0] and cause in messages[0]
    assert stats.graphs == 1


def lengths_story(lengths, place, **options):
    model = nn.Linear(4, 1).to(place)
    opt = fusestep.SGD(model.parameters())

    @fusestep.capture(model, opt, **options)
    def step(x):
        opt.zero_grad()
        model(x).sum().backward()
        opt.step()

    for length in lengths:
        step(torch.ones(length, 4, device=place))
    return step.stats


def test_ever_new_lengths_stop_being_recorded_and_a_later_fixed_one_is(place):
    with pytest.warns(fusestep.FusestepWarning, match="too often.*Pad batches to a multiple.*max_graphs") as caught:
        stats = lengths_story([*range(2, 200), *[1] * 25], place)
    assert len(caught) == 1 and (stats.recordings, stats.replays) == (5, 22)


@pytest.mark.parametrize("length_at", [lambda i: i * i % 101, lambda i: i % 9, lambda i: i // 10], ids=range(3))
def test_more_lengths_than_the_cache_holds_cost_few_recordings(length_at, place):
    with pytest.warns(fusestep.FusestepWarning, match="max_graphs"):
        assert lengths_story([1 + length_at(i) for i in range(300)], place).recordings <= 20


def test_as_many_lengths_as_the_cache_holds_all_replay_in_the_end(place):
    lengths = random.Random(0).choices(range(1, 9), k=400)
    stats = lengths_story(lengths, place, strict=True)
    assert (stats.graphs, stats.recordings) == (8, 16) and stats.replays > 300
