"""transformers' ``Trainer`` and fusestep's subclass of it, on the GPU where there is one."""

import math

import pytest
import torch

import fusestep

transformers = pytest.importorskip("transformers")
from fusestep.integrations.transformers import Trainer  # noqa: E402


def build(trainer_class, folder, dtype=torch.float32, trainer=None, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    defaults = {"max_steps": 6, "learning_rate": 1e-2, "weight_decay": 0.1, "adam_epsilon": 1e-5, "logging_steps": 1}
    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False, "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, **defaults | quiet | options)
    return trainer_class(model, args, train_dataset=data, **(trainer(model) if trainer else {}))


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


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


def test_an_optimizer_that_would_not_clip_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(fusestep.InvalidOption, match="optim='sgd'"):
        patch.setattr(transformers.Trainer, "get_optimizer_cls_and_kwargs", lambda *_: (torch.optim.LBFGS, {}))
        build(Trainer, tmp_path, optim="sgd").train()
    with pytest.raises(fusestep.InvalidOption, match="leaves clipping"):
        build(Trainer, tmp_path, trainer=lambda m: {"optimizers": (torch.optim.SGD(m.parameters()), None)}).train()


def test_a_loss_scale_that_nothing_would_apply_is_refused(tmp_path):
    trainer_kwargs = {"optimizer_cls_and_kwargs": (fusestep.AdamW, {"loss_scale": "dynamic"})}
    with pytest.raises(fusestep.InvalidOption, match="loss_scale"):
        build(Trainer, tmp_path, trainer=lambda _: trainer_kwargs).train()
