"""Drives `--diagnose`. Each step is a child of its own, and leaves what it has found on disk."""

import time
from collections.abc import Callable
from pathlib import Path

from ..core.failure import FailureKind
from ..core.plumbing import handoff
from ..core.plumbing.files import read_json
from ..core.result import PREBUILT, Diagnosis, Result, Status

_DIAGNOSED = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.CRASH)
# Each step's share of the time that is left when it starts.
_STEPS = {"isolate_kernel": 0.5, "localise": 0.5, "run_script": 0.5, "find_stage": 1.0}
_DOING = {
    "isolate_kernel": "writing the kernel's script",
    "localise": "looking for the smallest submodule",
    "run_script": "running the script",
    "find_stage": "looking for the stage",
}


def diagnose(
    run_step: Callable[[str, float], Result | None], failure: Result, work: Path, seconds: float
) -> tuple[Diagnosis, dict[str, bytes]]:
    """Run the steps. Return the diagnosis, and the scripts' files for the results folder.

    `run_step(step, seconds)` returns None if the step finished, or else a result that says why not.
    """
    deadline = time.monotonic() + seconds
    endings = {}
    for step, share in _STEPS.items():
        if _is_due(step, failure, work):
            endings[step] = run_step(step, max(0.0, deadline - time.monotonic()) * share)
    found = Diagnosis.from_dict(read_json(work / handoff.DIAGNOSIS) or {})
    for step, ending in endings.items():
        if ending is None:
            continue
        if step == "find_stage" and ending.status is Status.CRASH and found.stage is None:
            found.stage = read_json(work / handoff.SUSPECT)
        why = "--diagnose-timeout ran out" if ending.status is Status.TIMEOUT else ending.reason
        found.notes.append(f"while {_DOING[step]}, {why}")
    pairs = ((handoff.SCRIPT, handoff.SCRIPT_DATA), (handoff.KERNEL_SCRIPT, handoff.KERNEL_DATA))
    names = [name for pair in pairs if (work / pair[0]).exists() for name in pair]
    return found, {name: (work / name).read_bytes() for name in names if (work / name).exists()}


def can_be_diagnosed(result: Result) -> bool:
    """A diagnosis compares within tolerances, and so cannot see a failure of `--bitwise`.

    It also compiles anew, which says nothing of a package that was built beforehand.
    """
    if PREBUILT in result.counters:
        return False
    kind = result.failure and result.failure.kind
    return result.status in _DIAGNOSED and kind is not FailureKind.DIFFERENT_BITS


def _is_due(step: str, failure: Result, work: Path) -> bool:
    if step == "isolate_kernel":
        found = failure.failure and failure.failure.kernel_fault
        return found not in (None, FailureKind.WRONG_REWRITE)
    if step == "localise":  # It looks for wrong outputs. The kernel's evidence names its modules.
        return not failure.passes_end_to_end
    return step != "run_script" or (work / handoff.SCRIPT).exists()
