"""Starts pytest inside the child, for a model that has parameters, fixtures or a class.

What a fixture does, such as patching a module or changing a setting, cannot be sent from another
process. So pytest collects the model's file once more here, and sets up that one function.
"""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import pytest

from ..core.boundary import hands_over
from ..core.errors import BrokenEnvironment, FixtureTrouble, describe_error
from ..core.job import Job
from ..core.parameter_sets import as_tests
from ..core.workload import declaration_of

# Gets a function that returns the builder, with its arguments bound. If the fixtures could not be
# set up, that function raises their error, so it counts as a failure to build the model.
Work = Callable[[Callable[[], "functools.partial[Any]"]], Any]


def run_with_fixtures(job: Job, folder: Path, work: Work) -> Any:
    assert job.pytest_setup is not None
    blanked = ("addopts", "filterwarnings", "log_file", "required_plugins")
    arguments = [
        *job.pytest_setup.arguments,
        *(f"--override-ini={key}=" for key in blanked),
        f"--override-ini=cache_dir={folder / 'pytest-cache'}",
        f"--basetemp={folder / 'pytest-temp'}",
        *("-s", "-qq", "--disable-warnings"),
        *job.pytest_setup.own_options,
    ]
    driver = _Driver(job, work)
    code = pytest.main(arguments, plugins=[driver])
    if driver.error is not None:
        raise driver.error
    if not driver.values:
        raise FixtureTrouble(
            f"in the cell's own process, pytest found no {job.cell.model} ({code!r}). The ids of "
            "its parameters must be the same in every process"
        )
    return driver.values[0]


class _Driver:
    """The plugin that takes the place of pytest's own loop over the tests."""

    def __init__(self, job: Job, work: Work) -> None:
        self._work = work
        self._collector = _AsTests(job.cell.model)
        self.values: list[Any] = []
        self.error: BaseException | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        # Of two hooks, the one that was registered later is asked first.
        config.pluginmanager.register(self._collector)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if (test := self._collector.found) is not None:
            try:
                self._run(test)
            except BaseException as error:
                self.error = error
        return True

    def _run(self, test: pytest.Function) -> None:
        # pytest's own process has judged the marks, and calls the conftests' hooks for each test.
        plugins = test.config.pluginmanager
        named = plugins.list_name_plugin()
        elsewhere = [p for name, p in named if name == "skipping" or name.endswith("conftest.py")]

        @hands_over
        def take(when: Literal["setup", "teardown"], **more: None) -> BaseException | None:
            hook = plugins.subset_hook_caller(f"pytest_runtest_{when}", elsewhere)
            return _reported(test, when, lambda: hook(item=test, **more))

        failure = take("setup")
        if isinstance(failure, pytest.FixtureLookupError):
            failure = BrokenEnvironment(failure.msg or f"there is no fixture {failure.argname!r}")

        @hands_over
        def builder() -> "functools.partial[Any]":
            if failure is not None:
                raise failure
            arguments = {name: test.funcargs[name] for name in test._fixtureinfo.argnames}
            return functools.partial(test.obj, **arguments)

        self.error = _reported(test, "call", lambda: self.values.append(self._work(builder)))
        if error := take("teardown", nextitem=None):
            traceback.print_exception(error)
            raise FixtureTrouble(f"a fixture's teardown raised {describe_error(error)}")


def _reported(
    test: pytest.Function, when: Literal["setup", "call", "teardown"], step: Callable[[], Any]
) -> BaseException | None:
    """Return what the step raised. Fixtures such as `tmp_path` rely on each step's report."""
    call = pytest.CallInfo.from_call(step, when)
    test.ihook.pytest_runtest_makereport(item=test, call=call)
    return call.excinfo.value if call.excinfo else None


class _AsTests:
    """Collects declared functions as ordinary tests, and keeps the cell's own."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.found: pytest.Function | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> Any:
        if declaration_of(obj) is None:
            return None
        tests = as_tests(collector, name, obj)
        for test in tests:
            if test.nodeid.partition("::")[2] == self._model:
                self.found = test
        return tests
