"""Orders the cells that have no footprint, by the ranking in catalog/ranking.csv.

`benchmarks/ranking.py` writes that file. Within each suite it lists the models in turn, each with
the number of the compiler's lines that it adds to those before it.
"""

import csv
import functools
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from .. import catalog
from ..core.cell import Cell
from ..core.plumbing.grouping import group_by

RANKING_FILE = Path(catalog.__file__).with_name("ranking.csv")
# A suite's first row has this in place of a model. It counts the lines that all of them run.
EVERY_MODEL = "*"

# What each further configuration of a model is worth, beside the one before.
_NEXT_CONFIGURATION = 1 / 4
# A model that adds nothing, or was never measured, is worth less than any that adds a line.
_UNRANKED = 0.5


def by_shipped_ranking(cells: Iterable[Cell], seconds: Mapping[str, float]) -> list[str]:
    """Their ids. The models take turns at starting with each configuration."""
    by_model = group_by(cells, lambda cell: (cell.suite, cell.model))
    gains = {}
    for rank, model in enumerate(sorted(by_model, key=lambda m: (-_new_lines().get(m, 0), m))):
        ids = sorted((cell.id for cell in by_model[model]), key=lambda id: (seconds[id], id))
        for index, cell in enumerate(ids):
            turn = (index - rank) % len(ids)
            worth = _new_lines().get(model, _UNRANKED) * _NEXT_CONFIGURATION**turn
            gains[cell] = worth / seconds[cell]
    return sorted(gains, key=lambda cell: (-gains[cell], cell))


def shares_by_ranking(cells: Collection[Cell], suites: Collection[str]) -> dict[str, float]:
    """For each of the suites that is ranked, the least share of its lines that the cells run."""
    models = {(cell.suite, model) for cell in cells for model in (cell.model, EVERY_MODEL)}
    return {
        suite: sum(_new_lines()[each] for each in ranked if each in models)
        / sum(_new_lines()[each] for each in ranked)
        for suite, ranked in group_by(_new_lines(), lambda model: model[0]).items()
        if suite in suites
    }


@functools.cache
def _new_lines() -> dict[tuple[str, str], int]:
    with RANKING_FILE.open(newline="", encoding="utf-8") as file:
        return {(row["suite"], row["model"]): int(row["new_lines"]) for row in csv.DictReader(file)}
