"""Lists the files and libraries that a cell used, so that --resume can notice a change."""

import builtins
import contextlib
import functools
import importlib.util
import io
import os
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from ..core.boundary import hands_over
from ..core.job import Job
from ..core.plumbing.files import PACKAGE_FOLDER
from ..core.plumbing.variables import CACHE_VARIABLE

# A package with more imported files than this, such as a checkout of torch, is listed as a folder.
_MOST_FILES_OF_A_PACKAGE = 20
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_CACHE_VARIABLES = (CACHE_VARIABLE, "TRITON_CACHE_DIR")


@contextlib.contextmanager
def noting_reads(paths: set[str]) -> Iterator[None]:
    """Add to `paths` each file that Python code opens to read, such as a config or weights."""
    real_open = builtins.open

    @functools.wraps(real_open)
    @hands_over
    def noting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and "r" in mode:
            paths.add(str(Path(file).absolute()))
        return real_open(file, mode, *args, **kwargs)

    with (
        mock.patch.object(builtins, "open", noting_open),
        mock.patch.object(io, "open", noting_open),
    ):
        yield


def list_sources(job: Job, read: Iterable[str], scratch: Path) -> list[str]:
    """Return the cell's sources, as absolute paths and the names of installed libraries.

    `scratch` is the child's temporary folder, which holds the `tmp_path` of fixtures.
    """
    installed = _installed_folders()
    # Leave out generated kernels: they are imported as modules, but derive from the other sources.
    generated = _prefixes(filter(None, [*map(os.environ.get, _CACHE_VARIABLES), str(scratch)]))
    by_package: dict[str, set[str]] = defaultdict(set)
    libraries = set()
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], _file_of(module)
        if file and file.startswith(installed):
            libraries.add(package)
        elif file and not file.startswith((f"{PACKAGE_FOLDER}{os.sep}", *generated)):
            root = next((folder for folder in Path(file).parents if folder.name == package), file)
            by_package[str(root)].add(file)
    unwatched = (*installed, *generated, *_NOT_DATA)
    found = {*_named_by(job), *(path for path in read if _is_data(path, unwatched))}
    for root, files in by_package.items():
        found.update([root] if len(files) > _MOST_FILES_OF_A_PACKAGE else files)
    # For a built-in model, the record's platform already has the versions of its libraries.
    if not job.cell.built_in:
        found.update(libraries - sys.stdlib_module_names)
    return sorted(found)


def _is_data(path: str, unwatched: tuple[str, ...]) -> bool:
    """Bytecode is left out, because pytest reads back its own when it sets up fixtures."""
    return not path.startswith(unwatched) and not path.endswith(".pyc")


def _named_by(job: Job) -> Iterator[str]:
    """Yield sources that could be missed: not yet imported at a crash, or read by native code."""
    yield str(PACKAGE_FOLDER)
    if job.file:
        yield job.file
    backend = job.cell.config.backend
    if ":" in backend:
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(backend.partition(":")[0].partition(".")[0])
            if spec and spec.origin:
                yield from spec.submodule_search_locations or [spec.origin]
    if job.cell.config.pretrained:
        yield from (str(p.absolute()) for p in Path(job.cell.model).glob("*") if p.is_file())


def _file_of(module: object) -> str | None:
    # Avoid getattr, because on a lazy module it would trigger the real import.
    with contextlib.suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and os.path.isabs(file):  # noqa: PTH117
            return file
    return None


def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return _prefixes(folders)


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    """Return the prefixes of paths in these folders, both as given and with symlinks resolved."""
    return tuple(f"{form}{os.sep}" for f in folders for form in (f, os.path.realpath(f)))
