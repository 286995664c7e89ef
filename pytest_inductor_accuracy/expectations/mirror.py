"""Copies the folders of expected files to an xdist worker on another machine."""

import fnmatch
import os
from collections.abc import Mapping
from pathlib import Path

from pytest_inductor_accuracy.expectations.lookup import ADVISORY_MARKER
from pytest_inductor_accuracy.expectations.platforms import OLDER_SUFFIX, PLATFORMS_FILE
from pytest_inductor_accuracy.expectations.table import SIZE_LIMIT

_PATTERNS = ("*.csv", PLATFORMS_FILE, f"*{OLDER_SUFFIX}", ADVISORY_MARKER)


def pack(folder: Path) -> dict[str, bytes]:
    paths = (
        Path(root, name)
        for root, _, names in os.walk(folder, followlinks=True)
        for name in names
        if any(fnmatch.fnmatch(name, pattern) for pattern in _PATTERNS)
    )
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file() and path.stat().st_size <= SIZE_LIMIT
    }


def unpack(files: Mapping[str, bytes], folder: Path) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
