"""A signal that arrives during a step finds the step either done or not done, and training can go on."""

import copy
import faulthandler
import itertools
import signal
import sys
import threading

import pytest
import torch
from harness import new_gradients, on_real_devices, parameters, snapshot

import fusestep
from fusestep._signals import deferred_signals


def interrupted(action, at, kinds=("call", "c_return")):
    """Run ``action`` with Ctrl-C at the ``at``-th of its events of these kinds. Return whether it got that far.

    Python looks for signals when a function starts, and when one in C returns.
    """
    events = itertools.count()

    def send(frame, event, argument):
        if event in kinds and next(events) == at:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(send)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def adamw(place):
    params = parameters(place, [(3,), (2, 2)], torch.bfloat16)
    return params, fusestep.AdamW(params, max_grad_norm=1.0)


def with_gaps(place):
    param = torch.nn.Parameter(torch.randn(4, 2, device=place)[:, :1])
    new_gradients([param])
    return [param], fusestep.SGD([param], momentum=0.9)


def muon(place):
    params = parameters(place, [(2, 3), (4, 2)])
    return params, fusestep.Muon(params, ns_steps=1, ns_dtype=torch.float32)


@on_real_devices
@pytest.mark.parametrize(("build", "replan"), [(adamw, False), (adamw, True), (with_gaps, False), (muon, False)])
def test_ctrl_c_at_every_call_of_a_step(build, replan, place):
    params, opt = build(place)
    torch.manual_seed(0)
    _, expected = build(place)
    opt.step()
    expected.step()
    outcomes = set()
    for at in itertools.count():
        if replan:  # the state of one parameter must be converted, which takes a new plan
            entry = opt.state[params[0]]
            entry["exp_avg"] = entry["exp_avg"].double()
        before = snapshot(opt)
        was_interrupted = interrupted(opt.step, at, ["call"]) if replan else interrupted(opt.step, at)
        outcomes.add(done := snapshot(opt) != before)
        if not done:
            opt.step()
        expected.step()
        assert snapshot(opt) == snapshot(expected), at
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and torch.is_grad_enabled()
        if not was_interrupted:
            break
    assert outcomes == {False, True} and at > 50


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C in a generator's clean-up
def test_ctrl_c_during_a_load():
    _, opt = adamw("cpu")
    versions = []
    for rate in (0.1, 0.2):
        opt.learning_rate = rate
        opt.step()
        versions.append((copy.deepcopy(opt.state_dict()), (rate, opt.step_count, opt.state_dict()["state"][1]["step"])))
    for at in itertools.count(step=7):
        opt.load_state_dict(versions[0][0])
        was_interrupted = interrupted(lambda: opt.load_state_dict(versions[1][0]), at)
        found = opt.learning_rate, opt.step_count, opt.state_dict()["state"][1]["step"]
        assert found in [version for _, version in versions], at
        if not was_interrupted:
            break


@pytest.fixture
def calls():
    """The calls of a handler for SIGTERM."""
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: calls.append(number))
    yield calls
    signal.signal(signal.SIGTERM, previous)


def test_every_handler_waits_and_then_runs_even_if_one_raises(calls):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt), deferred_signals():
        with deferred_signals():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
        calls.append("the end")
    assert calls == ["the end", signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no faulthandler.register")
def test_a_native_handler_in_front_of_pythons_stays(calls, tmp_path):
    with (tmp_path / "stack").open("w") as file:
        faulthandler.register(signal.SIGTERM, file, chain=True)
        try:
            adamw("cpu")[1].step()
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert calls == [signal.SIGTERM] and "test_interrupts.py" in (tmp_path / "stack").read_text()


def test_a_step_works_outside_the_main_thread():
    _, opt = adamw("cpu")
    (thread := threading.Thread(target=opt.step)).start()
    thread.join()
    assert opt.step_count == 1
