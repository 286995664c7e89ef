"""Chooses cells in tiers, until the budget is spent. The same data give the same choice."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from ..catalog.estimates import estimate_seconds
from ..core.cell import Cell
from ..results.run_plan import Choice
from .coverage_gain import CoverageCount, sets_of
from .diff_file import FileDiff
from .past_runs import PastRuns
from .reach import ChangeReach, find_reach
from .shipped_ranking import by_shipped_ranking

# This share of a budget goes to the cells that have been left out longest.
_SHARE_FOR_TURNS = 1 / 4
_LEAST_SECONDS = 0.1


class Wishes(msgspec.Struct):
    """All that a choice depends on, but for the cells."""

    past: PastRuns
    diffs: list[FileDiff] | None = None
    budget: float | None = None
    # Under --resume, what the interrupted run chose with the same options.
    earlier: Choice | None = None


def seconds_of(cells: Iterable[Cell], known: Mapping[str, float]) -> dict[str, float]:
    return {c.id: max(_LEAST_SECONDS, known.get(c.id) or estimate_seconds(c)) for c in cells}


class CellChooser:
    """The constructor makes the choice. Cells go by their ids."""

    def __init__(self, cells: Sequence[Cell], wishes: Wishes) -> None:
        past = wishes.past
        self.wishes = wishes
        self.cells = {cell.id: cell for cell in sorted(cells, key=lambda cell: cell.id)}
        self.seconds = seconds_of(cells, past.seconds)
        footprints = {cell: past.footprints[cell] for cell in self.cells if cell in past.footprints}
        self.unknown = [cell for cell in self.cells if cell not in footprints]
        self.failed = [cell for cell in self.cells if cell in past.failed_lately]
        self.reach = None if wishes.diffs is None else find_reach(wishes.diffs, footprints, past)
        self.tally = CoverageCount(sets_of(footprints, past))
        self._counts = [self.tally]
        # In the order in which they should run.
        self.chosen: dict[str, None] = {}
        # The cells that were chosen only because they had waited longest.
        self.turns: list[str] = []
        # Those that would run without a budget.
        self.wanted: set[str] = set()
        self._left = wishes.budget or math.inf
        if self.reach is None:
            self._choose_for_a_night()
        else:
            self._choose_for_a_change(self.reach)

    def _choose_for_a_night(self) -> None:
        self.wanted = set(self.cells)
        self._take_best(self.failed)
        turns = self._whose_turn()
        # They are paid for first, and run last.
        self._take(turns)
        self.turns = [cell for cell in turns if cell in self.chosen]
        self._take(self.tally.best_first(self.cells, self.seconds, self._fits))
        self._take_unknown()
        self._take(sorted(self.cells, key=self.seconds.__getitem__))
        for cell in self.turns:
            self.chosen[cell] = self.chosen.pop(cell)

    def _choose_for_a_change(self, reach: ChangeReach) -> None:
        edits: dict[str, int] = {}
        for index, running in enumerate(reach.cells_by_edit.values()):
            for cell in running:
                edits[cell] = edits.get(cell, 0) | 1 << index
        self.wanted = {*edits, *reach.broadly, *self.failed, *self.unknown}
        of_edits, nearby = CoverageCount(edits), CoverageCount(reach.lines_nearby)
        self._counts += [of_edits, nearby]
        self._take(of_edits.best_first(edits, self.seconds, self._fits))
        # Many cells may run a line, such as one that registers a pattern, while only a few use what
        # it does. Those tend to run more of its file, so such cells and the broadest take turns.
        rankings = [
            each.best_first(edits, self.seconds, self._fits) for each in (nearby, self.tally)
        ]
        while rankings:
            ranking = rankings.pop(0)
            if cell := next(ranking, ""):
                self._take([cell])
                rankings.append(ranking)
        for tier in (edits, reach.by_name, self.failed, reach.broadly):
            self._take_best(tier)
        self._take_unknown()

    def _whose_turn(self) -> list[str]:
        """Beside cells with footprints, those without one would never be chosen on their merits.

        The first may take more than the share, or a long cell would never have its turn.
        """
        waited, budget = self.wishes.past.waited, self.wishes.budget or math.inf
        new = set(self.unknown if self.tally.sets else ())
        waiting = [
            self.cells[c] for c in self.cells if (waited.get(c) or c in new) and self._fits(c)
        ]
        ranked = by_shipped_ranking(waiting, self.seconds)
        turns, left = list[str](), budget * _SHARE_FOR_TURNS
        for cell in sorted(ranked, key=lambda cell: -waited.get(cell, 0)):
            if not turns or self.seconds[cell] <= left:
                turns.append(cell)
                left -= self.seconds[cell]
        return turns

    def _take_best(self, cells: Collection[str]) -> None:
        self._take(self.tally.best_first(cells, self.seconds, self._fits))
        self._take(sorted(cells, key=lambda cell: (self.seconds[cell], cell)))

    def _take_unknown(self) -> None:
        self._take(by_shipped_ranking((self.cells[cell] for cell in self.unknown), self.seconds))

    def _take(self, cells: Iterable[str]) -> None:
        for cell in filter(self._fits, cells):
            self.chosen[cell] = None
            self._left -= self.seconds[cell]
            for count in self._counts:
                count.add(cell)

    def _fits(self, cell: str) -> bool:
        return cell not in self.chosen and self.seconds[cell] <= self._left
