"""The results folder of a run."""

import json
import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pytest_inductor_accuracy.errors import InputError
from pytest_inductor_accuracy.files import decode
from pytest_inductor_accuracy.matrix import Cell
from pytest_inductor_accuracy.record import FORMAT_VERSION, Record
from pytest_inductor_accuracy.reports.plan import PLAN
from pytest_inductor_accuracy.reports.upstream_csv import write_upstream_csvs

DEFAULT_PARENT = "accuracy-results"
MARKDOWN_REPORT = "report.md"
HTML_REPORT = "report.html"

_RESULTS = "results.jsonl"
_OUR_ENTRIES = (
    _RESULTS,
    PLAN,
    MARKDOWN_REPORT,
    HTML_REPORT,
    "cell-logs",
    "diagnoses",
    "upstream-csv",
)
_MOVED_ASIDE = "before-"


class ResultsFolder:
    def __init__(self, path: Path | None, working_dir: Path, resume: bool) -> None:
        """Without a path, a new folder for this run."""
        try:
            self.path = path or _new_folder(working_dir / DEFAULT_PARENT)
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path / ".lock", timeout=0)
            self._lock.acquire()
            if not resume:
                self._move_aside()
            self._end_torn_line()
        except Timeout:
            raise InputError(f"--results-dir: another run is writing to {path}") from None
        except OSError as error:
            raise InputError(f"--results-dir: cannot write results: {error}") from None

    def append(self, record: Record, attachments: Mapping[str, bytes]) -> None:
        """Attachments go by their paths within the folder."""
        for name, content in attachments.items():
            path = self.path.joinpath(*map(_file_name, name.split("/")))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        with (self.path / _RESULTS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record.to_dict()) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def finish(self, records: Sequence[Record]) -> None:
        try:
            write_upstream_csvs(self.path / "upstream-csv", records)
        finally:
            self._lock.release()

    def _move_aside(self) -> None:
        if (self.path / _RESULTS).exists():
            aside = _unused_folder(self.path, _MOVED_ASIDE + _timestamp())
            for name in _OUR_ENTRIES:
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)

    def _end_torn_line(self) -> None:
        with (self.path / _RESULTS).open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")


def log_path(cell: Cell) -> str:
    return f"cell-logs/{_cell_path(cell)}.log"


def diagnosis_path(cell: Cell, name: str) -> str:
    return f"diagnoses/{_cell_path(cell)}/{name}"


def find_folders(path: Path) -> list[Path]:
    """The folder itself if it holds results, or else those under it, as CI's artifacts arrive."""
    if (path / _RESULTS).is_file():
        return [path]
    found = sorted(file.parent for file in path.rglob(_RESULTS))
    return [f for f in found if not (f.name.startswith(_MOVED_ASIDE) and f.parent in found)]


def latest_folder(working_dir: Path) -> Path | None:
    files = (working_dir / DEFAULT_PARENT).glob(f"*/{_RESULTS}")
    latest = max(files, key=lambda file: file.stat().st_mtime, default=None)
    return latest.parent if latest else None


def read_records(folder: Path) -> dict[str, Record]:
    """The last record of each cell. A line that was cut off is passed over."""
    path, records = folder / _RESULTS, {}
    text = decode(path.read_bytes())[2] if path.is_file() else ""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            if (fields := _parse_unless_torn(line)) is None:
                continue
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError("written by a newer pytest-inductor-accuracy")
            record = Record.from_dict(fields)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}:{number}: not a result that can be read: {error}") from None
        records[record.cell.id] = record
    return records


def _parse_unless_torn(line: str) -> Any:
    line = line.strip("\0 \t")  # A power cut can leave zeros where the text should be.
    try:
        return json.loads(line) if line else None
    except json.JSONDecodeError as error:
        if line.startswith("{") and error.msg != "Extra data":
            return None
        raise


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
    return "/".join(map(_file_name, (cell.suite, cell.model, cell.config.name)))


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text)[-200:]
