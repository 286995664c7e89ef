"""Starts pytest inside the child, for a model that has parameters, fixtures or a class.

What a fixture does, such as patching a module or changing a setting, cannot be sent from another
process. So pytest collects the model's file once more here, and sets up that one function.
"""

import base64
import functools
import pickle
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_inductor_accuracy.core.errors import BrokenEnvironment
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.parameter_sets import as_tests
from pytest_inductor_accuracy.core.workload import declaration_of

# Gets a function that returns the builder, with its arguments bound. If the fixtures could not be
# set up, that function raises their error, which so counts as one of building the model.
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
    ]
    driver = _Driver(job, work)
    code = pytest.main(arguments, plugins=[driver])
    if driver.error is not None:
        raise driver.error
    if not driver.values:
        raise BrokenEnvironment(
            f"in the cell's own process, pytest found no {job.cell.model} ({code!r}). The ids of "
            "its parameters must be the same in every process"
        )
    return driver.values[0]


class _Driver:
    """The plugin that takes the place of pytest's own loop over the tests."""

    def __init__(self, job: Job, work: Work) -> None:
        self._job = job
        self._work = work
        self._conftests_options: set[str] = set()
        self._collector = _AsTests(job.cell.model)
        self.values: list[Any] = []
        self.error: BaseException | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, parser: pytest.Parser) -> Generator[None, None, None]:
        before = set(vars(parser.parse_known_args([])))
        yield
        self._conftests_options = set(vars(parser.parse_known_args([]))) - before

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        assert self._job.pytest_setup is not None
        given = self._job.pytest_setup.options
        for name in self._conftests_options & given.keys():
            setattr(config.option, name, pickle.loads(base64.b64decode(given[name])))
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
        # A conftest's hooks for each test are called in pytest's own process, and only there.
        plugins = test.config.pluginmanager
        conftests = [p for name, p in plugins.list_name_plugin() if name.endswith("conftest.py")]
        set_up, tear_down = (
            plugins.subset_hook_caller(f"pytest_runtest_{step}", conftests)
            for step in ("setup", "teardown")
        )
        failure: BaseException | None = None
        try:
            set_up(item=test)
        except pytest.FixtureLookupError as error:
            failure = BrokenEnvironment(error.msg or f"there is no fixture {error.argname!r}")
        except BaseException as error:
            failure = error

        def builder() -> "functools.partial[Any]":
            if failure is not None:
                raise failure
            arguments = {name: test.funcargs[name] for name in test._fixtureinfo.argnames}
            return functools.partial(test.obj, **arguments)

        try:
            self.values.append(self._work(builder))
        finally:
            tear_down(item=test, nextitem=None)


class _AsTests:
    """Collects declared functions as ordinary tests, and keeps the one that the cell is of."""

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
