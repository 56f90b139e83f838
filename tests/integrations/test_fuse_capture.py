"""``fuse(trainer, capture=True)``, on the GPU where there is one."""

import math
import warnings

import pytest
import torch

import fusestep

transformers = pytest.importorskip("transformers")
from trainers import TOKENS, assert_same_weights, build, gpt2, llama, logged, pad_to_longest, rows, trained  # noqa: E402

from fusestep.integrations._trainer_padding import Padding, rounded_length  # noqa: E402
from fusestep.integrations.transformers import fuse  # noqa: E402

Stock = transformers.Trainer
HALF = [pytest.param({option: True}, marks=pytest.mark.gpu) for option in ("bf16", "fp16")]


@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 3, "max_steps": 7},  # an epoch ends with a step of two batches
        {"optim": "schedule_free_adamw", "eval_strategy": "steps", "eval_steps": 2, "gradient_checkpointing": True},
        *HALF,
    ],
    ids=str,
)
def test_batches_of_one_length_replay_with_the_same_bits(arguments, tmp_path):
    eager, replayed = (trained(fuse(build(Stock, tmp_path, **arguments), capture=flag)) for flag in (False, True))
    assert eager.capture_stats is None and replayed.capture_stats.replays >= 3, replayed.capture_stats
    assert logged(replayed, "loss") == logged(eager, "loss")
    assert_same_weights(replayed, eager)
    assert replayed.args.logging_nan_inf_filter and not replayed.accelerator.dataloader_config.non_blocking


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))


def test_varying_lengths_are_padded_and_follow_the_stock_trainer(tmp_path):
    def make(**arguments):
        arguments |= {"max_steps": 10, "per_device_train_batch_size": 2}
        return build(Stock, tmp_path, model=lora(), data=rows(3, 30), **arguments)

    theirs, ours = trained(make()), trained(fuse(make(save_strategy="steps", save_steps=5), capture=True))
    assert ours.capture_stats.replays >= 6 and ours.state.total_flos == theirs.state.total_flos
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=1e-5)
    assert_same_weights(ours, theirs, atol=1e-4)
    assert_same_weights(trained(fuse(make(), capture=True), str(tmp_path / "checkpoint-5")), ours)


def test_neftune_s_noise_keeps_its_size(tmp_path):
    arguments = {"neftune_noise_alpha": 5.0, "max_steps": 2, "per_device_train_batch_size": 1, "data": rows(3, 30)}
    eager, replayed = (
        trained(fuse(build(Stock, tmp_path, model=llama(), **arguments), capture=c)) for c in (False, True)
    )
    assert_same_weights(replayed, eager)


def test_lengths_are_few_and_waste_little():
    assert len({*map(rounded_length, range(1, 513))}) == 12
    assert all(0 <= rounded_length(n) - n < max(32, n / 4) for n in range(1, 5000))


def encoder(name, head, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(**TOKENS | sizes | options)
    return getattr(transformers, f"{name}For{head}")(config)


def t5():
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def with_batch_norm():
    model = llama()
    model.model.norm = torch.nn.Sequential(
        torch.nn.Unflatten(0, (-1, 1)), torch.nn.BatchNorm2d(1), torch.nn.Flatten(0, 1)
    )
    return model


def with_prompt():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        gpt2(n_positions=24), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    )


CLASSES = {"labels": torch.tensor([0, 1])}
SPANS = {"labels": None, "start_positions": torch.tensor([0, 1]), "end_positions": torch.tensor([1, 2])}


@pytest.mark.parametrize(
    ("model", "changes", "length"),
    [
        (t5, lambda _: {}, 32),
        (lambda: encoder("Bert", "SequenceClassification"), lambda _: CLASSES, 32),
        (lambda: encoder("Bert", "MaskedLM", max_position_embeddings=20), lambda _: {}, 20),
        (lambda: encoder("Llama", "SequenceClassification"), lambda _: CLASSES, 32),
        (lambda: encoder("Bert", "SequenceClassification"), lambda _: CLASSES | {"attention_mask": None}, 9),
        (lambda: encoder("FNet", "SequenceClassification"), lambda _: CLASSES | {"attention_mask": None}, 9),
        (lambda: encoder("Bert", "QuestionAnswering"), lambda _: SPANS, 9),
        (lambda: encoder("Nystromformer", "MaskedLM"), lambda _: {}, 9),
        (with_batch_norm, lambda _: {}, 9),
        (with_prompt, lambda _: {}, 20),
        (llama, lambda length: {"position_ids": torch.arange(length)[None]}, 9),
    ],
    ids=[
        "t5",
        "classifier",
        "few positions",
        "last token",
        "no mask",
        "fourier",
        "spans",
        "leak",
        "batch norm",
        "prompt",
        "unknown input",
    ],
)
def test_only_batches_whose_loss_stays_the_same_are_padded(model, changes, length):
    model, memory = model(), {}
    padding = Padding(model, lambda batch: ((outputs := model(**batch)).loss, outputs), is_half=True)
    lengths = []
    for longest in (5, 5, 9):
        batch = pad_to_longest([rows(3, 3)[0], rows(longest, longest)[1]]) | changes(longest)
        padded = padding({key: value for key, value in batch.items() if value is not None}, memory)
        lengths.append(padded["input_ids"].shape[1])
    assert lengths == [5, 5, length] and model.training


def test_a_loss_that_is_not_finite_is_logged_as_transformers_does(tmp_path):
    def make():
        def loss_of(outputs, labels, num_items_in_batch):
            return outputs.logits.square().mean() / (labels[0, 0] % 4)

        keywords = {"compute_loss_func": loss_of}
        return build(Stock, tmp_path, trainer=lambda _: keywords, max_steps=16, logging_steps=8)

    eager, replayed = (trained(fuse(make(), capture=flag)) for flag in (False, True))
    assert logged(replayed, "skipped_steps")[-1] > 0 and all(map(math.isfinite, logged(replayed, "loss")))
    assert logged(replayed, "loss") == logged(eager, "loss") and replayed.capture_stats.replays == 13


class Annealed(Stock):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        return model(**inputs).loss * (1 + self.state.global_step)


class Switched(Stock):
    weight = 1.0

    def compute_loss(self, model, inputs, num_items_in_batch=None):
        return model(**inputs).logits.square().mean() * self.weight

    def log(self, logs, *args):
        self.weight = 1.0 + (self.state.global_step > 4)
        super().log(logs, *args)


class SwitchedOnTheClass(Switched):
    def train(self):
        Switched.weight = 1.0
        super().train()
        Switched.weight = 1.0

    def log(self, logs, *args):
        Switched.weight = 1.0 + (self.state.global_step > 4)
        Stock.log(self, logs, *args)


@pytest.mark.parametrize(("cls", "replays"), [(Annealed, 0), (Switched, 5), (SwitchedOnTheClass, 5)])
def test_an_installed_subclass_s_changes_are_seen(cls, replays, tmp_path, monkeypatch):
    monkeypatch.setattr("fusestep.train.capture.user_code._BUILT_IN", "")  # so that no file is the user's
    eager, replayed = (trained(fuse(build(cls, tmp_path, max_steps=10), capture=flag)) for flag in (False, True))
    assert replayed.capture_stats.replays == replays
    assert_same_weights(replayed, eager)


class Counting(Stock):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        self.seen = [*getattr(self, "seen", []), loss.item()]
        return loss


@pytest.mark.parametrize(
    ("cls", "options", "cause"),
    [(Counting, {}, "changes trainer.seen"), (Stock, {"in_backward": True, "max_grad_norm": 0}, "in_backward")],
)
def test_what_cannot_be_replayed_runs_as_before_with_one_warning(cls, options, cause, tmp_path):
    eager = trained(fuse(build(cls, tmp_path, data=rows(3, 7)), **options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = trained(fuse(build(cls, tmp_path, data=rows(3, 7)), capture=True, **options))
    (message,) = [str(warning.message) for warning in caught if warning.category is fusestep.FusestepWarning]
    assert cause in message and trainer.capture_stats.recordings <= 2
    assert getattr(trainer, "seen", None) == getattr(eager, "seen", None)
    assert_same_weights(trainer, eager)


@pytest.mark.gpu
def test_a_replayed_step_does_not_wait_for_the_gpu(tmp_path):
    class Strict(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if 5 <= state.global_step < 7 else "default")

    # These batches have an attention mask. Without one, the model itself waits, to look for padding.
    trainer = build(Stock, tmp_path, data=rows(), max_steps=7, logging_steps=100, dataloader_pin_memory=True)
    trainer.add_callback(Strict())
    try:
        assert trained(fuse(trainer, capture=True)).capture_stats.replays == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")
