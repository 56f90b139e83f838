"""The models whose whole training steps are timed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusestep.cli.bench import finetuning
from fusestep.cli.demo.model import ByteGPT
from fusestep.cli.demo.train import CONFIGS

Step = Callable[..., Tensor]
ModelAndBatch = tuple[nn.Module, tuple[Tensor, ...]]


@dataclass(frozen=True)
class TrainingJob:
    """A model to train. ``build`` returns the model and one batch, and ``loss(model, *batch)`` returns the loss."""

    title: str
    build: Callable[[], ModelAndBatch]
    loss: Step
    #: The relative tolerance on the loss. It allows for compiled code, whose rounding and dropout differ.
    tolerance: float = 0.02


def _gpt2(batch: tuple[int, int], **sizes: int) -> ModelAndBatch:
    import transformers

    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config), (torch.randint(config.vocab_size, batch),)


def _llama_with_lora() -> ModelAndBatch:
    model = finetuning.new_model(finetuning.SETUPS["cuda"], torch.device("cuda"))
    finetuning.add_lora(model)
    return model, (torch.randint(model.config.vocab_size, (1, 1024)),)


def _language_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        loss: Tensor = model(input_ids=tokens, labels=tokens).loss
    return loss


def _resnet50(batch: int) -> ModelAndBatch:
    import transformers

    model: nn.Module = transformers.ResNetForImageClassification(
        transformers.ResNetConfig.from_dict({"num_labels": 1000})
    )
    images = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), (images, torch.randint(1000, (batch,)))  # type: ignore[call-overload]


def _image_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return F.cross_entropy(model(images).logits, labels)


def _mlp(width: int, batch: int) -> ModelAndBatch:
    layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    return nn.Sequential(*layers), (torch.randn(batch, width), torch.randint(10, (batch,)))


def _class_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def _demo() -> ModelAndBatch:
    size = CONFIGS["cpu"]
    return ByteGPT(size), (torch.randint(256, (size.batch, size.context + 1)),)


_small_gpt2 = functools.partial(_gpt2, n_layer=4, n_embd=256, n_head=4)

#: The jobs for each device type.
JOBS = {
    "cuda": [
        TrainingJob("4-layer GPT-2, 8 x 128", lambda: _small_gpt2((8, 128)), _language_loss),
        TrainingJob("GPT-2 124M, 4 x 256", lambda: _gpt2((4, 256)), _language_loss),
        TrainingJob("ResNet-50, 64", lambda: _resnet50(64), _image_loss, tolerance=0.05),  # its loss falls sevenfold
        TrainingJob("LoRA on Llama 1.1B, 1,024", _llama_with_lora, _language_loss),
    ],
    "cpu": [
        TrainingJob("MLP, 3 x 64, batch 32", lambda: _mlp(64, 32), _class_loss),
        TrainingJob("The demo's GPT", _demo, ByteGPT.loss),
        TrainingJob("MLP, 3 x 1,024, batch 1,024", lambda: _mlp(1024, 1024), _class_loss),
    ],
}
