"""Groups failures by their wrong operator, or else by their errors without the particulars."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..core.cell import Cell
from ..core.particulars import without_particulars
from ..core.record import Record
from ..core.result import STALE_CACHE, Result, Status
from ..core.signatures import error_signature, failure_cause, place_of_bare_error

AND_THE_LIKE = ", and the like"
_STALE = "a stale cache"


@dataclass(frozen=True)
class Cause:
    """Cells with one status and one culprit or error signature, which reports list as one entry."""

    status: Status
    # What they have in common. It does not depend on the other cells of the run.
    identity: str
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
    groups: dict[tuple[Status, str], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.cell.id):
        result = record.result
        kind = result.failure.kind.value if result.failure else ""
        groups[result.status, culprit_of(result) or f"{kind}: {_error_of(record)}"].append(record)
    causes = [Cause(*common, members) for common, members in groups.items()]
    return sorted(causes, key=lambda cause: -len(cause.records))


def failure_title(record: Record) -> str:
    return f"{record.result.status}: {describe_failure(record)}"


def describe_failure(record: Record) -> str:
    """The reason, with whatever else sets its cause apart."""
    result = record.result
    if result.status is Status.PASS:
        return _error_of(record)
    if culprit := culprit_of(result):
        return f"{culprit}: {result.reason}"
    stage = stage_at_fault(result)
    return result.reason + place_of_bare_error(result) + (f" ({stage})" if stage else "")


def culprit_of(result: Result) -> str:
    """The operator or the cache behind a wrong result, if known. An error speaks for itself."""
    if result.status is not Status.FAIL_ACCURACY or result.failure is None:
        return ""
    return _STALE if result.cure == STALE_CACHE else result.failure.operator or ""


def fail_for_one_cause(first: Record, second: Record) -> bool:
    """Of two runs of a cell. Only one of them may know its culprit."""
    culprits = culprit_of(first.result), culprit_of(second.result)
    if all(culprits):
        return culprits[0] == culprits[1]
    return lasting_cause(first) == lasting_cause(second)


def lasting_cause(record: Record) -> str:
    """What stays the same from run to run, on any machine, while the failure does."""
    return without_model_name(failure_cause(record.result) or record.result.status, record.cell)


def stage_at_fault(result: Result) -> str:
    """All accuracy failures have much the same text. Without a culprit, this tells them apart."""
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
