"""Summarises a run's records for the reports."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from ..core.notes import CautionKind
from ..core.record import Record, start_of
from ..core.result import Diagnosis, Result, Status, as_percent
from ..core.thresholds import CLOSE_MARGIN
from ..expectations.expectation import claims_nothing
from .baseline import Baseline, compare, conditions
from .causes import group_by_cause
from .run_plan import Choice

LOST = "planned, but without a result"
CHOSEN = "the choice of cells"
_CAUTION_TITLES = {
    CautionKind.UNPROVEN: "passed, but a requested option had no effect",
    CautionKind.WEAK: "passed, but the check could have missed an error",
    CautionKind.MOSTLY_EAGER: "passed, but ran mostly in eager",
    CautionKind.RECOMPILED: "passed, but recompiled more often than Dynamo allows",
}
# A pass in which a smaller share of the kernel calls was checked is pointed out.
_GOOD_COVERAGE = 0.95
# The sizes of the faults that benchmarks/detection.py injects.
_POOR_RESOLUTION_IN_FLOAT32 = 0.01
_POOR_RESOLUTION_IN_HALF = 0.25


class Findings:
    """Everything that the terminal summary, report.md and report.html show."""

    def __init__(
        self,
        records: Iterable[Record],
        lost: Sequence[str] = (),
        baseline: Baseline | None = None,
        only: Collection[str] | None = None,
        conflicts: Sequence[str] = (),
        unmatched_rows: Sequence[str] = (),
        folders: Mapping[str, Path] | None = None,
        choices: Sequence[Choice] = (),
    ) -> None:
        """`lost` names the planned cells and shards that have no result.

        In a shard, `only` holds its cell ids, so that the baseline's other cells are ignored.
        `folders` has the results folder of each cell, by its id. `choices` has what --changed or
        --budget chose, for each job that had one.
        """
        self.records = sorted(records, key=lambda record: record.cell.id)
        self.folders = folders or {}
        self.started = start_of(self.records)
        self.baseline = baseline
        self.lost = lost
        self.conflicts = conflicts
        self.unmatched_rows = unmatched_rows
        self.resumed = sum(record.resumed for record in self.records)
        self.choices = choices
        left_out = {cell for choice in choices for cell in choice.left_out}
        self._left_out = len(left_out.difference(record.cell.id for record in self.records))
        self.comparison = compare(self.records, baseline, only, left_out) if baseline else None
        self.conditions = conditions(self.records)
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        for record in self.records:
            self.counts[record.cell.suite][record.result.status] += 1
        causes = group_by_cause(r for r in self.records if r.outcome == "failed")
        self.causes = [cause for cause in causes if cause.status is not Status.INFRA_ERROR]
        self.environment_faults = [c for c in causes if c.status is Status.INFRA_ERROR]
        self.expected_causes = group_by_cause(r for r in self.records if r.outcome == "xfailed")
        self.passes = [record for record in self.records if record.result.status is Status.PASS]
        self.close = [
            (record, f"{margin:.1%} of its limit")
            for record in sorted(self.passes, key=lambda record: -(record.result.margin or 0))
            if (margin := record.result.margin) and margin > CLOSE_MARGIN
        ]
        self.poor = [
            (record, f"an error of {resolution:.1%} could pass")
            for record in sorted(self.passes, key=lambda record: -(record.result.resolution or 0))
            if (resolution := record.result.resolution)
            and _is_poor(resolution, record)
            and not _kernels_resolve_well(record)
        ]
        self.thinly_covered = [
            (record, f"only {as_percent(coverage)} of its kernel calls were checked")
            for record in sorted(self.passes, key=lambda record: record.result.kernel_coverage or 0)
            if (coverage := record.result.kernel_coverage) is not None and coverage < _GOOD_COVERAGE
        ]

    @property
    def kernel_check(self) -> str:
        """One line on how well the kernels of passing cells were checked. Empty if none was."""
        results = [r.result for r in self.passes if r.result.kernel_coverage is not None]
        if not results:
            return ""
        coverage = min(result.kernel_coverage or 0.0 for result in results)
        resolution = max(result.kernel_resolution or 0.0 for result in results)
        worst = f", and the worst resolution {resolution:.2g}" if resolution else ""
        checked = f"kernels were checked in {len(results)} of {len(self.passes)} passing cells"
        return f"{checked}; the lowest coverage is {as_percent(coverage)}{worst}"

    @property
    def headline(self) -> str:
        outcomes = Counter(record.outcome for record in self.records)
        parts = [
            f"{outcomes[o]} {o}" for o in ("failed", "xfailed", "passed", "skipped") if outcomes[o]
        ]
        if self.lost:
            parts.append("some without a result")
        causes = f"; {plural(len(self.causes), 'cause')}" if self.causes else ""
        resumed = f"; {self.resumed} reused from an earlier run" if self.resumed else ""
        counts = ", ".join(parts) or "nothing was checked"
        others = f"; {self._left_out} left out by --changed or --budget" if self._left_out else ""
        return f"{plural(len(self.records), 'cell')}: {counts}{causes}{resumed}{others}"

    def caveats(self) -> dict[str, list[str]]:
        """Problems that the counts of outcomes would hide, as lists of lines under their titles."""
        excused = [
            f"{r.cell.id}: {r.result.status}, by {r.expected} at {r.expected_from}"
            for r in self.records
            if r.outcome == "xfailed" and r.expected and claims_nothing(r.expected)
        ]
        return {
            LOST: list(self.lost),
            "conflicting results (the worst one is used)": list(self.conflicts),
            "failures ignored because their expected row accepts any status": excused,
            "expected rows that match no model": list(self.unmatched_rows),
            **{title: self._cautioned(kind) for kind, title in _CAUTION_TITLES.items()},
        }

    def about_choices(self) -> dict[str, list[str]]:
        """Which cells were chosen and why, as lists of lines under their titles."""
        lists: dict[str, list[str]] = defaultdict(list)
        for choice in self.choices:
            lists[CHOSEN] += filter(None, [choice.problem, *choice.summary])
            for title, lines in choice.lists.items():
                lists[title] += lines
        return lists

    def _cautioned(self, kind: CautionKind) -> list[str]:
        return [
            f"{record.cell.id}: {caution.text}"
            for record in self.passes
            for caution in record.result.cautions
            if caution.kind is kind
        ]

    def environments(self) -> list[tuple[str, str, str | None]]:
        """Rows of (name, this run's value, the baseline's value).

        The last is None if there is no baseline, or if it has no record of its environment.
        """
        before = self.comparison.conditions if self.comparison else {}
        return [
            (name, self.conditions.get(name, "-"), before.get(name, "-") if before else None)
            for name in {**self.conditions, **before}
        ]


def absent_devices(records: Iterable[Record]) -> list[str]:
    """A sentence for each device that was asked for and is not there."""
    # A cell on an absent device is skipped and has no platform. The same is true of a cell that a
    # pytest mark skipped, but that one has no rerun command.
    absent = [
        r for r in records if r.result.status is Status.SKIPPED and r.repro and not r.platform
    ]
    reasons = {record.cell.config.device: record.result.reason for record in absent}
    return [f"nothing was checked on {kind}: {why}" for kind, why in reasons.items()]


def describe_fault(result: Result) -> list[tuple[str, str]]:
    """What leads the evidence."""
    facts = [
        *result.leads,
        ("first wrong kernel", result.kernel),
        ("its source, in the results folder", result.kernel_file),
    ]
    return [(name, value) for name, value in facts if value]


def describe_diagnosis(diagnosis: Diagnosis | None) -> list[tuple[str, str]]:
    if diagnosis is None:
        return []
    part, state = diagnosis.submodule, script_state(diagnosis)
    facts = [
        ("smallest graph that fails", diagnosis.operator),
        ("stage at fault", diagnosis.stage),
        ("first wrong layer", diagnosis.layer and f"model.{diagnosis.layer}"),
        ("smallest part that fails", "the whole model" if part == "" else part and f"model.{part}"),
        ("script", diagnosis.script and f"{diagnosis.script} ({state})"),
        ("script for the kernel", diagnosis.kernel_script),
        *(("diagnosis", note) for note in diagnosis.notes),
    ]
    return [(name, value) for name, value in facts if value]


def script_state(diagnosis: Diagnosis) -> str:
    states = {True: "fails by itself", False: "does NOT fail", None: "not run"}
    return states[diagnosis.script_fails]


def moment(time: datetime) -> str:
    """In the time zone of the machine that made the run."""
    return f"{time:%Y-%m-%d %H:%M %Z}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _kernels_resolve_well(record: Record) -> bool:
    resolution, coverage = record.result.kernel_resolution, record.result.kernel_coverage
    if resolution is None or coverage is None or coverage < _GOOD_COVERAGE:
        return False
    return not _is_poor(resolution, record)


def _is_poor(resolution: float, record: Record) -> bool:
    """Whether an error as large as those of the detection benchmark could pass unseen."""
    in_float32 = (record.result.compute_dtype or record.cell.config.dtype) == "float32"
    return resolution > (_POOR_RESOLUTION_IN_FLOAT32 if in_float32 else _POOR_RESOLUTION_IN_HALF)
