"""Files that another process may read at any moment, or that an editor has saved again."""

import codecs
import contextlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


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


def decode(content: bytes) -> tuple[bytes, str, str]:
    """(byte-order mark, encoding, text)."""
    mark = next((mark for mark in _MARKS if content.startswith(mark)), b"")
    for encoding in (_MARKS.get(mark, "utf-8"), "cp1252"):
        try:
            return mark, encoding, content[len(mark) :].decode(encoding)
        except UnicodeDecodeError:
            continue
    return mark, "utf-8", content[len(mark) :].decode("utf-8", "surrogateescape")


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
