"""Reads results folders, and merges them."""

import contextlib
import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from ..core.errors import InputError
from ..core.plumbing.credentials import known_credentials
from ..core.record import FORMAT_VERSION, Record, start_of
from ..core.result import Status
from .run_plan import Choice, find_lost, read_plan

RESULTS = "results.jsonl"

_LINE_START = '{"format_version": '
_ID = re.compile(re.escape(_LINE_START) + r'\d+, "id": ("(?:[^"\\]|\\.)*")')
# Matches the remains of a JSON number, keyword or escape at the end of a truncated line.
_CUT_TOKEN = re.compile(r"|[-.]|[eE][-+]?|t|tru?|f|fa|fals?|n|nul?|\\?u[0-9a-f]{0,4}")
_FAST_PARSER = msgspec.json.Decoder(dict[str, Any])
_OUTCOMES_BY_SEVERITY = ("skipped", "passed", "xfailed", "failed")


@dataclass
class SavedResults:
    """The merged contents of one or more results folders."""

    # Every record. A cell has one from each folder that it appears in.
    all_records: list[Record] = field(default_factory=list)
    # One record for each cell: the worst, as `_severity` ranks them.
    records: list[Record] = field(default_factory=list)
    # The folder of each of those, by cell id.
    folders: dict[str, Path] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    started: datetime | None = None
    # Those of --changed or --budget. The shards of a job share one.
    choices: list[Choice] = field(default_factory=list)


def read_saved(folders: Sequence[Path]) -> SavedResults:
    saved = SavedResults()
    by_cell: dict[str, list[tuple[Path, Record]]] = defaultdict(list)
    cut_off = []
    for folder in folders:
        records, cut_line = _read_lines(folder / RESULTS)
        cut_off += [cut_line] if cut_line else []
        saved.all_records += records.values()
        for cell_id, record in records.items():
            by_cell[cell_id].append((folder, record))
    for cell_id in sorted(by_cell):
        found = by_cell[cell_id]
        if len(found) > 1:
            saved.conflicts += _conflicts(cell_id, found)
            found.sort(key=lambda each: _severity(each[1]))
        saved.folders[cell_id], worst = found[-1]
        saved.records.append(worst)
    plans = list(filter(None, map(read_plan, folders)))
    planned = min((plan.started for plan in plans if plan.started), default=None)
    saved.started = start_of(saved.records) or planned
    saved.choices = list({plan.selection: plan.choice for plan in plans if plan.choice}.values())
    saved.lost = find_lost(plans, by_cell)
    # A truncated line's cell is normally among the lost already. If no plan lists it, name the
    # line.
    saved.lost = saved.lost or cut_off
    return saved


def read_records(folder: Path) -> dict[str, Record]:
    """The last record of each cell. A cell whose last line was cut off has none."""
    return _read_lines(folder / RESULTS)[0]


def _conflicts(cell_id: str, found: Sequence[tuple[Path, Record]]) -> Iterator[str]:
    verdicts = [(folder, r) for folder, r in found if r.result.status.recordable]
    if len({(r.result.status, r.outcome) for _, r in verdicts}) > 1:
        seen = (f"{r.result.status} ({r.outcome}) in {folder}" for folder, r in verdicts)
        yield f"{cell_id}: {', '.join(seen)}"


def _severity(record: Record) -> tuple[bool, int, bool]:
    """Any verdict outranks an infra error, so that a retry in another folder replaces the error."""
    status = record.result.status
    return status.recordable, _OUTCOMES_BY_SEVERITY.index(record.outcome), status is not Status.PASS


def _read_lines(path: Path) -> tuple[dict[str, Record], str | None]:
    """The records by cell id, and a description of the last line if that is truncated."""
    records: dict[str, Record] = {}
    cut_line, known = None, known_credentials()
    try:
        text = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8: {error}") from None
    for number, padded in enumerate(text.split("\n"), 1):
        # A power cut can leave zeros where the text should be.
        if not (line := padded.strip("\0 \t")):
            continue
        try:
            if (fields := _parse_unless_cut_off(line)) is None:
                cut_line = f"the cell of {path}:{number}, which is cut off"
                if named := _ID.match(line):
                    records.pop(json.loads(named[1]), None)
                continue
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError("written by a newer pytest-inductor-accuracy")
            record = Record.from_dict(fields)
        except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise InputError(f"{path}:{number}: not a result that can be read: {error}") from None
        # An older release may have stored one of this machine's credentials in an error's text.
        if known and (result := record.result.without_credentials(known)) is not record.result:
            record = dataclasses.replace(record, result=result)
        records[record.cell.id], cut_line = record, None
    return records, cut_line


def _parse_unless_cut_off(line: str) -> dict[str, Any] | None:
    """Returns None for a truncated line of ours. Any other malformed line raises."""
    # This parser is three times as fast, but refuses the escapes of bytes that were not UTF-8.
    with contextlib.suppress(msgspec.DecodeError):
        return _FAST_PARSER.decode(line)
    try:
        return msgspec.convert(json.loads(line), dict[str, Any])
    except json.JSONDecodeError as error:
        ends_early = error.msg.startswith("Unterminated") or _CUT_TOKEN.fullmatch(line[error.pos :])
        is_ours = _LINE_START.startswith(line[: len(_LINE_START)])
        if is_ours and ends_early and error.msg != "Extra data":
            return None
        raise
