"""The other launch configurations of a kernel, any of which a card might pick by timing."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from ..core.thresholds import MULTIPLIER
from ..numerics.rule import FLOORS

# A backward graph may run in a thread of its own.
_thread = threading.local()


@dataclass(frozen=True)
class Rival:
    """A configuration whose results differ from those that the call left."""

    # Such as "XBLOCK=8, R0_BLOCK=64, num_warps=4".
    name: str
    # Inside this, the buffers that the kernel writes hold this configuration's results.
    in_place: Callable[[], AbstractContextManager[None]]


def offer(rivals: Sequence[Rival]) -> None:
    """A launcher calls this during a kernel's call. It does nothing unless that call is watched."""
    reference = getattr(_thread, "offers", None)
    if offers := reference and reference():
        offers.rivals += rivals


def agree(one: torch.Tensor, other: torch.Tensor, dtypes: Iterable[Any]) -> bool:
    """Whether two results differ only by rounding, in the coarsest of these dtypes."""
    if not one.is_floating_point():
        return one.equal(other)
    floor = max(FLOORS.get(dtype, 0.0) for dtype in (*dtypes, torch.float32))
    one, other = one.float(), other.float()
    is_finite = other.isfinite()
    if not torch.allclose(one[~is_finite], other[~is_finite], equal_nan=True):
        return False
    error, size = (each[is_finite].norm() for each in (one - other, other))
    return bool(error <= MULTIPLIER * floor * size)


class Offers:
    """Collects what is offered in this thread, from `open` until `close`."""

    def __init__(self) -> None:
        self.rivals: list[Rival] = []

    def open(self) -> None:
        # After a kernel has raised, nothing calls `close`. The reference then dies with the watch.
        _thread.offers = weakref.ref(self)

    def close(self) -> list[Rival]:
        rivals, self.rivals, _thread.offers = self.rivals, [], None
        return rivals
