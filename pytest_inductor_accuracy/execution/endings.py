"""Turns the way a child ended into a result."""

import re
import signal

from pytest_inductor_accuracy.execution.keeper import ENDING_SIGNALS
from pytest_inductor_accuracy.execution.launcher import Child
from pytest_inductor_accuracy.result import Result, Status

_DIED_READING_RESULTS = re.compile(
    r'^Current thread .*\n +File ".*pytest_inductor_accuracy[/\\]check[/\\]'
    r'(observation|comparison|bounds|aliasing)\.py"',
    re.MULTILINE,
)
_EARLIER_DAMAGE = (
    "It died while the check read the run's tensors, so the stack does not show the culprit. "
    "Most likely an earlier kernel wrote out of bounds."
)


def read_result(child: Child, phase: str) -> Result:
    answer = child.answer
    if answer is None:
        return death(child.exit_code, phase)
    if "value" in answer:
        return Result.from_dict(answer["value"])
    return Result(Status.INFRA_ERROR, f"the check itself failed: {answer['error']}")


def explain_stack(log_tail: str) -> str:
    """A damaged heap seldom kills the code that damaged it."""
    if _DIED_READING_RESULTS.search(log_tail):
        return f"{_EARLIER_DAMAGE}\n\n{log_tail}"
    return log_tail


def death(code: int | None, phase: str) -> Result:
    """For a child that ended without an answer."""
    if code is None:
        return Result(Status.INFRA_ERROR, "the process that supervises the cell was lost")
    where = f"in its {phase!r} phase"
    if code >= 0:
        return Result(Status.CRASH, f"the process exited with code {code} {where}")
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if name == "SIGKILL":  # No program does this to itself by accident.
        reason = f"the process was killed {where} (SIGKILL), most likely for lack of memory"
        return Result(Status.INFRA_ERROR, reason)
    if name in ENDING_SIGNALS:
        return Result(Status.INFRA_ERROR, f"the process was told to end {where} ({name})")
    return Result(Status.CRASH, f"the process died of {name} {where}")
