"""Reductions and scans, as trees of the kernel's own combining function.

That function is written for scalars, and runs here on many lanes at once. The tile's dimensions
are moved in front of the grid's for it, so that its own scalars broadcast against them.
"""

from collections.abc import Callable, Sequence

import numpy as np

from .ttir import Instruction
from .values import GRID_RANK, Array, Value, array_of, common_shape, expanded

Combiner = Callable[[Sequence[Value]], Sequence[Value]]

# NumPy is slow on rows shorter than this, so at that length they are copied into columns.
_SHORT_ROW = 32


def reduce(instruction: Instruction, operands: Sequence[Value], combiner: Combiner) -> list[Value]:
    xs, order = _axis_first(instruction, operands)
    first_round = True
    while half := len(xs[0]) // 2:
        if half == _SHORT_ROW // 2 or (first_round and half < _SHORT_ROW // 2):
            xs = [np.ascontiguousarray(x) for x in xs]
        xs = _combined(combiner, [x[:half] for x in xs], [x[half:] for x in xs])
        first_round = False
    return [x.transpose(np.argsort(order)).squeeze(order[0]) for x in xs]


def scan(instruction: Instruction, operands: Sequence[Value], combiner: Combiner) -> list[Value]:
    xs, order = _axis_first(instruction, operands)
    direction = -1 if instruction.attributes["reverse"] else 1
    xs = _prefixes(combiner, [x[::direction] for x in xs])
    return [x[::direction].transpose(np.argsort(order)) for x in xs]


def _prefixes(combiner: Combiner, xs: list[Array]) -> list[Array]:
    """Scans the pairs, which gives every second prefix, and then fills in the others."""
    if len(xs[0]) == 1:
        return xs
    odd = _prefixes(combiner, _combined(combiner, [x[::2] for x in xs], [x[1::2] for x in xs]))
    even = [x[2::2] for x in xs]
    if len(xs[0]) > 2:
        even = _combined(combiner, [x[:-1] for x in odd], even)
    results = []
    for x, at_odd, at_even in zip(xs, odd, even, strict=True):
        shape = (len(x), *common_shape(at_odd.shape[1:], at_even.shape[1:]))
        result = np.empty_like(x, shape=shape)
        result[0], result[1::2], result[2::2] = x[0], at_odd, at_even
        results.append(result)
    return results


def _axis_first(
    instruction: Instruction, operands: Sequence[Value]
) -> tuple[list[Array], list[int]]:
    tile, axis = instruction.operand_types[0].shape, instruction.attributes["axis"]
    others = [GRID_RANK + each for each in range(len(tile)) if each != axis]
    order = [GRID_RANK + axis, *others, *range(GRID_RANK)]
    xs = [array_of(operand).transpose(order) for operand in operands]
    return [expanded(x, (tile[axis], *x.shape[1:])) for x in xs], order


def _combined(combiner: Combiner, left: list[Array], right: list[Array]) -> list[Array]:
    rank, length = left[0].ndim, len(left[0])
    results = [array_of(result) for result in combiner([*left, *right])]
    results = [x.reshape((1,) * (rank - x.ndim) + x.shape) for x in results]
    return [expanded(x, (length, *x.shape[1:])) for x in results]
