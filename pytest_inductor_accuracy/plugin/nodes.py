"""The pytest nodes: suite, model, cell."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from .. import catalog
from ..core.cell import Cell, split_parameters
from ..core.configuration import Configuration
from ..core.plumbing.grouping import group_by
from ..core.plumbing.text import for_terminal
from ..core.record import Record
from ..execution.machine import RunStopped
from ..reports.terminal import failure_text, status_line
from ..results.folder import log_path
from .declared_models import OwnModel
from .runner import Attachments, Runner

MARKER = "inductor_accuracy"

_LOG_CHARACTERS_SHOWN = 4000


class CellFailed(Exception):
    pass


class CellItem(pytest.Item):
    """The pytest item of one cell. It passes, skips, xfails or fails as the cell's record says."""

    def __init__(
        self, *, cell: Cell, runner: Runner, own: OwnModel | None, **arguments: Any
    ) -> None:
        # pytest finds the parameters only in an id that it is given whole, and --lf needs them.
        super().__init__(nodeid=cell.id, **arguments)
        self.cell = cell
        self.record: Record | None = None
        self.attachments: Attachments = {}
        self._runner = runner
        self._own = own
        # `dataclasses.asdict` copies each value, which is slow over thousands of cells.
        facts = {"suite": cell.suite, "model": cell.model, **vars(cell.config)}
        self.add_marker(getattr(pytest.mark, MARKER)(**facts))
        for mark in own.marks if own else ():
            self.add_marker(pytest.MarkDecorator(mark, _ispytest=True))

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
            self.record, self.attachments = self._runner.run(self.cell, self._own)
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
        line = self._own.line if self._own else 0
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
    """The collector of one model. For a user's function, `cells` maps each to its parameter set."""

    def __init__(
        self, *, cells: Mapping[Cell, OwnModel | None], runner: Runner, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._cells = cells
        self._runner = runner

    def collect(self) -> Iterator[CellItem]:
        for cell, own in self._cells.items():
            name = cell.config.name + split_parameters(cell.model)[1]
            yield CellItem.from_parent(self, name=name, cell=cell, runner=self._runner, own=own)


class Suite(pytest.Collector):
    """The collector of one built-in suite, which has no test file for pytest to find."""

    def __init__(self, *, cells: Sequence[Cell], runner: Runner, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._cells = cells
        self._runner = runner

    def collect(self) -> Iterator[Model]:
        for model, cells in group_by(self._cells, lambda cell: cell.model).items():
            yield Model.from_parent(
                self, name=model, cells=dict.fromkeys(cells), runner=self._runner
            )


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
        for suite, own in group_by(cells, lambda cell: cell.suite).items()
    ]


def own_suite(collector: pytest.Collector) -> str:
    return collector.nodeid.partition("::")[0] or collector.path.name


def own_nodes(
    collector: pytest.Collector,
    function: str,
    models: Mapping[OwnModel, Sequence[Configuration]],
    pasted: Collection[str],
    runner: Runner,
) -> list[Model]:
    """One collector has the cells of all parameter sets, whose ids differ only at their end.

    A set that an argument names, as in `file::function[parameters]`, gets one of that name.
    """
    suite = own_suite(collector)
    groups: dict[str, dict[Cell, OwnModel | None]] = {}
    for own, configs in models.items():
        cells = groups.setdefault(own.node_name if own.name in pasted else function, {})
        cells |= {Cell(suite, own.name, config): own for config in configs}
    nodeid = "::".join([suite, *collector.nodeid.split("::")[1:], function])
    return [
        Model.from_parent(collector, name=name, nodeid=nodeid, cells=cells, runner=runner)
        for name, cells in groups.items()
    ]
