"""The instructions that make tiles, rearrange their lanes, or compute from several lanes."""

import math
from collections.abc import Mapping

import numpy as np

from . import floats
from .elementwise import Rule
from .ttir import Instruction, ValueType
from .values import (
    GRID_RANK,
    Array,
    Ramp,
    Value,
    array_of,
    expanded,
    spread,
    tensor_of,
)

_GRID_AXES = tuple(range(GRID_RANK))


def whole(value: Value, type: ValueType) -> Array:
    """With every lane of the tile, though programs that share the tile still do."""
    x = array_of(value)
    return expanded(x, x.shape[:GRID_RANK] + type.shape)


def _make_range(instruction: Instruction) -> Value:
    (size,), dtype = instruction.type.shape, instruction.type.dtype
    return Ramp(instruction.attributes["start"], (0, 0, 0, int(size > 1)), (1, 1, 1, size), dtype)


def _with_new_axes(x: Value, axis: int, count: int) -> Value:
    shape = x.shape[:axis] + (1,) * count + x.shape[axis:]
    if isinstance(x, Ramp):
        return Ramp(x.start, x.steps[:axis] + (0,) * count + x.steps[axis:], shape, x.dtype)
    return array_of(x).reshape(shape)


def _reshape(instruction: Instruction, value: Value) -> Value:
    x, shape = array_of(value), instruction.type.shape
    programs = x.shape[:GRID_RANK]
    if math.prod(x.shape[GRID_RANK:]) == 1:
        return spread(x.reshape(programs), len(shape))
    return whole(x, instruction.operand_types[0]).reshape(programs + shape)


def _transpose(instruction: Instruction, x: Value) -> Value:
    order = [*_GRID_AXES, *(GRID_RANK + axis for axis in instruction.attributes["order"])]
    if isinstance(x, Ramp):
        steps, shape = (tuple(each[axis] for axis in order) for each in (x.steps, x.shape))
        return Ramp(x.start, steps, shape, x.dtype)
    return array_of(x).transpose(order)


def _concatenate(instruction: Instruction, *values: Value) -> Value:
    xs = map(whole, values, instruction.operand_types)
    return np.concatenate(np.broadcast_arrays(*xs), GRID_RANK)


def _join(_: Instruction, *values: Value) -> Value:
    return np.stack(np.broadcast_arrays(*map(array_of, values)), -1)


def _split(_: Instruction, value: Value) -> list[Value]:
    return [array_of(value)[..., 0], array_of(value)[..., -1]]


def _gather(instruction: Instruction, source: Value, indices: Value) -> Value:
    """An index outside the tile gives an unspecified value, which the kernel may go on to mask."""
    x, axis = whole(source, instruction.operand_types[0]), instruction.attributes["axis"]
    places = np.clip(array_of(indices).astype(np.intp), 0, x.shape[GRID_RANK + axis] - 1)
    return np.take_along_axis(x, places, GRID_RANK + axis)


def _histogram(instruction: Instruction, source: Value, mask: Array | None = None) -> Value:
    (bins,) = instruction.type.shape
    x = whole(source, instruction.operand_types[0]).astype(np.int64)
    counted = (x >= 0) & (x < bins) & (True if mask is None else mask)
    programs = counted.shape[:GRID_RANK]
    first_bins = np.arange(math.prod(programs)).reshape(*programs, 1) * bins
    counts = np.bincount((first_bins + x)[counted], minlength=first_bins.size * bins)
    return counts.reshape(*programs, bins).astype(instruction.type.dtype)


def _dot(instruction: Instruction, *values: Value) -> Value:
    """In float64, which neither autocast nor torch's choice of precision for matmul affects."""
    a, b, addend = (
        floats.widened(array_of(value), type.element)
        for value, type in zip(values, instruction.operand_types, strict=True)
    )
    depth = instruction.operand_types[0].shape[-1]
    a = expanded(a, (*a.shape[:-1], depth)).astype(np.float64)
    b = expanded(b, (*b.shape[:-2], depth, b.shape[-1])).astype(np.float64)
    total = (tensor_of(a) @ tensor_of(b)).numpy() + addend
    if not floats.is_float(instruction.type.element):
        total = total.astype(np.int64)
    return floats.rounded(total, instruction.type.element)


RULES: Mapping[str, Rule] = {
    "tt.make_range": _make_range,
    "tt.splat": lambda instruction, x: _with_new_axes(x, GRID_RANK, len(instruction.type.shape)),
    "tt.expand_dims": lambda instruction, x: _with_new_axes(
        x, GRID_RANK + instruction.attributes["axis"], 1
    ),
    "tt.broadcast": lambda _, x: x,
    "tt.unsplat": _reshape,
    "tt.reshape": _reshape,
    "tt.trans": _transpose,
    "tt.cat": _concatenate,
    "tt.join": _join,
    "tt.split": _split,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.dot": _dot,
}
