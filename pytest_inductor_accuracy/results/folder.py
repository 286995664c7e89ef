"""The results folder of a run."""

import contextlib
import dataclasses
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from ..core.cell import Cell
from ..core.errors import InputError
from ..core.plumbing.files import write_atomically
from ..core.record import Record
from ..core.result import Diagnosis
from ..footprints.footprint import FOOTPRINTS
from .run_plan import PLAN, RunPlan, read_plan
from .saved import RESULTS
from .upstream_csv import UPSTREAM_FOLDER, XPU_OPS_FOLDER, write_upstream_csvs

DEFAULT_PARENT = "accuracy-results"
MARKDOWN_REPORT = "report.md"
HTML_REPORT = "report.html"
CODE, LOG = "generated code", "whole log"

_OUR_ENTRIES = (
    RESULTS,
    PLAN,
    MARKDOWN_REPORT,
    HTML_REPORT,
    "cell-logs",
    "code",
    "diagnoses",
    "kernels",
    FOOTPRINTS,
    UPSTREAM_FOLDER,
    XPU_OPS_FOLDER,
)
_MOVED_ASIDE = "before-"
_HASH_LENGTH = 6


class ResultsFolder:
    """The folder that a run writes to, which is locked until `finish`.

    Earlier results in it are moved to a subfolder, unless the run resumes them.
    """

    def __init__(self, path: Path | None, working_dir: Path, resume: bool, plan: RunPlan) -> None:
        """If `path` is None, a new folder is made under accuracy-results/ in `working_dir`."""
        self.started = datetime.now().astimezone()
        # The lines that `append_early` wrote, by cell id, and those that a later one has replaced.
        self._early: dict[str, bytes] = {}
        self._replaced: list[bytes] = []
        plan = dataclasses.replace(plan, started=self.started)
        try:
            self.path = path or _new_folder(working_dir / DEFAULT_PARENT)
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock", timeout=0)
            self._lock.acquire()
            if not resume:
                self._move_aside()
            earlier = read_plan(self.path) if resume else None
            self.plan = earlier.continued_by(plan) if earlier else plan
            self.plan.write(self.path)
            self._end_torn_line()
        except Timeout:
            raise InputError(f"--results-dir: another run is writing to {path}") from None
        except OSError as error:
            raise InputError(f"--results-dir: cannot write results: {error}") from None

    def append(self, record: Record) -> None:
        path = self.path / RESULTS
        size = path.stat().st_size
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(record.to_json() + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            # Remove a partly written line, or the next record would be appended to it.
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            raise
        if early := self._early.pop(record.cell.id, None):
            self._replaced.append(early)

    def append_early(self, record: Record) -> None:
        """Keep a verdict safe until its cell has ended. `finish` then removes this line."""
        self.append(record)
        self._early[record.cell.id] = record.to_json().encode()

    def attach(self, record: Record, attachments: Mapping[str, bytes]) -> None:
        """Write a cell's log, code and scripts. Each key is a path within the results folder."""
        if not record.resumed:  # An earlier attempt's files would be mistaken for this one's.
            shutil.rmtree(self.path / code_path(record.cell), ignore_errors=True)
            (self.path / log_path(record.cell)).unlink(missing_ok=True)
        self.add_files(attachments.items())

    def add_files(self, files: Iterable[tuple[str, bytes]]) -> None:
        for name, content in files:
            write_atomically(new_file(self.path, name), content)

    def finish(self, records: Sequence[Record]) -> None:
        try:
            self._remove_replaced_lines()
            write_upstream_csvs(self.path, records)
        finally:
            self._lock.release()

    def _remove_replaced_lines(self) -> None:
        if self._replaced:
            lines = (self.path / RESULTS).read_bytes().splitlines()
            for line in self._replaced:
                lines.remove(line)
            write_atomically(self.path / RESULTS, b"".join(line + b"\n" for line in lines))

    def _move_aside(self) -> None:
        if (self.path / RESULTS).exists():
            aside = _unused_folder(self.path, _MOVED_ASIDE + _timestamp())
            for name in _OUR_ENTRIES:
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)

    def _end_torn_line(self) -> None:
        """End a line that a killed run left unfinished, so that the next record starts its own."""
        with (self.path / RESULTS).open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")


def log_path(cell: Cell) -> str:
    return f"cell-logs/{_cell_path(cell)}.log"


def code_path(cell: Cell) -> str:
    return f"code/{_cell_path(cell)}"


def kernel_path(cell: Cell) -> str:
    return f"kernels/{_cell_path(cell)}.py"


def diagnosis_path(cell: Cell, name: str) -> str:
    return f"diagnoses/{_cell_path(cell)}/{name}"


def new_file(folder: Path, name: str) -> Path:
    """Where to write the file that has this path within a results folder."""
    path = _inside(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def files_of(record: Record, folder: Path) -> list[tuple[str, Path]]:
    """The cell's files in a results folder, each with a label."""
    result = record.result
    diagnosis = result.diagnosis or Diagnosis()
    named = [
        (CODE, code_path(record.cell)),
        ("code of the wrong kernel", result.kernel_file),
        (LOG, log_path(record.cell)),
        ("script", diagnosis.script),
        ("script for the kernel", diagnosis.kernel_script),
    ]
    paths = [(words, _inside(folder, name)) for words, name in named if name]
    # Unlike Path.exists, this does not raise for a name that the system cannot hold.
    return [(words, path) for words, path in paths if os.path.exists(path)]  # noqa: PTH110


def find_folders(path: Path) -> list[Path]:
    """`path` if it holds results, or else the results folders under it, such as CI artifacts."""
    if (path / RESULTS).is_file():
        return [path]
    found = sorted(file.parent for file in path.rglob(RESULTS))
    return [f for f in found if not (f.name.startswith(_MOVED_ASIDE) and f.parent in found)]


def require_folders(path: Path) -> list[Path]:
    if not (found := find_folders(path)):
        raise InputError(f"there is no {RESULTS} in or under {path}")
    return found


def moved_aside(folder: Path) -> list[Path]:
    """The results of earlier runs that had this folder too."""
    return sorted(file.parent for file in folder.glob(f"{_MOVED_ASIDE}*/{RESULTS}"))


def latest_folder(working_dir: Path) -> Path | None:
    files = (working_dir / DEFAULT_PARENT).glob(f"*/{RESULTS}")
    latest = max(files, key=lambda file: file.stat().st_mtime, default=None)
    return latest.parent if latest else None


def _new_folder(parent: Path) -> Path:
    if not parent.exists():
        parent.mkdir(exist_ok=True)
        (parent / ".gitignore").write_text("*\n")
    return _unused_folder(parent, _timestamp())


def _unused_folder(parent: Path, name: str) -> Path:
    try:
        (parent / name).mkdir()
    except FileExistsError:
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
    return parent / name


def _timestamp() -> str:
    return time.strftime("%Y-%m-%d-%H%M%S")


def _cell_path(cell: Cell) -> str:
    model = cell.model
    # Two parameter sets may differ only in characters that a file name cannot hold.
    if "[" in model:
        model += hashlib.sha256(os.fsencode(model)).hexdigest()[:_HASH_LENGTH]
    return "/".join(map(_file_name, (cell.suite, model, cell.config.name)))


def _inside(folder: Path, name: str) -> Path:
    return folder.joinpath(*map(_file_name, name.split("/")))


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text)[-200:]
