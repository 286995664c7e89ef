"""Copies the folders of expected files to an xdist worker on another machine."""

from collections.abc import Mapping
from pathlib import Path

from ..core.plumbing.files import files_under
from .lookup import ADVISORY_MARKER
from .platforms import OLDER_SUFFIX, PLATFORMS_FILE
from .table import SIZE_LIMIT

_PATTERNS = ("*.csv", PLATFORMS_FILE, f"*{OLDER_SUFFIX}", ADVISORY_MARKER)


def pack(folder: Path) -> dict[str, bytes]:
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in files_under(folder, follow_links=True)
        if any(map(path.match, _PATTERNS)) and path.is_file() and path.stat().st_size <= SIZE_LIMIT
    }


def unpack(files: Mapping[str, bytes], folder: Path) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
