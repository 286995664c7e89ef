"""The results folder of a run."""

import json
import os
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_inductor_accuracy.errors import InputError
from pytest_inductor_accuracy.record import FORMAT_VERSION, Record
from pytest_inductor_accuracy.reports.upstream_csv import write_upstream_csvs

DEFAULT_PARENT = "accuracy-results"

_RESULTS = "results.jsonl"
_OUR_ENTRIES = (_RESULTS, "cell-logs", "upstream-csv")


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

    def append(self, record: Record, log: str) -> None:
        with (self.path / _RESULTS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record.to_dict()) + "\n")
            file.flush()
            os.fsync(file.fileno())
        if log.strip():
            cell = record.cell
            steps = (cell.suite, cell.model, f"{cell.config.name}.log")
            path = self.path.joinpath("cell-logs", *(_file_name(step) for step in steps))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(log, encoding="utf-8")

    def finish(self, records: Sequence[Record]) -> None:
        try:
            write_upstream_csvs(self.path / "upstream-csv", records)
        finally:
            self._lock.release()

    def _move_aside(self) -> None:
        if (self.path / _RESULTS).exists():
            aside = _unused_folder(self.path, f"before-{_timestamp()}")
            for name in _OUR_ENTRIES:
                if (self.path / name).exists():
                    (self.path / name).rename(aside / name)

    def _end_torn_line(self) -> None:
        with (self.path / _RESULTS).open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")


def latest_folder(working_dir: Path) -> Path | None:
    files = (working_dir / DEFAULT_PARENT).glob(f"*/{_RESULTS}")
    latest = max(files, key=lambda file: file.stat().st_mtime, default=None)
    return latest.parent if latest else None


def read_records(folder: Path) -> dict[str, Record]:
    """The last record of each cell. A line that was cut off is passed over."""
    path, records = folder / _RESULTS, {}
    lines = path.read_bytes().splitlines() if path.is_file() else []
    for number, line in enumerate(lines, 1):
        try:
            fields = json.loads(line)
        except ValueError:
            continue
        try:
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError("written by a newer pytest-inductor-accuracy")
            record = Record.from_dict(fields)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}:{number}: not a result that can be read: {error}") from None
        records[record.cell.id] = record
    return records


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


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", text)[-200:]
