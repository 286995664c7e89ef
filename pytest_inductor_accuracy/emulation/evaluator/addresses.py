"""Turns pointers into elements of the arguments' storages, and holds them to the bounds.

A pointer is not a real address. Its high bits say which argument it was made from, so that it
cannot stray into another argument unnoticed. Its low bits count the bytes from that storage's
start, plus a bias that lets them go negative.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .faults import FaultKind, ProgramFault, Unsupported
from .lanes import Lanes, Selection
from .values import Array, Indexed, Ramp, Shape, Value, array_of

_OFFSET_BITS = 48
_BIAS = 1 << (_OFFSET_BITS - 1)
# In the place of an argument, for an integer that is no address in any of them.
_FOREIGN = 30_000


def _origin(argument: int) -> int:
    return ((argument + 1) << _OFFSET_BITS) + _BIAS


def _argument(pointer: Any) -> Any:
    return (pointer >> _OFFSET_BITS) - 1


class _Exposed:
    """Shows a storage to NumPy. Tensor.numpy() would forbid for good that it be resized."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (storage.nbytes(),),
            "data": (storage.data_ptr(), False),
        }


class AddressSpace:
    """Storages that overlap, as two that wrap one NumPy array do, count as a single allocation."""

    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        if any(tensor.device.type != "cpu" for tensor in tensors.values()):
            raise Unsupported("a tensor that is not in the CPU's memory")
        self._tensors = tensors
        storages = {position: tensor.untyped_storage() for position, tensor in tensors.items()}
        self.starts = {position: storage.data_ptr() for position, storage in storages.items()}
        self.bytes = {
            position: np.asarray(_Exposed(storage)) if storage.nbytes() else np.empty(0, np.uint8)
            for position, storage in storages.items()
        }

    def allocations(self) -> list[list[int]]:
        """The arguments, grouped by the memory that they share."""
        groups: list[list[int]] = []
        end = -1
        for position in sorted(self.starts, key=self.starts.__getitem__):
            if not len(self.bytes[position]):
                continue
            if self.starts[position] >= end:
                groups.append([])
            groups[-1].append(position)
            end = max(end, self.starts[position] + len(self.bytes[position]))
        return groups

    def pointer_to(self, argument: int) -> int:
        tensor = self._tensors[argument]
        return _origin(argument) + int(tensor.storage_offset()) * tensor.element_size()

    def memory(self, lanes: Lanes) -> Array:
        """The whole storage, in the dtype of the access."""
        raw = self.bytes[lanes.argument]
        return raw[: len(raw) - len(raw) % lanes.dtype.itemsize].view(lanes.dtype)

    def to_integers(self, pointers: Array) -> Array:
        """The real addresses, which are what the host's data_ptr() gives."""
        arguments, addresses = _argument(pointers), pointers.copy()
        if (arguments == _FOREIGN).any():
            addresses[arguments == _FOREIGN] -= _origin(_FOREIGN)
        for argument, start in self.starts.items():
            addresses[arguments == argument] += start - _origin(argument)
        return addresses

    def from_integers(self, addresses: Array) -> Array:
        pointers: Array = addresses % _BIAS + _origin(_FOREIGN)
        for argument, start in self.starts.items():
            inside = (addresses >= start) & (addresses < start + len(self.bytes[argument]))
            pointers[inside] = addresses[inside] + (_origin(argument) - start)
        return pointers

    def locate(
        self,
        pointers: Value,
        mask: Array | None,
        shape: Shape,
        dtype: np.dtype[Any],
        stray: FaultKind,
    ) -> list[Lanes]:
        """The lanes that are not masked off, for each argument that some of them point into."""
        selection = Selection.of(mask, shape)
        if selection is None:
            return []
        size = dtype.itemsize
        if isinstance(pointers, Indexed) and pointers.size == size:
            argument = _argument(pointers.base)
            first = self._element(pointers.base, argument, size, stray)
            index = selection.pick(pointers.index)
            self._hold(argument, first + int(index.min()), first + int(index.max()), size, stray)
            return [Lanes(argument, dtype, selection, np.add(index, first, dtype=np.int64))]
        picked = (
            selection.pick_ramp(pointers)
            if isinstance(pointers, Ramp)
            else selection.pick(array_of(pointers))
        )
        if isinstance(picked, Ramp):
            low, high = picked.low, picked.high
        else:
            low, high = int(picked.min()), int(picked.max())
        if _argument(low) != _argument(high):
            in_first = _argument(array_of(pointers)) == _argument(low)
            masks = [each if mask is None else each & mask for each in (in_first, ~in_first)]
            return [part for m in masks for part in self.locate(pointers, m, shape, dtype, stray)]
        argument = _argument(low)
        first, last = (self._element(each, argument, size, stray) for each in (low, high))
        self._hold(argument, first, last, size, stray)
        return [Lanes(argument, dtype, selection, _elements(picked, _origin(argument), size))]

    def _element(self, pointer: int, argument: int, size: int, stray: FaultKind) -> int:
        if argument == _FOREIGN:
            raise Unsupported("tt.int_to_ptr of an address outside the kernel's arguments")
        if argument not in self.bytes:
            raise ProgramFault(stray, None, "an address far outside every argument")
        _require_aligned(pointer, size)
        return (pointer - _origin(argument)) // size

    def _hold(self, argument: int, first: int, last: int, size: int, stray: FaultKind) -> None:
        count = len(self.bytes[argument]) // size
        if first < 0 or last >= count:
            detail = f"element {first if first < 0 else last}, where there are {count}"
            raise ProgramFault(stray, argument, detail)


def _require_aligned(offset: int, size: int) -> None:
    if offset % size:
        raise Unsupported(f"an access of {size} bytes at an address that is no multiple of {size}")


def _elements(pointers: Ramp | Array, origin: int, size: int) -> Ramp | Array:
    if isinstance(pointers, Ramp):
        for step, length in zip(pointers.steps, pointers.shape, strict=True):
            _require_aligned(step if length > 1 else 0, size)
        steps = tuple([step // size for step in pointers.steps])
        return Ramp((pointers.start - origin) // size, steps, pointers.shape, pointers.dtype)
    _require_aligned(int(np.bitwise_or.reduce(pointers, axis=None)), size)
    elements: Array = pointers - origin
    elements >>= size.bit_length() - 1
    return elements
