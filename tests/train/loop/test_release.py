"""What a loop lets go of when it ends, with the garbage collector off."""

import contextlib
import gc
import multiprocessing
import time
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import fusestep
from fusestep.callbacks import Callback, Checkpoints, EarlyStopping


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def failing(batch):
    if batch[0] == 2:
        raise KeyError("in a worker")
    return batch


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("ending", ["steps", "break", "error", "worker"])
def test_the_workers_stop_and_the_loader_stays_usable(ending, persistent):
    collate = failing if ending == "worker" else list
    loader = DataLoader(range(4), num_workers=1, persistent_workers=persistent, collate_fn=collate)
    before, loop = set(multiprocessing.active_children()), fusestep.Loop(loader, steps=3, progress=False)
    with contextlib.suppress(KeyError):
        for _ in loop:
            if ending == "break":
                break
            if ending == "error":
                raise KeyError
    assert set(multiprocessing.active_children()) <= before
    assert list(fusestep.Loop(loader, steps=2, progress=False)) == [[0], [1]]


def test_an_iterator_that_the_user_holds_goes_on():
    batches = iter(DataLoader(range(4), num_workers=1, persistent_workers=True, collate_fn=list))
    assert [list(fusestep.Loop(batches, steps=2)) for _ in range(2)] == [[[0], [1]], [[2], [3]]]


@pytest.mark.parametrize("by_break", [False, True])
def test_no_cycle_is_left_and_the_manager_still_saves_the_loop(by_break, tmp_path):
    model, loader = torch.nn.Linear(1, 1), DataLoader(range(4))
    manager = fusestep.CheckpointManager(tmp_path, model=model)
    callbacks = [Checkpoints(manager), EarlyStopping("loss", patience=9)]
    loop = fusestep.Loop(loader, steps=3, report_every=1, callbacks=callbacks)
    for _ in loop:
        loop.record(loss=5.0)
        if by_break and loop.step == 2:
            break
    steps, states = loop.step, loop.state_dict()["callbacks"]
    del loop, callbacks
    manager.save(7)
    again = fusestep.Loop(DataLoader(range(4)), callbacks=[Checkpoints(manager), EarlyStopping("loss")])
    fusestep.load(manager.latest, objects={"loop": again})
    assert (again.step, again.metrics["loss"], again.state_dict()["callbacks"]) == (steps, 5.0, states)
    assert states["EarlyStopping 1"] == {"best": 5.0, "misses": steps - 1}
    references = [weakref.ref(each) for each in (model, loader, manager)]
    del model, loader, manager, again
    assert [reference() for reference in references] == [None] * 3


def test_the_rates_leave_out_the_time_of_reporting(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Slow(Callback):
        def on_report(self, loop, metrics):
            now[0] += 100

    loop = fusestep.Loop(None, steps=3, report_every=1, callbacks=[Slow()], progress=False)
    for _ in loop:
        now[0] += 0.5
    assert loop.metrics["steps_per_second"] == 2
