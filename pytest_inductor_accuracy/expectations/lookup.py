"""The folders of expectations that a run uses, and each cell's row in them."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from ..core.cell import Cell
from ..core.errors import InputError
from ..core.plumbing.files import PACKAGE_FOLDER, files_under
from ..core.plumbing.text import list_some
from .expectation import Expectation
from .layouts import own as own_layout
from .layouts import pytorch as pytorch_layout
from .layouts import xpu as xpu_layout
from .platforms import Platform, difference, read_platforms
from .sheet import Place, Sheet

# In a folder that has this file, a row is enforced in full only on the platform where it was
# recorded. Elsewhere an improvement, a changed cause or a changed count is only a warning.
ADVISORY_MARKER = "ADVISORY"
_FILES_NAMED = 10


def shipped_folder() -> Path:
    """The shipped expected files: inside the package in a wheel, and beside it in a checkout."""
    package = PACKAGE_FOLDER.resolve()
    return package / "expected" if (package / "expected").is_dir() else package.parent / "expected"


class ExpectedFolder:
    """One folder of expected files, in our layout, PyTorch's or that of torch-xpu-ops.

    On a remote worker `path` is a copy, and messages name the original, `copy_of`.
    """

    def __init__(self, path: Path, copy_of: Path | None = None) -> None:
        self.path = path
        self.original = copy_of or path
        self._sheet = functools.cache(Sheet)
        self._platforms = functools.cache(read_platforms)

    @functools.cached_property
    def layout(self) -> str:
        if xpu_layout.holds(self.path):
            return "torch-xpu-ops"
        return "pytorch" if pytorch_layout.holds(self.path) else "own"

    def unread_files(self) -> list[Path]:
        """The CSV files that are never read, because their paths fit no layout."""
        return [path for path in self._csv_files if not self._has_place_for(path)]

    def require_known_layout(self) -> None:
        ours = filter(own_layout.names, self._csv_files)
        misplaced = (path for path in ours if own_layout.is_misplaced(self.path, path))
        unread = sorted(str(p.relative_to(self.path)) for p in {*self.unread_files(), *misplaced})
        if unread and len(unread) == len(self._csv_files):
            raise InputError(
                f"--expected-dir: no row would be read from {self.path}, since its CSV files are "
                f"in no known layout: {list_some(unread, _FILES_NAMED)}. Give the folder "
                "that has <suite>/<configuration>.csv, or files like inductor_timm_training.csv"
            )

    @functools.cached_property
    def _csv_files(self) -> list[Path]:
        paths = files_under(self.path, follow_links=True)
        return sorted(path for path in paths if path.suffix.lower() == ".csv")

    def _has_place_for(self, path: Path) -> bool:
        if path.parent != self.path and own_layout.names(path):
            return True
        # In other projects' layouts, subfolders hold the files of other platforms.
        theirs = {"pytorch": pytorch_layout, "torch-xpu-ops": xpu_layout}.get(self.layout)
        return theirs is not None and bool(theirs.names(path))

    def locate(self, cell: Cell, platform: Platform) -> Place | None:
        own = own_layout.locate(self.path, cell)
        if not cell.built_in or self.layout == "own" or own.path.exists():
            return own
        if self.layout == "pytorch":
            return pytorch_layout.locate(self.path, cell, rocm="rocm" in platform)
        return xpu_layout.locate(self.path, cell)

    def find(self, cell: Cell, platform: Platform) -> Expectation | None:
        place = self.locate(cell, platform)
        if place is None:
            return None
        sheet = self._sheet(place)
        recorded = self._platforms(place.path).get(cell.model)
        rows = sheet.rows(cell.model, any_case=cell.ignores_case)
        found = sheet.expectation(rows[0], place.column) if rows else None
        if found is None:
            return None
        advisory = (self.path / ADVISORY_MARKER).exists()
        return dataclasses.replace(
            found,
            origin=str(self.original) + found.origin.removeprefix(str(self.path)),
            counters=found.counters if place.counts_apply else {},
            advisory=difference(recorded, platform) if advisory else "",
        )


def find_expectation(
    folders: Sequence[ExpectedFolder], cell: Cell, platform: Platform
) -> Expectation | None:
    """The last folder with a row wins. All are read, so that a malformed file is always noticed."""
    found = [folder.find(cell, platform) for folder in folders]
    return next((expectation for expectation in reversed(found) if expectation), None)
