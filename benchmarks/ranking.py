"""Writes catalog/ranking.csv, which --budget uses for cells without footprints.

python -m benchmarks.ranking RESULTS

RESULTS is a run with --footprints and one cell for each model. Other suites keep their rows.
"""

import argparse
import csv
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_inductor_accuracy.catalog.estimates import estimate_seconds
from pytest_inductor_accuracy.choosing.coverage_gain import sets_of
from pytest_inductor_accuracy.choosing.past_runs import read_past_runs
from pytest_inductor_accuracy.choosing.shipped_ranking import EVERY_MODEL, RANKING_FILE
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.plumbing.grouping import group_by
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.results.baseline import read_baseline


def ranked(sets: Mapping[str, int], seconds: Mapping[str, float]) -> Iterator[tuple[str, int]]:
    """Each cell that adds anything, with how much. The one that adds most in a second is next."""
    left = {cell: bits for cell, bits in sorted(sets.items()) if bits}
    while left:
        best = max(left, key=lambda cell: left[cell].bit_count() / seconds[cell])
        yield best, left[best].bit_count()
        left = {cell: rest for cell, bits in left.items() if (rest := bits & ~left[best])}


def _at_full_scale(cell: Cell) -> Cell:
    return dataclasses.replace(cell, config=dataclasses.replace(cell.config, scale="full"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path)
    baseline = read_baseline(parser.parse_args().results)
    past = read_past_runs(baseline)
    passes = [r.cell for r in baseline.records.values() if r.result.status is Status.PASS]
    suites = group_by((cell for cell in passes if cell.built_in), lambda cell: cell.suite)
    with RANKING_FILE.open(newline="", encoding="utf-8") as file:
        header, *old = csv.reader(file)
    rows = [row for row in old if row[0] not in suites]
    for suite, cells in suites.items():
        if len({cell.model for cell in cells}) < len(cells):
            parser.error(f"{suite} has several cells for one model")
        sets = sets_of({cell.id: past.footprints[cell.id] for cell in cells}, past)
        common = functools.reduce(operator.and_, sets.values())
        rows.append([suite, EVERY_MODEL, str(common.bit_count())])
        # The ranking serves both scales, so a model that is quick only when small must come late.
        seconds = {c.id: past.seconds[c.id] + estimate_seconds(_at_full_scale(c)) for c in cells}
        for cell, added in ranked({cell: bits & ~common for cell, bits in sets.items()}, seconds):
            rows.append([suite, baseline.records[cell].cell.model, str(added)])
    with RANKING_FILE.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *sorted(rows, key=lambda r: r[0])])


if __name__ == "__main__":
    main()
