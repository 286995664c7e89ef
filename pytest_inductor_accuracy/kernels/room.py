"""Where the references are computed, and whether the host has memory for them."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

from ..core.plumbing.resources import available_memory
from ..tensors.devices import open_device
from ..tensors.eager_internals import tree_map_only
from .losses import Uncheckable

T = TypeVar("T")

_HOST = torch.device("cpu")
# An operation in float64 holds about three tensors as large as its largest.
_BYTES_PER_ELEMENT = 3 * 8
# The system is asked for its free memory only once this much more may have been taken.
_BYTES_BETWEEN_LOOKS = 1 << 28


class _Conditions(threading.local):
    on_host = False
    is_sparing = False
    # The host's memory that must stay free, and what may have been taken since the last look.
    reserve: int | None = None
    taken = 0


_now = _Conditions()


@contextlib.contextmanager
def on_the_host(wanted: bool = True) -> Iterator[None]:
    before, _now.on_host = _now.on_host, _now.on_host or wanted
    try:
        yield
    finally:
        _now.on_host = before


@contextlib.contextmanager
def sparing_the_job() -> Iterator[None]:
    """Inside this, `make_for` leaves half of the host's free memory alone."""
    before = _now.is_sparing
    _now.is_sparing, _now.reserve, _now.taken = True, None, 0
    try:
        yield
    finally:
        _now.is_sparing = before


def make_for(args: Sequence[Any]) -> None:
    """Raises Uncheckable if an operation on these has no room in float64.

    A card refuses what it cannot hold, but a host that runs out of memory kills the process.
    """
    if not _now.is_sparing:
        return
    tensors = (each for each in args if isinstance(each, torch.Tensor) and not each.is_nested)
    shapes = [each.shape for each in tensors if each.is_cpu or _now.on_host]
    need = _BYTES_PER_ELEMENT * _elements_of_result(shapes)
    _now.taken += need
    if _now.taken < _BYTES_BETWEEN_LOOKS:
        return
    # References of ever new sizes leave holes in the heap, which would soon outweigh them.
    open_device(_HOST.type).release_memory()
    free, _now.taken = available_memory(), 0
    _now.reserve = _now.reserve or free // 2
    if free - need < _now.reserve:
        raise Uncheckable("the reference needs more than half of the host's free memory")


def _elements_of_result(shapes: Sequence[torch.Size]) -> int:
    """A guess, which is right for the elementwise operations that a kernel never stores."""
    sizes = [math.prod(shape) for shape in shapes]
    if len(set(shapes)) > 1:
        with contextlib.suppress(RuntimeError):
            sizes.append(math.prod(torch.broadcast_shapes(*shapes)))
    return max(sizes, default=0)


def fp64_device(device: torch.device) -> torch.device:
    """The device itself, or the host if it has no float64 or is to be spared."""
    is_fit = device.type in ("cpu", "meta") or (not _now.on_host and _has_fp64(device))
    return device if is_fit else _HOST


@functools.cache
def _has_fp64(device: torch.device) -> bool:
    return open_device(device.type, device.index or 0).has_fp64


def where_fp64_is(value: T) -> T:
    """With each tensor and each device in it moved to `fp64_device`."""

    def moved(part: Any) -> Any:
        if isinstance(part, torch.Tensor) and not part.is_cpu:
            return part.to(fp64_device(part.device))
        return fp64_device(part) if isinstance(part, torch.device) else part

    return tree_map_only((torch.Tensor, torch.device), moved, value)  # type: ignore[no-any-return]
