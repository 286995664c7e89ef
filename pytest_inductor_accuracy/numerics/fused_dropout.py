"""Finds out which weights a call of fused attention drops, so that the reference can drop them too.

The kernel does not return its mask. But with equal scores, and with values that are rows of the
identity, its output is zero exactly where a weight was dropped.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..tensors.eager_internals import named_arguments, operator_named, plain_eager, tree_map_only
from .fused_attention import shape_of_scores, without_data


@dataclass(frozen=True)
class FusedDropout:
    """One forward call in eager. Its tensors have their layouts, and no data."""

    operator: str
    arguments: Mapping[str, Any]
    device_type: str

    @classmethod
    def of_call(cls, operator: Any, args: Any, kwargs: Mapping[str, Any]) -> "FusedDropout":
        named = named_arguments(operator, args, kwargs)
        with plain_eager():
            layouts = tree_map_only(torch.Tensor, without_data, named)
        return cls(str(operator), layouts, named["query"].device.type)

    def fits(self, weights: torch.Tensor) -> bool:
        is_there = weights.device.type == self.device_type
        return is_there and weights.numel() == torch.Size(shape_of_scores(self.arguments)).numel()

    def draw(self, weights: torch.Tensor) -> torch.Tensor:
        """Which of them are kept. It moves the generator on as the call in eager did."""
        operator, device = operator_named(self.operator), weights.device

        def zeros(like: torch.Tensor) -> torch.Tensor:
            return weights.new_empty_strided(like.shape, like.stride(), dtype=like.dtype).zero_()

        with plain_eager():
            named = tree_map_only(torch.Tensor, zeros, dict(self.arguments))
            kept = torch.ones(shape_of_scores(named), dtype=torch.bool, device=device)
            drops_any = 1 - named["dropout_p"] != 1
            width, start = named["value"].shape[-1], 0
            for part in kept.split(width, -1) if drops_any else ():
                value = torch.zeros_like(named["value"], memory_format=torch.contiguous_format)
                value[..., start : start + width, :].diagonal(0, -2, -1).fill_(1)
                cards = [] if weights.is_cpu else [device]
                with torch.random.fork_rng(cards, device_type=device.type):
                    output = operator(**named | {"value": value})[0]
                part.copy_(output[..., : part.shape[-1]] != 0)
                start += width
        operator(**named)
        return kept.view(weights.shape)
