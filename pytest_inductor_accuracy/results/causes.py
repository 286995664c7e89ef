"""Groups failures whose errors are the same apart from sizes, paths and names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..core.cell import Cell
from ..core.failure import FailureKind
from ..core.particulars import without_particulars
from ..core.record import Record
from ..core.result import Result, Status
from ..core.signatures import error_signature, failure_cause, place_of_bare_error

AND_THE_LIKE = ", and the like"


@dataclass(frozen=True)
class Cause:
    """Cells with the same status and the same error signature, which reports list as one entry."""

    status: Status
    records: list[Record]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(record.cell.model for record in self.records))

    @property
    def example(self) -> Record:
        """The first cell, or the first that was diagnosed."""
        return max(self.records, key=lambda record: record.result.diagnosis is not None)

    @property
    def title(self) -> str:
        """The example's own error, since a signature with "N" for each number is hard to read."""
        differ = len({record.result.reason for record in self.records}) > 1
        return failure_title(self.example) + AND_THE_LIKE * differ


def group_by_cause(records: Iterable[Record]) -> list[Cause]:
    """The cause with the most cells comes first."""
    groups: dict[tuple[Status, FailureKind | None, str], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.cell.id):
        kind = record.result.failure.kind if record.result.failure else None
        groups[record.result.status, kind, _error_of(record)].append(record)
    causes = [Cause(status, members) for (status, *_), members in groups.items()]
    return sorted(causes, key=lambda cause: -len(cause.records))


def failure_title(record: Record) -> str:
    return f"{record.result.status}: {describe_failure(record)}"


def describe_failure(record: Record) -> str:
    """The reason, with whatever else sets its cause apart."""
    result = record.result
    if result.status is Status.PASS:
        return _error_of(record)
    stage = stage_at_fault(result)
    return result.reason + place_of_bare_error(result) + (f" ({stage})" if stage else "")


def lasting_cause(record: Record) -> str:
    """What stays the same from run to run, on any machine, while the failure does."""
    return without_model_name(failure_cause(record.result) or record.result.status, record.cell)


def stage_at_fault(result: Result) -> str:
    """All accuracy failures have much the same text, so the diagnosed stage tells them apart."""
    diagnosis = result.diagnosis if result.status is Status.FAIL_ACCURACY else None
    return diagnosis.stage or "" if diagnosis else ""


def without_model_name(text: str, cell: Cell) -> str:
    # A user's model may be named by an ordinary word, which an error could contain by chance.
    if not cell.built_in or cell.model not in text:
        return text
    return re.sub(rf"(?<!\w){re.escape(cell.model)}(?!\w)", "<model>", text)


def _error_of(record: Record) -> str:
    # A pass is grouped only when it differs from its expected row.
    if record.result.status is Status.PASS:
        counts = record.changed_counts
        return f"{' and '.join(counts)} changed" if counts else "improved on its expected status"
    error = error_signature(record.result)
    if stage := stage_at_fault(record.result):
        error += f" ({without_particulars(stage)})"
    return without_model_name(error, record.cell)
