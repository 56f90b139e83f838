"""Activation checkpointing rewinds the random state to repeat a dropout, and so does a replay."""

import pytest
import torch
import torch.nn.functional as F
from capturing import compare, repeat, train_on
from harness import on_real_devices
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = on_real_devices


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.GELU()) for _ in range(3)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("between", ["nothing", "a changing number", "the step"])
def test_dropout_is_repeated_whatever_comes_between_two_graphs(between, reentrant, place):
    def define(bench):
        model, opt = bench.model, bench.opt
        if between == "the step":
            opt.param_groups[0]["lr"] = torch.tensor(0.01, device=place)

        def step(x, weight):
            x = model[0](x)
            for layer in model[1:]:
                x = F.dropout(checkpoint(layer, x, use_reentrant=reentrant), 0.1)
            return train_on(opt, weight * x.square().mean()), torch.rand(2, device=place)

        return step

    def drive(bench, step):
        results = [step(bench.x(), 1 + n * (between == "a changing number")) for n in range(6)]
        torch.manual_seed(7)
        return results + [step(bench.x(), 1) for _ in range(2)]

    assert compare(place, define, drive, model=layers).replays == 5


def test_nested_checkpoints_and_draws_on_the_cpu(place):
    def define(bench):
        model, opt = bench.model, bench.opt

        def outer(x):
            return model[2](checkpoint(model[1], model[0](x) * torch.rand(6).to(place), use_reentrant=False))

        return lambda x: train_on(opt, checkpoint(outer, x, use_reentrant=False).square().mean())

    assert compare(place, define, model=layers).replays == 5


def test_a_step_that_ends_with_the_state_that_it_began_with_runs_eagerly(place):
    """It cannot be told from one that sets a fixed state, which differs as soon as anything else draws."""

    def define(bench):
        model, opt, x = bench.model, bench.opt, bench.x()

        def step(_):
            loss = model(x).square().mean()
            torch.manual_seed(3)
            return train_on(opt, loss)

        return step

    def drive(bench, step):
        return [step(None) for _ in range(5)] + [(bench.x(), step(None)) for _ in range(3)]

    compare(place, define, drive, warns="seeds a random generator", model=layers)


@pytest.mark.parametrize("autocast", [False, True])
def test_gpt2_with_its_own_checkpointing(autocast, place):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=2, use_cache=False)

    def define(bench):
        model, opt = bench.model, bench.opt
        model.gradient_checkpointing_enable()

        def step(_):
            tokens = torch.randint(32, (2, 8), device=place)
            with torch.autocast(place, torch.bfloat16, enabled=autocast):
                loss = model(input_ids=tokens, labels=tokens).loss
            return train_on(opt, loss)

        return step

    assert compare(place, define, repeat, model=lambda: transformers.GPT2LMHeadModel(config)).replays == 5
