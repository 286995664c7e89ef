"""The run as a whole, in the one pytest process that sees every result."""

from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_inductor_accuracy.errors import BrokenEnvironment, InputError
from pytest_inductor_accuracy.execution.environment import ignored_variables
from pytest_inductor_accuracy.expectations.update import Update, update_expectations
from pytest_inductor_accuracy.matrix import Cell
from pytest_inductor_accuracy.record import Record
from pytest_inductor_accuracy.reports.folder import ResultsFolder
from pytest_inductor_accuracy.reports.progress import Progress
from pytest_inductor_accuracy.reports.terminal import summary
from pytest_inductor_accuracy.result import Result, Status
from pytest_inductor_accuracy.runner import Runner

# The attribute of a test report that carries a record from a worker.
PAYLOAD = "inductor_accuracy"


class Controller:
    """A pytest plugin, registered once the cells to run are known. Creating it checks them."""

    def __init__(
        self, config: pytest.Config, runner: Runner, cells: Sequence[Cell], results: Path | None
    ) -> None:
        self._config = config
        self._runner = runner
        self._settings = runner.settings
        self._cells = {cell.id: cell for cell in cells}
        # A cell has several if another plugin reruns it.
        self._attempts: list[Record] = []
        self._marked_skips: set[str] = set()
        self._other_tests_ran = False
        self._failures = 0
        self._problems: list[str] = []
        self._update: Update | None = None
        self._check_before_running(cells)
        self._results = ResultsFolder(results, config.invocation_params.dir, self._settings.resume)
        self._progress = Progress(runner.machine.queue, len(cells))

    @property
    def _records(self) -> list[Record]:
        return list({record.cell.id: record for record in self._attempts}.values())

    def _check_before_running(self, cells: Sequence[Cell]) -> None:
        """What would fail every cell alike is said once."""
        runner = self._runner
        for cell in cells:
            runner.expectation(cell, {})  # Ahead of the slower questions.
        try:
            devices = {
                kind: runner.machine.describe(kind) for kind in {c.config.device for c in cells}
            }
            runnable = [cell for cell in cells if "absent" not in devices[cell.config.device]]
            backends = sorted({cell.config.backend for cell in runnable} - {"inductor"})
            keys = list(self._settings.inductor_config)
            if (keys or backends) and (
                problem := runner.machine.ask(
                    "find_option_problem", config_keys=keys, backends=backends
                )
            ):
                raise InputError(problem)
        except BrokenEnvironment as error:
            raise InputError(str(error)) from None
        for cell in runnable:
            device, config = devices[cell.config.device], cell.config
            runner.expectation(cell, device["platform"])
            builds_cpp = config.device == "cpu" or config.wrapper != "default"
            if config.backend == "inductor" and builds_cpp and device["compiler_problem"]:
                raise InputError(device["compiler_problem"])
        self._absent = {
            kind: found["absent"] for kind, found in devices.items() if "absent" in found
        }

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failures += report.failed
        if 0 < (self._config.getoption("maxfail") or 0) <= self._failures:
            self._runner.machine.stop_admitting()
        cell = self._cells.get(report.nodeid)
        if cell is None:
            self._other_tests_ran |= report.when == "call"
        elif payload := getattr(report, PAYLOAD, None):
            self._add(Record.from_dict(payload["record"]), payload["log"])
            delattr(report, PAYLOAD)
        elif report.skipped and report.when == "setup":
            self._marked_skips.add(cell.id)
            reason = str(report.longrepr[2] if isinstance(report.longrepr, tuple) else "by a mark")
            self._add(
                Record(cell, Result(Status.SKIPPED, reason.removeprefix("Skipped: ")), "skipped")
            )
        elif report.failed and report.when != "teardown":
            lost = Result(Status.INFRA_ERROR, "pytest lost the cell", report.longreprtext)
            self._add(Record(cell, lost, "failed"))

    def _add(self, record: Record, log: str = "") -> None:
        self._attempts.append(record)
        earlier = self._runner.earlier.get(record.cell.id)
        resumed = earlier is not None and earlier.result == record.result
        if record != earlier:
            self._results.append(record, log)
        self._progress.count(really_ran=bool(record.result.seconds) and not resumed)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._progress.stop()
        records = self._records
        self._results.finish(
            list({**self._runner.earlier, **{r.cell.id: r for r in records}}.values())
        )
        checkable = [record for record in records if record.cell.id not in self._marked_skips]
        for kind, reason in self._absent.items():
            if any(record.cell.config.device == kind for record in checkable):
                self._problems.append(f"nothing was checked on {kind}: {reason}")
        all_skipped = records and all(r.result.status is Status.SKIPPED for r in records)
        if all_skipped and not self._problems and (checkable or not self._other_tests_ran):
            self._problems.append("nothing was checked: every cell was skipped")
        if self._settings.update_expected:
            folders = self._settings.expected_dirs
            # Shipped rows change with each release, so one's own must be complete without them.
            layered = folders[-1:] if self._settings.default_expected_dirs else folders
            self._update = update_expectations(layered, self._attempts)
            self._problems += (f"not recorded: {refusal}" for refusal in self._update.refusals)
        if self._problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        write, records = terminalreporter.write_line, self._records
        terminalreporter.ensure_newline()
        terminalreporter.section("accuracy of torch.compile")
        for line in summary(records):
            write(line)
        if ignored := ignored_variables():
            write(f"ignored, as a cell's id decides: {', '.join(ignored)}", yellow=True)
        if self._update is not None:
            write(f"expectations updated: {len(self._update.changes)} changed")
            for change in self._update.changes:
                write(f"  {change}")
        write(f"results: {self._results.path}")
        if missing := len(self._cells) - len(records):
            write(f"{missing} cells did not run; add --resume to the command to go on", yellow=True)
        for problem in self._problems:
            write(problem, red=True)
