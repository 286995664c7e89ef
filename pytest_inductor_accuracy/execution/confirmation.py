"""Confirms a failure with Inductor's stock build, so that the fast build causes no red cell."""

import dataclasses
from collections.abc import Callable

from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import FLAKY, Result, Status
from pytest_inductor_accuracy.execution.launcher import Traces

Attempt = tuple[Result, Traces]


def run_and_confirm(job: Job, run: Callable[[Job], Attempt]) -> Attempt:
    """Run the job. If it fails after the fast build, return what the stock build gives instead.

    One pass with the stock build does not clear the cell, because the fault may be flaky. The two
    builds are then tried once more, and the cell passes only if they disagree again.
    """
    first = run(job)
    failure = first[0]
    if not (failure.fast_build and failure.status.blames_compiler):
        return first
    fast = dataclasses.replace(job, reuse=False)
    stock = dataclasses.replace(fast, stock_build=True)
    second = run(stock)
    if second[0].status is Status.PASS:
        if not run(fast)[0].status.blames_compiler:
            return _noted(first, f"{FLAKY}it did not fail again with either build")
        second = run(stock)
    status = second[0].status
    if status is Status.PASS:
        return _noted(
            second,
            f"passes with the stock build, but ends in {failure.status} with the fast one, "
            "which is a fault of this plugin or of the C++ compiler",
        )
    # The stock build is slower, so its timeout says nothing against the first result.
    if not status.blames_compiler or (status is Status.TIMEOUT and failure.status is not status):
        return _noted(first, f"not confirmed: the run with the stock build ended in {status}")
    return second


def _noted(attempt: Attempt, note: str) -> Attempt:
    attempt[0].notes.append(note)
    return attempt
