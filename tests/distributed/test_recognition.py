"""Callers that do not announce themselves: ZeRO, FSDP1 and distributed checkpointing, with private names changed."""

import functools
import inspect
import math
import re
import sys
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.optim
from cluster import on_ranks
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import fusestep

CLIPPED = {"lr": 1.0, "max_grad_norm": 1.0}


def renamed(module, monkeypatch, name):
    """Return a copy of one of torch's modules, in which the module and all its private functions have other names."""
    source = inspect.getsource(module)
    for private in set(re.findall(r"def (_[a-z]\w+)", source)):
        source = re.sub(rf"\b{private}\b", f"{private}_renamed", source)
    copy = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, copy)
    exec(compile(source, name, "exec"), vars(copy))
    return copy


def zero_norm(zero_class, optimizer_class, after=lambda zero: None):
    params = [nn.Parameter(torch.zeros(4)) for _ in range(2)]
    zero = zero_class(params, optimizer_class, **CLIPPED)
    after(zero)
    params[0].grad, params[1].grad = torch.ones(4), torch.full((4,), 2.0)
    zero.step()
    assert float(torch.cat(params).detach().norm()) == pytest.approx(1.0, rel=1e-5)
    return float(zero.optim.grad_norm)


@on_ranks(2)
def test_zero_clips_by_the_whole_norm():
    patch, package = pytest.MonkeyPatch(), sys.modules["torch.distributed.optim"]
    original = sys.modules[package.ZeroRedundancyOptimizer.__module__]
    zero_class = renamed(original, patch, "torch.distributed.optim._moved").ZeroRedundancyOptimizer
    patch.setattr(package, "ZeroRedundancyOptimizer", zero_class)

    class Subclass(zero_class):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.unrelated = fusestep.SGD([nn.Parameter(torch.ones(1))], **CLIPPED)
            assert self.unrelated._process_group is None

    def replace(zero):
        zero.optim = fusestep.SGD(zero.optim.param_groups[0]["params"], **CLIPPED)

    alone = dist.new_subgroups(1)[0]
    norms = [
        zero_norm(zero_class, fusestep.SGD),
        zero_norm(Subclass, functools.partial(fusestep.SGD, momentum=0.5)),
        zero_norm(zero_class, lambda params, **options: fusestep.SGD(params, **options)),
        zero_norm(zero_class, fusestep.SGD, replace),
        zero_norm(zero_class, functools.partial(fusestep.SGD, process_group=alone)),
        zero_norm(zero_class, functools.partial(fusestep.SGD, process_group=dist.group.WORLD)),
    ]
    assert norms == pytest.approx([math.sqrt(20)] * 6)


def check_fsdp1(use_orig_params):
    def norm(strategy, **options):
        keywords = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        model = FullyShardedDataParallel(nn.Linear(4, 4), sharding_strategy=strategy, **keywords)
        opt = fusestep.SGD(model.parameters(), lr=1.0, **options)
        model(torch.ones(4)).sum().backward()
        opt.step()
        return opt.grad_norm

    whole = pytest.approx(math.sqrt(20))
    assert norm(ShardingStrategy.FULL_SHARD) is None
    assert float(norm(ShardingStrategy.NO_SHARD, max_grad_norm=1.0)) == whole
    assert float(norm(ShardingStrategy.FULL_SHARD, max_grad_norm=1.0, process_group=dist.group.WORLD)) == whole
    with pytest.raises(fusestep.InvalidOption, match=r"model\.process_group"):
        norm(ShardingStrategy.FULL_SHARD, max_grad_norm=1.0)


@on_ranks(2)
def test_fsdp1_clips_by_the_whole_norm_or_refuses():
    check_fsdp1(use_orig_params=False)
    check_fsdp1(use_orig_params=True)


def test_a_flat_state_dict_loads_whatever_torch_calls_its_helpers(monkeypatch):
    module = renamed(dcp_state_dict, monkeypatch, "torch.distributed.checkpoint._moved")
    monkeypatch.setattr(dcp_state_dict, "StateDictOptions", module.StateDictOptions)
    options = module.StateDictOptions(flatten_optimizer_state_dict=True)
    model = nn.Linear(2, 2)
    first, second = (fusestep.AdamW(model.parameters(), master_weights="nearest") for _ in range(2))
    model(torch.ones(2)).sum().backward()
    first.step()
    flat = module.get_optimizer_state_dict(model, first, options=options)
    module.set_optimizer_state_dict(model, second, flat, options=options)
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
