"""Compares a run with an earlier one, which may come from the upstream harness."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from ..core.cell import Cell
from ..core.errors import InputError
from ..core.plumbing.grouping import group_by
from ..core.record import Record, start_of
from ..core.result import Result, Status, as_percent
from .folder import find_folders
from .run_plan import read_plan
from .saved import read_records
from .upstream_csv import UpstreamRow, read_upstream_csvs

# An error is reported when it grows by more than this factor. Another seed or another choice of
# kernels changes it by less.
SHARP_GROWTH = 4.0
GREW = "passed, but the error grew sharply"
FELL = "kernel coverage that fell"
# If some kernels are never checked, a change in the number of others moves the coverage a little.
_LEAST_FALL = 0.01
_GROUPS = ("newly failing", "fixed", "still failing", "new", "missing")


@dataclass(frozen=True)
class Baseline:
    """The run that `--baseline` names: our `records` by cell id, or the upstream harness's rows."""

    records: Mapping[str, Record]
    rows: Sequence[UpstreamRow] = ()
    # The oldest comes first. Of a cell that several have, `records` holds the newest result.
    folders: Sequence[Path] = ()
    # For each cell that failed unexpectedly in any of them, when the last such run began.
    last_failures: Mapping[str, datetime | None] = field(default_factory=dict)


@dataclass(frozen=True)
class StatusChange:
    cell_id: str
    before: str | None
    now: str | None


@dataclass(frozen=True)
class Growth:
    """The error, before and now, of a cell that passes in both runs."""

    cell_id: str
    before: float
    now: float

    @property
    def factor(self) -> float:
        return self.now / self.before if self.before else math.inf

    def __str__(self) -> str:
        amount = f", {self.factor:.3g} times" if self.before else ""
        return f"{self.before:.2g} -> {self.now:.2g}{amount}"


@dataclass(frozen=True)
class Fall:
    """The kernel coverage, before and now, of a cell that found no fault in either run."""

    cell_id: str
    before: float
    now: float

    def __str__(self) -> str:
        return f"{as_percent(self.before)} -> {as_percent(self.now)}"


@dataclass
class BaselineComparison:
    groups: dict[str, list[StatusChange]] = field(default_factory=lambda: {g: [] for g in _GROUPS})
    # The errors that grew sharply, the worst first.
    grown: list[Growth] = field(default_factory=list)
    # The kernel coverages that fell, the largest drop first.
    fallen: list[Fall] = field(default_factory=list)
    # The baseline's versions, hardware and settings, from `conditions`.
    conditions: dict[str, str] = field(default_factory=dict)
    started: datetime | None = None


def read_baseline(path: Path) -> Baseline:
    if not path.exists():
        raise InputError(f"--baseline: there is no {path}")
    folders = [path.parent] if path.name == "results.jsonl" else find_folders(path)
    folders.sort(key=_start_of_folder)
    records: dict[str, Record] = {}
    last_failures: dict[str, datetime | None] = {}
    for found in map(read_records, folders):
        records |= found
        last_failures |= {id: r.started for id, r in found.items() if r.outcome == "failed"}
    rows = [] if folders else read_upstream_csvs(path)
    if not records and not rows:
        raise InputError(f"--baseline: {path} holds no results, neither ours nor upstream's CSVs")
    return Baseline(records, rows, folders, last_failures)


def _start_of_folder(folder: Path) -> float:
    plan = read_plan(folder)
    return plan.started.timestamp() if plan and plan.started else 0


def compare(
    records: Sequence[Record],
    baseline: Baseline,
    only: Collection[str] | None,
    left_out: Collection[str] = (),
) -> BaselineComparison:
    """With `only`, just those cells can count as missing, because a shard runs no others.

    Nor do the cells that were `left_out` on purpose, or upstream's rows for them.
    """
    old = baseline.records.values()
    comparison = BaselineComparison(conditions=conditions(old), started=start_of(old))
    rows = group_by(baseline.rows, lambda row: row.model.lower())
    # The baseline's verdicts, by cell id or by upstream row's label. None means no verdict.
    earlier = {id: _verdict(record) for id, record in baseline.records.items()}
    earlier |= {row.label: row.status for row in baseline.rows}
    unseen = set(earlier).difference(left_out)
    for other in filter(None, map(Cell.from_id, left_out if rows else ())):
        unseen -= {row.label for row in rows.get(other.model.lower(), ()) if row.describes(other)}
    for record in sorted(records, key=lambda record: record.cell.id):
        cell = record.cell
        fitting = [row for row in rows.get(cell.model.lower(), ()) if row.describes(cell)]
        closest = max(reversed(fitting), key=lambda row: len(row.facts), default=None)
        unseen -= {cell.id, *(row.label for row in fitting)}
        before, now = earlier.get(closest.label if closest else cell.id), _verdict(record)
        if group := _group(before, now):
            comparison.groups[group].append(StatusChange(cell.id, before, record.result.status))
        elif now and cell.id in baseline.records:
            comparison.grown += _growth(baseline.records[cell.id], record)
        if cell.id in baseline.records:
            comparison.fallen += _fall(baseline.records[cell.id], record)
    comparison.groups["missing"] += [
        StatusChange(label, earlier[label], None)
        for label in sorted(unseen)
        if earlier[label] and (only is None or label in only)
    ]
    comparison.grown.sort(key=lambda growth: -growth.factor)
    comparison.fallen.sort(key=lambda fall: fall.now - fall.before)
    return comparison


def conditions(records: Iterable[Record]) -> dict[str, str]:
    """A run's versions, hardware and settings. Where cells differ, all the values are listed."""
    seen: dict[str, set[str]] = defaultdict(set)
    for record in records:
        for name, value in conditions_of(record).items() if record.platform else ():
            seen[name].add(value)
    return {name: "; ".join(sorted(values)) for name, values in seen.items()}


def conditions_of(record: Record) -> dict[str, str]:
    settings = {f"config {key}": repr(value) for key, value in record.inductor_config.items()}
    settings |= {path: repr(value) for path, value in record.torch_config.items()}
    return {**record.platform, "seed": str(record.seed), **settings, **record.environment}


def has_grown(before: float, now: float, noise: float | None) -> bool:
    """Growth does not count while the error is still below `noise`, eager's own rounding error."""
    return now > max(SHARP_GROWTH * before, noise or 0)


def coverage_of(result: Result) -> float | None:
    """None if the cell failed, since the check then ends early. Without the check it is 0."""
    is_whole = result.status in (Status.PASS, Status.UNCHECKED)
    return result.kernel_coverage or 0.0 if is_whole else None


def has_fallen(before: float, now: float) -> bool:
    return now < before - _LEAST_FALL


def _verdict(record: Record) -> str | None:
    return record.result.status.value if record.result.status.recordable else None


def _group(before: str | None, now: str | None) -> str | None:
    if before is None or now is None:
        return "missing" if before else "new" if now else None
    if now == Status.PASS:
        return None if before == Status.PASS else "fixed"
    return "newly failing" if before == Status.PASS else "still failing"


def _growth(old: Record, new: Record) -> Iterator[Growth]:
    before, now = old.result.error, new.result.error
    if before is not None and now and has_grown(before, now, old.result.noise):
        yield Growth(new.cell.id, before, now)


def _fall(old: Record, new: Record) -> Iterator[Fall]:
    before, now = coverage_of(old.result), coverage_of(new.result)
    if before is not None and now is not None and has_fallen(before, now):
        yield Fall(new.cell.id, before, now)
