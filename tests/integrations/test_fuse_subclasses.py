"""``fuse`` on the trainers of TRL and sentence-transformers."""

import pytest

import fusestep

transformers, datasets, peft = map(pytest.importorskip, ["transformers", "datasets", "peft"])
import tokenizers  # noqa: E402
from trainers import QUIET, SETTINGS, TOKENS, assert_same_weights, llama, logged, rows, trained  # noqa: E402

from fusestep.integrations.transformers import Trainer, fuse  # noqa: E402

SAVES = {"save_strategy": "steps", "save_steps": 2}
ARGUMENTS = SETTINGS | QUIET | {"max_steps": 4, "max_grad_norm": 0.05, "bf16": False}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, unk_token="1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1", bos_token="1")


def texts(*columns):
    lines = [" ".join(map(str, row["input_ids"].tolist())) + " " for row in rows(3, 9)]
    return datasets.Dataset.from_dict({name: lines[i:] + lines[:i] for i, name in enumerate(columns)})


def trl_trainer(kind, folder, **arguments):
    trl = pytest.importorskip("trl")
    args = getattr(trl, f"{kind}Config")(str(folder), gradient_accumulation_steps=2, **ARGUMENTS | arguments)
    data = texts("text") if kind == "SFT" else texts("prompt", "chosen", "rejected")
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
    keywords = {"train_dataset": data, "processing_class": tokenizer(), "peft_config": lora}
    return getattr(trl, f"{kind}Trainer")(llama(), args=args, **keywords)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_with_peft_follows_the_stock_trainer_and_resumes(kind, tmp_path):
    theirs, ours = trained(trl_trainer(kind, tmp_path)), trained(fuse(trl_trainer(kind, tmp_path, **SAVES)))
    assert type(ours.optimizer.optimizer) is fusestep.AdamW and isinstance(ours, type(theirs))
    for key in ("loss", "grad_norm", "entropy"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-4)
    assert_same_weights(ours, theirs, atol=1e-5)

    # Its loss reads metrics on the host, so it cannot be replayed.
    with pytest.warns(fusestep.FusestepWarning, match="not replayed") as caught:
        resumed = trained(fuse(trl_trainer(kind, tmp_path), capture=True), str(tmp_path / "checkpoint-2"))
    assert [warning.category for warning in caught].count(fusestep.FusestepWarning) == 1
    assert logged(resumed, "entropy") == logged(ours, "entropy")
    assert_same_weights(resumed, ours)


@pytest.fixture
def sentence_trainer(tmp_path):
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(**TOKENS | sizes)).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")

    def make(*bases, repeats=None, **arguments):
        model = st.SentenceTransformer(str(tmp_path / "base"), local_files_only=True)
        arguments |= {"learning_rate_mapping": {"word_embeddings": 0.05}}
        args = st.SentenceTransformerTrainingArguments(str(tmp_path), **ARGUMENTS | arguments)
        bases = tuple(base or st.SentenceTransformerTrainer for base in bases)
        cls = type("Both", bases, {}) if bases else st.SentenceTransformerTrainer
        data = texts("anchor", "positive")
        return cls(
            model,
            args,
            train_dataset=data.select([0] * repeats) if repeats else data,
            loss=MultipleNegativesRankingLoss(model),
        )

    return make


def test_sentence_transformers_keeps_its_rates_and_resumes(sentence_trainer, tmp_path):
    theirs, ours = trained(sentence_trainer()), trained(fuse(sentence_trainer(**SAVES)))
    assert [group["initial_lr"] for group in ours.optimizer.param_groups] == [0.01, 0.01, 0.05]
    assert_same_weights(ours, theirs, atol=1e-4)
    assert_same_weights(trained(fuse(sentence_trainer()), str(tmp_path / "checkpoint-2")), ours)


def test_sentence_transformers_replays_batches_of_one_shape(sentence_trainer):
    pytest.importorskip("sentence_transformers", "6.3")  # before that, its micro-step may read the count of steps
    eager, replayed = (trained(fuse(sentence_trainer(repeats=32), capture=flag)) for flag in (False, True))
    assert replayed.capture_stats.replays == 1, replayed.capture_stats
    assert_same_weights(replayed, eager)


@pytest.mark.parametrize("bases", [(Trainer, None), (None, Trainer)], ids=["first", "second"])
def test_as_a_base_class_it_keeps_the_rates_too(bases, sentence_trainer):
    optimizer = sentence_trainer(*bases, optim="adamw_8bit").create_optimizer()
    assert type(optimizer) is fusestep.AdamW and [group["lr"] for group in optimizer.param_groups] == [0.01, 0.01, 0.05]
