"""The shell command that runs one cell again, under the conditions of this run."""

import ast
import contextlib
import os
from pathlib import Path

from ..core.cell import Cell
from ..core.plumbing.credentials import hide_in_options, hide_in_settings, without_credentials
from ..core.plumbing.shells import shell_command
from ..core.plumbing.variables import inherited_variables
from ..core.suites import SUITES
from .declared_models import OwnModel
from .settings import Settings


def rerun_command(cell: Cell, own: OwnModel | None, settings: Settings, working_dir: Path) -> str:
    """Return the command that reruns `cell`. `own` is None for a built-in model.

    Options are written as `--name=value`, because pytest takes a separate value that is a path for
    a test path when it picks the rootdir: https://github.com/pytest-dev/pytest/issues/8846
    """
    suite = _shortest(own.file, working_dir) if own else cell.suite
    words = ["pytest", suite + cell.id.removeprefix(cell.suite)]
    if not cell.config.backend.isidentifier():
        words.append(f"--inductor-backend={cell.config.backend}")
    if settings.chosen_ini:
        words.append(f"-c{_shortest(settings.chosen_ini, working_dir)}")
    # Even a default value is repeated if it was given: it may have overridden the ini file.
    if "seed" in settings.given:
        words.append(f"--inductor-seed={settings.seed}")
    for key, value in hide_in_settings(settings.inductor_config).items():
        words.append(f"--inductor-config={key}={_literal(value)}")
    for path, value in hide_in_settings(settings.torch_config).items():
        words.append(f"--inductor-torch-config={path}={_literal(value)}")
    if settings.stock_build:
        words.append("--inductor-stock-build")
    if not settings.kernel_check:
        words.append("--inductor-no-kernel-check")
    if "cell-timeout" in settings.given:
        words.append(f"--inductor-cell-timeout={settings.cell_timeout:g}")
    if "graph-breaks" in settings.given:
        words.append(f"--inductor-graph-breaks={settings.graph_breaks}")
    if "expected-dir" in settings.given:
        for folder in settings.expected_dirs:
            words.append(f"--inductor-expected-dir={_shortest(folder, working_dir)}")
    if checkout := settings.checkouts.get(cell.suite):
        option = SUITES[cell.suite].checkout_option
        words.append(f"--inductor-{option}={_shortest(checkout, working_dir)}")
    if own and own.pytest_setup:
        words += hide_in_options(own.pytest_setup.own_options)
    return shell_command(words, without_credentials(inherited_variables()).items())


def _shortest(path: Path, working_dir: Path) -> str:
    with contextlib.suppress(ValueError):  # Windows has no relative path to another drive.
        return min(Path(os.path.relpath(path, working_dir)).as_posix(), str(path), key=len)
    return str(path)


def _literal(value: object) -> str:
    """Write the value of a setting. Quote a string only if it would parse as a literal."""
    if isinstance(value, str) and value.lower() not in ("true", "false"):
        try:
            ast.literal_eval(value.capitalize())
        except (ValueError, SyntaxError):
            return value
    return repr(value)
