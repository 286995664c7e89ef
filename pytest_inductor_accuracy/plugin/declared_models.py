"""Expands a function that `accuracy_model` declared into models, as pytest would into tests."""

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from ..core.cell import split_parameters
from ..core.job import PytestSetup
from ..core.parameter_sets import as_tests
from .project_options import installed_packages, own_options


@dataclass(frozen=True, eq=False)
class OwnModel:
    """One parameter set of a declared function."""

    # `TestClass::function[parameters]`, and the same without the class.
    name: str
    node_name: str
    marks: list[pytest.Mark]
    file: Path
    module: str
    line: int
    pytest_setup: PytestSetup | None

    def is_called(self, name: str) -> bool:
        """Whether `--model` may name it so: with or without its class and its parameters."""
        return any(name in (own, split_parameters(own)[0]) for own in (self.name, self.node_name))

    def configurations_in(self, ids: Iterable[str]) -> Iterator[str]:
        """The names of the configurations that these ids, without their file, select for it.

        An id without parameters stands for all of them.
        """
        function, own_parameters = split_parameters(self.name)
        for names, parameters in map(split_parameters, ids):
            model, _, config = names.rpartition("::")
            if model == function and parameters in ("", own_parameters):
                yield config


def expand(collector: pytest.Module | pytest.Class, name: str, function: Any) -> Iterator[OwnModel]:
    """Has pytest build tests, which never run, to apply `parametrize` and find the fixtures."""
    module = collector.getparent(pytest.Module)
    assert module is not None
    classes = [node.name for node in collector.listchain() if isinstance(node, pytest.Class)]
    # This is lazy because it parses the command line again, which a plain function never needs.
    setup = functools.cache(lambda: _pytest_setup(collector.config, module.path))
    for test in as_tests(collector, name, function):
        own_setup = None
        if classes or _has_fixtures(test):
            own_setup = setup()
        elif hasattr(test, "callspec"):
            own_setup = dataclasses.replace(setup(), parameters=_literal(test.callspec.params))
        source = (module.path, module.obj.__name__, test.reportinfo()[1] or 0, own_setup)
        yield OwnModel("::".join([*classes, test.name]), test.name, test.own_markers, *source)


def pasted_ids(collector: pytest.Collector) -> Iterator[str]:
    """Yield the arguments that select something in the collector's file, without that path."""
    for argument in collector.config.args:
        file, colons, rest = argument.partition("::")
        path = collector.config.invocation_params.dir / file
        if colons and path.resolve() == collector.path.resolve():
            yield rest


def _literal(parameters: dict[str, Any]) -> str | None:
    with contextlib.suppress(Exception):
        if ast.literal_eval(text := repr(parameters)) == parameters:
            return text
    return None


def _has_fixtures(test: pytest.Function) -> bool:
    """Whether it asks for a fixture, or the project gives it one.

    Many installed plugins have an autouse fixture. That alone is not worth starting pytest for.
    """
    info = test._fixtureinfo
    # pytest makes a fixture of its own for each direct parameter.
    definitions = {n: d[-1].func for n, d in info.name2fixturedefs.items()}
    direct = {n for n, f in definitions.items() if f.__name__ == "get_direct_param_fixture_func"}
    if (
        set(info.argnames) - direct
        or any(test.iter_markers("usefixtures"))
        or test.config.getini("usefixtures")
    ):
        return True
    installed = installed_packages(test.config)
    xunit_style = ("_xunit_", "xunit_")  # pytest wraps setup_module and its like in fixtures.
    return any(
        name.startswith(xunit_style) or function.__module__.partition(".")[0] not in installed
        for name, function in definitions.items()
    )


def _pytest_setup(config: pytest.Config, file: Path) -> PytestSetup:
    """Pass on only pytest's collection options. Others could make a child overwrite a report."""
    option = config.option
    arguments = [str(file), f"--rootdir={config.rootpath}", f"--import-mode={option.importmode}"]
    arguments += [f"--config-file={config.inipath}"] * bool(config.inipath)
    arguments += [f"--confcutdir={option.confcutdir}"] * bool(option.confcutdir)
    arguments += ["--noconftest"] * option.noconftest
    arguments += [word for plugin in option.plugins for word in ("-p", plugin)]
    arguments += [f"--override-ini={setting}" for setting in option.override_ini or ()]
    return PytestSetup(arguments, own_options(config, file))
