"""Orders cells and splits them into shards, in the same way on every machine."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pytest_inductor_accuracy.catalog.estimates import estimate_seconds
from pytest_inductor_accuracy.core.cell import Cell

# Models that are under way at once: enough that a cell seldom waits for a run that its sibling is
# still making, and few enough that those runs stay in the cache.
_MODELS_AT_ONCE = 4


def shard(cells: Sequence[Cell], index: int, count: int) -> set[Cell]:
    """The cells of shard `index`, from 1. A model stays whole unless that would unbalance them."""
    largest = _cost(cells) / count / 2
    units = [
        unit
        for group in _by_model(cells)
        for unit in ([group] if _cost(group) <= largest else [[cell] for cell in group])
    ]
    loads, own = [0] * count, set()
    for unit in sorted(units, key=_longest_first):
        lightest = loads.index(min(loads))
        loads[lightest] += _cost(unit)
        if lightest == index - 1:
            own.update(unit)
    return own


def order_for_workers(cells: Sequence[Cell], workers: int) -> list[Cell]:
    """The longest models first, so that no worker is left with a long cell at the end."""
    groups = sorted(_by_model(cells), key=_longest_first)
    ordered = [
        cell
        for start in range(0, len(groups), _MODELS_AT_ONCE)
        for turn in itertools.zip_longest(*groups[start : start + _MODELS_AT_ONCE])
        for cell in turn
        if cell is not None
    ]
    if len(ordered) >= 2 * workers:  # xdist starts by dealing two in a row to each worker.
        pairs = zip(ordered[:workers], ordered[workers : 2 * workers], strict=True)
        ordered[: 2 * workers] = itertools.chain.from_iterable(pairs)
    return ordered


def _by_model(cells: Iterable[Cell]) -> list[list[Cell]]:
    groups: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: _longest_first([cell])):
        groups[cell.suite, cell.model].append(cell)
    return list(groups.values())


def _cost(cells: Iterable[Cell]) -> int:
    return sum(map(estimate_seconds, cells))


def _longest_first(cells: Sequence[Cell]) -> tuple[int, str]:
    return -_cost(cells), cells[0].id
