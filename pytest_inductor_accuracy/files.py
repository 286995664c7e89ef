"""Handling files that another process may read at any moment."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: bytes) -> None:
    path = path.resolve()  # Through a link, not over it.
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(content)
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path) -> Any:
    """None if the file is not there yet, or is gone."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, PermissionError):  # Windows denies a file that is being replaced.
        return None


def evict_oldest(files: Mapping[Path, os.stat_result], limit: int) -> list[Path]:
    """Delete the files unused for longest, until the rest fit. Returns the rest."""
    kept, total = [], 0
    for path in sorted(
        files, key=lambda p: max(files[p].st_atime, files[p].st_mtime), reverse=True
    ):
        total += files[path].st_size
        if total <= limit:
            kept.append(path)
        else:
            with contextlib.suppress(OSError):  # Windows keeps a file that is in use.
                path.unlink()
    return kept
