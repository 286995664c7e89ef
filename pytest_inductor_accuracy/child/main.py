"""The child process, which does one task and exits. `core/plumbing/handoff.py` lists its files.

Each task imports torch only when it runs. The keeper imports this module and needs no torch, and
a torch that fails to import must end in an answer like any other error.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from ..core.claim import Claim
from ..core.errors import BrokenEnvironment, FixtureTrouble
from ..core.failure import Phase
from ..core.job import Job
from ..core.plumbing import handoff
from ..core.plumbing.files import PACKAGE_FOLDER, read_json, write_json
from ..core.plumbing.text import clip
from ..core.result import LINE_LIMIT, Result, Status
from ..core.variation import Variation
from . import sources
from .frame_stack import call_with_roomy_stack
from .tracing.line_log import line_log

# Compiling makes millions of small objects, and Python's default collects after every 700.
_ALLOCATIONS_PER_COLLECTION = 50_000
_HIGHEST_OOM_SCORE = "1000"


def main(folder: Path) -> NoReturn:
    request = read_json(folder / handoff.REQUEST)
    os.chdir(request["cwd"])
    sys.path[:] = request["sys_path"]
    importlib.invalidate_caches()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    faulthandler.enable()
    _log_to_stderr()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1)  # pytest sends it on a timeout, to log the stack.
    with contextlib.suppress(OSError):  # If memory runs out, Linux should kill us and not pytest.
        Path("/proc/self/oom_score_adj").write_text(_HIGHEST_OOM_SCORE)
    try:
        line_log()
        task = functools.partial(_TASKS[request["task"]], folder, **request["arguments"])
        answer = {"value": call_with_roomy_stack(task)}
    except BaseException as error:
        traceback.print_exc()
        answer = {"error": clip(f"{type(error).__name__}: {error}", LINE_LIMIT)}
    # Collect before answering: finalizers remove temporary files, and a heap that a kernel has
    # corrupted gets a chance to crash the process.
    gc.collect()
    write_json(folder / handoff.ANSWER, answer)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # A normal exit would take a second, and wait for threads that a model left.


def _log_to_stderr() -> None:
    """Put the tracebacks behind a result's notes into the cell's log."""
    log = logging.getLogger(PACKAGE_FOLDER.name)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def _check(folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    from ..compiler.cpp_builds import build_atomically, share_header_lookups
    from ..compiler.fast_build import use_fast_build
    from ..compiler.generated_code import save_generated_code
    from ..core.workload import Loaded
    from ..tensors.devices import open_device
    from .cells import Loader, check_cell, options_for, with_loader
    from .disk_proofs import DiskProofs
    from .tracing.cell_footprint import recording_footprint

    checked = Job.from_dict(job)
    checked.learn_credentials()
    files_read: set[str] = set()

    def announce(phase: Phase) -> None:
        with contextlib.suppress(PermissionError):
            write_json(folder / handoff.PHASE, phase)

    def note_variation(variation: Variation | None) -> None:
        with contextlib.suppress(PermissionError):
            write_json(folder / handoff.VARIATION, variation and variation.to_dict())

    def note_verdict(result: Result | None) -> None:
        with contextlib.suppress(PermissionError):
            write_json(folder / handoff.VERDICT, result and result.clipped().to_dict())

    def load_and_list_sources(load: Loader, job: Job) -> Loaded:
        with sources.noting_reads(files_read):
            loaded = load(job)
        # Write the sources now as well as at the end, because --resume needs them after a crash.
        write_json(folder / handoff.SOURCES, sources.list_sources(job, files_read, folder))
        return loaded

    def check(load: Loader) -> Result:
        fixture_setup.close()
        loader = functools.partial(load_and_list_sources, load)
        return check_cell(checked, announce, loader, note_variation, proofs, note_verdict)

    build_atomically()
    share_header_lookups(folder.parent)
    options = options_for(checked)
    proofs = DiskProofs(Path(checked.proofs), checked.platform)
    proofs.require(Claim.of(options.config, options.kernel_check), checked.card)
    code_notes = save_generated_code(
        folder / handoff.CODE,
        of_packages=checked.cell.config.wrapper == "aoti",
        # The trials that narrow a failure down are no part of the model.
        is_wanted=lambda: not read_json(folder / handoff.VERDICT),
    )
    # This list grows while the model compiles.
    build_notes = [] if checked.stock_build else use_fast_build((folder / handoff.FAST_BUILD).touch)
    if checked.pytest_setup:
        announce(Phase.FIXTURES)
    log = line_log()
    recording = recording_footprint(log, checked.cell.id, folder) if log else None
    with recording or contextlib.nullcontext(), contextlib.ExitStack() as fixture_setup:
        fixture_setup.enter_context(sources.noting_reads(files_read))
        try:
            result = with_loader(checked, folder, check)
        except FixtureTrouble as error:
            result = Result(Status.INFRA_ERROR, str(error))
    result.notes += [*code_notes, *build_notes]
    if open_device(checked.cell.config.device, checked.card).ran_out_of_memory():
        (folder / handoff.CARD_WAS_FULL).touch()
    write_json(folder / handoff.SOURCES, sources.list_sources(checked, files_read, folder))
    return result.clipped().to_dict()


def _diagnose(
    folder: Path, job: dict[str, Any], failure: dict[str, Any], work: str, step: str
) -> None:
    from ..compiler.cpp_builds import build_atomically
    from ..diagnosis.steps import Steps
    from .cells import Loader, open_for_diagnosis, with_loader

    build_atomically()
    write_json(folder / handoff.PHASE, Phase.DIAGNOSING)
    result = Result.from_dict(failure)
    failed = Job.from_dict(job).narrowed_to(result)
    failed.learn_credentials()

    def take_step(load: Loader) -> None:
        open_check = functools.partial(open_for_diagnosis, loader=load, trigger=result.trigger)
        getattr(Steps(failed, result, Path(work), open_check), step)()

    with_loader(failed, folder, take_step)


def _precompile(folder: Path, wrappers: list[str]) -> None:
    from ..compiler import cpp_builds

    cpp_builds.build_atomically()
    cpp_builds.share_header_lookups(folder.parent)
    cpp_builds.precompile_headers(wrappers)


def _prove(
    folder: Path, claim: dict[str, Any], proofs: str, platform: dict[str, str]
) -> str | None:
    """Return why the check does not work on this torch, if it does not."""
    from ..compiler import cpp_builds
    from .disk_proofs import DiskProofs

    try:
        cpp_builds.build_atomically()
        cpp_builds.share_header_lookups(folder.parent)
        DiskProofs(Path(proofs), platform).require(Claim.from_dict(claim))
    except BrokenEnvironment as error:
        return str(error)
    return None


def _ask(folder: Path, question: str, **arguments: Any) -> Any:
    from . import probe

    return getattr(probe, question)(**arguments)


_TASKS: dict[str, Any] = {
    "check": _check,
    "diagnose": _diagnose,
    "precompile": _precompile,
    "prove": _prove,
    "ask": _ask,
}

if __name__ == "__main__":
    main(Path(sys.argv[1]))
