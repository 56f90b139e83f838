"""The demo's model: a small GPT whose tokens are bytes. Its gradients are deterministic, on a GPU too."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class GPTConfig:
    """The model's dimensions, with the batch size and the peak learning rate to train it at."""

    layers: int
    width: int
    heads: int
    context: int
    batch: int
    lr: float


class Block(nn.Module):
    """A pre-norm transformer block with causal attention."""

    def __init__(self, size: GPTConfig) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # On a GPU, the backward pass of fused attention is not deterministic, so runs would not be reproducible.
        with sdpa_kernel(SDPBackend.MATH) if x.is_cuda else contextlib.nullcontext():
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class ByteGPT(nn.Module):
    """A GPT over the 256 byte values, whose output layer shares the token embedding's weight."""

    def __init__(self, size: GPTConfig) -> None:
        super().__init__()
        self.context = size.context
        self.tokens = nn.Embedding(256, size.width)
        nn.init.normal_(self.tokens.weight, std=0.05)
        self.positions = nn.Parameter(0.05 * torch.randn(size.context, size.width))
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)), nn.LayerNorm(size.width))

    def forward(self, text: Tensor) -> Tensor:
        if text.is_cuda:  # a one-hot product, because an embedding's backward pass is not deterministic on a GPU
            embedded = (text[..., None] == torch.arange(256, device=text.device)).float() @ self.tokens.weight
        else:
            embedded = self.tokens(text)
        hidden = self.blocks(embedded + self.positions[: text.shape[1]])
        return F.linear(hidden, self.tokens.weight)

    def loss(self, windows: Tensor) -> Tensor:
        """Return the cross-entropy of predicting each byte of ``windows`` from the bytes before it."""
        with torch.autocast(windows.device.type, torch.bfloat16, enabled=windows.is_cuda and _has_bfloat16()):
            return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    @torch.no_grad()
    def sample(self, prompt: Tensor, length: int) -> bytes:
        """Return ``prompt`` followed by ``length`` sampled bytes."""
        text = prompt[None]
        for _ in range(length):
            probabilities = (self(text[:, -self.context :])[:, -1] / 0.7).softmax(-1)
            text = torch.cat([text, torch.multinomial(probabilities, 1)], dim=1)
        return bytes(text[0].tolist())


def _has_bfloat16() -> bool:
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))
