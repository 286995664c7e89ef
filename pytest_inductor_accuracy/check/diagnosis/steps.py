"""The steps of a diagnosis, as a child runs them. Each saves its findings as it goes."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from typing import Any

from pytest_inductor_accuracy.check.diagnosis import localise, script, stages
from pytest_inductor_accuracy.check.diagnosis.trials import check_of_part, quietly, try_compiled
from pytest_inductor_accuracy.check.faults import CellEnded
from pytest_inductor_accuracy.check.run import build_subject
from pytest_inductor_accuracy.check.strict import StrictCheck
from pytest_inductor_accuracy.execution.diagnosis import FINDINGS, SCRIPT, SUSPECT
from pytest_inductor_accuracy.files import read_json, write_json
from pytest_inductor_accuracy.job import Job
from pytest_inductor_accuracy.result import Diagnosis, Result, Status

# The script must do without these.
_RUN_ALONE = (
    "import runpy, sys; sys.modules.update(pytest=None, pytest_inductor_accuracy=None); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


class Steps:
    def __init__(self, job: Job, failure: Result, work: Path) -> None:
        self._job = job
        self._failure = failure
        self._work = work
        self._found = Diagnosis(**read_json(work / FINDINGS) or {})

    def localise(self) -> None:
        whole = self._whole_check()
        self._write_script(whole, whole, "", None)
        if self._failure.status is Status.CRASH:  # Each try would end the search.
            return
        trial = try_compiled(whole)
        if not trial.repeats(self._failure):
            strict = self._job.cell.config.protocol == "strict"
            self._note(f"it did not fail {'again' if strict else 'under the strict protocol'}")
            return
        self._write_script(whole, whole, "", next(iter(trial.wrong), None))
        order = localise.modules_that_run(whole.subject)
        self._save(submodule="")
        self._save(layer=localise.first_wrong_layer(whole.subject, order, trial))
        parts = localise.failing_parts(whole.subject, order, self._found.layer, self._failure)
        for path, part, trial in parts:
            self._write_script(whole, part, path, next(iter(trial.wrong), None))
            self._save(submodule=path)

    def run_script(self) -> None:
        # A backend of the user's own may need anything.
        alone = () if ":" in self._job.cell.config.backend else ("-c", _RUN_ALONE)
        command = [sys.executable, "-u", *alone, SCRIPT]
        ran = subprocess.run(command, cwd=self._work, capture_output=True, errors="replace")
        print(ran.stdout, ran.stderr)
        fails = script.shows(self._failure.status, ran.returncode, ran.stdout)
        self._save(script_fails=fails)
        if not fails:
            last = ((ran.stderr if ran.returncode else ran.stdout).splitlines() or [""])[-1]
            self._note(f"the script does not show the failure; it ended with: {last[:300]}")

    def find_stage(self) -> None:
        whole = self._whole_check()
        path = self._found.submodule
        stages.find_stage(
            (check_of_part(whole.subject, path) if path else None) or whole,
            self._failure,
            lambda stage: write_json(self._work / SUSPECT, stage),
            lambda stage: self._save(stage=stage),
        )

    def _whole_check(self) -> StrictCheck:
        """Strict under either protocol, since only that looks at every value."""
        job = self._job
        if job.cell.config.protocol != "strict":
            job = dataclasses.replace(job, shared_runs=None)
        try:
            return StrictCheck(build_subject(job, quietly), quietly)
        except CellEnded as ended:
            raise RuntimeError(f"{ended.result.status}: {ended.result.reason}") from None

    def _write_script(
        self, whole: StrictCheck, part: StrictCheck, path: str, wrong: str | None
    ) -> None:
        try:
            script.write(self._work, whole.subject, part, path, wrong)
        except script.CannotWrite as error:
            (self._work / SCRIPT).unlink(missing_ok=True)
            self._note(f"no script for {path or 'the whole model'}: {error}")

    def _note(self, note: str) -> None:
        self._save(notes=list(dict.fromkeys([*self._found.notes, note])))

    def _save(self, **found: Any) -> None:
        self._found = dataclasses.replace(self._found, **found)
        write_json(self._work / FINDINGS, dataclasses.asdict(self._found))
