"""What a row expects of a cell."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core.errors import InputError, suggest
from ..core.plumbing.credentials import hide
from ..core.result import Status
from ..core.stored_text import current_signature

COUNTER_COLUMNS = ("graph_breaks", "fallbacks_to_eager", "calls_captured")
CAUSE_COLUMN = "failure_cause"
CAUSE_SEPARATOR = " || "

_RECORDABLE = frozenset(status for status in Status if status.recordable)
_SPELLINGS: dict[str, frozenset[Status]] = {
    **{status.lower(): frozenset([status]) for status in _RECORDABLE},
    # The upstream harness's statuses. It runs a model once while loading it, so its
    # eager_fail_to_run covers two of ours.
    "eager_fail_to_run": frozenset([Status.MODEL_FAIL_TO_LOAD, Status.EAGER_1ST_RUN_FAIL]),
    "eager_1st_run_oom": frozenset([Status.OOM]),
    "eager_2nd_run_oom": frozenset([Status.OOM]),
    "not_bitwise_equivalent": frozenset([Status.FAIL_ACCURACY]),
    "fail_batch_invariance": frozenset([Status.FAIL_ACCURACY]),
    "worker_fail": frozenset([Status.CRASH]),
    # Upstream writes these when it compared nothing, so a row with one accepts any verdict.
    **dict.fromkeys(("pass_due_to_skip", "infra_error", "0.0000", "0"), _RECORDABLE),
}


@dataclass(frozen=True)
class Expectation:
    """One row of an expected file. `text` is its status as written, which allows `statuses`."""

    text: str
    statuses: frozenset[Status]
    # The file and line of the row.
    origin: str
    counters: Mapping[str, int] = field(default_factory=dict)
    reason: str = ""
    # For an advisory row, how its recorded platform differs from this one. Empty if it is enforced.
    advisory: str = ""
    # The failures that the row accepts, in the form that `signatures.failure_cause` returns.
    causes: tuple[str, ...] = ()

    @property
    def claims_nothing(self) -> bool:
        return self.statuses == _RECORDABLE

    def causes_of(self, status: Status) -> list[str]:
        """The row's causes for that status. If there are none, it accepts any such failure."""
        return [cause for cause in self.causes if cause.startswith(f"{status}:")]


def parse_statuses(text: str) -> frozenset[Status]:
    """One status, or a flaky set such as `pass|fail_accuracy`."""
    statuses: frozenset[Status] = frozenset()
    for word in text.split("|"):
        if not word.strip():
            raise InputError("the row lacks a status")
        spelling = re.sub(r"_at_(batch_)?\d+$", "", word.strip().lower())
        if spelling not in _SPELLINGS:
            hint = suggest(word, _RECORDABLE) or f" Use one of {', '.join(sorted(_RECORDABLE))}."
            raise InputError(f"{word.strip()!r} is not a status that can be expected.{hint}")
        statuses |= _SPELLINGS[spelling]
    return statuses


def claims_nothing(text: str) -> bool:
    """Whether a row with this status accepts any result."""
    try:
        return parse_statuses(text) == _RECORDABLE
    except InputError:
        return False


def parse_causes(text: str) -> tuple[str, ...]:
    causes = []
    for cause in text.split(CAUSE_SEPARATOR) if text else ():
        word, colon, error = cause.partition(":")
        status = next((s for s in _RECORDABLE if s.lower() == word.strip().lower()), None)
        if status is None or not colon:
            raise InputError(
                f"{CAUSE_COLUMN} must start with a status and a colon, not {cause[:60]!r}. "
                "If that belongs to the reason, put the reason in quotes"
            )
        # Credentials are hidden in results, so hide them in a stored cause too, or it cannot match.
        causes.append(f"{status}: {current_signature(hide(error.strip(), frozenset()))}")
    return tuple(causes)


def parse_count(column: str, text: str) -> int:
    # Spreadsheets and pandas add decimals to a column that has empty cells.
    if not (count := re.fullmatch(r"([0-9]+)(?:[.,]0{1,2})?(?:[eE]\+?([0-9]{1,2}))?", text)):
        raise InputError(f"{column} must be a whole number or empty, not {text!r}")
    return int(count[1] + "0" * int(count[2] or 0))
