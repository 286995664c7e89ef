"""`inductor-accuracy watch`: runs a job with each of its Python processes watched."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ..core.cell import Cell
from ..core.configuration import AS_GIVEN, DEFAULT_DIAGNOSE_SECONDS, Configuration
from ..core.errors import InputError
from ..core.failure import Failure, FailureKind
from ..core.plumbing.credentials import hide, hide_in_options
from ..core.plumbing.shells import shell_command
from ..core.record import Record
from ..core.result import Result, Status
from ..core.sampling import Sampling
from ..results.folder import ResultsFolder
from ..results.run_plan import RunPlan
from ..results.saved import RESULTS, read_records
from .closing import SUITE, describe_records, last_lines, report_on
from .ledger import LedgerLine, name_in_ids
from .orders import PROBLEM, Orders
from .signals import passing_signals_on

Tell = Callable[..., None]

_HEADING = "inductor-accuracy watch:"
_SECONDS_BETWEEN_LOOKS = 0.2
# A variable of the environment holds it, and the system limits the length of those.
_LONGEST_REPRO = 8000
# As a shell does, this is added to the number of a signal that ended the job.
_KILLED = 128


def watch_command(
    command: Sequence[str],
    sampling: Sampling,
    results_dir: Path | None,
    diagnoses: bool,
    tell: Tell,
) -> int:
    """Returns the exit code."""
    if (program := shutil.which(command[0])) is None:
        raise InputError(f"watch: there is no program {command[0]!r} that can be run")
    results = ResultsFolder(results_dir, Path.cwd(), False, RunPlan([]))
    folder, repro = results.path.resolve(), _repro(command, sampling)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        passing_signals_on() as pass_signals_on,
    ):
        orders = Orders(
            sampling, str(folder), scratch, repro, DEFAULT_DIAGNOSE_SECONDS if diagnoses else None
        )
        job = subprocess.Popen(
            command, executable=program, env=orders.environment(), close_fds=False
        )
        news = _News(folder, tell)
        while job.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(_SECONDS_BETWEEN_LOOKS)
            pass_signals_on(job)
            news.look()
        code = job.returncode if job.returncode >= 0 else _KILLED - job.returncode
        try:
            _add_own_results(folder, Path(scratch), command, repro)
            results.finish(records := report_on(folder))
        except (InputError, OSError) as error:
            tell(f"{_HEADING} the results could not be read or written: {error}")
            return code or 1
        tell(_HEADING, *describe_records(records, folder), *last_lines(folder))
    return code or int(any(record.result.status is not Status.PASS for record in records))


class _News:
    """Tells of a wrong kernel while the job still runs, which it may do for days."""

    def __init__(self, folder: Path, tell: Tell) -> None:
        self._folder, self._tell = folder, tell
        self._stamp = 0
        self._told: set[str] = set()

    def look(self) -> None:
        with contextlib.suppress(InputError, OSError):  # The end of the job reports these.
            if self._stamp == (stamp := (self._folder / RESULTS).stat().st_mtime_ns):
                return
            self._stamp = stamp
            records = read_records(self._folder).values()
            wrong = [each for each in records if each.result.status is Status.FAIL_ACCURACY]
            for record in wrong:
                if (name := record.cell.model) not in self._told:
                    self._told.add(name)
                    self._tell(f"{_HEADING} {name}: {record.result.reason}. The job goes on")
            if wrong:
                report_on(self._folder, is_last=False)


def _add_own_results(folder: Path, scratch: Path, command: Sequence[str], repro: str) -> None:
    """For what no process of the job could say for itself."""
    files = sorted(scratch.glob(f"*{PROBLEM}"))
    problems = dict.fromkeys(hide(path.read_text("utf-8", "replace")) for path in files)
    results = [Result(Status.INFRA_ERROR, problem) for problem in problems]
    if not (results or read_records(folder)):
        reason = (
            "nothing was checked, as no Python process of the job called a kernel of torch.compile"
        )
        results.append(Result(Status.NOT_COMPILED, reason, failure=Failure(FailureKind.NO_GRAPH)))
    name = name_in_ids(Path(command[0]).name)
    for result in results:
        cell = Cell(SUITE, name, Configuration(dtype=AS_GIVEN))
        LedgerLine(folder).put(Record(cell, result.clipped(), "failed", repro=repro))


def _repro(command: Sequence[str], sampling: Sampling) -> str:
    usual = vars(Sampling())
    options = (f"--{name}={n}" for name, n in vars(sampling).items() if n != usual[name])
    words = ["inductor-accuracy", "watch", *options, "--", *map(hide, hide_in_options(command))]
    text = shell_command(words)
    return text if len(text) <= _LONGEST_REPRO else ""
