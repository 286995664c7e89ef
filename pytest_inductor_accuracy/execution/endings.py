"""Turns the way a child ended into a result."""

import signal

from pytest_inductor_accuracy.execution.launcher import Child
from pytest_inductor_accuracy.result import Result, Status


def read_result(child: Child, phase: str) -> Result:
    answer = child.answer
    if answer is None:
        return death(child.exit_code, phase)
    if "value" in answer:
        return Result.from_dict(answer["value"])
    return Result(Status.INFRA_ERROR, f"the check itself failed: {answer['error']}")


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
    return Result(Status.CRASH, f"the process died of {name} {where}")
