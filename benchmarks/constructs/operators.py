"""Custom operators, written as a library of kernels would register them."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("constructs::swiglu", mutates_args=())
def swiglu(gate: Tensor, value: Tensor, sharpness: float) -> Tensor:
    return (gate * (sharpness * gate).sigmoid() * value).contiguous()


@swiglu.register_fake
def _(gate: Tensor, value: Tensor, sharpness: float) -> Tensor:
    return gate.new_empty(gate.shape)


def _save_for_swiglu(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.sharpness = inputs[2]


def _swiglu_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    gate, value = ctx.saved_tensors
    opening = (ctx.sharpness * gate).sigmoid()
    slope = opening * (1 + ctx.sharpness * gate * (1 - opening))
    return gradient * value * slope, gradient * gate * opening, None


swiglu.register_autograd(_swiglu_backward, setup_context=_save_for_swiglu)


@torch.library.custom_op("constructs::store_in_cache", mutates_args=("keys", "values"))
def store_in_cache(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> None:
    keys.index_copy_(2, positions, k)
    values.index_copy_(2, positions, v)
