"""Pad a ``Trainer``'s batches of tokens to a few lengths, if the model's loss does not depend on the padding."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Batch = Mapping[str, Any]

#: What each input is padded with. ``None`` stands for the model's padding token.
_FILLS = {
    **dict.fromkeys(["input_ids", "decoder_input_ids"]),
    **dict.fromkeys(["attention_mask", "decoder_attention_mask", "token_type_ids"], 0),
    **dict.fromkeys(["labels", "shift_labels"], -100),
}
_SMALLEST_UNIT = 32
#: The settings that say how many positions a model has, or from which length on it encodes them differently.
_LIMITS = re.compile(r"max_.*position|n_positions|max_seq_len")


def rounded_length(length: int) -> int:
    """Round up to a multiple of 32, and from 256 on to one of four lengths for each doubling."""
    unit = max(_SMALLEST_UNIT, (1 << (length - 1).bit_length()) // 8)
    return -(-length // unit) * unit


class Padding:
    """Pads on the right, from the first batch on whose lengths differ from those of the run's first.

    Args:
        model: The model, whose configurations give the padding token and the longest length.
        compute_loss: Returns a batch's loss and the model's outputs, and has no other effect.
        is_half: Whether the model computes in 16 bits.
    """

    def __init__(self, model: nn.Module, compute_loss: Callable[[Batch], tuple[Tensor, Any]], is_half: bool) -> None:
        self._model, self._compute_loss = model, compute_loss
        self._tolerance = 5e-2 if is_half else 2e-3  # other lengths select other kernels, which round differently
        found = {id(config): config for m in model.modules() if hasattr(config := getattr(m, "config", 0), "to_dict")}
        settings = [pair for config in found.values() for pair in vars(config).items() if type(pair[1]) is int]
        # Prompt tuning puts tokens of its own in front.
        taken = max(
            (getattr(c, "num_virtual_tokens", 0) for c in getattr(model, "peft_config", {}).values()), default=0
        )
        self._limits = [value - taken for name, value in settings if _LIMITS.search(name)]
        self._token = next((value for name, value in settings if name == "pad_token_id" and value >= 0), 0)
        self._is_seq2seq = any(getattr(config, "is_encoder_decoder", False) for config in found.values())
        # A batch norm would count the padding, and only in training mode, which is not tested.
        self._is_known = bool(found) and not any("BatchNorm" in type(module).__name__ for module in model.modules())

    def __call__(self, batch: Batch, memory: dict[str, Any]) -> Batch:
        """Return the batch to train on. ``memory`` holds the decisions so far, and must be saved with checkpoints."""
        lengths = {key: batch[key].shape[1] for key in _FILLS if self._is_paddable(key, batch)}
        kind = " ".join(sorted(batch))
        decision = memory.setdefault(kind, lengths)  # the first lengths, until it is decided which inputs to pad
        if isinstance(decision, dict):
            longer = self._padded(batch, lengths, _SMALLEST_UNIT) if decision != lengths else batch
            if all(longer[key] is batch[key] for key in lengths):
                return batch
            decision = memory[kind] = list(lengths) if self._is_harmless(batch, longer) else []
        return self._padded(batch, decision) if decision and lengths.keys() >= set(decision) else batch

    def _is_paddable(self, key: str, batch: Batch) -> bool:
        value = batch.get(key)
        if not (self._is_known and isinstance(value, Tensor) and value.ndim == 2 and value.numel()):
            return False
        # Labels may belong to whole rows, and not to tokens.
        return "labels" not in key or self._is_seq2seq or value.shape == getattr(batch.get("input_ids"), "shape", None)

    def _padded(self, batch: Batch, keys: Collection[str], at_least: int = 0) -> Batch:
        result = dict(batch)
        for key in keys:
            length, fill = batch[key].shape[1], _FILLS[key]
            target = min([rounded_length(length + at_least), *(limit for limit in self._limits if limit >= length)])
            if target > length:
                result[key] = nn.functional.pad(
                    batch[key], (0, target - length), value=self._token if fill is None else fill
                )
        return result

    @torch.no_grad()
    def _is_harmless(self, batch: Batch, longer: Batch) -> bool:
        """Return whether the padding leaves the loss and the logits as they are, in a pass without dropout.

        Another length selects other kernels, so the first comparison must allow for rounding. The second is between two
        paddings of one length, and finds the smallest leak.
        """
        self._model.eval()
        try:
            plain = self._outcome(batch, batch, None)
            if plain[1] is None:
                return False
            padded = self._outcome(longer, batch, plain[1].shape)
            if not _are_close(plain, padded, self._tolerance):
                return False
            with self._other_padding(batch, longer):
                return _are_close(padded, self._outcome(longer, batch, plain[1].shape), 1e-5)
        except (RuntimeError, ValueError, IndexError):  # such as an input of the same length that is not padded
            return False
        finally:
            self._model.train()

    def _outcome(self, batch: Batch, unpadded: Batch, shape: torch.Size | None) -> tuple[Tensor, Any]:
        """Return the loss, and the logits of the real tokens. Those count since a new model's loss hardly varies."""
        loss, outputs = self._compute_loss(dict(batch))
        if not (isinstance(outputs, Mapping) and isinstance(logits := outputs.get("logits"), Tensor)):
            return loss, None
        logits, mask = logits[tuple(map(slice, shape or logits.shape))], unpadded.get("attention_mask")
        if isinstance(mask, Tensor) and logits.ndim == 3 and mask.shape == logits.shape[:2] and not self._is_seq2seq:
            logits.mul_(mask[..., None] != 0)
        return loss, logits

    @contextlib.contextmanager
    def _other_padding(self, batch: Batch, longer: Batch) -> Iterator[None]:
        """A context in which the added positions have other embeddings. Their token stays: some models look for it."""
        ends = sorted((batch[key].shape[1], longer[key].shape[1]) for key in _FILLS if self._is_paddable(key, batch))
        first_added = {padded: length for length, padded in ends}

        def change(module: nn.Module, inputs: Any, output: Tensor) -> None:
            if output.ndim == 3 and output.shape[1] in first_added:
                output[:, first_added[output.shape[1]] :, ::2] += 1

        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(change))
            yield


def _are_close(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], tolerance: float) -> bool:
    (loss, logits), (other_loss, other_logits) = first, second
    has_same_loss = (other_loss - loss).abs() <= tolerance / 10 * loss.abs().clamp(min=1)
    return bool(has_same_loss and (other_logits - logits).norm() <= tolerance * logits.norm())
