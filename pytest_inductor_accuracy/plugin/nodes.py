"""The pytest nodes: suite, model, cell."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.plumbing.text import for_terminal
from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.execution.machine import RunStopped
from pytest_inductor_accuracy.plugin.runner import Attachments, Runner
from pytest_inductor_accuracy.reports.terminal import failure_text, status_line
from pytest_inductor_accuracy.results.folder import log_path

MARKER = "inductor_accuracy"

_LOG_CHARACTERS_SHOWN = 4000


class CellFailed(Exception):
    pass


class CellItem(pytest.Item):
    """The pytest item of one cell, made by `Model.collect`.

    `runtest` gets a record from the `Runner`, and passes, skips, xfails or fails as the record
    says. `AccuracySession.pytest_runtest_makereport` then moves the record and its attachments
    onto the test report, which carries them to the `Controller`.
    """

    def __init__(
        self, *, cell: Cell, runner: Runner, builder: Any = None, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self.cell = cell
        self.record: Record | None = None
        self.attachments: Attachments = {}
        self._runner = runner
        self._builder = builder
        facts = {"suite": cell.suite, "model": cell.model, **dataclasses.asdict(cell.config)}
        self.add_marker(getattr(pytest.mark, MARKER)(**facts))

    def runtest(self) -> None:
        self.record, self.attachments = None, {}
        module = self.getparent(pytest.Module)
        source = (module.path, module.obj.__name__) if module else None
        try:
            self.record, self.attachments = self._runner.run(self.cell, source)
        except RunStopped:
            pytest.skip("the run was stopped before this cell's turn")
        record = self.record
        self._add_properties(record)
        if log := self.attachments.get(log_path(self.cell)):
            self.add_report_section(
                "call", "log of the cell", for_terminal(log.decode()[-_LOG_CHARACTERS_SHOWN:])
            )
        if record.outcome == "skipped":
            pytest.skip(for_terminal(record.result.reason))
        if record.outcome == "xfailed":
            # Under --runxfail, this call does nothing and the cell fails below.
            pytest.xfail(for_terminal(status_line(record)))
        if record.outcome != "passed":
            raise CellFailed(for_terminal(failure_text(record)))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CellFailed):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        line = self._builder.__code__.co_firstlineno - 1 if self._builder else 0
        # This name must not be the end of the node id, or `pytest -v` prints its dots as "::".
        return self.path, line, f"{self.cell.model} [{self.name}]"

    def _add_properties(self, record: Record) -> None:
        properties = {
            "status": record.result.status.value,
            "expected": record.expected,
            "resolution": record.result.resolution,
            "kernel_resolution": record.result.kernel_resolution,
            "kernel_coverage": record.result.kernel_coverage,
            "graph_breaks": record.result.counters.get("graph_breaks"),
            "resumed": record.resumed or None,
        }
        self.user_properties[:] = [
            *(entry for entry in self.user_properties if entry[0] not in properties),
            *(entry for entry in properties.items() if entry[1] is not None),
        ]


class Model(pytest.Collector):
    """The collector of one model, which yields a `CellItem` for each of its configurations.

    `Suite.collect` makes it for a built-in model. `own_model` makes it for a user's model, and
    passes the `accuracy_model` function as `builder`, whose marks then apply to every cell.
    """

    def __init__(
        self, *, cells: Sequence[Cell], runner: Runner, builder: Any = None, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._cells = cells
        self._runner = runner
        self._builder = builder
        for mark in getattr(builder, "pytestmark", ()):
            self.add_marker(pytest.MarkDecorator(mark, _ispytest=True))

    def collect(self) -> Iterator[CellItem]:
        for cell in self._cells:
            yield CellItem.from_parent(
                self, name=cell.config.name, cell=cell, runner=self._runner, builder=self._builder
            )


class Suite(pytest.Collector):
    """The collector of one built-in suite, which yields a `Model` for each selected model.

    Built-in suites have no test files for pytest to find, so `AccuracySession` makes these with
    `built_in_suites` and adds them to what pytest's root collector found.
    """

    def __init__(self, *, cells: Sequence[Cell], runner: Runner, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._cells = cells
        self._runner = runner

    def collect(self) -> Iterator[Model]:
        for model, cells in _group(self._cells, "model").items():
            yield Model.from_parent(self, name=model, cells=cells, runner=self._runner)


def built_in_suites(session: pytest.Session, cells: Sequence[Cell], runner: Runner) -> list[Suite]:
    return [
        Suite.from_parent(
            session,
            name=suite,
            nodeid=suite,
            path=catalog.list_path(suite),
            cells=own,
            runner=runner,
        )
        for suite, own in _group(cells, "suite").items()
    ]


def own_suite(module: pytest.Module) -> str:
    return module.nodeid or module.path.name


def own_model(
    module: pytest.Module, name: str, builder: Any, configs: Sequence[Configuration], runner: Runner
) -> Model:
    suite = own_suite(module)
    cells = [Cell(suite, name, config) for config in dict.fromkeys(configs)]
    return Model.from_parent(
        module, name=name, nodeid=f"{suite}::{name}", cells=cells, runner=runner, builder=builder
    )


def pasted_names(module: pytest.Collector, model: str) -> Iterator[str]:
    """Yield the configuration names in this model's ids on the command line.

    Such an id runs its cell even if the options do not select that configuration.
    """
    for argument in module.config.args:
        file, *names = argument.split("::")
        path = module.config.invocation_params.dir / file
        if len(names) == 2 and names[0] == model and path.resolve() == module.path.resolve():
            yield names[1]


def _group(cells: Iterable[Cell], by: str) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(getattr(cell, by), []).append(cell)
    return groups
