"""Finds the rows that can apply to no cell, as after a typo or a model's renaming."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .. import catalog
from ..core.errors import InputError, suggest
from ..core.record import Record
from ..core.suites import SUITES
from ..expectations.layouts import own as own_layout
from ..expectations.lookup import ExpectedFolder
from ..expectations.sheet import Place, Sheet

# Limit the "did you mean" hints: each takes milliseconds, and there may be thousands of stale rows.
_ROWS_WITH_A_HINT = 20


def unmatched_rows(
    folders: Sequence[Path],
    records: Sequence[Record],
    own_models: Mapping[str, Collection[str]],
    library_names: Callable[[str], Sequence[str]],
) -> list[str]:
    """`own_models` has all the models of each collected file, whether or not they were selected."""
    models = {suite: set(names) for suite, names in own_models.items()}
    for suite in {record.cell.suite for record in records if record.cell.built_in}:
        ran = {record.cell.model for record in records if record.cell.suite == suite}
        models[suite] = {*catalog.model_names(suite), *ran}
    unmatched: list[str] = []
    for suite, places in _places(folders, records, models).items():
        known = models[suite]
        rows = [row for place in sorted(places, key=str) for row in _rows(place)]
        if suite in SUITES:
            rows = _unknown_to_suite(rows, known, suite, library_names)
        for origin, name in rows:
            if name not in known:
                hint = suggest(name, known) if len(unmatched) < _ROWS_WITH_A_HINT else ""
                unmatched.append(f"{origin}: {suite} has no model {name}.{hint}")
    return unmatched


def _places(
    folders: Sequence[Path], records: Sequence[Record], suites: Collection[str]
) -> dict[str, set[Place]]:
    """Find each suite's expected files: all in our layout, and only those used in other layouts."""
    places: dict[str, set[Place]] = defaultdict(set)
    for folder in map(ExpectedFolder, folders):
        for suite in sorted(suites):
            files = own_layout.suite_folder(folder.path, suite).glob("*.csv")
            places[suite].update(map(Place, files))
        for record in records if folder.layout != "own" else ():
            place = folder.locate(record.cell, record.platform)
            if place and not place.own_layout:
                places[record.cell.suite].add(place)
    return places


def _rows(place: Place) -> Iterator[tuple[str, str]]:
    # Ignore a malformed file here, because only a run that uses the file should fail on it.
    with contextlib.suppress(InputError):
        table = Sheet(place).table
        yield from ((f"{place.path}:{row.number}", table.get(row, "name")) for row in table.rows)


def _unknown_to_suite(
    rows: Iterable[tuple[str, str]],
    listed: Collection[str],
    suite: str,
    library_names: Callable[[str], Sequence[str]],
) -> list[tuple[str, str]]:
    """Keep the rows that name no listed model, hub id, folder or model of the suite's library."""
    known = {name.lower() for name in listed}
    unknown = [row for row in dict.fromkeys(rows) if row[1].lower() not in known]
    if not SUITES[suite].takes_unlisted_models:
        return unknown
    unknown = [row for row in unknown if "/" not in row[1] and not Path(row[1]).is_dir()]
    known = {name.lower() for name in library_names(suite)} if unknown else set()
    return [row for row in unknown if row[1].lower() not in known]
