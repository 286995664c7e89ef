"""Turns the way a child ended into a result."""

import re
import signal

from ..core.failure import Failure, FailureKind
from ..core.plumbing import handoff
from ..core.plumbing.files import PACKAGE_FOLDER
from ..core.plumbing.processes import ENDING_SIGNALS
from ..core.result import Result, Status
from ..core.variation import Variation
from .launcher import Child

# The parts of this package that only read the tensors of a run. A test checks that they exist.
TENSOR_READERS = (
    "check/compare/",
    "check/runs/observation.py",
    "check/runs/recorder.py",
    "tensors/aliasing.py",
)
# In the stack that faulthandler prints, the innermost frame comes first.
_INNERMOST_FILE = re.compile(r'^Current thread .*\n +File "(.*)"', re.MULTILINE)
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


def keeping_verdict(child: Child, ending: Result) -> Result:
    """A failure stands if the child ended while it was narrowing that down."""
    if not (verdict := child.read(handoff.VERDICT)):
        return ending
    failed = Result.from_dict(verdict)
    failed.notes.append(f"the failure could not be narrowed down: {ending.reason}")
    return failed


def blame_variation(result: Result, variation: Variation) -> Result:
    """Under --explore, a crash is blamed on the current variation, but a timeout is not."""
    if result.status is Status.CRASH:
        return result.triggered_by(variation)
    result.notes.append(f"the given inputs passed; time ran out while --explore tried: {variation}")
    return result


def explain_stack(log_tail: str) -> str:
    """Warn if the child died while we read its tensors, since a kernel likely corrupted memory."""
    innermost = _INNERMOST_FILE.search(log_tail)
    file = innermost[1].replace("\\", "/") if innermost else ""
    if any(f"{PACKAGE_FOLDER.name}/{reader}" in file for reader in TENSOR_READERS):
        return f"{_EARLIER_DAMAGE}\n\n{log_tail}"
    return log_tail


def death(code: int | None, phase: str) -> Result:
    """Return the result for a child that ended without an answer. A negative `code` is a signal."""
    if code is None:
        return Result(Status.INFRA_ERROR, "the process that supervises the cell was lost")
    where = f"in its {phase!r} phase"
    if code >= 0:
        failure = Failure(FailureKind.EXIT, facts={"phase": phase})
        return Result(Status.CRASH, f"the process exited with code {code} {where}", failure=failure)
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if name == "SIGKILL":  # It comes from outside, so it is no crash of the model or compiler.
        reason = f"the process was killed {where} (SIGKILL), most likely for lack of memory"
        return Result(Status.INFRA_ERROR, reason)
    if name in ENDING_SIGNALS:
        return Result(Status.INFRA_ERROR, f"the process was told to end {where} ({name})")
    failure = Failure(FailureKind.SIGNAL, facts={"signal": name, "phase": phase})
    return Result(Status.CRASH, f"the process died of {name} {where}", failure=failure)
