"""``fuse`` on transformers' own trainers: the optimizer that it builds, memory plans, and averaged weights."""

import math

import pytest
import torch

import fusestep

transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file  # noqa: E402
from trainers import assert_same_weights, build, logged, rows, trained  # noqa: E402

from fusestep.integrations.transformers import Adafactor, Trainer, fuse  # noqa: E402

Stock = transformers.Trainer
EIGHT_BIT = {"state_dtype": torch.int8}


@pytest.mark.parametrize(
    ("options", "needs"),
    [
        ({"max_grad_norm": 0.3, "gradient_accumulation_steps": 2, "adam_beta1": 0.8, "warmup_steps": 2}, "torch"),
        ({"optim": "rmsprop", "optim_args": "momentum=0.5, centered=True,eps=1e-3"}, "torch"),
        ({"optim": "schedule_free_adamw", "optim_args": "r=1", "warmup_steps": 2}, "schedulefree"),
        ({"optim": "stable_adamw"}, "optimi"),
    ],
    ids=str,
)
def test_weights_follow_the_stock_trainer_s(options, needs, tmp_path):
    pytest.importorskip(needs)
    theirs, ours = trained(build(Stock, tmp_path, **options)), build(Stock, tmp_path, **options)
    assert fuse(ours) is ours and type(ours).__name__ == "Trainer"
    ours.train()
    theirs.optimizer.eval()
    assert isinstance(ours.optimizer.optimizer, fusestep.FusedOptimizer)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    assert_same_weights(ours, theirs, atol=5e-5)


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def test_seq2seq_trainer_follows_the_stock_one_resumes_and_generates(tmp_path):
    def make(**options):
        options |= {"optim": "adafactor", "predict_with_generate": True, "generation_max_length": 4}
        return build(transformers.Seq2SeqTrainer, tmp_path, model=t5(), data=rows(3, 8), **options)

    ours = trained(fuse(make(save_strategy="steps", save_steps=3)))
    assert_same_weights(ours, theirs := trained(make()), atol=1e-4)
    assert_same_weights(ours, trained(fuse(make()), str(tmp_path / "checkpoint-3")))
    assert (ours.predict(rows()[:2]).predictions == theirs.predict(rows()[:2]).predictions).all()


@pytest.mark.parametrize(
    ("arguments", "given", "cls", "expected"),
    [
        ({"optim": "paged_adamw_8bit"}, {}, fusestep.AdamW, EIGHT_BIT | {"eps": 1e-5, "lr": 1e-2}),
        ({"optim": "adamw_8bit"}, {"state_dtype": "bf16"}, fusestep.AdamW, {"state_dtype": torch.bfloat16}),
        ({"optim": "paged_lion_8bit", "adam_beta2": 0.9}, {}, fusestep.Lion, EIGHT_BIT | {"betas": (0.9, 0.9)}),
        ({"optim": "rmsprop_bnb_8bit", "optim_args": "alpha=0.5"}, {}, fusestep.RMSprop, {"alpha": 0.5, "eps": 1e-8}),
        (
            {"optim": "ademamix", "optim_args": "beta1=0.5,beta3=0.99, t_alpha=10,"},
            {},
            fusestep.AdEMAMix,
            {"betas": (0.5, 0.999, 0.99), "t_alpha": 10},
        ),
        (
            {"optim_args": "betas=(0.5, 0.6), amsgrad=yes, state_dtype=int8, weight_decay=0.3"},
            {},
            fusestep.AdamW,
            EIGHT_BIT | {"betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.3},
        ),
        ({"weight_decay": 0.0}, {"weight_decay": 0.2, "lr": 0.5}, fusestep.AdamW, {"weight_decay": 0.2, "lr": 0.5}),
        ({"optim": "lomo"}, {"optimizer": fusestep.Prodigy, "lr": 1.0}, fusestep.Prodigy, {"lr": 1.0, "eps": 1e-5}),
        ({}, {"optimizer": "Adan"}, fusestep.Adan, {"betas": (0.98, 0.92, 0.99), "lr": 1e-2}),
        ({"adam_beta1": 0.5}, {"optimizer": "came"}, fusestep.CAME, {"betas": (0.5, 0.999, 0.9999)}),
        ({}, {"optimizer": Adafactor}, Adafactor, {"relative_step": False, "lr": 1e-2}),
    ],
    ids=str,
)
def test_the_optimizer_gets_the_arguments_unless_options_name_them(arguments, given, cls, expected, tmp_path):
    trainer = build(Stock, tmp_path, **arguments)
    before = trainer.args.to_dict()
    decayed, others = fuse(trainer, **given).create_optimizer().param_groups
    assert type(trainer.optimizer) is cls and trainer.args.to_dict() == before
    assert decayed.items() >= expected.items() and others["weight_decay"] == 0 and others["lr"] == decayed["lr"]


def test_every_name_whose_rule_we_have_is_known(tmp_path):
    trainer, lacking = build(Stock, tmp_path), ("galore", "apollo", "lomo", "grok", "free_radam", "free_sgd", "4bit")
    for name in transformers.training_args.OptimizerNames:
        if not any(word in name for word in lacking):
            trainer.args.optim, trainer.optimizer = name, None
            group = fuse(trainer).create_optimizer().param_groups[0]
            assert (group.get("state_dtype") == torch.int8) == ("8bit" in name)
            assert type(trainer.optimizer).__name__.lower() in name.replace("_", "")


def test_what_differs_from_the_name_or_is_ignored_warns(tmp_path):
    with pytest.warns(fusestep.FusestepWarning, match="pass lr=1.0"):
        fuse(build(Stock, tmp_path, learning_rate=5e-5), "prodigy")
    with pytest.warns(fusestep.FusestepWarning, match="8-bit state"):
        fuse(build(Stock, tmp_path, optim="adamw_torch_4bit"))
    with pytest.warns(fusestep.FusestepWarning, match="momentun is ignored: did you mean 'momentum'"):
        fuse(build(Stock, tmp_path, optim="sgd", optim_args="momentun=0.9"))


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        ({"optim": "galore_adamw"}, {}, "optim='galore_adamw'.* adamw_torch, .*paged_adamw_8bit"),
        ({}, {"optimizer": "prodgy"}, "did you mean 'prodigy'"),
        ({}, {"optimizer": torch.optim.AdamW}, "fusestep.AdamW"),
        ({}, {"state_type": "int8"}, "did you mean 'state_dtype'"),
        ({}, {"lr": "1e-3"}, "is text"),
        ({}, {"capture": "false"}, "True or False"),
        ({}, {"loss_scale": "dynamic"}, "fp16=True"),
        ({}, {"in_backward": True}, "max_tensor_norm=1 .*max_grad_norm=0"),
        ({"optim_args": "amsgrad"}, {}, "key=value"),
    ],
    ids=str,
)
def test_a_refusal_comes_at_once_and_changes_nothing(arguments, given, message, tmp_path):
    trainer = build(Stock, tmp_path, **arguments)
    before = dict(vars(trainer)), len(trainer.callback_handler.callbacks)
    with pytest.raises(fusestep.InvalidOption, match=message):
        fuse(trainer, **given)
    assert type(trainer) is Stock and (vars(trainer), len(trainer.callback_handler.callbacks)) == before


def two_rates(model, cls=torch.optim.AdamW, **options):
    first, *others = model.parameters()
    return cls([{"params": [first], "lr": 0.03}, {"params": others}], lr=0.01, **options)


class BuildsItsOwn(Stock):
    def create_optimizer(self, model=None):
        self.optimizer = self.optimizer or two_rates(self.model, eps=1e-4, amsgrad=True)
        return self.optimizer


class BuildsItsSchedulerToo(BuildsItsOwn):
    def create_optimizer(self, model=None):
        self.lr_scheduler = transformers.get_constant_schedule_with_warmup(super().create_optimizer(), 4)
        return self.optimizer

    def train(self, **kwargs):
        return super().train(**kwargs)


def with_adafactor_s_schedule(model):
    optimizer = transformers.Adafactor(model.parameters(), warmup_init=True)
    return {"optimizers": (optimizer, transformers.optimization.AdafactorSchedule(optimizer))}


def with_scheduler(model):
    optimizer = two_rates(model, torch.optim.SGD, momentum=0.9)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4))}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        (BuildsItsOwn, None),
        (BuildsItsSchedulerToo, None),
        (Stock, with_scheduler),
        (Stock, with_adafactor_s_schedule),
        (Stock, lambda model: {"optimizers": (two_rates(model, eps=1e-4), None)}),
        (Stock, lambda _: {"optimizer_cls_and_kwargs": (torch.optim.NAdam, {"eps": 1e-4})}),
    ],
)
def test_torch_s_optimizer_is_replaced_however_the_trainer_came_by_it(cls, keywords, tmp_path):
    theirs = trained(build(cls, tmp_path, trainer=keywords))
    ours = trained(fuse(build(cls, tmp_path, trainer=keywords, optim="lion_8bit")))
    assert type(ours.optimizer.optimizer).__name__ == type(theirs.optimizer.optimizer).__name__
    assert isinstance(ours.optimizer.optimizer, fusestep.FusedOptimizer)
    assert logged(ours, "learning_rate") == pytest.approx(logged(theirs, "learning_rate"), rel=1e-4)
    assert_same_weights(ours, theirs, atol=1e-5)
    for used in (theirs, ours):
        with pytest.raises(fusestep.InvalidOption, match="has its optimizer already"):
            fuse(used, state_dtype="int8")


def test_options_add_up_and_reach_an_optimizer_that_the_trainer_builds_itself(tmp_path):
    trainer = fuse(fuse(build(BuildsItsOwn, tmp_path), weight_decay=0.3), lr=0.5)
    groups = trainer.create_optimizer().param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.03, 0.3), (0.5, 0.3)]
    with pytest.raises(fusestep.InvalidOption, match="scheduler has its rates"):
        fuse(build(Stock, tmp_path, trainer=with_scheduler), lr=0.5)
    with pytest.raises(fusestep.InvalidOption, match="name the one to use"):
        fuse(build(Stock, tmp_path, trainer=lambda m: {"optimizers": (torch.optim.LBFGS(m.parameters()), None)}))


def test_muon_splits_the_trainer_s_groups(tmp_path):
    trainer = trained(fuse(build(Stock, tmp_path, max_steps=2), fusestep.Muon, adamw={"lr": 1e-3}))
    group_of = {param: group for group in trainer.optimizer.param_groups for param in group["params"]}
    found = {
        name.removeprefix("transformer."): ("rule" in (g := group_of[p]), g["initial_lr"], g["weight_decay"])
        for name, p in trainer.model.named_parameters()
    }
    assert found["h.0.mlp.c_fc.weight"] == (False, 1e-2, 0.1) and found["wte.weight"] == (True, 1e-3, 0.1)
    assert found["h.0.mlp.c_fc.bias"] == (True, 1e-3, 0.0)


@pytest.mark.usefixtures("small_rounds")
@pytest.mark.parametrize(
    ("plan", "clipping"),
    [
        ({"offload": "all"}, {}),
        ({"in_backward": True, "offload": "state"}, {"max_grad_norm": 0}),
        ({"in_backward": True}, {"max_tensor_norm": 0.1}),
    ],
    ids=str,
)
def test_memory_plans_accumulate_and_resume_with_the_same_bits(plan, clipping, tmp_path):
    def make(plan, **arguments):
        return fuse(build(Stock, tmp_path, gradient_accumulation_steps=3, max_steps=4, **arguments), **clipping, **plan)

    ordinary = trained(make({}, max_grad_norm=0 if clipping else 1.0))
    planned = trained(make(plan, save_strategy="steps", save_steps=2))
    assert all(map(math.isfinite, logged(planned, "grad_norm")))
    assert_same_weights(planned, ordinary)
    assert_same_weights(trained(make(plan), str(tmp_path / "checkpoint-2")), ordinary)


AVERAGES = pytest.mark.parametrize(
    "given", [{"ema_decay": 0.8}, {"optimizer": "schedule_free_adamw"}], ids=["ema", "schedule-free"]
)


def loss_of_export(folder):
    """Evaluate a saved model with a stock trainer, which knows nothing of averages."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return build(Stock, folder, model=model).evaluate()["eval_loss"]


@AVERAGES
def test_the_averaged_weights_are_evaluated_and_exported(given, tmp_path):
    def make():
        periodic = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
        return fuse(build(Stock, tmp_path, **periodic), **given)

    trainer = trained(make())
    trainer.save_model(str(tmp_path / "export"))
    exported = load_file(tmp_path / "export" / "model.safetensors")["transformer.wpe.weight"]
    optimizer, weight = trainer.optimizer.optimizer, trainer.model.transformer.wpe.weight
    if "ema_decay" in given:
        assert torch.equal(exported, optimizer.state[weight]["weight_ema"].cpu()) and not torch.equal(
            exported, weight.cpu()
        )
    else:
        assert torch.equal(exported, weight.cpu()) and not optimizer.param_groups[0]["train_mode"]
    last = next(entry["eval_loss"] for entry in reversed(trainer.state.log_history) if "eval_loss" in entry)
    assert last == trainer.predict(rows()[:8]).metrics["test_loss"] == loss_of_export(tmp_path / "export")
    assert_same_weights(trained(make(), str(tmp_path / "checkpoint-3")), trainer)


@AVERAGES
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_the_one_that_was_evaluated(given, only_model, tmp_path):
    periodic = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trained(fuse(build(Trainer, tmp_path, save_only_model=only_model, **periodic, **best), **given))
    trainer.save_model(str(tmp_path / "export"))
    assert trainer.state.best_global_step == 2
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric == loss_of_export(tmp_path / "export")
