"""Shortcuts for integer arithmetic whose result is a ramp, or is the same in every lane.

Each gives None where it does not apply, and the instruction then works on arrays.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .ttir import Instruction
from .values import Ramp, Shape, Value, common_shape, integer, wrapped


def as_ramp(value: Value) -> Ramp | None:
    if isinstance(value, Ramp):
        return value
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind == "i":
        return Ramp.uniform(value.item(), value.ndim, value.dtype)
    return None


def _ramp(start: int, steps: Iterable[int], shape: Shape, dtype: np.dtype[Any]) -> Ramp | None:
    """None if a lane would wrap around."""
    steps = tuple(steps)
    shape = tuple([size if step else 1 for step, size in zip(steps, shape, strict=True)])
    ramp = Ramp(start, steps, shape, dtype)
    limit = 1 << (8 * dtype.itemsize - 1)
    return (
        ramp if -limit <= ramp.low and ramp.high < limit and ramp.high - ramp.low < limit else None
    )


def added(a: Ramp, b: Ramp, factor: int = 1) -> Ramp | None:
    """a + b * factor, in the dtype of a."""
    if len(a.shape) != len(b.shape):
        return None
    steps = [first + second * factor for first, second in zip(a.steps, b.steps, strict=True)]
    return _ramp(a.start + b.start * factor, steps, common_shape(a.shape, b.shape), a.dtype)


def _multiplied(_: Instruction, a: Ramp, b: Ramp) -> Ramp | None:
    if not b.is_uniform:
        a, b = b, a
    if not b.is_uniform:
        return None
    return _ramp(a.start * b.start, [step * b.start for step in a.steps], a.shape, a.dtype)


def _divided(a: Ramp, b: Ramp) -> tuple[Ramp | None, Ramp | None]:
    """The quotient and the remainder are ramps if the remainder never carries."""
    if not b.is_uniform or b.start <= 0 or a.low < 0:
        return None, None
    rest = _ramp(a.start % b.start, [step % b.start for step in a.steps], a.shape, a.dtype)
    if rest is None or rest.high >= b.start:
        return None, None
    return _ramp(a.start // b.start, [step // b.start for step in a.steps], a.shape, a.dtype), rest


def _resized(instruction: Instruction, a: Ramp) -> Value | None:
    dtype = instruction.type.dtype
    if dtype == np.bool_:
        return None
    if a.is_uniform:
        return Ramp.uniform(wrapped(a.start, dtype), len(a.shape), dtype)
    return _ramp(a.start, a.steps, a.shape, dtype)


_ORDERINGS = {"slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge}


def _compared(instruction: Instruction, a: Ramp, b: Ramp) -> Value | None:
    holds = _ORDERINGS.get(instruction.attributes["predicate"])
    if holds is None or holds(a.low, b.high) != holds(a.high, b.low):
        return None
    return integer(holds(a.low, b.high), len(a.shape), instruction.type.dtype)


SHORTCUTS: Mapping[str, Callable[..., Value | None]] = {
    "arith.addi": lambda _, a, b: added(a, b),
    "arith.subi": lambda _, a, b: added(a, b, -1),
    "arith.muli": _multiplied,
    "arith.divsi": lambda _, a, b: _divided(a, b)[0],
    "arith.remsi": lambda _, a, b: _divided(a, b)[1],
    "arith.extsi": _resized,
    "arith.trunci": _resized,
    "arith.cmpi": _compared,
}
