"""The ordinary layers that the models have around their unusual parts, and ways to prepare them."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed, nn

WIDTH, HEADS, CLASSES, VOCABULARY = 64, 4, 48, 211


class FeedForward(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        update: Tensor = self.down(self.drop(nn.functional.gelu(self.up(self.norm(x)))))
        return x + update


class Attention(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = map(split_heads, self.qkv(self.norm(x)).chunk(3, -1))
        weights = self.drop((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1))
        update: Tensor = self.out(join_heads(weights @ v))
        return x + update


def block(dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(Attention(dropout), FeedForward(dropout))


def head() -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES))


def split_heads(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:-1], -1, WIDTH // HEADS).transpose(-3, -2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(-3, -2).flatten(-2)


def drop_path(x: Tensor, rate: float, training: bool) -> Tensor:
    if not training:
        return x
    kept = x.new_empty(len(x), *[1] * (x.ndim - 1)).bernoulli_(1 - rate)
    return x * kept / (1 - rate)


def features(batch: int = 4, length: int = 24) -> Tensor:
    return torch.randn(batch, length, WIDTH)


def tokens(batch: int = 4, length: int = 24) -> Tensor:
    return torch.randint(VOCABULARY, (batch, length))


def join_group_of_one() -> None:
    """The store is in memory, and gloo's own device listens on the loopback address."""
    if distributed.is_initialized():
        return
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"):
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)


def quantised_by_pt2e(model: nn.Module, example: Tensor, **settings: bool) -> Callable[..., Any]:
    """Exports and calibrates the model, and converts it to int8 as torchao's x86 recipe does."""
    pt2e, quantize_pt2e, x86 = (
        importlib.import_module(f"torchao.quantization.pt2e{part}")
        for part in ("", ".quantize_pt2e", ".quantizer.x86_inductor_quantizer")
    )
    quantizer = x86.X86InductorQuantizer()
    recipe = x86.get_default_x86_inductor_quantization_config(**settings)
    # On a processor without VNNI, oneDNN's sums of full 8-bit products saturate, which is an error.
    weight = dataclasses.replace(recipe.weight, quant_min=-64, quant_max=63)
    quantizer.set_global(dataclasses.replace(recipe, weight=weight))
    with torch.no_grad():
        exported = torch.export.export(model.eval(), (example,)).module()
        prepared = quantize_pt2e.prepare_pt2e(exported, quantizer)
        prepared(example)
        converted: nn.Module = quantize_pt2e.convert_pt2e(prepared)
    pt2e.allow_exported_model_train_eval(converted)
    return converted
