"""Pad a ``Trainer``'s batches of tokens to a few lengths, if the model's loss does not depend on the padding."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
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
        self._limits = [value for name, value in settings if _LIMITS.search(name)]
        self._token = next((value for name, value in settings if name == "pad_token_id" and value >= 0), 0)
        self._is_seq2seq = any(getattr(config, "is_encoder_decoder", False) for config in found.values())
        self._is_known = bool(found)

    def __call__(self, batch: Batch, memory: dict[str, Any]) -> Batch:
        """Return the batch to train on. ``memory`` holds the decisions so far, and must be saved with checkpoints."""
        lengths = {key: batch[key].shape[1] for key in _FILLS if self._is_paddable(key, batch)}
        kind = " ".join(sorted(batch))
        decision = memory.setdefault(kind, lengths)  # the first lengths, until it is decided which inputs to pad
        if isinstance(decision, dict):
            longer = self._padded(batch, lengths, _SMALLEST_UNIT) if decision != lengths else batch
            if all(longer[key] is batch[key] for key in lengths):
                return batch
            decision = memory[kind] = list(lengths) if self._gives_same_loss(batch, longer) else []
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
    def _gives_same_loss(self, batch: Batch, longer: Batch) -> bool:
        """Run both without dropout. The logits are compared too, since an untrained model's loss hardly varies."""
        self._model.eval()
        try:
            loss, logits = self._loss_and_logits(batch)
            try:
                other_loss, other_logits = self._loss_and_logits(longer)
            except (RuntimeError, ValueError, IndexError):  # an input that is not padded has the same length
                return False
        finally:
            self._model.train()
        if not isinstance(logits, Tensor):
            return False
        other_logits = other_logits[tuple(map(slice, logits.shape))]
        mask = batch.get("attention_mask")
        if isinstance(mask, Tensor) and logits.ndim == 3 and mask.shape == logits.shape[:2] and not self._is_seq2seq:
            weights = (mask != 0)[..., None]  # what a masked position sees does not matter
            logits, other_logits = logits.mul_(weights), other_logits.mul_(weights)
        is_close = (other_loss - loss).abs() <= self._tolerance / 10 * loss.abs().clamp(min=1)
        return bool(is_close and (other_logits - logits).norm() <= self._tolerance * logits.norm())

    def _loss_and_logits(self, batch: Batch) -> tuple[Tensor, Any]:
        loss, outputs = self._compute_loss(dict(batch))
        return loss, outputs.get("logits") if isinstance(outputs, Mapping) else None
