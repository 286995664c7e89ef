"""Stamps the files and libraries that a cell used, so that --resume can tell if they changed."""

import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..core.job import Job
from ..core.plumbing.files import PACKAGE_FOLDER, files_under

_CODE_SUFFIXES = (".py", ".toml", ".h", ".so", ".dylib", ".dll", ".pyd")
# A larger file, such as a checkpoint, is stamped by its size and modification time instead.
_LARGEST_HASHED = 16 << 20
_STAMP_LENGTH = 16
_CHANGED_MEANWHILE = "changed during the run"


def stamp_all(sources: Iterable[str], started: float) -> dict[str, str]:
    """Map each source to its stamp.

    A file modified after `started`, the start of the run, gets a stamp that never matches, because
    the cell may have read either version.
    """
    stamps = {source: _stamp(source, started) for source in sources}
    return {source: stamp for source, stamp in stamps.items() if stamp}


def unchanged(stamps: Mapping[str, str], job: Job) -> bool:
    # The stamps must be of this copy of the plugin and of the model's file. In a second checkout,
    # the same cell id refers to other files.
    if str(PACKAGE_FOLDER) not in stamps or (job.file and job.file not in stamps):
        return False
    return all(_stamp(source) == stamp for source, stamp in stamps.items())


def _stamp(source: str, started: float | None = None) -> str:
    """A digest of a file or folder, or the version of a library, or "" if that is not known."""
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
    return hashed.hexdigest()[:_STAMP_LENGTH]


def _code_in(folder: Path) -> list[Path]:
    return sorted(p for p in files_under(folder) if p.suffix in _CODE_SUFFIXES and p.is_file())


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
