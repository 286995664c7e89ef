"""The results.jsonl of a watched job, in which each of its processes keeps one line up to date."""

import dataclasses
import itertools
import json
import re
from pathlib import Path

from filelock import FileLock

from ..core.cell import Cell
from ..core.plumbing.files import write_atomically
from ..core.record import Record
from ..results.saved import RESULTS

_LOCK = ".ledger.lock"
_LOCK_SECONDS = 60


class LedgerLine:
    """The file is replaced whole, so a job that is killed at any moment leaves it readable."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / RESULTS
        self._text: bytes | None = None
        self._model: str | None = None

    def put(self, record: Record) -> Cell:
        """Returns its cell, which has a number added if another line has that name."""
        with FileLock(self.folder / _LOCK, timeout=_LOCK_SECONDS):
            lines = [line for line in self._path.read_bytes().splitlines() if line != self._text]
            self._model = self._model or _unused_name(record.cell, lines)
            cell = dataclasses.replace(record.cell, model=self._model)
            text = dataclasses.replace(record, cell=cell).to_json().encode()
            write_atomically(self._path, b"".join(line + b"\n" for line in [*lines, text]))
        self._text = text
        return cell


def name_in_ids(program: str) -> str:
    return re.sub(r"[^\w.-]", "_", program)


def _unused_name(cell: Cell, lines: list[bytes]) -> str:
    taken = {each["model"] for each in map(json.loads, lines) if each["suite"] == cell.suite}
    start = f"{cell.model[:-1]}-" if cell.model.endswith("]") else f"{cell.model}["
    names = itertools.chain([cell.model], (f"{start}{n}]" for n in itertools.count(2)))
    return next(name for name in names if name not in taken)
