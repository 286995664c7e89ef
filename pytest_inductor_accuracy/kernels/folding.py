"""Folds the partial results of a split reduction into its value. A script carries this file."""

import functools
from collections.abc import Callable, Sequence

import torch


def _mean(means: torch.Tensor, _: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return (means * counts).sum(-1) / counts.sum(-1)


def _squares(means: torch.Tensor, squares: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The sum of the squared distances from the mean."""
    apart = means - _mean(means, squares, counts).unsqueeze(-1)
    return (squares + counts * apart * apart).sum(-1)


def _exponentials(peaks: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    """In a row that is all minus infinity, each element counts as one."""
    highest = peaks.amax(-1, keepdim=True)
    return (sums * (peaks - highest).exp().masked_fill(highest.isneginf(), 1)).sum(-1)


# By Inductor's name for a reduction, a function for each of its results. Each gets the partial
# results of all, and folds their last dimension.
FOLDS: dict[str, Sequence[Callable[..., torch.Tensor]]] = {
    "sum": [lambda parts: parts.sum(-1)],
    "prod": [lambda parts: parts.prod(-1)],
    "max": [lambda parts: parts.amax(-1)],
    "min": [lambda parts: parts.amin(-1)],
    "fmax": [lambda parts: functools.reduce(torch.fmax, parts.unbind(-1))],
    "any": [lambda parts: parts.any(-1)],
    "xor_sum": [lambda parts: functools.reduce(torch.bitwise_xor, parts.unbind(-1))],
    "welford_combine": [_mean, _squares],
    "online_softmax_reduce": [lambda peaks, _: peaks.amax(-1), _exponentials],
}


def fold(
    parts: Sequence[torch.Tensor],
    reduction: str,
    result: int,
    ndim: int,
    divisor: float | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """The first `ndim` dimensions are the value's own."""
    value = FOLDS[reduction][result](*(part.flatten(ndim) for part in parts))
    return (value if divisor is None else value / divisor).to(dtype or parts[0].dtype)


def fold_exactly(
    parts: Sequence[torch.Tensor], reduction: str, result: int, ndim: int
) -> torch.Tensor:
    """It works on the host, which has float64, and so adds no error to that of the parts."""
    wide = [part.cpu().double() if part.is_floating_point() else part for part in parts]
    return fold(wide, reduction, result, ndim).to(parts[0])
