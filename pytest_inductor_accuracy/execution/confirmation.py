"""Confirms a failure with Inductor's stock build, so that the fast build never fails a cell."""

import dataclasses
from collections.abc import Callable

from ..core.job import Job
from ..core.notes import Caution, CautionKind, Note
from ..core.result import Result, Status
from .launcher import Traces

Attempt = tuple[Result, Traces]

_NOTHING_WRONG = (Status.PASS, Status.UNCHECKED)


def run_and_confirm(job: Job, run: Callable[[Job], Attempt]) -> Attempt:
    """Run the job. If it fails after the fast build, return what the stock build gives instead.

    One pass with the stock build does not clear the cell, because the fault may be flaky. The two
    builds are then tried once more. If they disagree again, the fault is the fast build's, and so
    ours. Whatever the later runs give, a cell that has failed once never ends as a pass.

    The stock build also runs without the recording of a footprint.
    """
    first = run(job)
    if not ((first[0].fast_build or job.footprints) and first[0].status.blames_compiler):
        return first
    result, traces = _confirmed(job, first, run)
    if (searched := first[0].exploration) and not result.exploration:
        # Only the trigger was tried again.
        result.exploration = searched
        result.notes = list(dict.fromkeys([*result.notes, *searched.notes]))
    if job.footprints:
        traces = dataclasses.replace(traces, footprint=first[1].footprint)
    return result, traces


def _confirmed(job: Job, first: Attempt, run: Callable[[Job], Attempt]) -> Attempt:
    failure = first[0]
    fast = dataclasses.replace(job.narrowed_to(failure), reuse=False, narrows=False)
    stock = dataclasses.replace(fast, stock_build=True, footprints=False)
    second = run(stock)
    if second[0].status in _NOTHING_WRONG:
        if not run(fast)[0].status.blames_compiler:
            return _noted(
                first, Caution(CautionKind.FLAKY, "it did not fail again with either build")
            )
        second = run(stock)
    status = second[0].status
    if status in _NOTHING_WRONG:
        reason = (
            f"it ends in {failure.status} with the fast build, but not with the stock one. That is "
            "a fault of this plugin or of the C++ compiler; run it with --stock-build"
        )
        if job.footprints:
            reason += " and without --footprints"
        detail = f"{failure.reason}\n{failure.detail}".strip()
        ours = dataclasses.replace(failure.failing(Status.INFRA_ERROR, None, reason), detail=detail)
        return ours, first[1]
    # The stock build is slower, so its timeout says nothing against the first result.
    if not status.blames_compiler or (status is Status.TIMEOUT and failure.status is not status):
        return _noted(first, f"not confirmed: the run with the stock build ended in {status}")
    return _with_narrowing_of(failure, second[0]), second[1]


def _with_narrowing_of(first: Result, second: Result) -> Result:
    """Only the first run has narrowed its failure down, which is quicker with the fast build."""
    ours, theirs = first.failure, second.failure
    if second.status is not Status.FAIL_ACCURACY or not (ours and theirs):
        return second
    if (ours.kind, ours.kernel) != (theirs.kind, theirs.kernel):
        return second
    failure = dataclasses.replace(theirs, operator=ours.operator)
    notes = list(dict.fromkeys([*second.notes, *first.notes]))
    return dataclasses.replace(second, failure=failure, cure=first.cure, notes=notes)


def _noted(attempt: Attempt, note: Note) -> Attempt:
    attempt[0].notes.append(note)
    return attempt
