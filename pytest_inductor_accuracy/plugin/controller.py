"""The run as a whole, in the one pytest process that sees every result."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import pytest

from .. import catalog
from ..core.cell import Cell
from ..core.errors import BrokenEnvironment
from ..core.plumbing.resources import usable_cores
from ..core.plumbing.text import for_terminal
from ..core.plumbing.variables import ignored_variables
from ..core.record import Record
from ..core.result import Result, Status
from ..core.suites import SUITES
from ..expectations.lookup import ExpectedFolder
from ..expectations.update import Update, update_expectations
from ..reports.terminal import list_files, summary
from ..reports.writing import write_reports
from ..results.baseline import Baseline
from ..results.findings import Findings, absent_devices, plural
from ..results.folder import ResultsFolder
from .preflight import check_machine
from .progress import Progress, long_run_warning
from .runner import Attachments, Runner
from .unmatched import unmatched_rows

# The attribute of a test report that carries a record from a worker.
PAYLOAD = "inductor_accuracy"


class Controller:
    """The plugin that gathers every cell's record. It never exists in an xdist worker.

    1. The constructor checks the expected files and the machine, and opens the results folder.
    2. `pytest_runtest_logreport` appends each record to that folder as it arrives.
    3. `pytest_sessionfinish` updates the expected files if asked to, and writes the reports.
    4. `pytest_terminal_summary` prints the findings.
    """

    def __init__(
        self,
        config: pytest.Config,
        runner: Runner,
        cells: Sequence[Cell],
        open_results: Callable[[], ResultsFolder],
        baseline: Baseline | None,
        local_workers: int | None,
        own_models: Mapping[str, Collection[str]],
    ) -> None:
        """`local_workers` is None if any worker is remote, since this machine may then lack torch.

        `own_models` maps each collected file to its models. Under xdist, the session fills it in
        only as the workers end.
        """
        self._own_models = own_models
        self._baseline = baseline
        self._config = config
        self._runner = runner
        self._settings = runner.settings
        self._cells = {cell.id: cell for cell in cells}
        # A cell has several records here if another plugin reruns it.
        self._attempts: list[Record] = []
        self._marked_skips: set[str] = set()
        self._other_tests_ran = False
        self._failures = 0
        self._problems: list[str] = []
        # The cells of the folder's plan that have no result.
        self._lost: list[str] = []
        self._write_errors: dict[str, OSError] = {}
        self._write_lock = threading.Lock()
        self._update: Update | None = None
        self._findings = Findings([])
        # Check the expected files first, because probing the compiler takes seconds.
        for cell in cells:
            runner.expectation(cell, {})
        to_run = [cell for cell in cells if not _has_verdict(runner.earlier.get(cell.id))]
        if local_workers:
            check_machine(runner, cells)
            to_run = [cell for cell in to_run if not self._will_be_skipped(cell)]
            self._warn_if_long(to_run, min(local_workers, usable_cores()))
        self._results = open_results()
        tickets = runner.machine.queue.tickets if local_workers else list
        # Progress lines would disturb a debugger's prompt.
        quiet = self._settings.streams_output and local_workers == 1 and os.isatty(0)
        self._progress = Progress(tickets, cells, to_run, quiet)

    @property
    def _records(self) -> list[Record]:
        return list({record.cell.id: record for record in self._attempts}.values())

    def _will_be_skipped(self, cell: Cell) -> bool:
        if self._runner.machine.reason_to_skip(cell):
            return True
        checkout = SUITES[cell.suite].checkout if cell.built_in else None
        if checkout is None or catalog.recipe(cell.suite, cell.model).library:
            return False
        # A model without a recipe can come only from its suite's checkout.
        return not (cell.suite in self._settings.checkouts or catalog.is_importable(checkout))

    def _warn_if_long(self, to_run: Sequence[Cell], at_once: int) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal and (warning := long_run_warning(to_run, at_once)):
            terminal.write_line(warning, yellow=True)

    # It runs first, so that the terminal and --junitxml get the paths that it adds to a failure.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failures += report.failed
        if 0 < (self._config.getoption("maxfail") or 0) <= self._failures:
            with contextlib.suppress(OSError):
                self._runner.machine.stop_admitting()
        cell = self._cells.get(report.nodeid)
        if cell is None:
            self._other_tests_ran |= report.when == "call"
        elif payload := getattr(report, PAYLOAD, None):
            record = Record.from_json(payload["record"])
            self._add(record, payload["attachments"])
            files = list_files(record, self._results.path) if report.failed else []
            if files and isinstance(report.longrepr, str):
                report.longrepr += for_terminal("\n\n" + "\n".join(files))
            delattr(report, PAYLOAD)
        elif report.skipped and report.when == "setup":
            self._marked_skips.add(cell.id)
            reason = str(report.longrepr[2] if isinstance(report.longrepr, tuple) else "by a mark")
            self._add(
                Record(cell, Result(Status.SKIPPED, reason.removeprefix("Skipped: ")), "skipped")
            )
        elif report.failed and report.when != "teardown":
            lost = Result(Status.INFRA_ERROR, "pytest got no result for it", report.longreprtext)
            self._add(Record(cell, lost.clipped(), "failed"))

    def _add(self, record: Record, attachments: Attachments | None = None) -> None:
        earlier = self._runner.earlier.get(record.cell.id)
        started = earlier.started if earlier and record.resumed else self._results.started
        record = dataclasses.replace(record, started=started)
        self._attempts.append(record)
        if record != earlier:
            with self._writing("some results"):
                self._results.append(record)
            with self._writing("some logs or scripts"):
                self._results.attach(record, attachments or {})
        self._progress.count(record)

    def take_verdict(self, record: Record) -> None:
        """Store and show a failure whose reruns and diagnosis are still to come.

        Under xdist, another thread calls this.
        """
        if not record.resumed:
            with self._writing("some results"):
                started = self._results.started
                self._results.append_early(dataclasses.replace(record, started=started))
        self._progress.tell_verdict(record)

    def hand_on(self, files: Iterable[tuple[str, bytes]]) -> None:
        with self._writing("the footprints of the cells that are left out"):
            self._results.add_files(files)

    @contextlib.contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        """Save a write error for the end of the run, so that a full disk does not stop cells."""
        try:
            with self._write_lock:
                yield
        except OSError as error:
            self._write_errors.setdefault(what, error)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._progress.stop()
        records = self._records
        checkable = [record for record in records if record.cell.id not in self._marked_skips]
        self._problems += absent_devices(records)
        all_skipped = records and all(r.result.status is Status.SKIPPED for r in records)
        if all_skipped and not self._problems and (checkable or not self._other_tests_ran):
            self._problems.append("nothing was checked: every cell was skipped")
        if self._settings.update_expected:
            # Leave out the shipped rows: they change with each release, so the user's files must
            # be complete without them.
            self._update = update_expectations(self._settings.own_expected_dirs, self._attempts)
            self._problems += (f"not recorded: {refusal}" for refusal in self._update.refusals)
        self._write_reports()
        self._problems += (
            f"{what} were not written to {self._results.path}: {error}"
            for what, error in self._write_errors.items()
        )
        if self._problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write_reports(self) -> None:
        """The report files cover earlier runs in the folder too; the terminal, only this run."""
        finished = {record.cell.id: record for record in self._records}
        only = self._cells if self._settings.shard else None
        unmatched = self._unmatched_rows()
        everything = {**self._runner.earlier, **finished}
        find = functools.partial(
            Findings,
            baseline=self._baseline,
            only=only,
            unmatched_rows=unmatched,
            folders=dict.fromkeys(everything, self._results.path),
            choices=[choice] if (choice := self._results.plan.choice) else [],
        )
        self._findings = find(finished.values())
        self._lost = [cell_id for cell_id in self._results.plan.cells if cell_id not in everything]
        with self._writing("the reports"):
            write_reports(self._results.path, find(everything.values(), self._lost))
        with self._writing("the files in upstream's format"):
            self._results.finish(list(everything.values()))

    def _unmatched_rows(self) -> list[str]:
        def library_names(suite: str) -> list[str]:
            try:
                return self._runner.library_names(suite)
            except (BrokenEnvironment, OSError):  # With remote workers, we may lack torch.
                return []

        folders = self._settings.own_expected_dirs
        return unmatched_rows(folders, self._records, self._own_models, library_names)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        def write(line: str, **colour: bool) -> None:
            terminalreporter.write_line(for_terminal(line), **colour)

        terminalreporter.ensure_newline()
        terminalreporter.section("accuracy of torch.compile")
        for line in summary(self._findings):
            write(line)
        rerun = [record.cell.id for record in self._records if not record.resumed]
        if stale := sum(_has_verdict(self._runner.earlier.get(cell_id)) for cell_id in rerun):
            verdicts = plural(stale, "earlier verdict")
            write(f"{verdicts} not reused: files or conditions have changed")
        if ignored := ignored_variables():
            names = ", ".join(ignored)
            write(f"variables ignored because they would override options: {names}", yellow=True)
        for folder in () if self._settings.default_expected_dirs else self._settings.expected_dirs:
            for path in ExpectedFolder(folder).unread_files():
                write(f"not read, as no cell looks for its row there: {path}", yellow=True)
        for line in self._update.lines() if self._update else ():
            write(line)
        write(f"results: {self._results.path}")
        if missing := len(self._cells) - len(self._records):
            write(f"{missing} cells did not run; add --resume to the command to go on", yellow=True)
        if left_out := len(set(self._lost) - self._cells.keys()):
            cells = plural(left_out, "cell")
            write(f"still without a result: {cells} of the earlier run", yellow=True)
        for problem in self._problems:
            write(problem, red=True)


def _has_verdict(earlier: Record | None) -> bool:
    return earlier is not None and earlier.result.status.recordable
