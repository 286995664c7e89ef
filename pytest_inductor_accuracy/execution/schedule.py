"""Orders cells and splits them into shards, in the same way on every machine."""

import itertools
from collections.abc import Iterable, Sequence

from ..catalog.estimates import estimate_seconds
from ..core.cell import Cell
from ..core.plumbing.grouping import group_by

# How many models have their cells interleaved. The cells of one model share eager and fp64 runs.
# With fewer models, a cell would often wait for a run that another is still computing. With more,
# those runs would be evicted from the cache before they are reused.
_MODELS_AT_ONCE = 4


def shard(cells: Sequence[Cell], index: int, count: int) -> set[Cell]:
    """Return the cells of shard `index`, counted from 1.

    A model's cells stay together, unless they would take more than half of an average shard's time.
    """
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
    # xdist starts by sending two consecutive tests to each worker, so spread the longest cells out:
    # https://github.com/pytest-dev/pytest-xdist/issues/894
    if len(ordered) >= 2 * workers:
        pairs = zip(ordered[:workers], ordered[workers : 2 * workers], strict=True)
        ordered[: 2 * workers] = itertools.chain.from_iterable(pairs)
    return ordered


def _by_model(cells: Iterable[Cell]) -> list[list[Cell]]:
    ordered = sorted(cells, key=lambda cell: _longest_first([cell]))
    return list(group_by(ordered, lambda cell: (cell.suite, cell.model)).values())


def _cost(cells: Iterable[Cell]) -> int:
    return sum(map(estimate_seconds, cells))


def _longest_first(cells: Sequence[Cell]) -> tuple[int, str]:
    return -_cost(cells), cells[0].id
