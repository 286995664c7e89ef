"""What a value of the kernel is while a batch of programs runs.

In general it is an array. The first three dimensions are the grid's z, y and x, and the rest are
those of the value's type. A dimension along which the value is known not to change has size 1.
Arrays are never changed in place.

Two other forms put off making that array, because most integers only ever serve as addresses.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]

GRID_RANK = 3


class Ramp:
    """Integers that change by a fixed step along each dimension.

    Their range is known without looking at them, and memory at such addresses is a strided view.
    """

    def __init__(self, start: int, steps: Shape, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.start = self.low = self.high = start
        self.steps, self.shape, self.dtype = steps, shape, dtype
        for step, size in zip(steps, shape, strict=True):
            if step > 0:
                self.high += step * (size - 1)
            elif step < 0:
                self.low += step * (size - 1)

    @classmethod
    def uniform(cls, number: int, rank: int, dtype: np.dtype[Any]) -> "Ramp":
        return cls(number, (0,) * rank, (1,) * rank, dtype)

    @property
    def is_uniform(self) -> bool:
        return self.low == self.high

    @cached_property
    def array(self) -> Array:
        rank = len(self.shape)
        total = np.array(self.start, self.dtype, ndmin=rank)
        for axis, (step, size) in enumerate(zip(self.steps, self.shape, strict=True)):
            if step:
                along = (np.arange(size) * step).astype(self.dtype)
                total = total + along.reshape(size, *[1] * (rank - 1 - axis))
        return total


@dataclass
class Indexed:
    """The pointers `base + index * size`. An access needs only the index."""

    base: int
    index: Array
    size: int

    @property
    def shape(self) -> Shape:
        return tuple(self.index.shape)

    @cached_property
    def array(self) -> Array:
        return self.index.astype(np.int64) * self.size + self.base


Value: TypeAlias = Array | Ramp | Indexed


def array_of(value: Value) -> Array:
    return value if isinstance(value, np.ndarray) else value.array


def bits_of(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def expanded(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else np.broadcast_to(x, shape)


def common_shape(*shapes: Shape) -> Shape:
    return tuple(map(max, zip(*shapes, strict=True)))


def spread(scalar: Array, rank: int) -> Array:
    """Makes one number for each program fit a tile of the given rank."""
    return scalar.reshape(scalar.shape + (1,) * rank)


def where(condition: Array, chosen: Value, other: Value) -> Value:
    """Works on bits, as np.where is five times slower when the condition has no pattern."""
    count = np.count_nonzero(condition)
    if count in (0, condition.size):
        return chosen if count else other
    dtype = array_of(chosen).dtype
    first, second = bits_of(array_of(chosen)), bits_of(array_of(other))
    merged: Array = (first ^ second) * condition
    merged ^= second
    return merged.view(dtype)


def tensor_of(x: Array) -> torch.Tensor:
    """Shares the array's memory where torch can."""
    shareable = x.flags.writeable and min(x.strides) >= 0
    return torch.from_numpy(x if shareable else x.copy())


def wrapped(number: int, dtype: np.dtype[Any]) -> int:
    """The signed integer of this width that has the same low bits."""
    half = 1 << (8 * dtype.itemsize - 1)
    return (number + half) % (2 * half) - half


def integer(number: int, rank: int, dtype: np.dtype[Any]) -> Value:
    if dtype == np.bool_:
        return np.array(bool(number), ndmin=rank)
    return Ramp.uniform(wrapped(number, dtype), rank, dtype)
