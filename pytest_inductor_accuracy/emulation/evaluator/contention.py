"""The fast check for races, which watches whole batches of programs.

It can only clear a launch. Where it cannot, the launch is run again under `races`.
"""

from collections.abc import Sequence

import numpy as np

from .dataflow import LOADS, Access
from .lanes import Lanes
from .monitoring import Allocation, Monitor
from .values import GRID_RANK, Array, bits_of, spread

# A mark is one of these, or a program's number plus one.
_NOBODY, _SEVERAL = 0, -1


class Contended(Exception):
    """Programs may have met at an element, in a way in which their order could matter."""


class ContentionMonitor(Monitor):
    def __init__(self, allocations: Sequence[Allocation], program_count: int) -> None:
        super().__init__(allocations)
        self._dtype = np.min_scalar_type(-program_count - 1)
        self._writers = {each: self._no_marks(each) for each in allocations}
        self._readers = {each: self._no_marks(each) for each in allocations if each.has(LOADS)}
        # Whether the launch was cleared only because programs wrote the same bits.
        self.relied_on_data = False

    def _no_marks(self, allocation: Allocation) -> Array:
        return np.zeros(allocation.size // max(allocation.element_sizes) + 1, self._dtype)

    def begin(self, programs: Array) -> None:
        self._marks = (programs + 1).astype(self._dtype)

    def load(self, access: Access, lanes: Lanes) -> None:
        allocation, cells, own = self._cells(lanes)
        if _of_others(cells.read(self._writers[allocation]), own) is not None:
            raise Contended
        readers = self._readers[allocation]
        _mark(cells, readers, own, _of_others(cells.read(readers), own))

    def store(self, access: Access, lanes: Lanes, memory: Array, picked: Array) -> None:
        allocation, cells, own = self._cells(lanes)
        readers, writers = self._readers.get(allocation), self._writers[allocation]
        if readers is not None and _of_others(cells.read(readers), own) is not None:
            raise Contended
        earlier = _of_others(cells.read(writers), own)
        self._require_same_bits(earlier, lanes, memory, picked)
        lanes.write(memory, picked)
        self._require_same_bits(_mark(cells, writers, own, earlier), lanes, memory, picked)

    def _require_same_bits(
        self, shared: Array | None, lanes: Lanes, memory: Array, picked: Array
    ) -> None:
        if shared is not None:
            self.relied_on_data = True
            if (shared & (bits_of(lanes.read(memory)) != bits_of(picked))).any():
                raise Contended

    def _cells(self, lanes: Lanes) -> tuple[Allocation, Lanes, Array]:
        """Where the lanes' marks are, and the mark of each lane's own program.

        A cell is as wide as the widest access, so narrower ones may seem to meet where they do not.
        """
        allocation = self.watched[lanes.argument]
        size, offset = lanes.dtype.itemsize, allocation.offsets[lanes.argument]
        cell = max(allocation.element_sizes)
        if offset or size != cell:
            cells = (lanes.indices * size + offset) // cell
            lanes = Lanes(lanes.argument, lanes.dtype, lanes.selection, cells)
        own = spread(self._marks, len(lanes.selection.shape) - GRID_RANK)
        return allocation, lanes, lanes.selection.pick(own)


def _of_others(marks: Array, own: Array) -> Array | None:
    """The lanes that find another program's mark, if any do."""
    if not np.count_nonzero(marks):
        return None
    others: Array = (marks != own) & (marks != _NOBODY)
    return others if others.any() else None


def _mark(cells: Lanes, marks: Array, own: Array, shared: Array | None) -> Array | None:
    """Gives the lanes whose cell is also another program's in this very access, if any are."""
    own = own if shared is None else np.where(shared, own.dtype.type(_SEVERAL), own)
    cells.write(marks, own)
    if cells.are_distinct:
        return None
    if (overwritten := cells.read(marks) != own).any():
        marks[cells.indices[overwritten]] = _SEVERAL
    elif shared is None:
        return None
    several: Array = cells.read(marks) == _SEVERAL
    return several
