"""Turns one cell into a judged record, in whichever pytest process was given it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.cell import Cell
from ..core.errors import BrokenEnvironment
from ..core.job import Job
from ..core.plumbing import handoff
from ..core.plumbing.credentials import hide_in_bytes, known_credentials
from ..core.plumbing.variables import inherited_variables
from ..core.record import Record
from ..core.result import Result, Status
from ..execution import stamps
from ..execution.diagnosing import can_be_diagnosed
from ..execution.machine import Machine, RunStopped
from ..expectations import mirror
from ..expectations.expectation import Expectation
from ..expectations.judge import judge
from ..expectations.lookup import ExpectedFolder, find_expectation
from ..results.folder import code_path, diagnosis_path, kernel_path, log_path
from .declared_models import OwnModel
from .rerun import rerun_command
from .settings import Settings

# Files for the results folder, by their paths within it.
Attachments = dict[str, bytes]


class Runner:
    """Runs the cells of one pytest process. For each cell, `run`:

    1. reuses the earlier verdict under --resume, or else runs the cell on the `Machine`;
    2. judges the result against its expected row;
    3. tells of an unexpected result, and confirms and diagnoses it, if the options ask for that;
    4. returns the record, with the files to store beside it.

    The `Machine` is made on first use, so that a run that only collects seldom needs one.
    """

    def __init__(
        self,
        settings: Settings,
        make_machine: Callable[[], Machine],
        working_dir: Path,
        earlier: Mapping[str, Record],
        mirrored: Sequence[Mapping[str, bytes]] | None,
        tell_verdict: Callable[[Record], None],
    ) -> None:
        """`mirrored` holds the files of each expected folder, for a worker that cannot see them."""
        self.settings = settings
        self.earlier = earlier
        self._make_machine = make_machine
        self._tell_verdict = tell_verdict
        self._working_dir = working_dir
        # Gives every name that a suite's library can build.
        self.library_names: Callable[[str], list[str]] = functools.cache(
            lambda suite: self.machine.ask("known_names", suite=suite)
        )
        paths = settings.expected_dirs
        self._folders = [ExpectedFolder(path) for path in paths]
        if mirrored is not None:
            copies = [mirror.unpack(files, self.machine.new_folder()) for files in mirrored]
            self._folders = list(map(ExpectedFolder, copies, paths))

    @functools.cached_property
    def machine(self) -> Machine:
        return self._make_machine()

    def close(self) -> None:
        if "machine" in vars(self):
            self.machine.close()

    def expectation(self, cell: Cell, platform: Mapping[str, str]) -> Expectation | None:
        folders = self._folders
        if not cell.built_in and self.settings.default_expected_dirs:
            # Skip the shipped rows. They include this project's examples/, and a user's file with
            # the same path must not match them.
            folders = folders[-1:]
        return find_expectation(folders, cell, platform)

    def run(self, cell: Cell, own: OwnModel | None) -> tuple[Record, Attachments]:
        """`own` is None for a built-in model."""
        settings, platform = self.settings, {}
        attachments: Attachments = {}
        footprint: Attachments = {}
        job, resumed = self._job(cell, own), False
        job.learn_credentials()
        try:
            platform = self.machine.describe(cell.config.device).get("platform", {})
            result = self._earlier_result(job, platform)
            resumed = result is not None
            if result is None:
                result, traces = self.machine.run(job, settings.cell_timeout)
                attachments = {f"{code_path(cell)}/{n}": code for n, code in traces.code.items()}
                footprint = dict(traces.footprint)
                if traces.log.strip() or result.status not in (Status.PASS, Status.SKIPPED):
                    attachments[log_path(cell)] = traces.log.encode()
                if result.kernel_source:
                    result.kernel_file = kernel_path(cell)
                    attachments[result.kernel_file] = result.kernel_source.encode()
        except (BrokenEnvironment, OSError) as error:
            result = Result(Status.INFRA_ERROR, str(error))
        result = result.without_credentials(known_credentials())
        expected = self.expectation(cell, platform)

        def record_of(result: Result) -> Record:
            judgement = judge(result, expected, settings.graph_breaks, settings.update_expected)
            return Record(
                cell,
                result,
                judgement.outcome,
                expected.text if expected else None,
                expected.origin if expected else None,
                judgement.surprise,
                expected_reason=expected.reason if expected else "",
                changed_counts=list(judgement.changed_counts),
                repro=rerun_command(cell, own, settings, self._working_dir),
                resumed=resumed,
                footprints=self.earlier[cell.id].footprints if resumed else job.footprints,
                **_conditions(job, platform),
            )

        is_unexpected = judge(result, expected, settings.graph_breaks).outcome == "failed"
        if is_unexpected and (len(result.reruns) < settings.confirm or self._diagnoses(result)):
            if (verdict := record_of(result)).outcome == "failed":
                self._tell_verdict(verdict)
            result = self._investigate(job, result, attachments)
            result = result.without_credentials(known_credentials())
        record = record_of(result)
        binary = (handoff.SCRIPT_DATA, handoff.SHORT_DATA, handoff.KERNEL_DATA)
        texts = (name for name in attachments if not name.endswith(binary))
        hidden = {name: hide_in_bytes(attachments[name]) for name in texts}
        return record, attachments | hidden | footprint

    def _diagnoses(self, result: Result) -> bool:
        is_wanted = self.settings.diagnose_timeout is not None
        return is_wanted and can_be_diagnosed(result) and not result.diagnosis

    def _investigate(self, job: Job, first: Result, attachments: Attachments) -> Result:
        """Add the reruns for --confirm and the diagnosis for --diagnose, unless already there."""
        settings, job = self.settings, dataclasses.replace(job, footprints=False)
        result = dataclasses.replace(first, reruns=list(first.reruns))
        afresh = dataclasses.replace(
            job, reuse=False, stock_build=True, narrows=False, trigger=first.trigger
        )
        # If a rerun or the diagnosis cannot finish, the cell still keeps its first result.
        with contextlib.suppress(RunStopped, BrokenEnvironment, OSError):
            while len(result.reruns) < settings.confirm:
                again, _ = self.machine.run(afresh, settings.cell_timeout)
                result.reruns.append(again.status)
            if settings.diagnose_timeout and self._diagnoses(result):
                result.diagnosis, files = self.machine.diagnose(
                    job, result, settings.diagnose_timeout
                )
                paths = {name: diagnosis_path(job.cell, name) for name in files}
                attachments.update({paths[name]: files[name] for name in files})
                result.diagnosis.script = paths.get(handoff.SCRIPT)
                result.diagnosis.kernel_script = paths.get(handoff.KERNEL_SCRIPT)
                result = result.with_what_was_diagnosed()
        return result

    def _earlier_result(self, job: Job, platform: Mapping[str, str]) -> Result | None:
        """Return the result that --resume can reuse: a verdict from these files and conditions."""
        earlier = self.earlier.get(job.cell.id)
        if earlier is None or not earlier.result.status.recordable:
            return None
        if dataclasses.replace(earlier, **_conditions(job, platform)) != earlier:
            return None
        if job.footprints and not earlier.footprints:
            return None
        if not stamps.unchanged(earlier.result.sources, job):
            return None
        timeout = earlier.result.status is Status.TIMEOUT
        more_time = timeout and self.settings.cell_timeout > earlier.result.seconds
        return None if more_time else earlier.result

    def _job(self, cell: Cell, own: OwnModel | None) -> Job:
        settings = self.settings
        checkout = str(settings.checkouts[cell.suite]) if cell.suite in settings.checkouts else None
        return Job(
            cell,
            settings.seed,
            settings.inductor_config,
            checkout,
            file=str(own.file) if own else None,
            module=own.module if own else None,
            pytest_setup=own.pytest_setup if own else None,
            reuse=True,
            torch_config=settings.torch_config,
            stock_build=settings.stock_build,
            kernel_check=settings.kernel_check and cell.config.protocol == "strict",
            footprints=settings.footprints,
        )


def _conditions(job: Job, platform: Mapping[str, str]) -> dict[str, Any]:
    return {
        "seed": job.seed,
        "inductor_config": job.inductor_config,
        "torch_config": job.torch_config,
        "own_options": job.pytest_setup.own_options if job.pytest_setup else [],
        "checkout": job.checkout,
        "stock_build": job.stock_build,
        "kernel_check": job.kernel_check,
        "environment": inherited_variables(),
        "platform": platform,
    }
