"""Compares a result with its expected row, to decide the outcome in pytest."""

from dataclasses import dataclass

from ..core.record import Outcome
from ..core.result import Result, Status
from ..core.signatures import failure_cause
from .expectation import Expectation

# calls_captured may drop by this fraction, which upstream's check_graph_breaks.py also allows.
_TOLERATED_LOSS_OF_CALLS = 0.05


@dataclass(frozen=True)
class Judgement:
    """A cell's outcome in pytest."""

    outcome: Outcome
    # How the result departs from its row. It is a warning unless the outcome is "failed".
    surprise: str = ""
    changed_counts: tuple[str, ...] = ()


def judge(
    result: Result, expected: Expectation | None, graph_breaks: str, updating: bool = False
) -> Judgement:
    """The first difference decides: in the status, in the cause, or in the counts."""
    status = result.status
    if status is Status.SKIPPED:
        return Judgement("skipped")
    if status is Status.INFRA_ERROR:
        return Judgement("failed")
    as_expected: Outcome = "passed" if status is Status.PASS else "xfailed"
    if updating:
        return Judgement(as_expected)
    if expected is None:
        return Judgement("passed" if status is Status.PASS else "failed")
    if status not in expected.statuses:
        if status is not Status.PASS:
            return Judgement("failed", f"{expected.origin} expects {expected.text}")
        surprise = f"improved: it passes, but {expected.origin} expects {expected.text}"
        return _enforce(surprise, as_expected, expected, strict=True)
    if cause_changed(result, expected):
        before = " or ".join(expected.causes_of(status))
        surprise = f"the cause changed: {expected.origin} expects {before}"
        return _enforce(surprise, as_expected, expected, strict=True)
    if graph_breaks != "ignore" and (changed := changed_counters(result, expected)):
        changes = ", ".join(
            f"{n} went from {expected.counters[n]} to {changed[n]}" for n in changed
        )
        surprise = f"{changes} ({expected.origin})"
        enforced = _enforce(surprise, as_expected, expected, strict=graph_breaks == "strict")
        return Judgement(enforced.outcome, enforced.surprise, tuple(changed))
    return Judgement(as_expected)


def cause_changed(result: Result, expected: Expectation) -> bool:
    known, now = expected.causes_of(result.status), failure_cause(result)
    return bool(known and now) and now not in known


def changed_counters(result: Result, expected: Expectation) -> dict[str, int]:
    """The observed counts that the row does not allow."""
    if expected.claims_nothing or not result.counters:
        return {}
    changed = {}
    for name, before in expected.counters.items():
        now = result.counters.get(name, before)
        lost_calls = now < before * (1 - _TOLERATED_LOSS_OF_CALLS)
        if lost_calls if name == "calls_captured" else now != before:
            changed[name] = now
    return changed


def _enforce(surprise: str, otherwise: Outcome, expected: Expectation, strict: bool) -> Judgement:
    if expected.advisory:
        return Judgement(otherwise, f"{surprise}; that row was recorded with {expected.advisory}")
    return Judgement("failed" if strict else otherwise, surprise)
