"""Runs a kernel over its grid.

Programs run in batches, under the fast check for races. If that cannot clear the launch, memory is
put back and they run again one at a time, under the exact check. Kernels whose programs wait for
each other, or that mix atomics with plain accesses to one allocation, run so from the start.
"""

import itertools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from . import floats
from .accesses import Port
from .addresses import AddressSpace
from .batch import Batch
from .contention import Contended, ContentionMonitor
from .dataflow import ATOMICS, LOADS, STORES, Survey, survey
from .monitoring import Allocation, Monitor
from .races import RaceMonitor
from .ttir import Function, ValueType
from .values import GRID_RANK, Shape, Value, integer

# Enough to hide Python's cost for each instruction, and few enough to stay in the cache.
BATCH_LANES = 1 << 18
_MOST_REMEMBERED = 1000

_surveys: weakref.WeakKeyDictionary[Function, Survey] = weakref.WeakKeyDictionary()
# The launches in which no two programs met, and would not with any other data.
_cleared: weakref.WeakKeyDictionary[Function, set[Hashable]] = weakref.WeakKeyDictionary()


def written_arguments(function: Function) -> frozenset[int]:
    """The positions of the pointer parameters that the kernel may write through."""
    return frozenset(
        argument
        for instruction, access in _survey_of(function).accesses.items()
        if instruction.name in STORES | ATOMICS
        for argument in access.arguments
    )


def launch(function: Function, arguments: Sequence[Any], grid: Sequence[int]) -> None:
    """`arguments` are CPU tensors for the function's pointers, and numbers for its scalars."""
    if len(arguments) != len(function.parameters):
        raise TypeError(
            f"{function.name} has {len(function.parameters)} parameters, "
            f"but was given {len(arguments)} arguments"
        )
    x, y, z = map(int, grid)
    if min(x, y, z) > 0:
        with np.errstate(all="ignore"):
            _Launch(function, arguments, (z, y, x)).run()


def _survey_of(function: Function) -> Survey:
    if function not in _surveys:
        _surveys[function] = survey(function)
    return _surveys[function]


class _Launch:
    def __init__(self, function: Function, arguments: Sequence[Any], grid: Shape) -> None:
        self._function, self._survey, self._grid = function, _survey_of(function), grid
        tensors = {
            position: _tensor(function, position, argument)
            for position, argument in enumerate(arguments)
            if function.parameters[position].pointee
        }
        self._space = AddressSpace(tensors)
        numbers = [
            self._space.pointer_to(position) if position in tensors else argument
            for position, argument in enumerate(arguments)
        ]
        self._arguments = list(map(_scalar, numbers, function.parameters))
        allocations = map(self._allocation, self._space.allocations())
        self._written = [each for each in allocations if each.is_written]
        layout = tuple(tuple(sorted(each.offsets.items())) for each in self._written)
        self._key = (grid, repr(numbers), layout)

    def _allocation(self, arguments: Sequence[int]) -> Allocation:
        starts = self._space.starts
        start = starts[arguments[0]] // 8 * 8
        offsets = {argument: starts[argument] - start for argument in arguments}
        size = max(offset + len(self._space.bytes[each]) for each, offset in offsets.items())
        accesses = self._survey.accesses.values()
        return Allocation(size, offsets, [a for a in accesses if a.arguments & offsets.keys()])

    def run(self) -> None:
        watched = [each for each in self._written if each.can_race]
        cleared = _cleared.setdefault(self._function, set())
        if self._survey.waits or any(each.has(ATOMICS) for each in watched):
            self._run_one_at_a_time(watched)
        elif not watched or math.prod(self._grid) == 1 or self._key in cleared:
            self._run_in_batches(Monitor())
        else:
            monitor = ContentionMonitor(watched, math.prod(self._grid))
            if not self._try_in_batches(monitor):
                self._run_one_at_a_time(watched)
            elif not monitor.relied_on_data and len(cleared) < _MOST_REMEMBERED:
                accesses = [access for each in watched for access in each.accesses]
                if all(access.is_predictable for access in accesses):
                    cleared.add(self._key)

    def _try_in_batches(self, monitor: ContentionMonitor) -> bool:
        # Memory that is only stored to needs no copy, if a second run stores to the same places.
        varies = any(each.has(ATOMICS) for each in self._written)
        storages = {
            (self._space.starts[argument], len(raw := self._space.bytes[argument])): raw
            for each in self._written
            if varies or each.has(LOADS)
            for argument in each.offsets
        }
        copies = [(raw, raw.copy()) for raw in storages.values()]
        try:
            self._run_in_batches(monitor)
        except Contended:
            for raw, copy in copies:
                raw[:] = copy
            return False
        return True

    def _run_one_at_a_time(self, watched: Sequence[Allocation]) -> None:
        self._run_boxes(RaceMonitor(watched, self._space.starts), 1)

    def _run_in_batches(self, monitor: Monitor) -> None:
        self._run_boxes(monitor, max(1, BATCH_LANES // self._survey.largest_tile))

    def _run_boxes(self, monitor: Monitor, most: int) -> None:
        """Each box is a run of programs with consecutive numbers."""
        depth, height, width = grid = self._grid
        box = (max(1, most // (width * height)), max(1, most // width), most)
        written = frozenset(argument for each in self._written for argument in each.offsets)
        for corner in itertools.product(*map(range, (0, 0, 0), grid, box)):
            z, y, x = corner
            shape = (min(box[0], depth - z), min(box[1], height - y), min(box[2], width - x))
            monitor.begin(np.arange(math.prod(shape)).reshape(shape) + (z * height + y) * width + x)
            port = Port(self._survey, self._space, monitor, written, shape)
            Batch(port, grid, corner, shape).run(self._function.body, self._arguments)


def _tensor(function: Function, position: int, argument: object) -> torch.Tensor:
    if not isinstance(argument, torch.Tensor):
        raise TypeError(f"argument {position} of {function.name} must be a tensor")
    return argument


def _scalar(number: Any, type: ValueType) -> Value:
    if floats.is_float(type.element):
        return floats.rounded(np.array(float(number), ndmin=GRID_RANK), type.element)
    return integer(int(number), GRID_RANK, type.dtype)
