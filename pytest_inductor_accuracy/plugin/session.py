"""The hooks of a run that has cells."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import pytest

from ..choosing.chooser import seconds_of
from ..choosing.past_runs import known_seconds
from ..core.cell import Cell
from ..core.errors import BrokenEnvironment, InputError, suggest
from ..core.plumbing.resources import usable_cores
from ..core.plumbing.text import for_terminal
from ..core.record import Record
from ..core.result import Status
from ..execution import schedule
from ..execution.machine import Machine
from ..expectations import mirror
from ..reports.terminal import choice_lines
from ..results.baseline import read_baseline
from ..results.findings import Findings
from ..results.folder import ResultsFolder, latest_folder
from ..results.run_plan import Choice, RunPlan
from ..results.saved import read_records
from . import nodes
from .chosen_cells import ChosenCells
from .controller import PAYLOAD, Controller
from .declared_models import expand, pasted_ids
from .item_order import CellItems
from .nodes import MARKER, CellItem
from .own_files import left_out_notice
from .preflight import check_device_names
from .progress import time_estimate
from .runner import Runner
from .selection import Selector, built_in_cells, own_configurations, pasted_configuration
from .settings import read_settings, share_expected

_SELECTION_HASH_LENGTH = 12


@contextlib.contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, BrokenEnvironment, OSError) as error:
        raise pytest.UsageError(for_terminal(str(error))) from None


class AccuracySession:
    """The plugin that collects cells. Each pytest process has one, including each xdist worker.

    It is made at the first sign of a cell: one of our options or ids, or a declared model. Then:

    1. The constructor reads the `Settings` and makes the `Runner`.
    2. `select_built_in_cells` picks the built-in cells, and `share_with_worker` sends them on.
    3. Collection turns those cells and the users' models into items, which are chosen from and
       sharded.
    4. `start` makes the `Controller`, in the controlling process only.
    5. After each cell, `pytest_runtest_makereport` puts its record on the test report.
    """

    @_usage_errors()
    def __init__(
        self,
        config: pytest.Config,
        run_id: str,
        taken_aliases: Sequence[str],
        results_dir: Path | None,
    ) -> None:
        """A `results_dir` takes the place of that of the options."""
        self._config = config
        self._taken_aliases = taken_aliases
        self._worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        self._cells: list[Cell] = []
        # Every model of each collected file, whether or not it is selected.
        self._own_models: dict[str, list[str]] = {}
        # The names given to --model that match one of those.
        self._matched_models: set[str] = set()
        self._notice: str | None = None
        self._left_out: list[str] = []
        self._rerun: Sequence[str] = ()
        self._controller: Controller | None = None
        self._in_other_shards = 0
        shared = self._worker.get(PAYLOAD, {}) if self._worker else {}
        self._settings = settings = read_settings(config, shared.get("expected"))
        self._results_dir = results_dir or settings.results_dir
        earlier: dict[str, Record] = {}
        if self._worker is not None:
            self._cells = [Cell.from_dict(cell) for cell in shared.get("cells", ())]
            earlier = {r.cell.id: r for r in map(Record.from_json, shared.get("earlier", ()))}
        elif settings.resume:
            self._results_dir = self._results_dir or latest_folder(config.invocation_params.dir)
            earlier = read_records(self._results_dir) if self._results_dir else {}
        self._baseline = None
        if settings.baseline and self._worker is None:
            self._baseline = read_baseline(settings.baseline)
        self._chosen = ChosenCells.unpack(shared["chosen"]) if shared.get("chosen") else None
        if (settings.changed or settings.budget) and self._worker is None:
            resumed = self._results_dir if settings.resume else None
            self._chosen = ChosenCells.from_files(settings, self._baseline, resumed)
        # In a worker, it leads to `_receive` in the controlling process.
        self._channel = shared.get("channel")
        self._collected: list[Cell] = []
        self._remote = False
        self._workers = workers = (
            self._worker["workercount"] if self._worker else len(config.getoption("tx", ()) or ())
        )
        machine = functools.partial(
            Machine,
            run_id,
            workers,
            settings.cold,
            bool(self._worker),
            settings.streams_output,
            settings.footprints,
        )
        self._runner = Runner(
            settings,
            machine,
            config.invocation_params.dir,
            earlier,
            shared.get("mirrored"),
            lambda record: self._send({"verdict": record.to_json()}),
        )
        config.add_cleanup(self._runner.close)
        config.addinivalue_line("markers", f"{MARKER}(suite, model, mode, dtype, ...): a cell")

    @_usage_errors()
    def select_built_in_cells(self, rerun: Sequence[str]) -> None:
        """Pick the built-in cells, and remove their ids from the paths that pytest will collect.

        `rerun` holds the ids that failed last time, which --lf uses if there are no arguments.
        """
        config = self._config
        self._rerun = rerun
        explicit = config.args if config.args_source == pytest.Config.ArgsSource.ARGS else []
        ids = explicit or rerun
        selectors = [selector for argument in ids if (selector := Selector.parse(argument))]
        paths = [argument for argument in ids if Selector.parse(argument) is None]
        if not selectors and paths and "suite" not in self._settings.typed:
            return
        if explicit or not paths:
            config.args[:] = paths
        if self._worker is None:
            self._cells = built_in_cells(self._settings, selectors, self._runner.library_names)
            if not ids and not {"suite", "model"} & self._settings.typed:
                self._notice = left_out_notice(config)

    def share_with_worker(self, node: Any) -> dict[str, Any]:
        spec, folders = node.gateway.spec, self._settings.expected_dirs
        self._remote |= not spec.popen
        # Cells take minutes, and xdist's large batches would leave some workers idle:
        # https://github.com/pytest-dev/pytest-xdist/issues/855
        if self._cells and self._config.option.maxschedchunk is None:
            self._config.option.maxschedchunk = 1
        channel = node.gateway.newchannel()
        channel.setcallback(self._receive)
        return {
            "channel": channel,
            "chosen": self._chosen and self._chosen.pack(),
            "expected": share_expected(self._settings),
            "mirrored": None if spec.popen and not spec.chdir else list(map(mirror.pack, folders)),
            "cells": [cell.to_dict() for cell in self._cells],
            "earlier": [record.to_json() for record in self._runner.earlier.values()],
        }

    def _send(self, message: Mapping[str, str]) -> None:
        """Tell the controlling process what cannot wait for a test's report."""
        (self._channel.send if self._channel else self._receive)(message)

    def _receive(self, message: Mapping[str, str]) -> None:
        if "choice" in message and self._chosen:
            self._chosen.accept(Choice.from_dict(json.loads(message["choice"])))
        elif "verdict" in message and self._controller:
            self._controller.take_verdict(Record.from_json(message["verdict"]))

    @property
    def _choice(self) -> Choice | None:
        return self._chosen.choice if self._chosen else None

    def collect_own_models(
        self,
        collector: pytest.Module | pytest.Class,
        name: str,
        function: Any,
        axes: Mapping[str, tuple[str, ...]],
    ) -> list[Any]:
        settings, suite = self._settings, nodes.own_suite(collector)
        wanted = settings.models if "model" in settings.typed else ()
        failed = [old.partition("::")[2] for old in self._rerun if old.startswith(f"{suite}::")]
        ids = [*pasted_ids(collector), *failed]
        models = {}
        for own in expand(collector, name, function):
            self._own_models.setdefault(suite, []).append(own.name)
            self._matched_models.update(filter(own.is_called, wanted))
            if wanted and not any(map(own.is_called, wanted)):
                continue
            try:
                # An id runs its cell even if the options do not select that configuration.
                pasted = [pasted_configuration(c, settings) for c in own.configurations_in(ids)]
            except InputError as error:
                raise collector.CollectError(str(error)) from None
            try:
                selected = own_configurations(settings, axes)
            except InputError as error:  # The options leave it no cell; others may have some.
                self._left_out.append(f"{own.name}: {error}")
                selected = []
            models[own] = [*selected, *pasted]
        return nodes.own_nodes(collector, name, models, ids, self._runner)

    @_usage_errors()
    def start(self, node_ids: Sequence[str]) -> None:
        """Called in the controlling process, with everything that pytest is about to run."""
        if self._controller or self._worker:
            return
        backend = self._settings.variants.backend
        cells = [cell for node_id in node_ids if (cell := Cell.from_id(node_id, backend))]
        if not self._remote:
            check_device_names(self._runner, cells)
        if cells and not self._config.getoption("collectonly"):
            self._tell_choice()
            self._controller = Controller(
                self._config,
                self._runner,
                cells,
                open_results=lambda: self._open_results(cells),
                baseline=self._baseline,
                local_workers=None if self._remote else max(1, self._workers),
                own_models=self._own_models,
            )
            self._config.pluginmanager.register(self._controller, "inductor-accuracy-controller")
            self._controller.hand_on(self._footprints_to_hand_on())

    def _tell_choice(self) -> None:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            for line in choice_lines(Findings([], choices=[self._choice] if self._choice else [])):
                terminal.write_line(for_terminal(line))

    def _footprints_to_hand_on(self) -> Iterator[tuple[str, bytes]]:
        if self._chosen and self._settings.footprints:
            yield from self._chosen.footprints_to_hand_on(*self._settings.shard or (1, 1))

    def _open_results(self, cells: Sequence[Cell]) -> ResultsFolder:
        config, settings = self._config, self._settings
        files = [PurePath(argument).name for argument in config.args if not self._cells]
        chosen = [[c.id for c in self._cells], files, config.option.keyword, config.option.markexpr]
        chosen += [settings.models, dict(settings.axes), settings.variants.name]
        # Shards that chose differently, as with different baselines, do not make up one job.
        chosen += [sorted(self._choice.chosen)] if self._choice else []
        selection = hashlib.sha256(repr(chosen).encode()).hexdigest()[:_SELECTION_HASH_LENGTH]
        plan = RunPlan([cell.id for cell in cells], *settings.shard or (1, 1), selection)
        plan = dataclasses.replace(plan, choice=self._choice)
        return ResultsFolder(self._results_dir, config.invocation_params.dir, settings.resume, plan)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            report.result += nodes.built_in_suites(collector, self._cells, self._runner)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        self._check_own_models(session, items)
        yield  # -k and other plugins select first.
        ours, ranked = CellItems(self._config, items), []
        if self._chosen and (by_id := {cell.id: cell for cell in ours.cells}):
            choice = self._chosen.choose(list(by_id.values()))
            self._send({"choice": json.dumps(choice.to_dict())})
            ranked = [by_id[cell] for cell in choice.chosen]
            ours.keep_only(set(ranked))
        if shard := self._settings.shard:
            cells = list(dict.fromkeys(ours.cells))
            self._in_other_shards = ours.keep_only(schedule.shard(cells, *shard))
        if self._worker and not ranked:
            built_in = [cell for cell in ours.cells if cell.built_in]
            ranked = schedule.order_for_workers(built_in, self._workers)
        ours.run_first(ranked)
        self._collected = ours.cells
        if self._worker:
            collected = {"in_other_shards": self._in_other_shards, "own_models": self._own_models}
            self._config.workeroutput[PAYLOAD] = collected  # type: ignore[attr-defined]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if collected := getattr(node, "workeroutput", {}).get(PAYLOAD):
            self._in_other_shards += collected["in_other_shards"]
            self._own_models.update(collected["own_models"])

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        """Print the notice here, because -q would hide it in `pytest_report_header`."""
        yield
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._notice:
            terminal.write_line(for_terminal(self._notice), yellow=True, bold=True)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._worker:
            return
        # A shard may be empty only because all the cells went to other shards.
        if self._in_other_shards and not self._controller:
            if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
                session.exitstatus = pytest.ExitCode.OK
            if not self._config.getoption("collectonly"):
                results = self._open_results([])
                results.add_files(self._footprints_to_hand_on())
                results.finish([])
        if self._choice and self._choice.problem and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _check_own_models(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        if self._worker or self._cells or session.testsfailed:
            return
        own_names = [name for names in self._own_models.values() for name in names]
        for name in self._settings.models if "model" in self._settings.typed else ():
            if name not in self._matched_models:
                hint = suggest(name, own_names)
                raise pytest.UsageError(f"unknown model {name!r} in the given paths.{hint}")
        if self._left_out and not any(isinstance(item, CellItem) for item in items):
            raise pytest.UsageError(*self._left_out)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if not session.testsfailed or self._config.getoption("continue_on_collection_errors"):
            # With pytest 7, xdist's controlling process has no `session.items`.
            items = getattr(session, "items", ())
            self.start([item.nodeid for item in items if isinstance(item, CellItem)])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not isinstance(item, CellItem) or call.when != "call":
            return report
        record = item.record
        # An xfail mark must not hide that the cell could not be checked at all.
        no_verdict = record is None or record.result.status is Status.INFRA_ERROR
        if no_verdict and hasattr(report, "wasxfail"):
            del report.wasxfail
            report.outcome = "failed"
        if record is not None:
            setattr(report, PAYLOAD, {"record": record.to_json(), "attachments": item.attachments})
            item.record, item.attachments = None, {}
            # Report a skip at the cell's suite, not at the line of this plugin that raised it.
            if isinstance(report.longrepr, tuple):
                report.longrepr = (item.cell.suite, 0, report.longrepr[2])
        return report

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for warning in self.pytest_report_header():
            terminalreporter.write_line(warning, red=True, bold=True)
        if not self._controller:
            self._tell_choice()
        elif self._choice and self._choice.problem:
            terminalreporter.write_line(self._choice.problem, red=True, bold=True)
        if self._collected and self._config.getoption("collectonly"):
            known = known_seconds(self._baseline) if self._baseline else {}
            known |= self._chosen.wishes.past.seconds if self._chosen else {}
            at_once = min(self._workers or usable_cores(), usable_cores())
            estimate = time_estimate(seconds_of(self._collected, known), known, at_once)
            terminalreporter.write_line(estimate)

    def pytest_report_header(self) -> list[str]:
        return [
            f"WARNING: {flag} belongs to another plugin or a conftest here, and does NOT apply to "
            f"accuracy cells. For those, use --inductor-{flag[2:]}."
            for flag in self._taken_aliases
        ]
