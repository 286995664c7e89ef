"""Orders cells by what they add to the others, for each second that they take."""

import functools
import heapq
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..footprints.compiler_sources import Lines, Renumbering
from ..footprints.footprint import Footprint
from .past_runs import PastRuns

# What a line is worth to the first, second and third cell that runs it. Running a faulty line does
# not always show the fault, so a second cell is worth something.
_WORTH = (1, 1 / 4, 1 / 16)
# Bytes of a set of lines that are not all zero, with any short gaps between them.
_USED_BYTES = re.compile(rb"[^\0](?:\0{0,16}[^\0])*")


class CoverageCount:
    """How often each member of some sets has been covered. A set has one bit for each member."""

    def __init__(self, sets: Mapping[str, int]) -> None:
        self.sets = sets
        self._everything = functools.reduce(operator.or_, sets.values(), 0)
        # The members that were covered at most 0, 1 and 2 times.
        self._wanted = [self._everything] * len(_WORTH)

    @property
    def size(self) -> int:
        return self._everything.bit_count()

    @property
    def covered(self) -> int:
        return self.size - self._wanted[0].bit_count()

    def add(self, cell: str) -> None:
        others, fewer = ~self.sets.get(cell, 0), [0, *self._wanted]
        self._wanted = [now & others | fewer[n] for n, now in enumerate(self._wanted)]

    def gain(self, cell: str) -> float:
        counts = [0, *((self.sets[cell] & wanted).bit_count() for wanted in self._wanted)]
        return sum(worth * (counts[n + 1] - counts[n]) for n, worth in enumerate(_WORTH))

    def best_first(
        self, cells: Iterable[str], seconds: Mapping[str, float], fits: Callable[[str], bool]
    ) -> Iterator[str]:
        """Until no cell gains anything. The caller must `add` each before it asks for the next.

        A gain can only shrink, so only the cell with the best earlier gain is looked at again.
        """
        heap = [(-self.gain(cell) / seconds[cell], cell) for cell in cells if cell in self.sets]
        heapq.heapify(heap)
        while heap:
            _, cell = heapq.heappop(heap)
            if not fits(cell) or not (gain := self.gain(cell)):
                continue
            if heap and (entry := (-gain / seconds[cell], cell)) > heap[0]:
                heapq.heappush(heap, entry)
            else:
                yield cell


def sets_of(footprints: Mapping[str, Footprint], past: PastRuns) -> dict[str, int]:
    """Each cell's lines, in the newest version of torch, and its operators and functions."""
    if not footprints:
        return {}
    versions = {footprint.sources for footprint in footprints.values()}
    newest = past.sources(next(name for name in past.shared if name in versions))
    renumbered = {version: Renumbering(past.sources(version), newest) for version in versions}

    def lines_of(footprint: Footprint) -> Lines:
        return renumbered[footprint.sources](footprint.lines)

    # No cell runs most of the compiler. Leaving those parts out makes each set much smaller.
    everything = 0
    for footprint in footprints.values():
        everything |= int.from_bytes(lines_of(footprint), "little")
    used = _USED_BYTES.finditer(everything.to_bytes(newest.width, "little"))
    parts = operator.itemgetter(slice(0), slice(0), *(slice(*each.span()) for each in used))
    names = sorted({n for each in footprints.values() for n in (*each.operators, *each.functions)})
    bits = {name: 1 << index for index, name in enumerate(names)}
    return {
        cell: int.from_bytes(b"".join(parts(lines_of(footprint))), "little") << len(names)
        | sum(bits[name] for name in {*footprint.operators, *footprint.functions})
        for cell, footprint in footprints.items()
    }
