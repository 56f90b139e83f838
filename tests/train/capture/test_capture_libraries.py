"""What the search for Python state makes of other libraries' code and objects."""

import os
import sys
import types

import torch
from capturing import compare, train_on

from fusestep.train.capture.user_code import is_user_file


def test_a_wrapper_of_the_optimizer_and_a_lazy_mapping_are_walked_without_running_their_code():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer = optimizer

    class Lazy(dict):
        keys = values = items = None

    def define(bench):
        bench.table, wrapper = Lazy(weight=1.0), Wrapper(bench.opt)
        return lambda x: train_on(wrapper.optimizer, bench.model(x).square().mean() * bench.table["weight"])

    def drive(bench, step):
        return [(bench.table.update(weight=1.0 + i // 4), step(bench.x()))[1] for i in range(8)]

    assert compare("cpu", define, drive).replays == 3


def test_libraries_are_known_wherever_they_are_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", types.SimpleNamespace(__path__=[os.path.join("clone", "trl")]))
    libraries = ["/other/site-packages/a.py", "/usr/lib/dist-packages/a.py", os.path.join("clone", "trl", "a.py")]
    assert not any(map(is_user_file, [*libraries, os.__file__, torch.__file__, None]))
    assert is_user_file(__file__) and is_user_file(os.path.join("clone", "trl_train.py"))
