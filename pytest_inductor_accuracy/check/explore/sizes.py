"""Finds the dimensions that a model lets change, and draws sizes for them."""

import copy
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from ...core.variation import RESIZED, Change, Place

T = TypeVar("T")
Changes = tuple[Change, ...]

# Either side of every vector width: 8 to 64 lanes, by the processor and the dtype.
_AROUND_VECTORS = (17, 7, 33, 9, 15, 65, 31, 63, 8, 16, 32, 64)
# Long loops are split, tiled and run in parallel.
_LONG = (129, 257, 1025, 4097)
_MOST_PROBES = 200
# Among more dimensions of one size than this, only single ones, pairs and all are tried.
_MOST_FOR_ALL_SUBSETS = 4


@dataclass(frozen=True)
class Axis:
    """Dimensions that can change, but only together."""

    places: tuple[Place, ...]
    given: int
    # Another size that eager has accepted.
    accepted: int

    def at(self, size: int) -> Change:
        paths, dims = zip(*self.places, strict=True)
        return Change(RESIZED, paths, dims, size)


class Sizes:
    """The axes of one call. `accepts` says whether eager takes that call with these changes."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        accepts: Callable[[Changes], bool],
        most_elements: int,
    ) -> None:
        self._shapes = {path: tensor.shape for path, tensor in tensors.items()}
        self._accepts = accepts
        self._most_elements = most_elements
        self._probes_left = _MOST_PROBES
        by_size: dict[int, list[Place]] = defaultdict(list)
        for path, shape in self._shapes.items():
            for dim, size in enumerate(shape):
                by_size[size].append((path, dim))
        self.axes = [axis for size, all_ in by_size.items() for axis in self._find_axes(size, all_)]

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(place for axis in self.axes for place in axis.places)

    def without(self, axes: Sequence[Axis]) -> "Sizes":
        fewer = copy.copy(self)
        fewer.axes = [axis for axis in self.axes if axis not in axes]
        return fewer

    def above_one(self) -> Changes:
        """What a symbolic graph must be compiled with, since torch takes a 1 for a constant."""
        return self.fitted(tuple(axis.at(axis.accepted) for axis in self.axes if axis.given == 1))

    def neighbours(self) -> list[Changes]:
        """All axes at once, next to their given sizes."""
        steps = [
            tuple(a.at(a.given + step) for a in self.axes if a.given + step) for step in (1, -1)
        ]
        return [*steps, tuple(axis.at(axis.accepted) for axis in self.axes)]

    def ones(self) -> list[Changes]:
        singly = [(axis.at(1),) for axis in self.axes if axis.given > 1]
        return [*singly, tuple(itertools.chain(*singly))]

    def uniform(self) -> list[Changes]:
        """All axes at one size, which also keeps a square input square."""
        return [self.all_at(size) for size in (5, 17, 2, 7, 3, 33, 9, 15, 31, 65)]

    def mixed(self, draw: random.Random) -> list[Changes]:
        """Each axis goes through the sizes in an order of its own."""
        sizes = [2, 3, *_AROUND_VECTORS]
        columns = [[axis.at(s) for s in draw.sample(sizes, len(sizes))] for axis in self.axes]
        return [tuple(draw.sample(row, len(row))) for row in zip(*columns, strict=True)]

    def singly(self) -> list[Changes]:
        """One axis at a time. That includes the multiples that a strided model may insist on."""
        rows = [
            [
                (axis.at(size),)
                for size in (
                    *(axis.given + step for step in (1, -1, 2, 8, -8, 16, -16)),
                    *(2 * axis.given, axis.given // 2, 2, *_LONG, *_AROUND_VECTORS[:8]),
                )
                if size > 1
            ]
            for axis in self.axes
        ]
        return list(in_turn(*rows))

    def at_bounds(self, compiled_with: Changes, bounds: Mapping[int, set[int]]) -> list[Changes]:
        """`bounds` has the sizes next to a graph's guards, by the size that it was compiled at."""
        found = []
        for axis in self.axes:
            hint = next((c.size for c in compiled_with if c.places == axis.places), axis.given)
            sizes = sorted(
                bounds.get(hint, set()) - {hint}, key=lambda size: (abs(size - hint), size)
            )
            found.append([(axis.at(size),) for size in sizes])
        return list(in_turn(*found))

    def affordable(self, changes: Changes) -> Changes:
        """Without the changes that would make the inputs too large, and those that do nothing."""
        real = [c for c in changes if c.how == RESIZED and c.size != self._size(c.places[0])]
        kept = [change for change in real if change.size < self._size(change.places[0])]
        for change in real:
            if change not in kept and self._elements([*kept, change]) <= self._most_elements:
                kept.append(change)
        return tuple(sorted(kept, key=lambda change: change.places))

    def fitted(self, changes: Changes) -> Changes:
        """As many of the changes as eager accepts together."""
        if len(changes) > 1 and self._accepts(changes):
            return changes
        kept: Changes = ()
        for change in changes:
            tried = (*kept, change)
            if self._elements(tried) <= self._most_elements and self._accepts(tried):
                kept = tried
        return kept

    def all_at(self, size: int) -> Changes:
        return tuple(axis.at(size) for axis in self.axes)

    def _size(self, place: Place) -> int:
        return self._shapes[place[0]][place[1]]

    def _elements(self, changes: Sequence[Change]) -> int:
        sizes = {place: change.size for change in changes for place in change.places}
        return sum(
            math.prod(sizes.get((path, dim), size) for dim, size in enumerate(shape))
            for path, shape in self._shapes.items()
        )

    def _find_axes(self, size: int, places: list[Place]) -> list[Axis]:
        """The smallest sets of these equal dimensions that eager lets change."""
        axes: list[Axis] = []
        for subset in _subsets(places):
            placed = {place for axis in axes for place in axis.places}
            # A dimension of 1 may grow alone by broadcasting, and still belong with others.
            if placed >= set(subset) or (size > 1 and not placed.isdisjoint(subset)):
                continue
            if axis := self._probe(subset, size):
                axes = [a for a in axes if set(a.places).isdisjoint(subset)] + [axis]
        return axes

    def _probe(self, places: tuple[Place, ...], given: int) -> Axis | None:
        for size in dict.fromkeys(
            (given + 1, given - 1, 2 * given, given // 2) if given > 1 else (3, 2)
        ):
            axis = Axis(places, given, size)
            if size > 1 and self._probes_left:
                self._probes_left -= 1
                if self._accepts((axis.at(size),)):
                    return axis
        return None


def in_turn(*rows: Iterable[T]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (item for column in itertools.zip_longest(*rows) for item in column if item is not None)


def _subsets(places: list[Place]) -> Iterator[tuple[Place, ...]]:
    if len(places) <= _MOST_FOR_ALL_SUBSETS:
        counts = range(1, len(places) + 1)
        return itertools.chain(*(itertools.combinations(places, count) for count in counts))
    # Inputs that go together mostly have the shared dimension at the same index.
    aligned = [tuple(p for p in places if p[1] == dim) for dim in sorted({p[1] for p in places})]
    singles, pairs = itertools.combinations(places, 1), itertools.combinations(places, 2)
    return itertools.chain(singles, aligned, [tuple(places)], pairs)
