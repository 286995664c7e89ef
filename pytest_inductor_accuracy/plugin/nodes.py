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
from pytest_inductor_accuracy.plugin.own_models import OwnModel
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
        self, *, cell: Cell, runner: Runner, own: OwnModel | None = None, **arguments: Any
    ) -> None:
        # pytest would not extend the id of a collector that has parameters.
        super().__init__(nodeid=cell.id, **arguments)
        self.cell = cell
        self.record: Record | None = None
        self.attachments: Attachments = {}
        self._runner = runner
        self._source = own.source if own else None
        facts = {"suite": cell.suite, "model": cell.model, **dataclasses.asdict(cell.config)}
        self.add_marker(getattr(pytest.mark, MARKER)(**facts))

    @property
    def ihook(self) -> Any:
        """A built-in cell's path is in this package, where no conftest of the project applies."""
        if not self.cell.built_in:
            return super().ihook
        # With no paths to collect, only the conftests for the whole project have been loaded.
        config = self.config
        return self.session.gethookproxy(config.rootpath) if config.args else config.hook

    def runtest(self) -> None:
        self.record, self.attachments = None, {}
        try:
            self.record, self.attachments = self._runner.run(self.cell, self._source)
        except RunStopped:
            pytest.skip("the run was stopped before this cell's turn")
        record = self.record
        self._add_properties(record)
        log = self.attachments.get(log_path(self.cell))
        if log and not self._runner.settings.streams_output:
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
        line = self._source.line if self._source else 0
        # This name must not be the end of the node id, or `pytest -v` prints its dots as "::".
        return self.path, line, f"{self.cell.model} [{self.cell.config.name}]"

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

    `Suite.collect` makes it for a built-in model. `own_nodes` makes it for a user's model, whose
    marks then apply to every cell.
    """

    def __init__(
        self,
        *,
        cells: Sequence[Cell],
        runner: Runner,
        own: OwnModel | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self._cells = cells
        self._runner = runner
        self._own = own
        _add_marks(self, own)

    def collect(self) -> Iterator[CellItem]:
        for cell in self._cells:
            yield CellItem.from_parent(
                self, name=cell.config.name, cell=cell, runner=self._runner, own=self._own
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


def own_suite(collector: pytest.Collector) -> str:
    return collector.nodeid.partition("::")[0] or collector.path.name


def own_nodes(
    collector: pytest.Collector,
    own: OwnModel,
    selected: Sequence[Configuration],
    pasted: Sequence[Configuration],
    runner: Runner,
) -> list[Model | CellItem]:
    """`pasted` are the configurations that ids on the command line ask for."""
    suite = own_suite(collector)
    cells = [Cell(suite, own.name, config) for config in dict.fromkeys([*selected, *pasted])]
    nodes: list[Model | CellItem] = []
    # pytest reads all that follows a "[" in an argument as part of one name. So the pasted cell of
    # a parametrized model stands beside its collector, under such a name.
    for config in dict.fromkeys(pasted) if "[" in own.name else ():
        cell = Cell(suite, own.name, config)
        cells.remove(cell)
        name = f"{own.node_name}::{config.name}"
        nodes.append(CellItem.from_parent(collector, name=name, cell=cell, runner=runner, own=own))
        _add_marks(nodes[-1], own)
    model = Model.from_parent(
        collector,
        name=own.node_name,
        nodeid=f"{suite}::{own.name}",
        cells=cells,
        runner=runner,
        own=own,
    )
    return [*nodes, model]


def _add_marks(node: Model | CellItem, own: OwnModel | None) -> None:
    for mark in own.marks if own else ():
        node.add_marker(pytest.MarkDecorator(mark, _ispytest=True))


def _group(cells: Iterable[Cell], by: str) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(getattr(cell, by), []).append(cell)
    return groups
