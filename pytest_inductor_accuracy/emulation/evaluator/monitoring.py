"""The interface through which the checks for races see each access."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .dataflow import ATOMICS, LOADS, STORES, Access
from .lanes import Lanes
from .values import Array


@dataclass(frozen=True, eq=False)
class Allocation:
    """Memory that arguments lie in, and the accesses that may touch it.

    `offsets` are the bytes from its start to the storage of each argument.
    """

    size: int
    offsets: Mapping[int, int]
    accesses: Sequence[Access]

    @property
    def element_sizes(self) -> set[int]:
        return {access.element_size for access in self.accesses}

    def has(self, names: frozenset[str]) -> bool:
        return any(access.instruction.name in names for access in self.accesses)

    @property
    def is_written(self) -> bool:
        return self.has(STORES | ATOMICS)

    @property
    def can_race(self) -> bool:
        """Atomics alone cannot. Nor can a single scatter, which we run in the promised order."""
        if not self.has(LOADS) and not self.has(STORES):
            return False
        first, *others = self.accesses
        is_one_scatter = not others and first.has_loaded_address and not first.may_repeat
        return self.is_written and not is_one_scatter


class Monitor:
    """This one checks nothing. Its methods are called only for the arguments in `watched`."""

    def __init__(self, allocations: Sequence[Allocation] = ()) -> None:
        self.watched = {argument: each for each in allocations for argument in each.offsets}

    def begin(self, programs: Array) -> None:
        """These programs run next. They are numbered from 0."""

    def load(self, access: Access, lanes: Lanes) -> None:
        pass

    def store(self, access: Access, lanes: Lanes, memory: Array, picked: Array) -> None:
        """Carries out the store, as a check needs the memory both before and after it."""
        lanes.write(memory, picked)

    def update(self, lanes: Lanes, changed: Array) -> None:
        """An atomic has run, and changed the bits in these of its lanes."""

    def synchronise(self, lanes: Lanes, *, acquires: bool, releases: bool) -> None:
        """An atomic has run. This alone is called for every argument."""
