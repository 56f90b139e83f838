"""transformers' ``Trainer`` and fusestep's subclass of it, on the GPU where there is one."""

import math

import pytest
import torch

import fusestep

transformers = pytest.importorskip("transformers")
from trainers import build, logged  # noqa: E402

from fusestep.integrations.transformers import Trainer  # noqa: E402


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0.3, "gradient_accumulation_steps": 2},
        {"max_grad_norm": 0.0},
        {"optim": "sgd"},
        {"optim": "adafactor", "learning_rate": 1e-3},
        pytest.param({"fp16": True}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_follows_transformers_trainer_with_no_pass_of_its_own(options, tmp_path, monkeypatch):
    theirs = build(transformers.Trainer, tmp_path, **options)
    theirs.train()
    ours = build(Trainer, tmp_path, **options)
    monkeypatch.setattr(type(ours.accelerator), "clip_grad_norm_", None)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", None)
    ours.train()
    assert isinstance(ours.optimizer.optimizer, fusestep.FusedOptimizer)
    for key in ("loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-2 if "fp16" in options else 1e-4)
    assert logged(ours, "skipped_steps") == [0] * 6


def _own_optimizer(model):
    return {"optimizers": (fusestep.Lion(model.named_parameters(), lr=1e-3, max_grad_norm=0.25), None)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("trainer_class", "trainer_kwargs"),
    [(Trainer, None), (Trainer, _own_optimizer), (transformers.Trainer, _own_optimizer)],
)
def test_resumes_bit_for_bit(trainer_class, trainer_kwargs, dtype, tmp_path):
    whole = build(trainer_class, tmp_path, dtype, trainer_kwargs, save_strategy="steps", save_steps=3)
    whole.train()
    resumed = build(trainer_class, tmp_path, dtype, trainer_kwargs)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    opt = resumed.optimizer.optimizer
    assert opt.step_count == 6 and opt.max_grad_norm == (0.25 if trainer_kwargs else 1.0)


def test_skips_are_logged_and_counted_across_a_resume(tmp_path):
    class Poison(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step in (1, 4):
                next(model.parameters()).grad[0] = math.nan

    for resume in (None, str(tmp_path / "checkpoint-3")):
        trainer = build(Trainer, tmp_path, save_strategy="steps", save_steps=3)
        trainer.add_callback(Poison())
        trainer.train(resume_from_checkpoint=resume)
        assert logged(trainer, "skipped_steps") == [0, 1, 1, 1, 2, 2]
        assert all(param.isfinite().all() for param in trainer.model.parameters())


@pytest.mark.parametrize(
    ("first", "second", "optim"),
    [
        (transformers.Trainer, Trainer, "adamw_torch"),
        (transformers.Trainer, Trainer, "adafactor"),
        (Trainer, transformers.Trainer, "adafactor"),
    ],
)
def test_a_checkpoint_resumes_in_the_other_trainer(first, second, optim, tmp_path):
    whole = build(first, tmp_path, save_strategy="steps", save_steps=3, optim=optim)
    whole.train()
    resumed = build(second, tmp_path, optim=optim)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert logged(resumed, "loss") == pytest.approx(logged(whole, "loss"), rel=1e-5 if optim == "adamw_torch" else 1e-4)


def test_an_optimizer_that_would_not_clip_is_refused(tmp_path):
    with pytest.raises(fusestep.InvalidOption, match="optim='lomo'"):
        build(Trainer, tmp_path, optim="lomo").train()
    with pytest.raises(fusestep.InvalidOption, match="leaves clipping"):
        build(Trainer, tmp_path, trainer=lambda m: {"optimizers": (torch.optim.SGD(m.parameters()), None)}).train()


def test_a_loss_scale_that_nothing_would_apply_is_refused(tmp_path):
    trainer_kwargs = {"optimizer_cls_and_kwargs": (fusestep.AdamW, {"loss_scale": "dynamic"})}
    with pytest.raises(fusestep.InvalidOption, match="loss_scale"):
        build(Trainer, tmp_path, trainer=lambda _: trainer_kwargs).train()


@pytest.mark.parametrize(
    ("given", "arguments", "expected"),
    [
        ((fusestep.AdamW, {"state_dtype": torch.int8}), {"adam_beta2": 0.9}, {"lr": 1e-2, "betas": (0.9, 0.9)}),
        ((fusestep.AdamW, {"lr": 0.5, "weight_decay": 0.3}), {}, {"lr": 0.5, "weight_decay": 0.3, "eps": 1e-5}),
        ((fusestep.Lion, {}), {}, {"lr": 1e-2, "betas": (0.9, 0.99), "weight_decay": 0.1}),
        ((fusestep.Prodigy, {}), {}, {"lr": 1.0}),
        ((fusestep.Muon, {"other_ranks": "momentum"}), {}, {"lr": 1e-2, "adjust_lr_fn": None}),
    ],
)
def test_a_class_with_keywords_follows_the_arguments(given, arguments, expected, tmp_path):
    trainer = build(Trainer, tmp_path, trainer=lambda _: {"optimizer_cls_and_kwargs": given}, **arguments)
    decayed, others = trainer.create_optimizer().param_groups
    assert type(trainer.optimizer) is given[0] and trainer.optimizer_cls_and_kwargs is given
    assert decayed.items() >= expected.items() and others["weight_decay"] == 0


def test_a_subclass_can_add_to_the_static_method_s_options(tmp_path):
    class Small(Trainer):
        @staticmethod
        def get_optimizer_cls_and_kwargs(args, model=None):
            cls, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
            return cls, options | {"state_dtype": torch.int8}

    optimizer = build(Small, tmp_path, optim="sgd", optim_args="momentum=0.5").create_optimizer()
    assert type(optimizer) is fusestep.SGD
    assert optimizer.param_groups[0].items() >= {"state_dtype": torch.int8, "momentum": 0.5, "lr": 1e-2}.items()
