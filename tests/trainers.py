"""Tiny models and data for transformers' ``Trainer``."""

import torch
import transformers

QUIET = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False, "save_strategy": "no"}
SETTINGS = {"max_steps": 6, "learning_rate": 1e-2, "weight_decay": 0.1, "adam_epsilon": 1e-5, "logging_steps": 1}
TOKENS = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}


def gpt2(**options):
    torch.manual_seed(0)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "attn_implementation": "eager"}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS | sizes | options))


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TOKENS | sizes | options))


def rows(shortest=8, longest=8):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (64,), generator=generator).tolist()
    tokens = [torch.randint(2, 32, (length,), generator=generator) for length in lengths]
    return [{"input_ids": row, "labels": row} for row in tokens]


def pad_to_longest(items):
    pad = torch.nn.utils.rnn.pad_sequence
    tokens = pad([item["input_ids"] for item in items], batch_first=True)
    labels = [item["labels"] for item in items]
    labels = pad(labels, batch_first=True, padding_value=-100) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def build(trainer_class, folder, dtype=torch.float32, trainer=None, model=None, data=None, **options):
    """Return a trainer. ``trainer`` is a function of the model that gives more keywords for it."""
    model = (gpt2() if model is None else model).to(dtype)
    kind = getattr(transformers, "Seq2Seq" * ("Seq2Seq" in trainer_class.__name__) + "TrainingArguments")
    keywords = {"data_collator": pad_to_longest} if data else {}
    keywords |= {"train_dataset": data or rows(), "eval_dataset": (data or rows())[:8]}
    args = kind(str(folder), **SETTINGS | QUIET | options)
    return trainer_class(model, args, **keywords | (trainer(model) if trainer else {}))


def trained(trainer, *arguments):
    trainer.train(*arguments)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


def assert_same_weights(a, b, atol=0.0):
    torch.testing.assert_close(a.model.state_dict(), b.model.state_dict(), rtol=0, atol=atol)
