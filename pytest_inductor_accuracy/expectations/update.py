"""Writes what a run observed into the last folder of expectations."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import SoftFileLock, Timeout

from pytest_inductor_accuracy.errors import InputError
from pytest_inductor_accuracy.expectations.expectation import COUNTER_COLUMNS, Expectation
from pytest_inductor_accuracy.expectations.folders import Folder, find_expectation
from pytest_inductor_accuracy.expectations.judge import changed_counters
from pytest_inductor_accuracy.expectations.platforms import record_platforms
from pytest_inductor_accuracy.expectations.sheet import Place, Sheet
from pytest_inductor_accuracy.files import write_atomically
from pytest_inductor_accuracy.record import Record

_LOCK_SECONDS = 60
# Keeps neighbouring rows out of each other's merge conflicts.
_BLANK_LINES = 3


@dataclass
class Update:
    changes: list[str] = field(default_factory=list)
    # What could not be recorded, and why.
    refusals: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        head = f"expectations updated: {len(self.changes)} changed"
        return [head, *(f"  {change}" for change in self.changes)]


def check_writable(folder: Path) -> None:
    if {"site-packages", "dist-packages"} & set(folder.resolve().parts):
        raise InputError(f"--update-expected will not write into an installed package: {folder}")


def update_expectations(paths: Sequence[Path], records: Sequence[Record]) -> Update:
    """A row is added only where it would differ from what the earlier folders say."""
    *earlier, target = (Folder(path) for path in paths)
    update = Update()
    by_file: dict[Path, dict[tuple[str, str], list[tuple[Record, Place]]]] = {}
    for record in records:
        if not record.result.status.recordable:
            continue
        if place := target.locate(record.cell, record.platform):
            values = by_file.setdefault(place.path, defaultdict(list))
            values[record.cell.model, place.column].append((record, place))
        else:
            update.refusals.append(f"{record.cell.id}: {target.path} has no file for such a cell")
    for path, values in sorted(by_file.items()):
        try:
            target.path.mkdir(parents=True, exist_ok=True)
            with SoftFileLock(target.path / ".update.lock", timeout=_LOCK_SECONDS):
                _update_file([values[key] for key in sorted(values)], earlier, update)
        except Timeout as error:
            update.refusals.append(
                f"{path}: locked; if no update is running, delete {error.lock_file}"
            )
        except (InputError, OSError) as error:
            update.refusals.append(f"{path} was not updated: {error}")
    return update


def _update_file(
    groups: list[list[tuple[Record, Place]]], earlier: list[Folder], update: Update
) -> None:
    """Each group is the results that share one value of the file."""
    place = groups[0][0][1]
    sheet = Sheet(place)  # Read again under the lock: another run may have written since.
    original, changes, platforms = sheet.table.to_bytes(), [], {}
    for group in groups:
        record, place = group[0]
        cell = record.cell
        rows = sheet.rows(cell.model, any_case=cell.built_in)
        own = sheet.expectation(rows[0], place.column) if rows else None
        current = own or find_expectation(earlier, cell, record.platform)
        wanted = [_new_values(*member, sheet, current) for member in group]
        if any(values != wanted[0] for values in wanted):
            found = "; ".join(f"{r.cell.config.name} gave {_observed(r)}" for r, _ in group)
            update.refusals.append(f"{place.path}: {cell.model} is left as it is, since {found}")
        elif "|" in wanted[0].get(place.column, "") and not place.own_layout:
            flaky = f"{cell.model} is {record.result.steadiness}"
            update.refusals.append(f"{place.path}: its own tools cannot read a set, and {flaky}")
        elif place.column not in sheet.table.columns:
            update.refusals.append(f"{place.path} has no column {place.column}")
        elif wanted[0] or own:
            platforms[cell.model] = record.platform
            if wanted[0]:
                changes.append(_write_row(sheet, record, place, wanted[0], current, own is None))
    if sheet.table.to_bytes() != original:
        place.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(place.path, sheet.table.to_bytes())
    update.changes += changes
    if place.own_layout and platforms:
        record_platforms(place.path, platforms)


def _new_values(
    record: Record, place: Place, sheet: Sheet, current: Expectation | None
) -> dict[str, str]:
    result = record.result
    counters = result.counters if place.counts_apply else {}
    counts = {n: counters[n] for n in COUNTER_COLUMNS if n in counters and n in sheet.table.columns}
    seen = result.statuses_seen
    if current is None or current.claims_nothing or not current.statuses.issuperset(seen):
        return {place.column: "|".join(seen)} | {n: str(c) for n, c in counts.items()}
    stale = set(changed_counters(result, current))
    if place.own_layout:
        stale |= set(counts) - set(current.counters)
    return {name: str(count) for name, count in counts.items() if name in stale}


def _write_row(
    sheet: Sheet,
    record: Record,
    place: Place,
    values: dict[str, str],
    current: Expectation | None,
    new: bool,
) -> str:
    """Returns the change in words."""
    model, table = record.cell.model, sheet.table
    before = {place.column: current.text, **current.counters} if current else {}
    written = values
    if new and current and place.column not in values:
        written = {place.column: current.text, **values}
    rows = sheet.rows(model, any_case=record.cell.built_in)
    for row in rows:
        table.set(row, written)
    if not rows:
        sheet.add({"name": model, **written}, _BLANK_LINES if place.column == "accuracy" else 0)
    described = [
        f"{name} {before[name]} -> {value}" if name in before else f"{name} {value} (new)"
        for name, value in values.items()
        if str(before.get(name)) != value
    ]
    return f"{place.path}: {model}: {', '.join(described)}"


def _observed(record: Record) -> str:
    breaks = record.result.counters.get("graph_breaks")
    return record.result.status + (f" with {breaks} graph breaks" if breaks else "")
