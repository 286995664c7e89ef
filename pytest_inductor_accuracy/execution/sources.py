"""The files and libraries that a verdict rests on, so that --resume can tell when it is stale.

A child lists them. pytest's process stamps each with a digest or a version, and compares those.
"""

import builtins
import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from pytest_inductor_accuracy.execution.environment import CACHE_VARIABLE
from pytest_inductor_accuracy.job import Job

_PLUGIN = Path(__file__).parent.parent
_CODE_SUFFIXES = (".py", ".toml", ".h", ".so", ".dylib", ".dll", ".pyd")
# A package with more imported files than this, such as a checkout of torch, is listed as a folder.
_MOST_FILES_OF_A_PACKAGE = 20
# A larger file, such as a checkpoint, is known by its size and time.
_LARGEST_HASHED = 16 << 20
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_CACHE_VARIABLES = (CACHE_VARIABLE, "TRITON_CACHE_DIR")
_CHANGED_MEANWHILE = "changed during the run"


@contextlib.contextmanager
def noting_reads(paths: set[str]) -> Iterator[None]:
    """Adds the files that Python code opens to read, such as a model's config and weights."""
    real_open = builtins.open

    @functools.wraps(real_open)
    def noting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and "r" in mode:
            paths.add(str(Path(file).absolute()))
        return real_open(file, mode, *args, **kwargs)

    with (
        mock.patch.object(builtins, "open", noting_open),
        mock.patch.object(io, "open", noting_open),
    ):
        yield


def list_sources(job: Job, read: Iterable[str]) -> list[str]:
    """Absolute paths, and the names of installed libraries. Call it in the child."""
    installed = _installed_folders()
    # Generated kernels are imported as modules, but they follow from the sources.
    generated = _prefixes(filter(None, map(os.environ.get, _CACHE_VARIABLES)))
    by_package: dict[str, set[str]] = defaultdict(set)
    libraries = set()
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], _file_of(module)
        if file and file.startswith(installed):
            libraries.add(package)
        elif file and not file.startswith((f"{_PLUGIN}{os.sep}", *generated)):
            root = next((folder for folder in Path(file).parents if folder.name == package), file)
            by_package[str(root)].add(file)
    unwatched = (*installed, *generated, *_NOT_DATA)
    found = {*_named_by(job), *(path for path in read if not path.startswith(unwatched))}
    for root, files in by_package.items():
        found.update([root] if len(files) > _MOST_FILES_OF_A_PACKAGE else files)
    if not job.cell.built_in:  # The versions behind a built-in model are part of its platform.
        found.update(libraries - sys.stdlib_module_names)
    return sorted(found)


def stamp_all(sources: Iterable[str], started: float) -> dict[str, str]:
    """`started` is when the run did: of a file written since, a cell may have either version."""
    stamps = {source: _stamp(source, started) for source in sources}
    return {source: stamp for source, stamp in stamps.items() if stamp}


def unchanged(stamps: Mapping[str, str], job: Job) -> bool:
    # The same id may stand for another file, as in a second checkout.
    if str(_PLUGIN) not in stamps or (job.file and job.file not in stamps):
        return False
    return all(_stamp(source) == stamp for source, stamp in stamps.items())


def _named_by(job: Job) -> Iterator[str]:
    """What the cell may die before it imports, or may read without Python's help."""
    yield str(_PLUGIN)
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
    # Not by getattr, which makes a lazy module import what it stands for.
    with contextlib.suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and os.path.isabs(file):  # noqa: PTH117
            return file
    return None


def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return _prefixes(folders)


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    """How the paths in these folders may start."""
    return tuple(f"{form}{os.sep}" for f in folders for form in (f, os.path.realpath(f)))


def _stamp(source: str, started: float | None = None) -> str:
    """Empty for a module whose distribution goes by another name."""
    path = Path(source)
    if not path.is_absolute():
        return _version(source)
    hashed = hashlib.sha256()
    try:
        for file in _code_in(path) if path.is_dir() else [path]:
            status = file.stat()
            if started is not None and status.st_mtime > started:
                return _CHANGED_MEANWHILE
            content = _digest(file, status.st_size, status.st_mtime_ns) if file.is_file() else ""
            hashed.update(os.fsencode(f"{file}:{content}"))
    except OSError:
        return "unreadable"
    return hashed.hexdigest()[:16]


def _code_in(folder: Path) -> list[Path]:
    paths = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return sorted(path for path in paths if path.suffix in _CODE_SUFFIXES and path.is_file())


@functools.cache
def _digest(file: Path, size: int, modified: int) -> str:
    if size > _LARGEST_HASHED:
        return f"{size} {modified}"
    return hashlib.sha256(file.read_bytes()).hexdigest()


@functools.cache
def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return ""
