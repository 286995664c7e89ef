"""Keeps what custom operators, collectives and random operators gave in the real run.

The check of the rewrites gives the same to both of its graphs, and so need not call them again.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from ..tensors.aliasing import Aliases
from ..tensors.eager_internals import tree_leaves, tree_map_only
from .graph_plan import Operation
from .room import where_fp64_is

# In a loop, later calls repeat the last outcome that was kept.
_MOST_REPETITIONS = 64


@dataclass(eq=False)
class Outcome:
    """What one call left behind."""

    result: Any
    # By name, the arguments that it wrote to.
    written: dict[str, torch.Tensor]
    overlaps: Aliases = frozenset()

    def take_copies(self) -> None:
        """Call this once the results are complete, and before their memory is used again."""
        tensors = where_fp64_is((self.result, self.written))
        self.result, self.written = tree_map_only(torch.Tensor, torch.clone, tensors)


@dataclass
class _Series:
    run: int
    outcomes: list[Outcome] = field(default_factory=list)


class Outcomes:
    """For each operation, those of the first run of a graph at each size of its arguments."""

    def __init__(self) -> None:
        # For how many sizes there is room.
        self.room = 0
        # Counts the runs of whole graphs, within which a subgraph may run many times.
        self.run = 0
        self._kept: dict[int, dict[Any, _Series]] = defaultdict(dict)

    def place_for(self, operation: Operation, args: Any) -> list[Outcome] | None:
        """The list to append its outcome to, if that is wanted."""
        by_size, sizes = self._kept[id(operation)], _sizes(args)
        if sizes not in by_size and len(by_size) < self.room:
            by_size[sizes] = _Series(self.run)
        series = by_size.get(sizes)
        is_open = series and series.run == self.run and len(series.outcomes) < _MOST_REPETITIONS
        return series.outcomes if series and is_open else None

    def find(self, operation: Operation, args: Any, repetition: int) -> Outcome | None:
        series = self._kept[id(operation)].get(_sizes(args))
        return series.outcomes[: repetition + 1][-1] if series and series.outcomes else None

    def clear(self) -> None:
        self.room = 0
        self._kept.clear()


def _sizes(args: Any) -> tuple[Any, ...]:
    leaves = tree_leaves(args)
    return tuple(getattr(x, "shape", x) for x in leaves if isinstance(x, torch.Tensor | int))
