"""Says what was chosen, what it covers, and what was left out."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from ..core.plumbing.credentials import hide
from ..core.plumbing.durations import duration
from ..core.plumbing.text import clip, list_some, one_line
from ..core.result import as_percent
from ..results.findings import plural
from ..results.run_plan import Choice
from .chooser import CellChooser
from .reach import ChangeReach
from .shipped_ranking import shares_by_ranking

_LINE_LIMIT = 200
_SUITES_NAMED = 5
_LONG_CELLS_NAMED = 3


def account_for(chooser: CellChooser) -> Choice:
    waited = chooser.wishes.past.waited
    left_out = [cell for cell in chooser.cells if cell not in chooser.chosen]
    return Choice(
        chosen=list(chooser.chosen),
        left_out={cell: waited.get(cell, 0) + 1 for cell in left_out},
        summary=list(_summary(chooser, left_out)),
        lists=_lists(chooser, chooser.reach) if chooser.reach else {},
        problem=_problem(chooser),
    )


def _summary(chooser: CellChooser, left_out: Collection[str]) -> Iterator[str]:
    def time_of(cells: Iterable[str]) -> str:
        return duration(sum(chooser.seconds[cell] for cell in cells))

    chosen, reach = chooser.chosen, chooser.reach
    count = f"{len(chosen)} of {plural(len(chooser.cells), 'cell')}"
    yield f"chose {count}, which take about {time_of(chosen)} of {time_of(chooser.cells)}"
    if reach:
        running = set[str]().union(*reach.cells_by_edit.values())
        yield f"cells that run a changed line: {len(running)}, {len(running & set(chosen))} chosen"
    yield from _coverage(chooser)
    kept = {"have no footprint": chooser.unknown if reach or chooser.tally.sets else []}
    kept |= {"failed lately": chooser.failed, "had been left out longest": chooser.turns}
    for why, cells in kept.items():
        if cells:
            yield f"cells that {why}: {len(cells)}, {sum(c in chosen for c in cells)} chosen"
    if over := [cell for cell in left_out if cell in chooser.wanted]:
        suites = Counter(chooser.cells[cell].suite for cell in over)
        each = list_some([f"{n} of {suite}" for suite, n in suites.most_common()], _SUITES_NAMED)
        yield f"left out for the budget: {each}"
    if long := [cell for cell in over if chooser.seconds[cell] > (chooser.wishes.budget or 0)]:
        yield f"too long for this budget, even alone: {list_some(long, _LONG_CELLS_NAMED)}"
    if len(left_out) > len(over):
        yield f"left out since they run no changed line: {len(left_out) - len(over)}"


def _coverage(chooser: CellChooser) -> Iterator[str]:
    tally = chooser.tally
    if tally.size:
        share, known = as_percent(tally.covered / tally.size), plural(len(tally.sets), "cell")
        things = f"{tally.size:,} lines, operators and functions"
        yield f"they cover {share} of the {things} in the footprints of {known}"
    elif shares := shares_by_ranking(
        [chooser.cells[cell] for cell in chooser.chosen],
        {cell.suite for cell in chooser.cells.values()},
    ):
        each = ", ".join(f"{as_percent(share)} for {suite}" for suite, share in shares.items())
        yield f"by the shipped ranking, their models cover this much of a suite's lines: {each}"


def _lists(chooser: CellChooser, reach: ChangeReach) -> dict[str, list[str]]:
    edits = reach.cells_by_edit
    unreached = [
        label for label, cells in edits.items() if label not in reach.unplaced and not cells
    ]
    lists = {
        "changed lines that no cell reaches": unreached,
        "changed lines that only cells beyond the budget reach": [
            label for label, cells in edits.items() if cells and cells.isdisjoint(chooser.chosen)
        ],
        "changes that may affect any cell": [
            f"{clip(what, _LINE_LIMIT)} ({why})" for what, why in reach.unplaced.items()
        ],
    }
    return {
        title: [one_line(clip(hide(line), 2 * _LINE_LIMIT)) for line in lines]
        for title, lines in lists.items()
        if lines
    }


def _problem(chooser: CellChooser) -> str:
    """Why the run must not pass, whatever its cells do."""
    reach, chosen = chooser.reach, chooser.chosen
    if reach and (reach.cells_by_edit or reach.unplaced):
        affected = reach.broadly.union(*reach.cells_by_edit.values())
        if not affected:
            return "the change was not checked: no cell is known to reach it"
        if affected.isdisjoint(chosen):
            return "the change was not checked: no cell that reaches it fits into --budget"
    if chosen:
        return ""
    if not chooser.wanted:
        return "nothing was checked: the diff changes no code that a cell could run"
    shortest = duration(min(chooser.seconds[cell] for cell in chooser.wanted))
    return f"nothing was checked: no cell fits into --budget; the shortest takes {shortest}"
