"""Groups failures whose errors are the same apart from sizes, paths and names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.core.signatures import error_signature, without_particulars


@dataclass(frozen=True)
class Cause:
    """Cells with the same status and the same error signature, which reports list as one entry.

    `Findings` makes these through `group_by_cause`. `error` is the shared signature, in which the
    name of a built-in model is replaced too.
    """

    status: Status
    error: str
    records: list[Record]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(record.cell.model for record in self.records))

    @property
    def title(self) -> str:
        """The signature, or the cells' exact reason if they share one that is not a bare error."""
        reasons = {record.result.reason or self.error for record in self.records}
        text = (
            reasons.pop() if len(reasons) == 1 and " (raised in " not in self.error else self.error
        )
        return f"{self.status}: {text}"


def group_by_cause(records: Iterable[Record]) -> list[Cause]:
    """The cause with the most cells comes first."""
    groups: dict[tuple[Status, str], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.cell.id):
        groups[record.result.status, _error_of(record)].append(record)
    causes = [Cause(*key, members) for key, members in groups.items()]
    return sorted(causes, key=lambda cause: -len(cause.records))


def without_model_name(text: str, cell: Cell) -> str:
    # A user's model may be named by an ordinary word, which an error could contain by chance.
    if not cell.built_in:
        return text
    return re.sub(rf"(?<!\w){re.escape(cell.model)}(?!\w)", "<model>", text)


def _error_of(record: Record) -> str:
    # A pass is grouped only when it differs from its expected row.
    if record.result.status is Status.PASS:
        counts = re.findall(r"(\w+) went from", record.surprise)
        return f"{' and '.join(counts)} changed" if counts else "improved on its expected status"
    error, diagnosis = error_signature(record.result), record.result.diagnosis
    # All accuracy failures have much the same text, so the diagnosed stage tells them apart.
    if record.result.status is Status.FAIL_ACCURACY and diagnosis and diagnosis.stage:
        error += f" ({without_particulars(diagnosis.stage)})"
    return without_model_name(error, record.cell)
