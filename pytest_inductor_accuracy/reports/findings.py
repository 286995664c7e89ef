"""What a run's records add up to. Every report is drawn from this."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from pytest_inductor_accuracy.causes import group_by_cause
from pytest_inductor_accuracy.record import Record
from pytest_inductor_accuracy.reports.baseline import Baseline, compare, conditions
from pytest_inductor_accuracy.result import CLOSE_MARGIN, Diagnosis, Status, is_poor_resolution


class Findings:
    def __init__(
        self,
        records: Iterable[Record],
        lost: Sequence[str] = (),
        baseline: Baseline | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        """`lost` is what was planned and has no result. `only` limits the baseline to a shard."""
        self.records = sorted(records, key=lambda record: record.cell.id)
        self.lost = lost
        self.comparison = compare(self.records, baseline, only) if baseline else None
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
            (record, f"{margin:.0%} of its limit")
            for record in sorted(self.passes, key=lambda record: -(record.result.margin or 0))
            if (margin := record.result.margin) and margin > CLOSE_MARGIN
        ]
        self.poor = [
            (record, f"an error of {resolution:.1%} could pass")
            for record in self.passes
            if (resolution := record.result.resolution)
            and is_poor_resolution(resolution, record.cell.config.dtype)
        ]

    @property
    def headline(self) -> str:
        outcomes = Counter(record.outcome for record in self.records)
        parts = [
            f"{outcomes[o]} {o}" for o in ("failed", "xfailed", "passed", "skipped") if outcomes[o]
        ]
        if self.lost:
            parts.append("some without a result")
        causes = f"; {plural(len(self.causes), 'cause')}" if self.causes else ""
        return f"{plural(len(self.records), 'cell')}: {', '.join(parts)}{causes}"

    def environments(self) -> list[tuple[str, str, str | None]]:
        """(what, this run's value, the baseline's or None if it has no record of any)."""
        before = self.comparison.conditions if self.comparison else {}
        return [
            (name, self.conditions.get(name, "-"), before.get(name, "-") if before else None)
            for name in {**self.conditions, **before}
        ]


def describe_diagnosis(diagnosis: Diagnosis | None) -> list[tuple[str, str]]:
    if diagnosis is None:
        return []
    verdict = {True: "fails by itself", False: "does NOT fail", None: "not run"}
    part = diagnosis.submodule
    facts = [
        ("stage at fault", diagnosis.stage),
        ("first wrong layer", diagnosis.layer and f"model.{diagnosis.layer}"),
        ("smallest part that fails", "the whole model" if part == "" else part and f"model.{part}"),
        ("script", diagnosis.script and f"{diagnosis.script} ({verdict[diagnosis.script_fails]})"),
        *(("diagnosis", note) for note in diagnosis.notes),
    ]
    return [(name, value) for name, value in facts if value]


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
