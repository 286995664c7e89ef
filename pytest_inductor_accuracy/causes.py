"""Groups failures by what they have in common once the particulars are taken out."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_inductor_accuracy.matrix import Cell
from pytest_inductor_accuracy.record import Record
from pytest_inductor_accuracy.result import Result, Status
from pytest_inductor_accuracy.text import one_line

_PARTICULARS = [
    (re.compile(r"(?<![\w/:.])(?:[A-Za-z]:)?(?:[/\\][\w.@+-]+){2,}"), "<path>"),
    (re.compile(r"\b0x[0-9a-fA-F]+\b|\b(?=[a-z]*\d)[a-z0-9]{24,}\b"), "<id>"),
    (re.compile(r"\b(?:cpp|triton)_(?:\w{3}_)?fused\w*"), "<kernel>"),
    (re.compile(r"\b(buf|op|tmp|arg|primals_|in_ptr|out_ptr|[suix])\d+(?:_\d+)?\b"), r"\1N"),
    (re.compile(r"(?<=[a-z])_\d+\b"), ""),  # As in convolution_12.
    (re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?!\w)|\binf\b|\bnan\b"), "N"),
    (re.compile(r"([(\[])(?:[su]?N(?:\*[su]?N)*,? ?)+([)\]])"), r"\1N\2"),
]
_TENSOR = re.compile(r"^(output|inputs|model)\S*")
_TENSOR_KINDS = {"output": "an output", "inputs": "an input", "model": "the model's state"}
_FRAME = re.compile(r'^ *File "(?:[^"]*[/\\])?([^"/\\]+)", line \d+, in (\S+)', re.MULTILINE)
# Which of its bounds a wrong tensor breaks first depends on the machine and the seed.
_WRONG_VALUES = re.compile(r" (is off by|has an element at|differs in|is out of bounds)\b.*")
# It says too little to tell one fault from another.
_BARE_ERROR = re.compile(r"(\w+: )*(\w+|(KeyError|AssertionError): \S*)")


@dataclass(frozen=True)
class Cause:
    status: Status
    error: str
    records: list[Record]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(record.cell.model for record in self.records))

    @property
    def title(self) -> str:
        """In the first cell's own words, if all say the same."""
        reasons = {record.result.reason or self.error for record in self.records}
        text = (
            reasons.pop() if len(reasons) == 1 and " (raised in " not in self.error else self.error
        )
        return f"{self.status}: {text}"


def group_by_cause(records: Iterable[Record]) -> list[Cause]:
    """The commonest first."""
    groups: dict[tuple[Status, str], list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.cell.id):
        groups[record.result.status, _error_of(record)].append(record)
    causes = [Cause(*key, members) for key, members in groups.items()]
    return sorted(causes, key=lambda cause: -len(cause.records))


def normalised_error(result: Result) -> str:
    text = result.reason
    if result.status in (Status.FAIL_ACCURACY, Status.EAGER_TWO_RUNS_DIFFER):
        text = _TENSOR.sub(_tensor_kind, re.sub(r",? on call \d+", "", text))
    text = _without_particulars(text)
    if _BARE_ERROR.fullmatch(text) and (frames := _FRAME.findall(result.detail)):
        text += " (raised in {1} of {0})".format(*frames[-1])
    return text


def failure_cause(result: Result) -> str:
    """What a row keeps of a failure, to know it again. Empty if there is nothing to keep."""
    # Where time or memory runs out depends on the machine.
    if result.status in (Status.PASS, Status.TIMEOUT, Status.OOM) or not result.reason:
        return ""
    error = normalised_error(result)
    if result.status is Status.FAIL_ACCURACY:
        error = _WRONG_VALUES.sub(" has wrong values", error)
    # Two bars stand between the causes of one row.
    return f"{result.status}: {re.sub(r'[|]{2,}', '|', one_line(error)).strip()}"


def without_model_name(text: str, cell: Cell) -> str:
    if not cell.built_in:  # A user's function may be named by an ordinary word.
        return text
    return re.sub(rf"(?<!\w){re.escape(cell.model)}(?!\w)", "<model>", text)


def _without_particulars(text: str) -> str:
    for pattern, replacement in _PARTICULARS:
        text = pattern.sub(replacement, text)
    return text


def _error_of(record: Record) -> str:
    if record.result.status is Status.PASS:  # It departs from its row.
        counts = re.findall(r"(\w+) went from", record.surprise)
        return f"{' and '.join(counts)} changed" if counts else "improved on its expected status"
    error, diagnosis = normalised_error(record.result), record.result.diagnosis
    # Wrong values all read alike, so only a diagnosis tells their causes apart.
    if record.result.status is Status.FAIL_ACCURACY and diagnosis and diagnosis.stage:
        error += f" ({_without_particulars(diagnosis.stage)})"
    return without_model_name(error, record.cell)


def _tensor_kind(name: re.Match[str]) -> str:
    gradient = name[0].endswith(".grad") or "gradients" in name[0]
    return "a gradient" if gradient else _TENSOR_KINDS[name[1]]
