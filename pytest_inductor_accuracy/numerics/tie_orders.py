"""The operators that leave the order of equal keys open, and orders that they may choose."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from ..tensors.calls import invoke_with
from ..tensors.eager_internals import Onlooker, named_arguments, operator_named

# Gets keys, and whether to sort them in descending order. Gives the positions that sort each row.
Order = Callable[[torch.Tensor, bool], torch.Tensor]

# Each returns values and their indices. The first three pick several of a row, and the others one.
_SORTS = ("aten.sort.default", "aten.sort.stable")
_TOP = "aten.topk.default"
_SINGLE = ("aten.kthvalue.default", "aten.median.dim", "aten.nanmedian.dim", "aten.mode.default")
# Inductor leaves longer rows to eager's sort.
LONGEST_SORT = 512


def is_open(operator: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether this call may order its ties as it likes."""
    return str(operator) in (*_SORTS, _TOP, *_SINGLE) and not kwargs.get("stable")


def is_unforeseeable(operator: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether its order is open, and `InductorsTies` cannot tell which the compiler takes."""
    return is_open(operator, kwargs) and str(operator) not in _SORTS


@dataclass(frozen=True, eq=False)
class Reordered:
    """Stands in for such an operator, and makes another choice that is just as right."""

    operator: str
    # Without one, it is the order that Inductor's kernels have.
    order: Order | None = None
    # Indices that a kernel gave. They are taken for each row in which they are right.
    offered: torch.Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        operator = operator_named(self.operator)
        values, indices = operator(*args, **kwargs)
        named, keys = named_arguments(operator, args, kwargs), args[0]
        if not keys.ndim or not indices.numel():
            return values, indices
        dim = -1 if named.get("dim") is None else named["dim"]

        def rows(tensor: torch.Tensor) -> torch.Tensor:
            return (tensor if tensor.ndim == keys.ndim else tensor.unsqueeze(dim)).movedim(dim, -1)

        own = self._choice(rows(keys), rows(indices), named)
        if self.offered is not None and self.offered.shape == indices.shape:
            offered = rows(self.offered.to(indices))
            any_order = self.operator == _TOP and named.get("sorted") is False
            own = offered.where(_are_right(rows(keys), offered, own, any_order), own)
        rows(indices).copy_(own)
        rows(values).copy_(rows(keys).gather(-1, own))
        return values, indices

    def _choice(self, keys: torch.Tensor, eager: torch.Tensor, named: Mapping[str, Any]) -> Any:
        order = self.order or (bitonic if self.operator in _SORTS else stable)
        if self.operator in _SINGLE:
            return order(keys, False).gather(-1, stable(keys, False).argsort().gather(-1, eager))
        descending = (
            named.get("largest", True) if self.operator == _TOP else named.get("descending")
        )
        return order(keys, bool(descending))[..., : eager.shape[-1]]


class InductorsTies(Onlooker):
    """Makes eager order the ties of a short unstable sort as Inductor's Triton kernels do."""

    has_sorted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(func) in _SORTS and is_open(func, kwargs) and args[0].ndim:
            dim = named_arguments(func, args, kwargs).get("dim", -1)
            if args[0].shape[dim] <= LONGEST_SORT:
                self.has_sorted = True
                return Reordered(str(func))(*args, **kwargs)
        return invoke_with(func, args, kwargs)


def stable(keys: torch.Tensor, descending: bool) -> torch.Tensor:
    return keys.argsort(stable=True, dim=-1, descending=descending)


def bitonic(keys: torch.Tensor, descending: bool) -> torch.Tensor:
    """The order of a bitonic network, whose reversed comparisons also exchange equal keys."""
    count, by_key = keys.shape[-1], stable(keys, descending)
    levels = math.ceil(math.log2(count))
    # Equal keys share a rank, and the padding up to a power of two comes last.
    ranks = torch.empty_like(by_key).scatter_(-1, by_key, _runs(keys.gather(-1, by_key))[0])
    ranks = pad(ranks, (0, 2**levels - count), value=count)
    places = torch.arange(2**levels, device=keys.device)
    order = places.expand(ranks.shape)
    for level in range(1, levels + 1):
        is_reversed = (places >> level) % 2 == 1
        for bit in (1 << each for each in reversed(range(level))):
            held = ranks.gather(-1, order)
            exchanges = (held[..., places & ~bit] > held[..., places | bit]) ^ is_reversed
            order = order[..., places ^ bit].where(exchanges, order)
    return order[..., :count]


class Rotations:
    """Orders that between them put each key in each place that it may have."""

    def __init__(self) -> None:
        # The most equal keys that any of them has met in one row.
        self.longest_run = 1

    def by(self, shift: int) -> Order:
        def rotated(keys: torch.Tensor, descending: bool) -> torch.Tensor:
            by_key = stable(keys, descending)
            starts, lengths = _runs(keys.gather(-1, by_key))
            self.longest_run = max(self.longest_run, int(lengths.max()))
            places = torch.arange(keys.shape[-1], device=keys.device)
            return by_key.gather(-1, starts + (places - starts + shift) % lengths)

        return rotated


def shuffled(seed: int) -> Order:
    def order(keys: torch.Tensor, descending: bool) -> torch.Tensor:
        draws = torch.rand(keys.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        mixed = draws.argsort().to(keys.device)
        return mixed.gather(-1, stable(keys.gather(-1, mixed), descending))

    return order


def _runs(ordered: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of these sorted keys, where its run of equal keys starts, and how long that is."""
    places = torch.arange(ordered.shape[-1], device=ordered.device)
    starts = places.where(~_equal(ordered, ordered.roll(1, -1)), 0).cummax(-1).values
    counts = torch.zeros_like(starts).scatter_add_(-1, starts, torch.ones_like(starts))
    return starts, counts.gather(-1, starts)


def _are_right(
    keys: torch.Tensor, offered: torch.Tensor, right: torch.Tensor, any_order: bool
) -> torch.Tensor:
    """By row: whether the offered indices are distinct, and pick the keys that are right."""
    inside = offered.clamp(0, keys.shape[-1] - 1)
    picked, wanted = keys.gather(-1, inside), keys.gather(-1, right)
    if any_order:
        picked, wanted = picked.sort().values, wanted.sort().values
    are_distinct = (offered.sort().values.diff() != 0).all(-1, keepdim=True)
    return ((inside == offered) & _equal(picked, wanted)).all(-1, keepdim=True) & are_distinct


def _equal(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one == other) | (one.isnan() & other.isnan())
