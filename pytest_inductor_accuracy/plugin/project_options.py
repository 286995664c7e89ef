"""Picks from the command line the options that a project's conftests and plugins declare."""

import argparse
import contextlib
import os
import shlex
from pathlib import Path
from typing import Any

import pytest

from ..core.plumbing.files import PACKAGE_FOLDER


def installed_packages(config: pytest.Config) -> set[str]:
    """The packages of pytest and of its installed plugins. Any other plugin is the project's."""
    plugins = config.pluginmanager.list_plugin_distinfo()
    names = (getattr(plugin, "__name__", "") for plugin, _ in plugins)
    return {"_pytest", PACKAGE_FOLDER.name, *(name.partition(".")[0] for name in names)}


def own_options(config: pytest.Config, file: Path) -> list[str]:
    """The words as they were given, for the options that apply to this test file."""
    parser = _Declarations(add_help=False, allow_abbrev=False)
    installed = installed_packages(config)
    for hook in config.pluginmanager.hook.pytest_addoption.get_hookimpls():
        is_conftest = hook.plugin_name.endswith("conftest.py")
        if is_conftest and Path(hook.plugin_name).parent not in file.parents:
            continue
        if hook.function.__module__.partition(".")[0] not in installed:
            given = {"parser": parser, "pluginmanager": config.pluginmanager}
            with contextlib.suppress(Exception):  # The hook may fail when it is called again.
                hook.function(*(given[name] for name in hook.argnames))
    words = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    words += map(str, config.invocation_params.args)
    others, own = parser.parse_known_args(words)[1], []
    for word in words:
        if others[:1] == [word]:
            del others[0]
        else:
            own.append(word)
    return own


class _Declarations(argparse.ArgumentParser):
    """Stands in for pytest's parser, which does not tell who declared an option."""

    def addoption(self, *flags: str, **details: Any) -> None:
        self.add_argument(*flags, **details)

    def getgroup(self, *details: Any, **more: Any) -> "_Declarations":
        return self

    def addini(self, *details: Any, **more: Any) -> None:
        pass
