"""Which backend serves a call of attention on an H100. Torch's own choice asks the card."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    guard_or_true,
    statically_known_true,
)
from torch.nn.attention import SDPBackend

from ..compiler.patching import private

HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256
# Beyond 128, cuDNN has a backward pass only for these widths of a key and a value.
_WIDE_HEADS_IN_TRAINING = ((192, 128), (256, 256))
_MOST_IN_A_GRID = 65535
_ALIGNMENT_IN_BYTES = 16


@dataclass(frozen=True)
class AttentionCall:
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool

    @property
    def parts(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def is_training(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self.parts)


def choose_backend(call: AttentionCall) -> SDPBackend:
    for number in private("torch._C", "_get_sdp_priority_order")():
        backend = SDPBackend(number)
        if backend in _SERVES and _SERVES[backend](call):
            return backend
    raise RuntimeError("No available kernel. None of the enabled backends serves this attention")


def _cudnn_serves(call: AttentionCall) -> bool:
    is_strictly_deterministic = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    if not cuda.cudnn_sdp_enabled() or is_strictly_deterministic or call.query.dtype not in HALVES:
        return False
    if not (_is_regular(call) and _mask_suits_cudnn(call) and call.dropout * 16 % 1 == 0):
        return False
    batch, heads, queries, _ = call.query.shape
    widths = call.query.shape[3], call.value.shape[3]
    has_backward = all(guard_or_false(each <= 128) for each in widths) or any(
        widths == each for each in _WIDE_HEADS_IN_TRAINING
    )
    return (
        _heads_pair_up(call, as_many_values_as_keys=False)
        and all(guard_or_false(each <= _MOST_IN_A_GRID) for each in (batch, heads))
        and all(guard_or_false(each <= _WIDEST_HEAD) for each in widths)
        and all(guard_or_false(each % 8 == 0) for each in widths)
        and guard_or_false(call.key.shape[2] != 1)
        and (call.dropout == 0 or guard_or_false(queries != 1))
        and (has_backward or not call.is_training)
    )


def _flash_serves(call: AttentionCall) -> bool:
    if not cuda.flash_sdp_enabled() or call.mask is not None or call.query.dtype not in HALVES:
        return False
    width = call.query.shape[-1] if _is_regular(call) else None
    return (
        width is not None
        and _heads_pair_up(call)
        and all(guard_or_false(each.shape[3] == width) for each in call.parts)
        and guard_or_false(width <= _WIDEST_HEAD)
        # Its causal mask ends at the last key, and that of the other backends starts at the first.
        and (not call.is_causal or guard_or_false(call.query.shape[2] == call.key.shape[2]))
    )


def _efficient_serves(call: AttentionCall) -> bool:
    if not cuda.mem_efficient_sdp_enabled() or call.query.dtype not in (*HALVES, torch.float32):
        return False
    step = _ALIGNMENT_IN_BYTES // call.query.element_size()
    return (
        _is_regular(call)
        and _heads_pair_up(call)
        and guard_or_false(call.query.shape[3] == call.key.shape[3])
        and all(guard_or_false(each.shape[3] % step == 0) for each in call.parts)
        and all(guard_or_true(each.storage_offset() % step == 0) for each in call.parts)
    )


def _is_regular(call: AttentionCall) -> bool:
    """What all fused kernels ask for."""
    if any(each.is_nested or each.ndim != 4 for each in call.parts):
        return False
    strided = [*call.parts, *([] if call.mask is None else [call.mask])]
    return (
        not any(guard_or_false(each.numel() == 0) for each in call.parts)
        and all(each.shape[0] == call.query.shape[0] for each in call.parts)
        and all(each.ndim > 0 and each.stride(-1) == 1 for each in strided)
    )


def _heads_pair_up(call: AttentionCall, as_many_values_as_keys: bool = True) -> bool:
    queries, keys, values = (each.shape[1] for each in call.parts)
    if as_many_values_as_keys and keys != values:
        return False
    if call.enable_gqa:
        return queries % keys == 0 and queries % values == 0
    return bool(keys == values and keys in (queries, 1))


def _mask_suits_cudnn(call: AttentionCall) -> bool:
    if call.mask is None:
        return True
    if call.mask.requires_grad or call.mask.ndim not in (2, 4):
        return False
    scores = (*call.query.shape[:3], call.key.shape[2])
    return all(
        statically_known_true(own == full) or statically_known_true(own == 1)
        for own, full in zip(call.mask.shape, scores[-call.mask.ndim :], strict=True)
    )


_SERVES: dict[SDPBackend, Callable[[AttentionCall], bool]] = {
    SDPBackend.CUDNN_ATTENTION: _cudnn_serves,
    SDPBackend.FLASH_ATTENTION: _flash_serves,
    SDPBackend.EFFICIENT_ATTENTION: _efficient_serves,
    SDPBackend.MATH: lambda call: cuda.math_sdp_enabled(),
}
