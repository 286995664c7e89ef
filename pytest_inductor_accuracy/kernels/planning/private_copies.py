"""Private copies of a tensor, with the layout that the graph was traced with."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def dimension_order(traced: Any) -> tuple[int, ...] | None:
    """Outermost first. None unless the tensor fills its storage from the start, without gaps."""
    if not isinstance(traced, torch.Tensor):
        return None
    if not statically_known_true(traced.storage_offset() == 0):
        return None
    order = [dim for dim, size in enumerate(traced.shape) if statically_known_true(size == 1)]
    span: Any = 1
    while rest := [dim for dim in range(traced.ndim) if dim not in order]:
        inner = [dim for dim in rest if statically_known_true(traced.stride(dim) == span)]
        if not inner:
            return None
        order.insert(0, inner[0])
        span = span * traced.shape[inner[0]]
    return tuple(order)


def usual_order(traced: torch.Tensor) -> tuple[int, ...]:
    """Outermost first, by the strides of the call that was traced."""
    strides = [each if isinstance(each, int) else each.node.hint or 0 for each in traced.stride()]
    return tuple(sorted(range(traced.ndim), key=strides.__getitem__, reverse=True))


def fixed_place(traced: torch.Tensor) -> tuple[int, tuple[int, ...], int] | None:
    """How long a storage it needs, its strides and its offset, if none of those is symbolic."""
    strides, offset = traced.stride(), traced.storage_offset()
    if not all(isinstance(each, int) for each in (*traced.shape, *strides, offset)):
        return None
    reach = sum((size - 1) * stride for size, stride in zip(traced.shape, strides, strict=True))
    return int(offset) + reach + 1, strides, int(offset)


def copy_in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    copy = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)


def copy_into(
    storage: torch.Tensor, tensor: torch.Tensor, strides: tuple[int, ...], offset: int
) -> torch.Tensor:
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)
