"""Warns when an option has switched a project from its own models to the built-in suites."""

import contextlib
import fnmatch
import glob
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from ..core.plumbing.shells import shell_command

# Limit the search, because the run may start in a huge tree such as a home folder.
_SEARCH_SECONDS = 2
_MOST_FILES_NAMED = 5


def left_out_notice(config: pytest.Config) -> str | None:
    """Return the warning, or None if the project has no models of its own."""
    here = config.invocation_params.dir
    patterns = config.getini("testpaths") if here == config.rootpath else []
    matches = (glob.glob(each, root_dir=here, recursive=True) for each in patterns)  # noqa: PTH207
    roots = [here / name for names in matches for name in sorted(names)] or [here]
    files = list(_files_with_models(roots, config))
    if not files:
        return None
    named = files if len(files) <= _MOST_FILES_NAMED else roots
    paths = [os.path.relpath(path, here) for path in named]
    return (
        "NOTE: with no path given, this runs the built-in suites and leaves out this project's own "
        "models. For those, run:\n"
        f"    {shell_command(['pytest', *paths, *config.invocation_params.args])}"
    )


def _files_with_models(roots: Iterable[Path], config: pytest.Config) -> Iterator[Path]:
    """Search the text of the test files, because importing them would import torch."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    for root in roots:
        for file in [root] if root.is_file() else _test_files(root, config, deadline):
            with contextlib.suppress(OSError):
                if b"accuracy_model" in file.read_bytes():
                    yield file


def _test_files(root: Path, config: pytest.Config, deadline: float) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        if time.monotonic() > deadline:
            return
        if "pyvenv.cfg" in names:
            subfolders.clear()
        passed_over = config.getini("norecursedirs")
        subfolders[:] = sorted(name for name in subfolders if not _matches(name, passed_over))
        wanted = config.getini("python_files")
        yield from (Path(folder, name) for name in sorted(names) if _matches(name, wanted))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
