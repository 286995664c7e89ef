"""Makes scaled_dot_product_attention come to the operators that it comes to on an H100."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from ..compiler.patching import private
from ..tensors.eager_internals import replaced_kernels
from .attention_choice import AttentionCall, choose_backend
from .attention_kernels import HOST_KERNELS

aten = torch.ops.aten
# In elements: of a mask's rows in memory-efficient attention, and of a head in flash attention.
_ALIGNMENT = 8


@contextlib.contextmanager
def cudas_attention() -> Iterator[None]:
    """It holds for tensors on any device. The fused operators also get kernels for the CPU."""
    # Dynamo must not compile these, if a function that it has left to eager calls them.
    choice = {"scaled_dot_product_attention": torch.compiler.disable(_attend)}
    kernels = {name: torch.compiler.disable(kernel) for name, kernel in HOST_KERNELS.items()}
    with (
        replaced_kernels("CompositeImplicitAutograd", choice),
        replaced_kernels("CPU", kernels),
        _cudnn_first(),
    ):
        yield


@contextlib.contextmanager
def _cudnn_first() -> Iterator[None]:
    """As torch arranges on this card. An order that the user has set is left as it is."""
    set_order = private("torch._C", "_set_sdp_priority_order")
    order = private("torch._C", "_get_sdp_priority_order")()
    usual = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
    is_usual = order[: len(usual)] == [each.value for each in usual]
    if is_usual and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        set_order(sorted(order, key=lambda each: each != SDPBackend.CUDNN_ATTENTION.value))
    try:
        yield
    finally:
        set_order(order)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"query, key and value differ in dtype: {query.dtype}, {key.dtype}, {value.dtype}"
        )
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(f"a mask of {attn_mask.dtype} does not go with {query.dtype}")
    parts = (query, key, value)
    lacks_batch = all(each.ndim == 3 and not each.is_nested for each in parts)
    if lacks_batch:
        query, key, value = (each.unsqueeze(0) for each in parts)
        while attn_mask is not None and attn_mask.ndim < 4:
            attn_mask = attn_mask.unsqueeze(0)
    call = AttentionCall(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    output: torch.Tensor = _BACKENDS[choose_backend(call)](call)[0]
    return output.squeeze(0) if lacks_batch else output


def _with_cudnn(call: AttentionCall) -> Any:
    return aten._scaled_dot_product_cudnn_attention.default(
        *call.parts, _bias(call), call.is_training, call.dropout, call.is_causal, scale=call.scale
    )


def _with_flash(call: AttentionCall) -> Any:
    width = call.query.shape[-1]
    spare = -width % _ALIGNMENT
    is_padded = bool(spare != 0)
    parts = [F.pad(each, (0, spare)) for each in call.parts] if is_padded else call.parts
    scale = 1 / math.sqrt(width) if call.scale is None else call.scale
    output = aten._scaled_dot_product_flash_attention.default(
        *parts, call.dropout, call.is_causal, scale=scale
    )[0]
    return (output.narrow(-1, 0, width) if is_padded else output,)


def _with_efficient(call: AttentionCall) -> Any:
    query, key, value = call.parts
    if (bias := _bias(call)) is not None:
        bias = _aligned(bias).expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention.default(
        query, key, value, bias, call.is_training, call.dropout, call.is_causal, scale=call.scale
    )


def _with_math(call: AttentionCall) -> Any:
    return aten._scaled_dot_product_attention_math.default(
        *call.parts,
        _bias(call),
        call.dropout,
        call.is_causal,
        scale=call.scale,
        enable_gqa=call.enable_gqa,
    )


def _bias(call: AttentionCall) -> torch.Tensor | None:
    if call.mask is None or call.mask.dtype != torch.bool:
        return call.mask
    hidden = torch.scalar_tensor(-math.inf, dtype=call.query.dtype, device=call.mask.device)
    return torch.where(call.mask, 0.0, hidden)


def _aligned(bias: torch.Tensor) -> torch.Tensor:
    """A symbolic stride counts as unaligned, which spares a guard."""
    *outer, inner = bias.stride()
    if all(isinstance(each, int) and each % _ALIGNMENT == 0 for each in outer) and inner == 1:
        return bias
    length = bias.shape[-1]
    padded = F.pad(bias, (0, _ALIGNMENT - length % _ALIGNMENT))
    return aten.slice.Tensor(padded, -1, 0, length)  # type: ignore[no-any-return]


_BACKENDS: dict[SDPBackend, Callable[[AttentionCall], Any]] = {
    SDPBackend.CUDNN_ATTENTION: _with_cudnn,
    SDPBackend.FLASH_ATTENTION: _with_flash,
    SDPBackend.EFFICIENT_ATTENTION: _with_efficient,
    SDPBackend.MATH: _with_math,
}
