"""The process that does one task. It talks to its parent through the files of one folder."""

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from pytest_inductor_accuracy.errors import BrokenEnvironment, CannotRunHere
from pytest_inductor_accuracy.execution import sources
from pytest_inductor_accuracy.files import read_json, write_json
from pytest_inductor_accuracy.job import Job
from pytest_inductor_accuracy.result import LINE_LIMIT, Result
from pytest_inductor_accuracy.text import clip

# Compiling makes millions of small objects, and Python's default collects after every 700.
_ALLOCATIONS_PER_COLLECTION = 50_000


def main(folder: Path) -> NoReturn:
    request = read_json(folder / "request")
    os.chdir(request["cwd"])
    sys.path[:] = request["sys_path"]
    importlib.invalidate_caches()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1)  # Shows where a cell hangs.
    with contextlib.suppress(OSError):  # If memory runs out, Linux should kill us and not pytest.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        answer = {"value": _TASKS[request["task"]](folder, **request["arguments"])}
    except BaseException as error:
        traceback.print_exc()
        answer = {"error": clip(f"{type(error).__name__}: {error}", LINE_LIMIT)}
    gc.collect()  # Removes temporary files, and gives a corrupted heap the chance to show.
    write_json(folder / "answer", answer)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # An orderly exit takes a second, and waits for threads that a model left behind.


def _check(folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    from pytest_inductor_accuracy.check.internals import build_atomically, share_header_lookups
    from pytest_inductor_accuracy.check.run import check_cell
    from pytest_inductor_accuracy.suites.loaded import Loaded, load

    checked = Job.from_dict(job)
    files_read: set[str] = set()

    def announce(phase: str) -> None:
        with contextlib.suppress(PermissionError):
            write_json(folder / "phase", phase)

    def load_and_list_sources(job: Job) -> Loaded:
        with sources.noting_reads(files_read):
            loaded = load(job)
        # Now as well as at the end, since a cell that crashes has a verdict too.
        write_json(folder / "sources", sources.list_sources(job, files_read))
        return loaded

    build_atomically()
    share_header_lookups(folder.parent)
    result = check_cell(checked, announce, load_and_list_sources)
    write_json(folder / "sources", sources.list_sources(checked, files_read))
    return result.clipped().to_dict()


def _diagnose(
    folder: Path, job: dict[str, Any], failure: dict[str, Any], work: str, step: str
) -> None:
    from pytest_inductor_accuracy.check.diagnosis.steps import Steps
    from pytest_inductor_accuracy.check.internals import build_atomically

    build_atomically()
    write_json(folder / "phase", "diagnosing")
    getattr(Steps(Job.from_dict(job), Result.from_dict(failure), Path(work)), step)()


def _describe_device(folder: Path, kind: str) -> dict[str, Any]:
    from pytest_inductor_accuracy.check.probe import describe_device

    return describe_device(kind)


def _find_option_problem(folder: Path, config_keys: list[str], backends: list[str]) -> str | None:
    from pytest_inductor_accuracy.check.probe import find_option_problem

    return find_option_problem(config_keys, backends)


def _known_names(folder: Path, suite: str) -> list[str]:
    try:
        return list(
            importlib.import_module(f"pytest_inductor_accuracy.suites.{suite}").known_names()
        )
    except (CannotRunHere, BrokenEnvironment):
        return []


_TASKS: dict[str, Any] = {
    "check": _check,
    "diagnose": _diagnose,
    "describe_device": _describe_device,
    "find_option_problem": _find_option_problem,
    "known_names": _known_names,
}

if __name__ == "__main__":
    main(Path(sys.argv[1]))
