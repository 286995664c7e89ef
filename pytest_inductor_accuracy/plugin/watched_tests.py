"""`--watch-compiled`: watches each of the project's own tests. It imports torch only if they do."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..core.errors import NO_FIT, InputError, describe_error
from ..core.pausing import is_paused
from ..core.plumbing.shells import shell_command
from ..core.plumbing.text import for_terminal, list_some
from ..core.record import Record
from ..core.result import Status, as_percent
from ..core.sampling import Sampling
from ..results.findings import plural
from ..results.folder import ResultsFolder
from ..results.run_plan import RunPlan
from ..watch.closing import CHECKED_CALLS, MISSED_CALLS, describe_verdict, last_lines, report_on
from ..watch.startup.inductor_accuracy_tripwire import Tripwire
from .settings import read_diagnose_timeout, read_results_dir

if TYPE_CHECKING:
    from ..watch.stint import Stint

_SHARED = "inductor_accuracy_watch"
_TITLE = "--watch-compiled"
_TESTS_NAMED = 3


class WatchedTests:
    """The plugin of each pytest process. All of them write to the controlling one's folder.

    Only a wrong kernel or rewrite changes a test's outcome. If the watching fails, or can check
    nothing of what was compiled, the run as a whole fails.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._results: ResultsFolder | None = None
        try:
            self._diagnose_seconds = read_diagnose_timeout(config)
            if worker := getattr(config, "workerinput", None):
                self.folder = Path(worker[_SHARED])
            else:
                plan, working_dir = RunPlan([]), config.invocation_params.dir
                self._results = ResultsFolder(read_results_dir(config), working_dir, False, plan)
                self.folder = self._results.path
        except InputError as error:
            raise pytest.UsageError(for_terminal(str(error))) from None
        self._item: pytest.Item | None = None
        self._stint: Stint | None = None
        self._has_started = self._has_told = False
        self._problems: list[str] = []
        self._records: list[Record] = []
        self._hooks = contextlib.ExitStack()
        tripwire = Tripwire(self._start, self._complain)
        tripwire.lay()
        self._hooks.callback(tripwire.lift)
        config.add_cleanup(self._hooks.close)

    def _start(self) -> bool:
        """The hooks then stay, since a graph may be compiled for one test and run by another."""
        if is_paused():
            return False
        from ..kernels.live.watcher import the_watcher

        self._hooks.enter_context(the_watcher().installed())
        self._has_started = True
        self._begin()
        return True

    def _complain(self, error: Exception) -> None:
        why = f"{NO_FIT}: " * isinstance(error, ImportError | AttributeError)
        self._problems.append(f"the watching failed: {why}{describe_error(error)}")

    def _begin(self) -> None:
        if self._has_started and self._item:
            from ..watch.stint import Stint

            file, _, name = str(self._item.nodeid).partition("::")
            path, here = self._item.path, self._config.invocation_params.dir
            path = path.relative_to(here) if path.is_relative_to(here) else path
            repro = shell_command(["pytest", _TITLE, f"{path}::{name}"])
            self._stint = Stint(
                Sampling(),
                lambda: self.folder,
                repro,
                (file, name),
                complain=self._complain,
                diagnose_seconds=self._diagnose_seconds,
            )
            self._stint.begin()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._item = item
        try:
            return (yield)
        finally:
            self._end()
            self._item = None

    def _end(self) -> None:
        stint, self._stint, self._has_told = self._stint, None, False
        if stint:
            stint.end()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._end()  # Another plugin may run a test several times.
        self._begin()
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        return (yield from self._judging(item, "call"))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, Any, Any]:
        return (yield from self._judging(item, "teardown"))

    def _judging(self, item: pytest.Item, when: str) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        try:
            returned = yield
        except Exception:
            if news := self._news():
                item.add_report_section(when, _TITLE, news)
            raise
        if (news := self._news()) and self._has_told:
            pytest.fail(news, pytrace=False)
        elif news:
            item.add_report_section(when, _TITLE, news)
        return returned

    def _news(self) -> str:
        """A finding that has not been told yet, or else where a NaN came from."""
        if (stint := self._stint) is None or self._has_told:
            return ""
        stint.catch_up()
        stint.narrow_down()
        if not (stint.score.finding or stint.score.non_finite) or not (result := stint.result()):
            return ""
        self._has_told = result.status is Status.FAIL_ACCURACY
        return for_terminal(describe_verdict(result, self.folder))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if not node.gateway.spec.popen:
            raise pytest.UsageError(f"{_TITLE} needs its workers on this machine")
        node.workerinput[_SHARED] = str(self.folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._problems += getattr(node, "workeroutput", {}).get(_SHARED, [])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._results is None:
            self._config.workeroutput[_SHARED] = self._problems  # type: ignore[attr-defined]
            return
        try:
            self._records = report_on(self.folder)
            self._results.finish(self._records)
        except (InputError, OSError) as error:
            self._problems.append(f"the results could not be read or written: {error}")
        statuses = {record.result.status for record in self._records}
        if statuses == {Status.UNCHECKED}:
            self._problems.append("nothing was checked, though kernels were called")
        if (self._problems or Status.INFRA_ERROR in statuses) and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._results is None:
            return
        terminalreporter.section(_TITLE)
        for line in (*self._summary(), *last_lines(self.folder)):
            terminalreporter.write_line(for_terminal(line))
        for problem in dict.fromkeys(self._problems):
            terminalreporter.write_line(for_terminal(problem), red=True)

    def _summary(self) -> list[str]:
        results = [record.result for record in self._records]
        checked, missed = (
            sum(result.counters.get(name, 0) for result in results)
            for name in (CHECKED_CALLS, MISSED_CALLS)
        )
        lines = [f"{plural(len(results), 'test')} called kernels of torch.compile"]
        if calls := checked + missed:
            lines[0] += f"; {as_percent(checked / calls)} of {calls:,} kernel calls were checked"
        tests: dict[str, list[str]] = {}
        for record in self._records:
            result = record.result
            verdict = [f"{result.status}: {result.reason}"] * (result.status is not Status.PASS)
            for text in (*verdict, *(f"note: {note}" for note in result.notes)):
                tests.setdefault(text, []).append(f"{record.cell.suite}::{record.cell.model}")
        return lines + [f"{text}\n    in {list_some(t, _TESTS_NAMED)}" for text, t in tests.items()]
