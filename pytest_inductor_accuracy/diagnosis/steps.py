"""The steps of a diagnosis, as a child runs them. Each saves its findings as it goes."""

import contextlib
import dataclasses
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..check.phases import CheckEnded
from ..check.strict import StrictCheck
from ..check.twins import twin_of
from ..core.job import Job
from ..core.plumbing.files import read_json, write_json
from ..core.plumbing.handoff import DIAGNOSIS, KERNEL_SCRIPT, SCRIPT, SUSPECT
from ..core.result import Diagnosis, Result, Status
from . import kernel_script, localise, script, stages
from .reruns import check_of_part, reconfigured, try_compiled

_LONGEST_QUOTE = 300
# Runs a script with pytest and this package blocked, to show that it needs neither.
_RUN_ALONE = (
    "import runpy, sys; sys.modules.update(pytest=None, pytest_inductor_accuracy=None); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


class Steps:
    """The steps of one diagnosis: `isolate_kernel`, `localise`, `run_script` and `find_stage`.

    Each has its own process, since it may crash or hang. Earlier findings are read from `work`.
    """

    def __init__(
        self,
        job: Job,
        failure: Result,
        work: Path,
        open_check: Callable[[Job], contextlib.AbstractContextManager[StrictCheck]],
    ) -> None:
        # Where the outputs are wrong, the search follows those, since a script must show them.
        self._job = dataclasses.replace(job, kernel_check=failure.passes_end_to_end)
        self._failure = failure
        self._work = work
        self._open_check = open_check
        self._found = Diagnosis.from_dict(read_json(work / DIAGNOSIS) or {})

    def isolate_kernel(self) -> None:
        with self._open_check(dataclasses.replace(self._job, kernel_check=True)) as given:
            check = twin_of(given)
            compiler = check.compiler(reconfigured(check.subject.options), self._failure.kernel)
            with compiler.active(), contextlib.suppress(CheckEnded):
                check.run_compiled(compiler)
        finding = compiler.kernel_check.finding if compiler.kernel_check else None
        if finding is None or finding.replay is None:
            self._note("no script for the kernel: it was not wrong by itself")
            return
        kernel_script.write(
            self._work, finding, finding.replay, bool(self._job.cell.config.emulate)
        )
        ran = self._run_alone(KERNEL_SCRIPT)
        if kernel_script.REPRODUCED not in ran.stdout:
            self._note(f"the kernel's script does not show the failure; {_ending(ran)}")

    def localise(self) -> None:
        with self._open_check(self._job) as whole:
            self._localise(whole)

    def _localise(self, whole: StrictCheck) -> None:
        self._write_script(whole, "", None)
        if self._failure.status is Status.CRASH:  # Any trial could kill this process.
            return
        trial = try_compiled(whole)
        if not trial.repeats(self._failure):
            strict = self._job.cell.config.protocol == "strict"
            self._note(f"it did not fail {'again' if strict else 'under the strict protocol'}")
            return
        self._write_script(whole, "", next(iter(trial.wrong), None))
        if whole.subject.workload.program or whole.subject.is_borrowed:
            self._note(
                "no submodule was looked for: that needs plain calls, and copies of the model"
            )
            return
        order = localise.modules_that_run(whole.subject)
        self._save(submodule="")
        self._save(layer=localise.first_wrong_layer(whole.subject, order, trial))
        parts = localise.failing_parts(whole.subject, order, self._found.layer, self._failure)
        for path, part, trial in parts:
            self._write_script(part, path, next(iter(trial.wrong), None))
            self._save(submodule=path)

    def run_script(self) -> None:
        ran = self._run_alone(SCRIPT)
        fails = script.shows(self._failure.status, ran.returncode, ran.stdout)
        self._save(script_fails=fails)
        if not fails:
            self._note(f"the script does not show the failure; {_ending(ran)}")

    def find_stage(self) -> None:
        path = self._found.submodule
        with self._open_check(self._job) as whole:
            stages.find_stage(
                (check_of_part(whole.subject, path) if path else None) or whole,
                self._failure,
                lambda stage: write_json(self._work / SUSPECT, stage),
                lambda stage: self._save(stage=stage),
            )

    def _run_alone(self, name: str) -> subprocess.CompletedProcess[str]:
        # Emulation needs this package, and a backend of the user's own may import it.
        config = self._job.cell.config
        alone = () if config.emulate or ":" in config.backend else ("-c", _RUN_ALONE)
        command = [sys.executable, "-u", *alone, name]
        ran = subprocess.run(command, cwd=self._work, capture_output=True, errors="replace")
        print(ran.stdout, ran.stderr)
        return ran

    def _write_script(self, part: StrictCheck, path: str, wrong: str | None) -> None:
        try:
            script.write(self._work, self._job, part, path, wrong)
        except script.CannotWrite as error:
            (self._work / SCRIPT).unlink(missing_ok=True)
            self._note(f"no script for {path or 'the whole model'}: {error}")

    def _note(self, note: str) -> None:
        self._save(notes=list(dict.fromkeys([*self._found.notes, note])))

    def _save(self, **found: Any) -> None:
        self._found = dataclasses.replace(self._found, **found)
        write_json(self._work / DIAGNOSIS, self._found.to_dict())


def _ending(ran: subprocess.CompletedProcess[str]) -> str:
    last = ((ran.stderr if ran.returncode else ran.stdout).splitlines() or [""])[-1]
    return f"it ended with: {last[:_LONGEST_QUOTE]}"
