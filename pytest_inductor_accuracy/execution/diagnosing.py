"""Drives `--diagnose`. Each step is a child of its own, and leaves what it has found on disk."""

import time
from collections.abc import Callable
from pathlib import Path

from ..core.failure import NUMERIC, FailureKind
from ..core.plumbing import handoff
from ..core.plumbing.files import read_json
from ..core.result import PREBUILT, STALE_CACHE, Diagnosis, Result, Status

_DIAGNOSED = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.CRASH)
# For each step: its share of the time that is left when it starts, and what it is doing.
_STEPS = {
    "isolate_kernel": (0.3, "writing the kernel's script"),
    "shrink": (0.6, "cutting the graph down"),
    "run_short_script": (0.5, "running the short script"),
    "try_caches": (0.3, "trying empty caches"),
    "try_settings": (0.3, "trying the known settings"),
    "localise": (0.5, "looking for the smallest submodule"),
    "run_script": (0.5, "running the script"),
    "find_stage": (1.0, "looking for the stage"),
}


def diagnose(
    run_step: Callable[[str, float], Result | None], failure: Result, work: Path, seconds: float
) -> tuple[Diagnosis, dict[str, bytes]]:
    """Run the steps. Return the diagnosis, and the scripts' files for the results folder.

    `run_step(step, seconds)` returns None if the step finished, or else a result that says why not.
    """
    deadline = time.monotonic() + seconds
    endings = {}
    for step, (share, _) in _STEPS.items():
        if _is_due(step, failure, work):
            allowed = max(0.0, deadline - time.monotonic()) * share
            endings[step] = _run_to_its_end(run_step, step, allowed, work)
    found = _found_in(work)
    for step, ending in endings.items():
        if ending is None:
            continue
        if step == "find_stage" and ending.status is Status.CRASH and found.stage is None:
            found.stage = read_json(work / handoff.SUSPECT)
        why = "--diagnose-timeout ran out" if ending.status is Status.TIMEOUT else ending.reason
        found.notes.append(f"while {_STEPS[step][1]}, {why}")
    return found, _files_in(work)


def _run_to_its_end(
    run_step: Callable[[str, float], Result | None], step: str, seconds: float, work: Path
) -> Result | None:
    """A step that stores its trials goes on in a new process if one of them has killed it."""
    deadline = time.monotonic() + seconds
    while True:
        trials = read_json(work / handoff.TRIALS)
        ending = run_step(step, max(0.0, deadline - time.monotonic()))
        has_crashed = ending is not None and ending.status is Status.CRASH
        if not has_crashed or read_json(work / handoff.TRIALS) == trials:
            return ending


def _found_in(work: Path) -> Diagnosis:
    return Diagnosis.from_dict(read_json(work / handoff.DIAGNOSIS) or {})


def _files_in(work: Path) -> dict[str, bytes]:
    """The short script goes by the name of the other, if there is none of that."""
    is_short = not (work / handoff.SCRIPT).exists()
    script, data = (
        (handoff.SHORT_SCRIPT, handoff.SHORT_DATA)
        if is_short
        else (handoff.SCRIPT, handoff.SCRIPT_DATA)
    )
    pairs = ((script, data), (handoff.KERNEL_SCRIPT, handoff.KERNEL_DATA))
    names = [name for pair in pairs if (work / pair[0]).exists() for name in pair]
    files = {name: (work / name).read_bytes() for name in names if (work / name).exists()}
    return {handoff.SCRIPT if name == script else name: files[name] for name in files}


def can_be_diagnosed(result: Result) -> bool:
    """A diagnosis compares within tolerances, and so cannot see a failure of `--bitwise`.

    It also compiles anew, which says nothing of a package that was built beforehand.
    """
    if PREBUILT in result.counters:
        return False
    kind = result.failure and result.failure.kind
    return result.status in _DIAGNOSED and kind is not FailureKind.DIFFERENT_BITS


def _is_due(step: str, result: Result, work: Path) -> bool:
    found, failure = _found_in(work), result.failure
    cure = found.cure or result.cure
    kernel_fault = failure and failure.kernel_fault
    return {
        "isolate_kernel": kernel_fault not in (None, FailureKind.WRONG_REWRITE),
        "shrink": True,
        "run_short_script": (work / handoff.SHORT_SCRIPT).exists(),
        "try_caches": not cure and result.status is not Status.CRASH,
        "try_settings": not cure and bool(failure and failure.kind in NUMERIC),
        # It looks for wrong outputs. The kernel's evidence names its modules.
        "localise": not result.passes_end_to_end,
        "run_script": (work / handoff.SCRIPT).exists(),
        # Its search bypasses the caches.
        "find_stage": cure != STALE_CACHE,
    }[step]
