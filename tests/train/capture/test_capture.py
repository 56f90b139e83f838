"""A captured step gives the eager step's bits, or says why it runs eagerly."""

import collections
import copy
import dataclasses
import gc
import math
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from capturing import Bench, compare, plain_step, repeat, train_on
from harness import gpu_kernels, no_waiting, on_real_devices
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import frozen

import fusestep

pytestmark = on_real_devices


def test_a_replay_has_the_same_values_and_random_stream_and_fresh_results(place):
    stats = compare(place)
    assert (stats.eager, stats.recordings, stats.replays, stats.graphs) == (1, 2, 5, 1)
    assert sum(stats.reasons.values()) == 3


@pytest.mark.parametrize("clear", ["before", "after", "zeros", "never"])
@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_left_as_the_eager_step_leaves_them(clear, rate, autocast, place):
    def define(bench):
        model, opt = bench.model, bench.opt
        opt.param_groups[0]["lr"] = 0.01 if rate is float else torch.tensor(0.01, device=place)

        def step(x):
            if clear == "before":
                opt.zero_grad()
            with torch.autocast(place, torch.bfloat16, enabled=autocast):
                loss = model(x).float().square().mean()
            loss.backward()
            opt.step()
            if clear in ("after", "zeros"):
                opt.zero_grad(set_to_none=clear == "after")

        return step

    assert compare(place, define).replays == 5


def test_fourier_transforms_outlive_the_cache_of_their_plans(place):
    def define(bench):
        model, opt = bench.model, bench.opt
        return lambda x: train_on(opt, torch.fft.irfft(torch.fft.rfft(model(x), 4099)[:, :99]).square().mean())

    def drive(bench, step):
        results = repeat(bench, step)
        if place == "cuda":
            torch.cuda.synchronize()
            torch.backends.cuda.cufft_plan_cache.clear()
        results += repeat(bench, step)
        assert place == "cpu" or torch.backends.cuda.cufft_plan_cache.size  # so no graph runs the old plans
        return results

    assert compare(place, define, drive).replays == 13


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.unused = nn.LSTM(6, 4), nn.Linear(2, 2)

    def forward(self, x):
        return self.lstm(x[:, None])[0]


def convolutional():
    layers = nn.Conv2d(1, 4, 2, padding=1), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.ReLU(inplace=True)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), *layers)


MODELS = {"cnn": convolutional, "lstm": Recurrent, "attention": lambda: nn.TransformerEncoderLayer(6, 2, 8)}


@pytest.mark.parametrize("name", MODELS)
def test_models(name, place):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert compare(place, model=MODELS[name]).replays == 5


@pytest.mark.parametrize("masked", [False, True])
def test_gpt2_with_and_without_padding(masked, place):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, use_cache=False)

    def define(bench):
        model, opt = bench.model, bench.opt
        return lambda **batch: train_on(opt, model(**batch).loss)

    def drive(bench, step):
        for index in range(12):
            tokens, mask = torch.randint(32, (2, 8), device=place), torch.ones(2, 8, dtype=torch.long, device=place)
            mask[0, 8 - index % 3 * (index > 4) :] = 0
            yield step(input_ids=tokens, labels=tokens, **({"attention_mask": mask} if masked else {}))

    stats = compare(place, define, lambda *a: list(drive(*a)), model=lambda: transformers.GPT2LMHeadModel(config))
    assert stats.replays >= 7


def test_schedulers_scale_skips_and_autocast(place):
    def define(bench):
        model, opt = bench.model, bench.opt

        def step(x):
            with torch.autocast(place, torch.bfloat16):
                loss = model(x).float().square().mean()
            return train_on(opt, loss), opt.grad_norm, opt.skipped

        return step

    def drive(bench, step):
        schedule, results = torch.optim.lr_scheduler.OneCycleLR(bench.opt, 0.1, total_steps=12), []
        for index in range(10):
            results.append(step(bench.x() * (math.nan if index in (5, 6) else 1)))
            schedule.step()
        assert bench.opt.step_count == 8 and bench.opt.loss_scale == 2**14
        return results

    model = lambda: nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2))  # noqa: E731
    assert compare(place, define, drive, model=model, loss_scale="dynamic").replays == 7


def test_grad_scaler_and_a_rate_on_the_device(place):
    def define(bench):
        model, opt, scaler = bench.model, bench.opt, torch.amp.GradScaler(place, growth_interval=3)
        opt.param_groups[0]["lr"] = rate = torch.tensor(0.01, device=place)

        def step(x):
            opt.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            rate.mul_(0.9)
            scaler.step(opt)
            scaler.update()
            return scaler._scale.clone()

        return step

    assert compare(place, define).replays == 5


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_gradient_accumulation(inside, set_to_none, place):
    def define(bench):
        model, opt = bench.model, bench.opt

        def step(x, last):
            (loss := model(x).square().mean()).backward()
            if last:
                opt.step()
                opt.zero_grad(set_to_none)
            return loss

        return step

    def drive(bench, step):
        results = []
        for index in range(35):
            results.append(step(bench.x(4 + index % 2), last=inside and index % 3 == 2))
            if not inside and index % 3 == 2:
                bench.opt.step()
                bench.opt.zero_grad(set_to_none)
        return results

    assert compare(place, define, drive).replays >= 15


def test_new_shapes_share_a_bounded_cache(place):
    def define(bench):
        model, opt = bench.model, bench.opt
        return lambda x: train_on(opt, model(x).square().sum() / x.shape[0])

    def drive(bench, step):
        return [step(bench.x(rows)) for rows in [5] * 4 + [3, 7] * 4 + [2] * 3 + [3, 5, 5, 5]]

    stats = compare(place, define, drive, capture={"max_graphs": 3})
    assert (stats.graphs, stats.recordings, stats.replays) == (3, 10, 8)
    assert stats.reasons["the shapes or kinds of its arguments are new"] == 4


def test_endless_new_shapes_end_in_a_warning(place):
    drive = lambda bench, step: [step(bench.x(rows)) for rows in range(2, 16)]  # noqa: E731
    assert compare(place, drive=drive, warns="too often: the shapes", capture={"max_graphs": 2}).recordings <= 9


Pair = collections.namedtuple("Pair", "x scale")


@dataclasses.dataclass
class Batch:
    pair: Pair
    names: list


def test_nested_keyword_strided_tied_and_written_arguments(place):
    def define(bench):
        model, opt, anchor = bench.model, bench.opt, bench.x()
        bench.anchor = anchor

        def step(batch, *, other, carry):
            x = batch.pair.x * batch.pair.scale + other["y"].to(place) + anchor
            carry.mul_(0.5).add_(x[0])
            return {"loss": train_on(opt, model(x).mean()), "more": Pair([x, carry[1:]], len(batch.names))}

        return step

    def drive(bench, step):
        results, carry = [], bench.x()[0]
        for index in range(12):
            x = bench.anchor if index < 5 else bench.x()
            batch = Batch(Pair(x, bench.x(1).expand(5, 6)), ["a", None])
            other = {"y": x if index > 8 else torch.randn(6, 10)[:, ::2].t()}
            results.append(frozen([step(batch, other=other, carry=carry), carry]))
        return results

    assert compare(place, define, drive).replays == 7


LOSSES = {
    "weights": lambda out, a, n: (a * out.square()).mean() + (1 - a) * out.abs().mean() / (n + 1),
    "reflected": lambda out, a, n: (a / (out.square() + a)).sum() - (a**2 - out).sum(),
    "in place": lambda out, a, n: out.square().sum().mul_(a).div_(n + 1),
    "16 bits": lambda out, a, n: (out.bfloat16() * a).float().square().sum() * min(1.0, n / 100),
    "no gradient": lambda out, a, n: (
        out * (torch.rand_like(out) < a) * torch.full_like(out, a).clamp(max=a / 2)
    ).sum(),
    "branch": lambda out, a, n: out.sum() * a if n % 2 and isinstance(a, float) else out.square().sum(),
    "pinned": lambda out, a, n: out[: 2 + n % 2].sum(n % 2).sum() * math.exp(n // 10),
}


@pytest.mark.parametrize("name", LOSSES)
def test_number_arguments_may_change(name, place):
    def define(bench):
        model, opt, loss = bench.model, bench.opt, LOSSES[name]
        return lambda x, a, n: (train_on(opt, loss(model(x), a, n)), a * 2)

    stats = compare(place, define, lambda bench, step: [step(bench.x(), 0.1 + 0.037 * n, n) for n in range(16)])
    assert stats.replays >= (7 if name == "pinned" else 11)


def test_a_number_that_python_reads_on_each_call_ends_in_a_warning(place):
    def define(bench):
        model, opt = bench.model, bench.opt
        return lambda x, p: train_on(opt, F.dropout(model(x), p).sum())

    drive = lambda bench, step: [step(bench.x(), n / 20) for n in range(12)]  # noqa: E731
    compare(place, define, drive, warns=f"value of an argument (at {__file__}", capture={"max_graphs": 2})


@pytest.mark.parametrize("as_argument", [True, False])
def test_a_step_that_does_its_own_updates(as_argument, place):
    def define(bench):
        model, opt = bench.model, bench.opt

        def update(x, rate):
            model.zero_grad()
            model(x).square().mean().backward()
            with torch.no_grad():
                for param in model.parameters():
                    param.add_(param.grad, alpha=-rate)

        return update if as_argument else lambda x, rate: update(x, opt.learning_rate)

    def drive(bench, step):
        for index in range(12):
            bench.opt.learning_rate = rate = 0.1 / (1 + index // 4)
            step(bench.x(), rate)

    assert compare(place, define, drive, optimizer=fusestep.NoOpOptimizer).replays >= 5


def test_two_optimizers_a_generator_and_work_after_the_step(place):
    def define(bench):
        model, opt, generator = bench.model, bench.opt, torch.Generator(place).manual_seed(1)
        hidden = types.SimpleNamespace(critic=nn.Linear(3, 1).to(place))
        second, average = fusestep.SGD(hidden.critic.parameters(), lr=0.1), model[0].weight.detach().clone()

        def step(x):
            out = model(x + torch.randn(x.shape, device=place, generator=generator))
            train_on(second, hidden.critic(out.detach()).mean() * torch.tensor(2.0) + torch.tensor([1.0], device=place))
            loss = train_on(opt, -hidden.critic(out[[0, 2]]).square().mean())
            return loss, average.lerp_(model[0].weight.detach(), 0.1).clone(), hidden.critic.weight.grad.clone()

        return step

    assert compare(place, define).replays >= 4


def _replace_parameter(bench):
    bench.opt.param_groups[0]["params"][0] = bench.model[0].weight = nn.Parameter(bench.model[0].weight.detach() * 2)


def _reload(bench):
    weights, state = copy.deepcopy([bench.model.state_dict(), bench.opt.state_dict()])
    state["state"][0]["exp_avg"].mul_(3)
    bench.model.load_state_dict({name: value * 2 for name, value in weights.items()})
    bench.opt.load_state_dict(state)


CHANGES = {
    "rate": lambda bench: setattr(bench.opt, "learning_rate", 0.5),
    "clipping": lambda bench: setattr(bench.opt, "max_grad_norm", 0.01),
    "no clipping": lambda bench: setattr(bench.opt, "max_grad_norm", None),
    "amsgrad": lambda bench: bench.opt.param_groups[0].update(amsgrad=True),
    "eval": lambda bench: bench.model.eval(),
    "dropout rate": lambda bench: setattr(bench.model[3], "p", 0.7),
    "freeze": lambda bench: bench.model[0].weight.requires_grad_(False),
    "replace a parameter": _replace_parameter,
    "replace a module": lambda bench: bench.model.__setitem__(2, nn.Tanh()),
    "replace a buffer": lambda bench: setattr(bench.model[1], "running_mean", bench.model[1].running_mean + 1),
    "parameter's data": lambda bench: setattr(bench.model[0].weight, "data", bench.model[0].weight.data * 2),
    "buffer's data": lambda bench: setattr(bench.model[1].running_var, "data", bench.model[1].running_var * 2),
    "load": _reload,
    "forget state": lambda bench: bench.opt.state.clear(),
    "no gradients": lambda bench: bench.opt.zero_grad(),
    "module hook": lambda bench: bench.model[0].register_forward_hook(lambda module, args, out: out.tanh()),
    "tensor hook": lambda bench: bench.model[0].weight.register_hook(lambda grad: grad.abs()),
    "setting": lambda bench: setattr(bench.settings, "weight", 3.0),
    "entry": lambda bench: bench.table.update(shift=bench.x()[0, :3]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_is_followed(name, place):
    def define(bench):
        model, opt = bench.model, bench.opt
        settings = bench.settings = types.SimpleNamespace(weight=1.0, calls=0)
        table = bench.table = {"shift": bench.x()[0, :3]}
        return lambda x: train_on(opt, (model(x) + table["shift"]).square().mean() * settings.weight)

    def drive(bench, step):
        results = []
        for index in range(12):
            bench.settings.calls = index  # which the step never looks at
            if index == 5:
                CHANGES[name](bench)
            results.append(step(bench.x()))
        return results

    assert compare(place, define, drive).replays >= 6


def test_a_counter_that_shares_a_method_s_name_is_no_change(place):
    class Trainer:
        step = 0

        def __init__(self, bench):
            self.model, self.opt, self.weight = bench.model, bench.opt, 1.0

        def loss(self, x):
            return self.model(x).sum() * self.weight

        def train(self, x):
            self.opt.zero_grad()
            self.loss(x).backward()
            self.opt.step()

    def drive(bench, train):
        for index in range(10):
            bench.trainer.step, bench.trainer.weight = index, 1.0 + index // 5
            train(bench.x())

    def define(bench):
        bench.trainer = Trainer(bench)
        return bench.trainer.train

    assert compare(place, define, drive).replays == 5


def _counter(bench):
    calls = (n for n in range(1, 99))  # nothing shows the state of a generator
    return lambda out: out.sum() * next(calls)


def _attribute_counter(bench):
    bench.model.calls = 0

    def loss(out, model=bench.model):
        model.calls += 1
        return out.sum() if model.calls < 6 else out.square().sum()

    return loss


def _scheduler(bench):
    schedule = torch.optim.lr_scheduler.StepLR(bench.opt, 6)
    bench.opt._opt_called = True
    return lambda out: schedule.step() or out.sum()


def _assigns_data(bench):
    weight = bench.model[1].running_mean
    return lambda out: setattr(weight, "data", weight.data * 0.5) or out.sum()


def _appends(bench):
    seen = []
    return lambda out: seen.append(1) or out.sum()


def _forked_dropout(out):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return F.dropout(out).sum()


def _unrecorded_write(out):
    """As a raw kernel would."""
    with torch.utils._python_dispatch._disable_current_modes():
        out.data.mul_(-2)
    return out.square().sum()


OBSTACLES = {
    "item": (
        lambda bench: lambda out: out.sum() / out.abs().max().item(),
        f"item(), bool() or the like (at {__file__}",
    ),
    "if": (lambda bench: lambda out: out.sum() if out[0, 0] > -9 else out.mean(), "reads a tensor on the host"),
    "tolist": (lambda bench: lambda out: out.sum() * (out.tolist()[0][0] < 9), "by tolist"),
    "numpy": (lambda bench: lambda out: out.sum() * int(out.detach().cpu().numpy().max() < 9), "by numpy"),
    "printing": (lambda bench: lambda out: out.sum() * bool(str(out)), "reads a tensor on the host"),
    "mask": (lambda bench: lambda out: out[out > -9].sum(), "depends on a tensor's values"),
    "seed": (lambda bench: lambda out: torch.manual_seed(1) and F.dropout(out).sum(), "seeds a random generator"),
    "fork": (lambda bench: _forked_dropout, "seeds a random generator"),
    "data": (_assigns_data, "assigns to a tensor's .data"),
    "counter": (_counter, "Python number that changes"),
    "attribute": (_attribute_counter, "it changes model.calls"),
    "scheduler": (_scheduler, "it changes schedule."),
    "list": (_appends, "it changes seen"),
    "random": (lambda bench: lambda out: out.sum() if random.random() < 0.95 else out.mean(), "random numbers"),
    "numpy random": (lambda bench: lambda out: out.sum() * (np.random.rand() < 0.95), "random numbers"),
    "unseen": (lambda bench: _unrecorded_write, "a trial replay gave other gradients"),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_what_cannot_be_replayed_runs_eagerly_with_one_warning(name, place):
    build, message = OBSTACLES[name]

    def define(bench):
        model, opt, loss = bench.model, bench.opt, build(bench)
        return lambda x: train_on(opt, loss(model(x).square()))

    stats = compare(place, define, warns=message)
    assert stats.replays == 0 and any(message in reason for reason in stats.reasons)


def test_what_is_changed_and_put_back_after_the_first_step(place):
    def with_second_half(half):
        def define(bench):
            model, opt = bench.model, bench.opt
            return lambda x: [train_on(opt, model(x).square().mean()), half(model, opt, x)]

        return define

    def halved_rate(model, opt, x):
        opt.param_groups[0]["lr"] *= 0.5
        train_on(opt, model(x).square().mean())
        opt.param_groups[0]["lr"] *= 2

    def recomputed(model, opt, x):
        return train_on(opt, checkpoint(lambda h: F.dropout(h).square(), model(x), use_reentrant=False).mean())

    compare(place, with_second_half(halved_rate), warns="optimizer's options")
    assert compare(place, with_second_half(recomputed)).replays == 5


GLOBAL = 1.0


def _helper(knobs):
    return knobs.by_helper * GLOBAL


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class BaseKnobs:
    shared = 1.0

    def factor(self):
        return self.by_base * self.shared


class Knobs(BaseKnobs):
    def __init__(self):
        self.by_base = self.by_helper = self.by_wrapped = self.by_hook = 1.0
        self.table, self.array, self.slotted = {"a": 1.0, "b": 1.0}, np.ones(2), Slotted()
        self.module = types.ModuleType("settings")
        self.module.__file__, self.module.value = __file__, 1.0

    @torch.no_grad()
    def wrapped(self):
        return self.by_wrapped

    def hook(self, module, args, out):
        return out * self.by_hook

    def factor(self):
        inner = self.table["a"] * sum(self.table.values()) * float(self.array[1]) * getattr(self, "later", 1.0)
        return super().factor() * _helper(self) * self.wrapped() * inner * self.slotted.value * self.module.value


KNOB_CHANGES = {
    **{name: lambda k, patch, name=name: setattr(k, name, 2.0) for name in ("by_base", "by_helper", "by_wrapped")},
    **{name: lambda k, patch, name=name: setattr(k, name, 2.0) for name in ("by_hook", "later")},
    "class": lambda k, patch: patch.setattr(BaseKnobs, "shared", 2.0),
    "global": lambda k, patch: patch.setitem(globals(), "GLOBAL", 2.0),
    "unnamed key": lambda k, patch: k.table.update(b=2.0),
    "new key": lambda k, patch: k.table.update(c=2.0),
    "array": lambda k, patch: k.array.fill(2),
    "slot": lambda k, patch: setattr(k.slotted, "value", 2.0),
    "module": lambda k, patch: setattr(k.module, "value", 2.0),
}


@pytest.mark.parametrize("name", KNOB_CHANGES)
def test_values_that_the_user_s_code_reads_indirectly_are_followed(name, place):
    def define(bench):
        model, opt, knobs = bench.model, bench.opt, Knobs()
        bench.knobs = knobs
        model[0].register_forward_hook(knobs.hook)
        return lambda x: train_on(opt, model(x).square().mean() * knobs.factor())

    def drive(bench, step):
        with pytest.MonkeyPatch.context() as patch:
            return [repeat(bench, step), KNOB_CHANGES[name](bench.knobs, patch), repeat(bench, step)]

    assert compare(place, define, drive).replays == 11


def test_setting_train_mode_inside_costs_one_recording_after_each_validation(place):
    def define(bench):
        model, opt = bench.model, bench.opt
        return lambda x: train_on(opt, model.train()(x).sum())

    stats = compare(
        place, define, lambda bench, step: [[repeat(bench, step), bench.model.eval() and 0] for _ in range(4)]
    )
    assert stats.recordings == 5


def test_a_method_and_numbers_that_leave_the_step(place):
    bench, log = Bench(place), []

    class Trainer:
        @fusestep.capture(bench.model, bench.opt)
        def step(self, n):
            log.append(n)

    trainer = Trainer()
    with pytest.warns(fusestep.FusestepWarning, match="changes log"):
        list(map(trainer.step, range(5)))
    assert list(map(type, log)) == [int] * 5 and trainer.step.stats.recordings == 2
    step = fusestep.capture(bench.model, bench.opt)(lambda n: torch.Generator().manual_seed(n) and None)
    with pytest.raises(fusestep.RecordingError, match=r"int\(n\)"):
        list(map(step, range(3)))


def test_a_write_to_one_of_two_overlapping_arguments(place):
    def define(bench):
        model, opt = bench.model, bench.opt
        return lambda x, y: train_on(opt, (model(x.mul_(2)).sum() * y).sum())

    def drive(bench, step):
        return [step(both[:-1], both[1:] if index > 4 else bench.x()) for index in range(8) for both in [bench.x(6)]]

    compare(place, define, drive, warns="shares its memory" if place == "cuda" else None)


def test_checkpointing_without_dropout_is_replayed(place):
    def define(bench):
        model, opt = bench.model, bench.opt
        return lambda x: train_on(opt, checkpoint(model, x, use_reentrant=False).square().sum())

    assert compare(place, define, model=lambda: nn.Sequential(nn.Linear(6, 6), nn.GELU())).replays == 5


def test_other_obstacles(place):
    compare(place, warns='nonfinite="raise"', nonfinite="raise")
    compare(place, drive=lambda b, step: [step(b.x().requires_grad_()) for _ in range(4)], warns="requires gradients")
    compare(place, lambda b: lambda x, model=b.model: model(x), warns="calls no backward")
    compare(place, lambda b: lambda x, y: None, lambda b, step: [step(b.x(), b) for _ in range(4)], warns="is a Bench")
    compare(
        place, drive=lambda b, step: b.opt.register_step_pre_hook(lambda *_: None) and repeat(b, step), warns="hooks"
    )


def test_strict_raises_and_bad_input_changes_nothing(place):
    bench = Bench(place)
    step = fusestep.capture(bench.model, bench.opt, strict=True)(lambda x: x.tolist())
    with pytest.raises(fusestep.RecordingError, match="tolist"):
        repeat(bench, step)
    with pytest.raises(fusestep.InvalidOption, match=r"torch\.optim"):
        fusestep.capture(bench.model, torch.optim.SGD(bench.model.parameters()))

    step = fusestep.capture(bench.model, bench.opt)(plain_step(bench))
    repeat(bench, step)
    before, bench.opt.param_groups[0]["lr"] = frozen(list(bench.model.parameters())), math.nan
    with pytest.raises(fusestep.InvalidOption, match="lr"):
        step(bench.x())
    assert frozen(list(bench.model.parameters())) == before


def test_optimizer_state_that_is_replaced_before_every_call(place):
    drive = lambda bench, step: [[step(bench.x()), _reload(bench)] for _ in range(16)]  # noqa: E731
    assert compare(place, drive=drive).replays == 13


def test_a_replay_increments_version_counters(place):
    bench = Bench(place)
    repeat(bench, step := fusestep.capture(bench.model, bench.opt)(plain_step(bench)))
    stale = bench.model(bench.x()).sum()
    step(bench.x())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_memory_stays_flat(place):
    bench = Bench(place)
    repeat(bench, step := fusestep.capture(bench.model, bench.opt)(plain_step(bench)))
    x, counts = bench.x(), []
    for _ in range(3):
        for _ in range(300):
            step(x)
        gc.collect()
        counts.append((len(gc.get_objects()), torch.cuda.memory_allocated() if place == "cuda" else 0))
    assert counts[2][0] - counts[1][0] < 100 and counts[2][1] == counts[1][1]


def test_on_a_gpu_a_replay_is_one_graph_in_a_shared_pool(place):
    if place != "cuda":
        pytest.skip("is about CUDA graphs")
    bench = Bench(place, model=lambda: nn.Sequential(nn.Linear(6, 4096), nn.GELU(), nn.Linear(4096, 6)))
    step, reserved = fusestep.capture(bench.model, bench.opt)(plain_step(bench)), []
    for rows in (4096, 4000, 3900, 3800):
        x = bench.x(rows)
        for _ in range(4):
            step(x)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 4096 * 4096 * 4
    with no_waiting():
        step(x)
    with torch.profiler.profile() as profile:
        step(x)
    calls = collections.Counter(event.name for event in profile.events())
    assert calls["cudaGraphLaunch"] == 1 and not [name for name in calls if "LaunchKernel" in name]
    assert "fusestep_update" in gpu_kernels(lambda: step(x))


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_each_replay_draws_new_rounding_noise(place, state_dtype, narrow_small_tensors):
    def drive(bench, step):
        results = [step(bench.x().bfloat16()) for _ in range(8)]
        bench.opt.load_state_dict(bench.opt.state_dict())
        return results + [step(bench.x().bfloat16()) for _ in range(4)]

    storage = {"state_dtype": state_dtype, "master_weights": "stochastic"}
    assert compare(place, drive=drive, model=lambda: nn.Linear(6, 9).bfloat16(), **storage).replays >= 8
