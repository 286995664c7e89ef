"""The folder that keeps compiled code and shared runs from one pytest run to the next."""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from ..core.plumbing.files import evict_oldest, files_under, read_json, write_json
from ..core.plumbing.variables import CACHE_VARIABLE
from .tenancy import Tenancy, is_abandoned

COMPILED_LIMIT = 10 << 30

_NAME = "pytest-inductor-accuracy"
# A file last written this soon before a kill may be incomplete. A linker needs less time than this.
_WRITING_SECONDS = 10
_STAMP_LENGTH = 8


def cache_folder() -> Path:
    """Return a cache folder that only this plugin uses.

    torch's compiler bisector keeps its state in Inductor's cache, so in a shared cache an
    unfinished bisection would silently change the backend.
    """
    chosen = Path(os.environ.get(CACHE_VARIABLE, ""))
    # Importing torch in a conftest sets the variable to torch's default.
    default = chosen.parent == Path(tempfile.gettempdir()) and chosen.name.startswith("torchind")
    if chosen.name and not default:
        return chosen.resolve() / _NAME
    return platformdirs.user_cache_path(_NAME, appauthor=False)


def _stamp_of_torch() -> str:
    """Changes whenever torch is installed or built, as both write its version file."""
    spec = importlib.util.find_spec("torch")
    content = []
    if spec and spec.origin and (version := Path(spec.origin).with_name("version.py")).exists():
        content = [version.read_bytes(), version.stat().st_mtime_ns]
    return hashlib.sha256(repr(content).encode()).hexdigest()[:_STAMP_LENGTH]


class Caches:
    """Inductor's cache (`compiled`), the runs that cells share, and the passed self-tests.

    Concurrent pytest runs may share the folder. Inductor loads any cached file that it finds, even
    one that a killed compiler left incomplete. So:

    1. The first process to open the folder deletes compiled files that do not match the inventory.
    2. `note_kill` records the time whenever a child is killed.
    3. The last process to close it deletes the files written just before a kill, evicts the oldest
       files down to `limit` bytes, and writes a new inventory.
    """

    def __init__(self, folder: Path, limit: int = COMPILED_LIMIT) -> None:
        self.compiled = folder / "inductor"
        # Inductor finds a built kernel by its source, although torch's C++ headers go into it too.
        self.for_this_torch = self.compiled / _stamp_of_torch()
        self.runs = folder / "runs"
        self.proofs = folder / "proofs"
        self._folder = folder
        self._limit = limit
        self._inventory = folder / "inventory.json"
        self._kills = folder / "kills"
        for part in (self.compiled, self.runs, self.proofs, self._kills):
            part.mkdir(parents=True, exist_ok=True)
        self._tenancy = Tenancy(folder, self._drop_unlisted)

    def note_kill(self) -> None:
        """Record that a child was killed or crashed just now, perhaps while writing a file."""
        with contextlib.suppress(OSError):
            (self._kills / uuid.uuid4().hex).touch()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._tenancy.leave(self._take_inventory)

    def _drop_unlisted(self) -> None:
        try:
            listed = dict(read_json(self._inventory) or {})
        except (TypeError, ValueError):
            listed = {}
        found = {self._name(path): _stamp(status) for path, status in self._files().items()}
        changed = [name for name in found if listed.get(name) != found[name]]
        for name in changed:
            (self.compiled / name).unlink(missing_ok=True)
        self._drop_incomplete([*changed, *listed.keys() - found.keys()])

    def _drop_incomplete(self, lost: Iterable[str]) -> None:
        """Remove Triton's cache folders that lost a file, since Triton raises on a partial one."""
        for name in map(Path, lost):
            if "triton" in name.parts[:-2] and not name.is_absolute() and ".." not in name.parts:
                shutil.rmtree(self.compiled / name.parent, ignore_errors=True)

    def _take_inventory(self) -> None:
        # If another pytest process was killed at an unknown time, any new file may be incomplete.
        if is_abandoned(self._folder):
            self._drop_unlisted()
        kills = {path: path.stat().st_mtime for path in self._kills.iterdir()}
        files = self._files()
        before = set(files)
        for path, status in list(files.items()):
            if any(0 <= kill - status.st_mtime < _WRITING_SECONDS for kill in kills.values()):
                path.unlink(missing_ok=True)
                del files[path]
        kept = evict_oldest(files, self._limit)
        self._drop_incomplete(map(self._name, before.difference(kept)))
        write_json(self._inventory, {self._name(path): _stamp(files[path]) for path in kept})
        for leftover in (*kills, *self.runs.glob("*.lock"), *self.runs.glob("*.tmp")):
            leftover.unlink(missing_ok=True)

    def _files(self) -> dict[Path, os.stat_result]:
        return {path: path.lstat() for path in files_under(self.compiled)}

    def _name(self, path: Path) -> str:
        return str(path)[len(str(self.compiled)) + 1 :]


def _stamp(status: os.stat_result) -> list[int]:
    """Include the time, because a file that was overwritten with zeros keeps its size."""
    return [status.st_size, status.st_mtime_ns]
