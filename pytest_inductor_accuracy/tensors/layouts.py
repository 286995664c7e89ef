"""Puts a tensor's values into memory in other ways."""

from collections.abc import Sequence

import torch


def laid_out(data: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """A dense copy, with its dimensions in memory in this order, from the outermost."""
    empty = torch.empty_permuted(data.shape, list(order), dtype=data.dtype, device=data.device)
    return empty.copy_(data)


def laid_out_like(example: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return laid_out(
        data, sorted(range(example.ndim), key=example.stride().__getitem__, reverse=True)
    )


def transposed(data: torch.Tensor) -> torch.Tensor:
    return laid_out(data, [*range(data.ndim - 2), data.ndim - 1, data.ndim - 2])


def channels_last(data: torch.Tensor) -> torch.Tensor:
    return laid_out(data, [0, *range(2, data.ndim), 1])


def column_major(data: torch.Tensor) -> torch.Tensor:
    return laid_out(data, list(range(data.ndim))[::-1])


def at_an_offset(data: torch.Tensor) -> torch.Tensor:
    """Dense, but one element into its storage, so that it is not aligned."""
    return _decoy(data, [data.numel() + 1])[1:].view(data.shape).copy_(data)


def from_wider_rows(data: torch.Tensor) -> torch.Tensor:
    return _decoy(data, [*data.shape[:-1], data.shape[-1] + 3])[..., 1:-2].copy_(data)


def with_a_step(data: torch.Tensor) -> torch.Tensor:
    return _decoy(data, [*data.shape[:-1], 2 * data.shape[-1]])[..., ::2].copy_(data)


def expanded(data: torch.Tensor, dim: int) -> torch.Tensor:
    return data.narrow(dim, 0, 1).clone().expand(data.shape)


def overlapping(first: torch.Tensor, second: torch.Tensor) -> list[torch.Tensor]:
    """Two views of one tensor, of which the second starts half-way through the first."""
    start = first.numel() // 2
    both = _decoy(first, [max(first.numel(), start + second.numel())])
    later = both[start : start + second.numel()].view(second.shape).copy_(second)
    return [both[: first.numel()].view(first.shape).copy_(first), later]


def _decoy(data: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Full of one of the data's values. A kernel that misreads an index then cannot crash."""
    return data.flatten()[-1].expand(shape).clone(memory_format=torch.contiguous_format)
