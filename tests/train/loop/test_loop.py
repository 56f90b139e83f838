"""``Loop``: its length, reports and callbacks, and resuming after an interrupt."""

import contextlib
import csv
import io
import math
import signal
import sys

import pytest
import torch
from harness import no_waiting, on_real_devices, python
from torch.utils.data import DataLoader
from training import Training, frozen

import fusestep
from fusestep import Loop
from fusestep.callbacks import CSV, Callback, Checkpoints, EarlyStopping, TensorBoard, Validation
from fusestep.train.loop import signals


class Reports(Callback):
    """A callback that keeps each report by its step."""

    def __init__(self):
        self.seen, self.closed = {}, False

    def on_report(self, loop, metrics):
        self.seen[loop.step] = metrics

    def close(self):
        self.closed = True


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "abc"),
        ({"epochs": 2}, "abcabc"),
        ({"steps": 4}, "abca"),
        ({"steps": 9, "epochs": 1}, "abc"),
        ({"steps": 0}, ""),
    ],
)
def test_cadence(options, expected):
    loop = Loop("abc", **options)
    assert "".join(loop) == expected and loop.step == loop.total == len(expected)
    assert list(Loop(None, steps=3)) == [0, 1, 2]


@on_real_devices
def test_reports_have_means_and_only_they_wait(place):
    weight = torch.nn.Parameter(torch.ones(4, device=place))
    opt, reports, total = fusestep.SGD([weight], lr=0.5, max_grad_norm=1.0), Reports(), torch.zeros((), device=place)
    loop = Loop(None, opt, steps=7, report_every=4, callbacks=[reports])
    with contextlib.ExitStack() as quiet:
        for step in loop:
            if step == 1 and place == "cuda":
                quiet.enter_context(no_waiting())
            weight.grad = torch.full_like(weight, math.inf if step in (1, 5) else step)
            opt.step()
            loop.record(loss=total.add_(1), plain=step, items=10)
            if step == 3:
                quiet.close()
    picked = {
        step: [r[name] for name in ("loss", "plain", "grad_norm", "skipped", "lr")] for step, r in reports.seen.items()
    }
    assert picked == {4: [2.5, 1.5, 10 / 3, 1, 0.5], 7: [6, 5, 10, 2, 0.5]} and reports.closed
    assert loop.metrics["items_per_second"] == pytest.approx(10 * loop.metrics["steps_per_second"])


@on_real_devices
@pytest.mark.parametrize("mode", ["eager", "captured", "in_backward"])
def test_with_accumulation_each_update_is_reported_once(mode, place):
    weight = torch.nn.Parameter(torch.ones(1, device=place))
    opt, reports = fusestep.SGD([weight], lr=0.5, nonfinite="skip", in_backward=mode == "in_backward"), Reports()

    def update(x):
        (weight * x).sum().backward()
        opt.step()
        opt.zero_grad()

    update = fusestep.capture(torch.nn.ParameterList([weight]), opt)(update) if mode == "captured" else update
    for step in Loop(None, opt, steps=24, report_every=2, callbacks=[reports]):
        if step % 4 == 3:
            update(torch.full_like(weight, math.nan if step == 19 else step))
    assert [report["skipped"] for report in reports.seen.values()] == [0] * 9 + [1] * 3
    norms = {step: report["grad_norm"] for step, report in reports.seen.items() if "grad_norm" in report}
    assert math.isnan(norms.pop(20)) and norms == {4: 3, 8: 7, 12: 11, 16: 15, 24: 23}


class Ramps(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.linspace(0, index, 6)


class Stateful:
    """Data that keeps its own place through a state dict."""

    at = 0

    def __iter__(self):
        while self.at < 4:
            self.at += 1
            yield torch.arange(24.0).view(4, 6) * self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def _batches():
    order = torch.utils.data.RandomSampler(range(16), generator=torch.Generator().manual_seed(3))
    return torch.utils.data.BatchSampler(order, 4, drop_last=False)


DATA = {
    "shuffled": lambda: DataLoader(Ramps(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Ramps(), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "by epoch": lambda: DataLoader(Ramps(), 4, sampler=torch.utils.data.DistributedSampler(Ramps(), 1, 0)),
    "stateful": Stateful,
    "workers": lambda: DataLoader(Ramps(), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "nested sampler": lambda: DataLoader(
        torch.stack(list(map(Ramps().__getitem__, range(16)))), None, sampler=_batches()
    ),
}


def train(folder, data, interrupt=lambda step: None, place="cpu"):
    """Run or resume a training in ``folder``. Return its final state and its CSV rows, with the timings zeroed."""
    training = Training(device=place)
    model, opt = training.model, training.optimizer

    @fusestep.capture(model, opt)
    def step(x):
        opt.zero_grad()
        opt.scale(loss := model(x.to(place)).square().mean()).backward()
        opt.step()
        return loss

    callbacks = [
        Checkpoints(fusestep.CheckpointManager(folder, **training.parts, background=True), every=5, metric="val_loss"),
        Validation(lambda: model(torch.randn(4, 6, device=place)).square().mean(), model),
        CSV(folder / "log.csv"),
    ]
    loop = Loop(data(), opt, epochs=3, report_every=3, callbacks=callbacks)
    for batch in loop:
        interrupt(loop.step)
        loop.record(loss=step(batch))
        training.scheduler.step()
    with (folder / "log.csv").open() as file:
        rows = [row | {"steps_per_second": 0} for row in csv.DictReader(file)]
    return training.state(), rows


@on_real_devices
@pytest.mark.parametrize("data", DATA)
def test_interrupts_and_crashes_resume_to_the_same_run(data, place, tmp_path):
    def crash():
        raise ZeroDivisionError

    expected = train(tmp_path / "whole", DATA[data], place=place)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    for at, action, error, saved in [
        (1, lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, 2),
        (3, lambda: signal.raise_signal(signal.SIGTERM), SystemExit, 4),
        (9, crash, ZeroDivisionError, 5),
    ]:
        with pytest.raises(error):
            train(tmp_path / "cut", DATA[data], lambda step, at=at, action=action: step == at and action(), place)
        assert fusestep.load(fusestep.CheckpointManager(tmp_path / "cut").latest).step == saved
    for _ in range(2):  # the second time there is nothing left to do
        assert train(tmp_path / "cut", DATA[data], place=place) == expected
    assert [row["step"] for row in expected[1] if row["val_loss"]] == ["4", "8", "12"]
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


def test_a_second_interrupt_does_not_wait_and_break_cleans_up():
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        for _ in Loop(None, steps=3):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            pytest.fail("the step went on")
    for _ in Loop(None, steps=3, callbacks=[reports := Reports()]):
        break
    assert reports.closed and signal.getsignal(signal.SIGINT) is before


GROUP = """
import os, signal, sys, time, torch, fusestep
os.setsid()
manager = fusestep.CheckpointManager(sys.argv[1])
loader = torch.utils.data.DataLoader(range(9), num_workers=1)
try:
    for batch in fusestep.Loop(loader, callbacks=[fusestep.callbacks.Checkpoints(manager)]):
        if batch == 2:
            os.killpg(0, signal.SIGTERM)
            time.sleep(1)
except SystemExit as ended:
    print(ended.code, fusestep.load(manager.latest).step)
try:
    for _ in fusestep.Loop("ab"):
        signal.raise_signal(signal.SIGINT)
        break
    time.sleep(60)
except KeyboardInterrupt:
    print("not lost")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs process groups and forked workers")
def test_a_signal_to_the_whole_group_saves_and_one_before_a_break_is_not_lost(tmp_path):
    assert python(GROUP, tmp_path).splitlines() == ["143 3", "not lost"]


def test_a_loader_that_accelerate_has_prepared(tmp_path):
    loader = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(DataLoader(Ramps(), 4))
    assert len(list(Loop(loader, callbacks=[Checkpoints(fusestep.CheckpointManager(tmp_path), every=1)]))) == 4


def test_early_stopping_keeps_the_best_and_stays_stopped(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout().eval())

    def run():
        scores = [None, 0.2, 0.6, math.nan, 0.65, 0.1, 0.9]

        def validate():
            assert not model.training and not torch.is_grad_enabled()
            return {"accuracy": scores[loop.step]}

        manager = fusestep.CheckpointManager(tmp_path, optimizer=(opt := fusestep.NoOpOptimizer()), mode="max")
        stopping = EarlyStopping("accuracy", patience=3, min_delta=0.1, mode="max")
        callbacks = [stopping, Checkpoints(manager, every=1, metric="accuracy"), Validation(validate, model, every=1)]
        loop = Loop(None, opt, steps=6, callbacks=callbacks)
        return list(loop), fusestep.load(manager.best).step

    assert run() == ([0, 1, 2, 3, 4], 4) and run() == ([], 4)
    assert model.training and not model[1].training
    with pytest.warns(fusestep.FusestepWarning, match="watches 'val_loss'"):
        list(Loop("ab", callbacks=[EarlyStopping()]))


def test_accumulated_gradients_survive_an_interrupt(tmp_path):
    def run(folder, at):
        training = Training()
        saving = Checkpoints(fusestep.CheckpointManager(folder, **training.parts), gradients=True)
        for step in Loop(None, steps=4, callbacks=[saving]):
            training.backward()
            if step == at:
                signal.raise_signal(signal.SIGINT)
        return frozen(training.model.first.weight.grad)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "a", 1)
    assert run(tmp_path / "a", None) == run(tmp_path / "b", None)


def test_a_new_run_moves_an_old_csv_aside(tmp_path):
    for steps in (1, 2):
        list(Loop(None, steps=steps, report_every=1, callbacks=[CSV(tmp_path / "logs" / "a.csv")]))
    assert {path.name: len(path.read_text().splitlines()) for path in (tmp_path / "logs").iterdir()} == {
        "a.1.csv": 2,
        "a.csv": 3,
    }


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for step in (loop := Loop(None, steps=4, report_every=2, callbacks=[TensorBoard(tmp_path)])):
        loop.record(loss=step)
    logged = events.EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in logged] == [(2, 0.5), (4, 2.5)]


def test_the_bar_shows_on_a_terminal_only(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    list(Loop("abc"))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    for _ in (loop := Loop("abc")):
        loop.record(**{"[loss]": 1.5})
        print("mine")
    assert "3/3" in terminal.getvalue() and "[loss] 1.5" in terminal.getvalue() and "mine" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Loop(None), "needs steps"),
        (lambda: Loop(3), "data"),
        (lambda: Loop("a", steps=1.5), "steps"),
        (lambda: Loop("a", report_every=0), "report_every"),
        (lambda: Loop("a", callbacks=[print]), "Callback"),
        (lambda: list(Loop([])), "it is empty"),
        (lambda: list(Loop(iter("ab"), epochs=2)), "lasts one epoch"),
        (lambda: Loop("a").record(loss=torch.ones(2)), "one number"),
        (lambda: [list(loop := Loop("a")), list(loop)], "has been run"),
        (lambda: Validation(print, every=0), "every"),
        (lambda: EarlyStopping(patience=0), "patience"),
        (lambda: Checkpoints("folder"), "CheckpointManager"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(fusestep.InvalidOption, match=message):
        action()


def test_on_windows_a_signal_is_passed_on_without_killing_the_process(monkeypatch):
    received = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        with monkeypatch.context() as patch:
            patch.setattr("sys.platform", "win32")
            patch.setattr("os.kill", None)
            signals._send_to_this_process(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert received == [signal.SIGINT]
