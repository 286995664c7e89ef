"""The exact check for races, which watches one program at a time, in the order of their numbers.

A program's run is cut into epochs, each of which ends at a release. An earlier program's access is
ordered before ours if we have acquired the release that ended its epoch, or a later one that
followed from it.
"""

import enum
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .dataflow import Access, is_atomic
from .faults import FaultKind, ProgramFault
from .lanes import Lanes
from .monitoring import Allocation, Monitor
from .values import Array


class Touch(enum.Enum):
    READ = enum.auto()
    ATOMIC_READ = enum.auto()
    # An atomic that changed the bits.
    ATOMIC_WRITE = enum.auto()
    # Each store is one of the next two, by whether its address comes from loaded data.
    STORE = enum.auto()
    SCATTER = enum.auto()
    # A store that changed the bits is this as well.
    CHANGE = enum.auto()


_READS = (Touch.READ, Touch.ATOMIC_READ)


class _Shadow:
    """For each cell, the latest epoch that touched it, and the latest of a program before that."""

    def __init__(self, size: int) -> None:
        self.latest, self._before = np.zeros(size, np.int32), np.zeros(size, np.int32)

    def of_others(self, cells: Array, first_own_epoch: int) -> Array:
        latest = self.latest[cells]
        own = latest >= first_own_epoch
        return np.where(own, self._before[cells], latest) if own.any() else latest

    def note(self, cells: Array, first_own_epoch: int, epoch: int) -> None:
        if (others := self.of_others(cells, first_own_epoch)).any():
            self._before[cells] = others
        self.latest[cells] = epoch


class RaceMonitor(Monitor):
    def __init__(self, allocations: Sequence[Allocation], starts: dict[int, int]) -> None:
        super().__init__(allocations)
        self._starts = starts
        self._shadows: dict[tuple[Allocation, Touch], _Shadow] = {}
        # Epoch 0 stands for no access.
        self._program_of_epoch = [-1]
        # Sets of epochs are the bits of an integer. These are by the address released to, where
        # None stands for every atomic with several lanes.
        self._released: dict[int | None, int] = defaultdict(int)
        self._ever_released = 0

    def begin(self, programs: Array) -> None:
        self._program = programs.item()
        self._first_epoch = len(self._program_of_epoch)
        self._program_of_epoch.append(self._program)
        self._acquired = 0

    @property
    def _epoch(self) -> int:
        return len(self._program_of_epoch) - 1

    def load(self, access: Access, lanes: Lanes) -> None:
        cells = self._cells(lanes)
        if is_atomic(access.instruction):
            self._refuse(lanes, cells, [Touch.CHANGE], reading=True)
            self._note(lanes, cells, Touch.ATOMIC_READ)
            return
        self._refuse(lanes, cells, [Touch.ATOMIC_WRITE], reading=True)
        # What a program reads back from its own store is covered by the check of that store.
        for touch in (Touch.STORE, Touch.SCATTER):
            if shadow := self._shadow(lanes, touch):
                cells = cells[shadow.latest[cells] < self._first_epoch]
        self._refuse(lanes, cells, [Touch.CHANGE], reading=True)
        self._note(lanes, cells, Touch.READ)

    def store(self, access: Access, lanes: Lanes, memory: Array, picked: Array) -> None:
        cells, bits = self._cells(lanes), f"u{self._cell_size(lanes)}"
        old = memory[lanes.indices.ravel()].view(bits)
        changing = cells[old != picked.flatten().view(bits)]
        scatters = access.has_loaded_address
        self._refuse(lanes, cells, [Touch.ATOMIC_WRITE])
        self._refuse(lanes, changing, [Touch.STORE] if scatters else [Touch.STORE, Touch.SCATTER])
        self._refuse(lanes, changing, _READS)
        # To repeat another's store is to change the bits too, for one that read before both.
        self._refuse(lanes, cells[self._unordered(lanes, cells, Touch.CHANGE) > 0], _READS)
        self._note(lanes, cells, Touch.SCATTER if scatters else Touch.STORE)
        if self._is_read(lanes):
            self._note(lanes, changing, Touch.CHANGE)
        lanes.write(memory, picked)

    def update(self, lanes: Lanes, changed: Array) -> None:
        cells = self._cells(lanes)
        changing = cells.reshape(len(changed), -1)[changed].ravel()
        self._refuse(lanes, changing, [Touch.STORE, Touch.SCATTER, Touch.READ])
        self._refuse(lanes, cells, [Touch.CHANGE], reading=True)
        self._note(lanes, cells, Touch.ATOMIC_READ)
        self._note(lanes, changing, Touch.ATOMIC_WRITE)

    def synchronise(self, lanes: Lanes, *, acquires: bool, releases: bool) -> None:
        address = None
        if lanes.indices.size == 1:
            address = self._starts[lanes.argument] + lanes.indices.item() * lanes.dtype.itemsize
        if acquires and address is None:
            self._acquired |= self._ever_released
        elif acquires:
            self._acquired |= self._released[address] | self._released[None]
        if releases:
            known = self._acquired | (2 << self._epoch) - (1 << self._first_epoch)
            self._released[address] |= known
            self._ever_released |= known
            self._program_of_epoch.append(self._program)

    def _is_read(self, lanes: Lanes) -> bool:
        return any(each.instruction.results for each in self.watched[lanes.argument].accesses)

    def _cell_size(self, lanes: Lanes) -> int:
        return min(self.watched[lanes.argument].element_sizes)

    def _cells(self, lanes: Lanes) -> Array:
        """A cell is as wide as the narrowest access, so a lane may have several."""
        offset, size = self.watched[lanes.argument].offsets[lanes.argument], self._cell_size(lanes)
        count = lanes.dtype.itemsize // size
        cells: Array = lanes.indices.reshape(-1, 1) * count + (np.arange(count) + offset // size)
        return cells.ravel()

    def _shadow(self, lanes: Lanes, touch: Touch) -> _Shadow | None:
        return self._shadows.get((self.watched[lanes.argument], touch))

    def _note(self, lanes: Lanes, cells: Array, touch: Touch) -> None:
        allocation = self.watched[lanes.argument]
        if (allocation, touch) not in self._shadows:
            self._shadows[allocation, touch] = _Shadow(allocation.size // self._cell_size(lanes))
        self._shadows[allocation, touch].note(cells, self._first_epoch, self._epoch)

    def _unordered(self, lanes: Lanes, cells: Array, touch: Touch) -> Array:
        """For each cell, the epoch of such a touch that is not ordered before now, or else 0."""
        if (shadow := self._shadow(lanes, touch)) is None:
            return np.zeros(len(cells), np.int32)
        epochs = shadow.of_others(cells, self._first_epoch)
        if self._acquired and epochs.any():
            ordered = [each for each in np.unique(epochs).tolist() if self._acquired >> each & 1]
            epochs[np.isin(epochs, ordered)] = 0
        return epochs

    def _refuse(
        self, lanes: Lanes, cells: Array, touches: Sequence[Touch], *, reading: bool = False
    ) -> None:
        for touch in touches:
            if (
                self._shadow(lanes, touch)
                and (epochs := self._unordered(lanes, cells, touch)).any()
            ):
                lane = np.flatnonzero(epochs)[0]
                offset = self.watched[lanes.argument].offsets[lanes.argument]
                element = (cells[lane] * self._cell_size(lanes) - offset) // lanes.dtype.itemsize
                other, own = self._program_of_epoch[epochs[lane]], self._program
                if reading or touch in _READS:
                    reader, writer = (own, other) if reading else (other, own)
                    detail = (
                        f"program {reader} reads element {element}, which program {writer} writes"
                    )
                else:
                    detail = f"programs {other} and {own} both write element {element}"
                raise ProgramFault(FaultKind.RACE, lanes.argument, detail)
