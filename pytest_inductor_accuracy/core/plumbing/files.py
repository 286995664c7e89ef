"""Reads and writes files that another process may read at any moment."""

import atexit
import contextlib
import errno
import json
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

PACKAGE_FOLDER = Path(__file__).parents[2]

_WRITABLE_BY_ANYONE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def own_sources() -> list[Path]:
    return sorted(path for kind in ("*.py", "*.toml") for path in PACKAGE_FOLDER.rglob(kind))


def write_atomically(path: Path, content: bytes) -> None:
    """An existing file keeps its owner and mode, and is not replaced if it is read-only."""
    path = path.resolve()  # A symbolic link stays, and its target is replaced.
    before = path.stat() if path.exists() else None
    # os.access() is always true for root, so the mode bits are checked too.
    if before and not (before.st_mode & _WRITABLE_BY_ANYONE and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content)
        if before is None or _take_over_permissions(temporary, before):
            temporary.replace(path)
        else:
            # Only root can change a file's owner, so overwrite another user's file in place.
            path.write_bytes(content)
    finally:
        temporary.unlink(missing_ok=True)


def _take_over_permissions(path: Path, original: os.stat_result) -> bool:
    status = path.stat()
    owner = (original.st_uid, original.st_gid)
    if sys.platform != "win32" and (status.st_uid, status.st_gid) != owner:
        try:
            os.chown(path, *owner)
        except PermissionError:
            return False
    path.chmod(stat.S_IMODE(original.st_mode))
    return True


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path) -> Any:
    """Return None if the file is not there yet, or is gone."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, PermissionError):  # Windows denies a file that is being replaced.
        return None


def temporary_folder(parent: Path | None) -> Path:
    """It is removed when this process ends, but not when one that was forked from it does."""
    folder, owner = Path(tempfile.mkdtemp(dir=parent)), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def files_under(folder: Path, follow_links: bool = False) -> Iterator[Path]:
    for root, _, names in os.walk(folder, followlinks=follow_links):
        yield from (Path(root, name) for name in names)


def evict_oldest(files: Mapping[Path, os.stat_result], limit: int) -> list[Path]:
    """Delete the least recently used files until the rest fit in `limit` bytes. Return the rest."""
    kept, total = [], 0
    for path in sorted(
        files, key=lambda p: max(files[p].st_atime, files[p].st_mtime), reverse=True
    ):
        total += files[path].st_size
        if total <= limit:
            kept.append(path)
        else:
            with contextlib.suppress(OSError):  # Windows cannot delete a file that is in use.
                path.unlink()
    return kept
