"""The entry point. It declares the options, and loads the rest only for a run that has cells."""

import os
from collections.abc import Generator, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import pytest

from ..core.cell import Cell
from ..core.configuration import AXES
from ..core.suites import SUITES
from ..core.workload import declaration_of
from . import options

if TYPE_CHECKING:
    from .session import AccuracySession

_SESSION = pytest.StashKey["AccuracySession"]()
_TAKEN_ALIASES = pytest.StashKey[list[str]]()
# Only under --watch-compiled, which has the results folder itself.
_FOLDER_OF_CELLS = pytest.StashKey[Path]()
_RUN_ID = pytest.StashKey[str]()
_SHARED = "inductor_accuracy"
_WATCH = "inductor_watch_compiled"
_FOR_WATCHING = (_WATCH, "inductor_results_dir", "inductor_diagnose", "inductor_diagnose_timeout")
# With these options, workers exchange messages with the controlling process from their start.
_NEED_A_SESSION = ("changed", "budget", "confirm", "diagnose")
# An argument that selects built-in cells starts with a suite's name or its catalog file.
_ANCHORS = {
    anchor
    for name, suite in SUITES.items()
    for anchor in (name, suite.upstream_name or name, f"{name}.toml")
}


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    yield
    early_config.stash[_TAKEN_ALIASES] = options.add_typed_aliases(parser, args)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    shared = getattr(config, "workerinput", {}).get(_SHARED, {})
    config.stash[_RUN_ID] = shared.get("run_id") or os.urandom(6).hex()
    if config.getoption("help"):
        return
    is_watching = config.getoption(_WATCH) or config.getini(_WATCH)
    # Beside --watch-compiled, these do not ask for the built-in cells.
    neutral = _FOR_WATCHING if is_watching else ()
    typed = any(config.getoption(each.key) for each in options.OPTIONS if each.key not in neutral)
    if is_watching and not config.getoption("collectonly"):
        _watch_tests(config)
    pasted = any(_may_be_ours(argument) for argument in config.args)
    selects = pasted or any(
        config.getoption(f"inductor_{name}") for name in ("suite", "model", *AXES)
    )
    rerun = [] if selects else _last_failures(config)
    if typed or pasted or rerun:
        _session(config).select_built_in_cells(rerun)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Any:
    if declared := declaration_of(obj):
        return _session(collector.config).collect_own_models(collector, name, obj, declared.axes)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """pytest asks no plugin about the methods of a TestCase, so one could pass unchecked."""
    if isinstance(item, pytest.Function) and declaration_of(item.obj):
        pytest.fail(
            f"{item.name} was collected as an ordinary test, which checks no model. "
            "In a unittest.TestCase, call assert_compiles_accurately instead of accuracy_model",
            pytrace=False,
        )


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    stash = node.config.stash
    # A worker on another machine or in another folder needs a session to send it expected files.
    is_elsewhere = not node.gateway.spec.popen or node.gateway.spec.chdir
    if is_elsewhere or any(node.config.getini(f"inductor_{name}") for name in _NEED_A_SESSION):
        _session(node.config)
    shared = stash[_SESSION].share_with_worker(node) if _SESSION in stash else {}
    node.workerinput[_SHARED] = {"run_id": stash[_RUN_ID], **shared}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any, ids: Sequence[str]) -> None:
    """Under xdist, this is how the controlling process first learns of users' own models."""
    if any(Cell.from_id(node_id) for node_id in ids):
        _session(node.config).start(ids)


def _session(config: pytest.Config) -> "AccuracySession":
    if _SESSION not in config.stash:
        from .session import AccuracySession

        taken = config.stash.get(_TAKEN_ALIASES, [])
        folder = config.stash.get(_FOLDER_OF_CELLS, None)
        config.stash[_SESSION] = AccuracySession(config, config.stash[_RUN_ID], taken, folder)
        config.pluginmanager.register(config.stash[_SESSION], "inductor-accuracy-session")
    return config.stash[_SESSION]


def _watch_tests(config: pytest.Config) -> None:
    from .watched_tests import WatchedTests

    config.pluginmanager.register(plugin := WatchedTests(config), "inductor-accuracy-watch")
    config.stash[_FOLDER_OF_CELLS] = plugin.folder / "cells"


def _may_be_ours(argument: str) -> bool:
    anchor, colons, _ = argument.partition("::")
    return PurePath(anchor).name in _ANCHORS and bool(colons or anchor.endswith(".toml"))


def _last_failures(config: pytest.Config) -> list[str]:
    """Return the ids that `--lf` will rerun, or none if there is no cell among them."""
    if not config.getoption("lf", False):
        return []
    failed = list(config.cache.get("cache/lastfailed", {}))
    return failed if any(Cell.from_id(node_id) for node_id in failed) else []
