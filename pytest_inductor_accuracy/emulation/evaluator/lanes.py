"""The lanes of one access that are not masked off, and the elements that they touch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .values import Array, Ramp, Shape, array_of, expanded


@dataclass
class Selection:
    """Some lanes of an array of this shape.

    Most masks only cut off the end of each dimension. `key` is then slices, which copy nothing.
    """

    shape: Shape
    key: tuple[slice, ...] | Array | None = None

    @classmethod
    def of(cls, mask: Array | None, shape: Shape) -> "Selection | None":
        """None if the mask leaves no lane."""
        if mask is None or (count := np.count_nonzero(mask)) == mask.size:
            return cls(shape)
        if not count:
            return None
        box = []
        for axis, size in enumerate(mask.shape):
            edge = mask[(0,) * axis + (slice(None),) + (0,) * (mask.ndim - 1 - axis)]
            box.append(slice(None if size == 1 else int(np.count_nonzero(edge))))
        inside = mask[tuple(box)]
        is_box = inside.size == count and inside.all()
        return cls(shape, tuple(box) if is_box else expanded(mask, shape))

    def pick(self, x: Array) -> Array:
        x = expanded(x, self.shape)
        return x if self.key is None else x[self.key]

    def pick_ramp(self, ramp: Ramp) -> Ramp | Array:
        if isinstance(self.key, np.ndarray):
            return self.pick(ramp.array)
        shape = self.shape
        if self.key is not None:
            shape = tuple(cut.stop or size for cut, size in zip(self.key, shape, strict=True))
        return Ramp(ramp.start, ramp.steps, shape, ramp.dtype)

    def put_back(self, picked: Array, other: Array) -> Array:
        """Undoes `pick`, with `other` in the lanes that it left out."""
        if self.key is None:
            return picked
        result = np.empty(self.shape, picked.dtype)
        result[...] = other
        result[self.key] = picked
        return result


@dataclass
class Lanes:
    """For each selected lane, the number of an element in the storage of one argument."""

    argument: int
    dtype: np.dtype[Any]
    selection: Selection
    elements: Ramp | Array

    @cached_property
    def indices(self) -> Array:
        return expanded(array_of(self.elements), self.elements.shape)

    @cached_property
    def are_distinct(self) -> bool:
        """True only if it is plain that no two lanes have the same element."""
        if not isinstance(self.elements, Ramp):
            return self.elements.size == 1
        reach = 0
        for step, size in sorted(
            zip(map(abs, self.elements.steps), self.elements.shape, strict=True)
        ):
            if size > 1 and step <= reach:
                return False
            reach += step * (size - 1)
        return True

    def read(self, memory: Array) -> Array:
        """May be a view of the memory."""
        ramp = self.elements
        if not isinstance(ramp, Ramp):
            return memory.take(ramp)
        strides = [step * memory.itemsize for step in ramp.steps]
        return np.ndarray(
            ramp.shape, memory.dtype, memory.data, ramp.start * memory.itemsize, strides
        )

    def write(self, memory: Array, picked: Array) -> None:
        """Of lanes that have the same element, the last one wins."""
        if isinstance(self.elements, Ramp) and self.are_distinct:
            self.read(memory)[...] = picked
        else:
            memory[self.indices.ravel()] = picked.ravel()
