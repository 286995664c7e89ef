"""The steps of a diagnosis, as a child runs them. Each saves its findings as it goes."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..check.narrowing.allowance import Allowance
from ..check.narrowing.cures import find_cure, is_due_to_caches
from ..check.narrowing.graph_capture import captured_snippets
from ..check.narrowing.reruns import check_of_part, reconfigured, try_compiled
from ..check.phases import CheckEnded
from ..check.strict import StrictCheck
from ..check.twins import twin_of
from ..compiler.fast_build import use_fast_build
from ..core.job import Job
from ..core.plumbing.files import read_json, write_json
from ..core.plumbing.handoff import DIAGNOSIS, KERNEL_SCRIPT, SCRIPT, SHORT_SCRIPT, SUSPECT
from ..core.result import STALE_CACHE, Diagnosis, Result, Status
from . import kernel_script, localise, script, stages
from .running_scripts import Ran, ending_of, run_alone
from .short_script import short_script_shows, write_short_script
from .shrinker import Shrinker


class Steps:
    """The steps of one diagnosis. `execution/diagnosing.py` has their order.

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
        # A cure must satisfy the whole check, whose guard zones also catch a stray write.
        self._as_it_ran = job
        self._failure = failure
        self._work = work
        self._open_check = open_check
        self._found = Diagnosis.from_dict(read_json(work / DIAGNOSIS) or {})

    def try_caches(self) -> None:
        with self._open_check(self._as_it_ran) as whole:
            if is_due_to_caches(whole, self._failure, kernels_too=True):
                self._save(cure=STALE_CACHE)

    def shrink(self) -> None:
        use_fast_build(lambda: None)  # The script is then confirmed with the stock build.
        failure = self._failure.failure
        with self._open_check(self._job) as given:
            # Only the default wrapper shows a fault that only the kernel check sees.
            whole = twin_of(given) if self._failure.passes_end_to_end else given
            options = whole.subject.options
            smallest = Shrinker(options, self._failure, self._work, Allowance()).shrink(
                captured_snippets(whole, failure.step if failure else None),
                lambda smaller: self._save(operator=smaller.operator),
            )
            if smallest is None:
                self._note("no short script: no captured graph fails by itself")
                return
            try:
                write_short_script(self._work, smallest, options)
            except script.CannotWrite as error:
                self._note(f"no short script: {error}")

    def run_short_script(self) -> None:
        ran = self._run_alone(SHORT_SCRIPT)
        self._save(script_fails=(fails := short_script_shows(self._failure.status, ran)))
        if not fails:
            self._note(f"the short script does not show the failure; {ending_of(ran)}")

    def try_settings(self) -> None:
        with self._open_check(self._as_it_ran) as whole:
            cure = find_cure(whole, Allowance())
            # A failure that does not come again would seem cured by anything.
            if cure and try_compiled(whole).repeats(self._failure):
                self._save(cure=cure)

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
            self._note(f"the kernel's script does not show the failure; {ending_of(ran)}")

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
        self._save(layer=localise.first_wrong_layer(whole.subject, order, trial))
        parts = localise.failing_parts(whole.subject, order, self._found.layer, self._failure)
        for path, part, trial in parts:
            self._write_script(part, path, next(iter(trial.wrong), None))
            self._save(submodule=path)
        self._save(submodule=self._found.submodule or "")  # Only a finished search can say so.

    def run_script(self) -> None:
        ran = self._run_alone(SCRIPT)
        fails = script.shows(self._failure.status, ran.returncode, ran.stdout)
        self._save(script_fails=fails)
        if not fails:
            self._note(f"the script does not show the failure; {ending_of(ran)}")

    def find_stage(self) -> None:
        path = self._found.submodule
        with self._open_check(self._job) as whole:
            stages.find_stage(
                (check_of_part(whole.subject, path) if path else None) or whole,
                self._failure,
                lambda stage: write_json(self._work / SUSPECT, stage),
                lambda stage: self._save(stage=stage),
            )

    def _run_alone(self, name: str) -> Ran:
        ran = run_alone(self._work / name, self._job.cell.config)
        print(ran.stdout, ran.stderr)
        return ran

    def _write_script(self, part: StrictCheck, path: str, wrong: str | None) -> None:
        if self._found.script_fails:  # There is a short one.
            return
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
