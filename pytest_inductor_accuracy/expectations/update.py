"""Writes what a run observed into the last folder of expectations."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import SoftFileLock, Timeout

from ..core.errors import InputError
from ..core.plumbing.files import write_atomically
from ..core.record import Record
from ..core.signatures import failure_cause
from .expectation import CAUSE_COLUMN, CAUSE_SEPARATOR, COUNTER_COLUMNS, Expectation
from .judge import cause_changed, changed_counters
from .lookup import ExpectedFolder, find_expectation
from .platforms import record_platforms
from .sheet import Place, Sheet

_LOCK_SECONDS = 60
# Blank lines between rows let git merge changes to neighbouring rows without a conflict.
_BLANK_LINES = 3


@dataclass
class Update:
    """What an update did, as lines to show. A problem with one file does not stop the others."""

    changes: list[str] = field(default_factory=list)
    # What could not be recorded, and why.
    refusals: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        head = f"expectations updated: {len(self.changes)} changed"
        return [head, *(f"  {change}" for change in self.changes)]


def check_folders(chosen: Sequence[Path], to_update: Path | None) -> None:
    """Check the values of --expected-dir. The last need not exist if it is to be updated."""
    for folder in chosen[:-1] if to_update else chosen:
        if not folder.is_dir():
            raise InputError(f"--expected-dir: there is no folder {folder}")
    if to_update and {"site-packages", "dist-packages"} & set(to_update.resolve().parts):
        raise InputError(f"--update-expected will not write into an installed package: {to_update}")
    for folder in chosen:
        ExpectedFolder(folder).require_known_layout()


def update_expectations(paths: Sequence[Path], records: Sequence[Record]) -> Update:
    """Update the last of `paths`. No row is added if an earlier folder already says the same."""
    *earlier, target = (ExpectedFolder(path) for path in paths)
    update = Update()
    by_file: dict[Path, dict[tuple[str, str], list[tuple[Record, Place]]]] = {}
    for record in records:
        if not record.result.status.recordable:
            continue
        if place := target.locate(record.cell, record.platform):
            values = by_file.setdefault(place.path, defaultdict(list))
            values[record.cell.model, place.column].append((record, place))
        else:
            update.refusals.append(
                f"{record.cell.id}: the layout of {target.path} has no file name for it"
            )
    for path, values in sorted(by_file.items()):
        try:
            # Put the lock beside the real file, because several folders may have symlinks to it.
            real_folder = path.resolve().parent
            real_folder.mkdir(parents=True, exist_ok=True)
            with SoftFileLock(real_folder / ".update.lock", timeout=_LOCK_SECONDS):
                _update_file([values[key] for key in sorted(values)], earlier, update)
        except Timeout as error:
            update.refusals.append(
                f"{path}: locked; if no update is running, delete {error.lock_file}"
            )
        except (InputError, OSError) as error:
            update.refusals.append(f"{path} was not updated: {error}")
    return update


def _update_file(
    groups: list[list[tuple[Record, Place]]], earlier: list[ExpectedFolder], update: Update
) -> None:
    """Update one file. Each group holds the results that map to the same row and column."""
    place = groups[0][0][1]
    sheet = Sheet(place)  # Read again under the lock: another run may have written since.
    changes, platforms = [], {}
    for group in groups:
        record, place = group[0]
        cell = record.cell
        rows = sheet.rows(cell.model, any_case=cell.ignores_case)
        own = sheet.expectation(rows[0], place.column) if rows else None
        current = own or find_expectation(earlier, cell, record.platform)
        wanted = [_new_values(*member, sheet, current, own is None) for member in group]
        if any(values != wanted[0] for values in wanted):
            found = "; ".join(f"{r.cell.config.name} gave {_observed(r)}" for r, _ in group)
            update.refusals.append(f"{place.path}: {cell.model} was not updated, since {found}")
        elif "|" in wanted[0].get(place.column, "") and not place.own_layout:
            flaky = f"{cell.model} is {record.result.steadiness}"
            update.refusals.append(
                f"{place.path}: {flaky}, but upstream's tools allow a row only one status"
            )
        elif place.column not in sheet.table.columns:
            update.refusals.append(f"{place.path} has no column {place.column}")
        elif wanted[0] or own:
            platforms[cell.model] = record.platform
            if wanted[0]:
                changes.append(_write_row(sheet, record, place, wanted[0], current, own is None))
    if changes:
        write_atomically(place.path, sheet.table.to_bytes())
    update.changes += changes
    if place.own_layout and platforms:
        try:
            record_platforms(place.path, platforms, _LOCK_SECONDS)
        except (InputError, OSError) as error:
            update.refusals.append(f"the platforms of {place.path}: {error}")


def _new_values(
    record: Record, place: Place, sheet: Sheet, current: Expectation | None, inherited: bool
) -> dict[str, str]:
    """If `inherited`, the current row is an earlier folder's, which may lack some columns."""
    result = record.result
    counters = result.counters if place.counts_apply else {}
    counts = {n: counters[n] for n in COUNTER_COLUMNS if n in counters and n in sheet.table.columns}
    seen = result.statuses_seen
    all_counts = {name: str(count) for name, count in counts.items()}
    if current is None or current.claims_nothing or not current.statuses.issuperset(seen):
        # Record the cause only in our own layout, because other projects' tools lack that column.
        cause = {CAUSE_COLUMN: failure_cause(result)} if place.own_layout else {}
        return {place.column: "|".join(seen), **all_counts, **cause}
    if cause_changed(result, current):
        others = [c for c in current.causes if c not in current.causes_of(result.status)]
        return {CAUSE_COLUMN: CAUSE_SEPARATOR.join([*others, failure_cause(result)]), **all_counts}
    stale = set(changed_counters(result, current))
    if inherited:
        return all_counts if stale else {}
    if place.own_layout:
        stale |= set(counts) - set(current.counters)
    return {name: count for name, count in all_counts.items() if name in stale}


def _write_row(
    sheet: Sheet,
    record: Record,
    place: Place,
    values: dict[str, str],
    current: Expectation | None,
    new: bool,
) -> str:
    """Edit or add the model's row, and return a description of the change."""
    model, table = record.cell.model, sheet.table
    row_before = {}
    if current:
        row_before = {
            place.column: current.text,
            CAUSE_COLUMN: CAUSE_SEPARATOR.join(current.causes),
        }
    written = {**row_before, **values} if new else dict(values)
    if CAUSE_COLUMN not in table.columns:
        if written.get(CAUSE_COLUMN):
            table.add_column(CAUSE_COLUMN)
        else:
            written.pop(CAUSE_COLUMN, None)
    rows = sheet.rows(model, any_case=record.cell.ignores_case)
    for row in rows:
        table.set(row, written)
    if not rows:
        sheet.add({"name": model, **written}, _BLANK_LINES if place.column == "accuracy" else 0)
    before = {**row_before, **(current.counters if current else {})}
    described = [
        f"{name} {old} -> {value or 'none'}" if old else f"{name} {value} (new)"
        for name, value in values.items()
        if (old := str(before.get(name, ""))) != value
    ]
    return f"{place.path}: {model}: {', '.join(described)}"


def _observed(record: Record) -> str:
    breaks = record.result.counters.get("graph_breaks")
    found = failure_cause(record.result) or record.result.status.value
    return found + (f" with {breaks} graph breaks" if breaks else "")
