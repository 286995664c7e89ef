"""What report.html shows of each cell."""

import contextlib
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..core.cell import Cell
from ..core.failure import NUMERIC, FailureKind
from ..core.record import Record
from ..core.result import Diagnosis, Result, Status
from ..results.causes import fail_for_one_cause, failure_title
from ..results.findings import LOST, Findings, describe_diagnosis
from ..results.folder import files_of
from .single_file import number

NEW, OLD = "new", "old"
# Characters of detail on the whole page, which then stays under 50 MB with 10,000 failing cells.
_ALL_DETAILS = 30_000_000
_CUT = "\n\n[{:,} characters are left out here to keep this page small; results.jsonl has them]\n\n"
_OF_NUMBERS = (*NUMERIC, FailureKind.UNTYPED)
_MOST_NOTES = 20
_MOST_LINKED_GRAPHS = 20


def page_cells(findings: Findings, folder: Path) -> dict[str, dict[str, Any]]:
    """By id. A cell that is lost, or that only the baseline has, gets a place too."""
    cells, longest = {}, _longest_detail(findings.records)
    for record in findings.records:
        cell_id = record.cell.id
        links = _links(record, findings.folders.get(cell_id), folder)
        cells[cell_id] = _with_result(record, longest) | {"files": list(links)}
    earlier = findings.baseline.records if findings.baseline else {}
    groups = findings.comparison.groups if findings.comparison else {}
    absent = [(each, "lost", LOST) for each in findings.lost]
    absent += [
        (c.cell_id, "missing", "only the baseline has it") for c in groups.get("missing", ())
    ]
    for cell_id, kind, reason in absent:
        if cell_id not in cells and (cell := Cell.from_id(cell_id)):
            old = earlier.get(cell_id)
            repro = old.repro if old else shlex.join(["pytest", cell_id])
            state = {"status": kind, "kind": kind, "reason": reason, "repro": repro}
            cells[cell_id] = _names(cell) | state
    for name, changes in groups.items():
        for change in changes:
            cells.get(change.cell_id, {}).update(change=name, before=change.before)
    for record in findings.records:
        shown, old = cells[record.cell.id], earlier.get(record.cell.id)
        still_fails = shown.get("change") == "still failing"
        if still_fails and old and not fail_for_one_cause(old, record):
            shown.update(otherwise=True, before=failure_title(old))
        if shown["kind"] == "failed" and shown.get("change") != "fixed":
            shown["age"] = OLD if still_fails and not shown.get("otherwise") else NEW
    return dict(sorted(cells.items()))


def describe_news(cells: Iterable[dict[str, Any]]) -> str:
    """The new failures by what the baseline has of them. The parts add up to the whole."""

    def earlier(cell: dict[str, Any]) -> str:
        if cell.get("otherwise"):
            return "had failed in another way"
        return "had no verdict" if cell.get("change") == "new" else "had passed"

    parts = Counter(earlier(cell) for cell in cells if cell.get("age") == NEW)
    words = ", ".join(f"{count:,} {state}" for state, count in parts.most_common())
    return f"Of the new failures, {words}." if parts else ""


def _longest_detail(records: Sequence[Record]) -> int:
    """Only the longest are cut, and no more than the page needs."""
    lengths, room = sorted(len(record.result.detail) for record in records), _ALL_DETAILS
    for done, length in enumerate(lengths):
        if length * (len(lengths) - done) > room:
            return room // (len(lengths) - done)
        room -= length
    return _ALL_DETAILS


def _names(cell: Cell) -> dict[str, Any]:
    return {"id": cell.id, "suite": cell.suite, "model": cell.model, "config": cell.config.name}


def _with_result(record: Record, longest: int) -> dict[str, Any]:
    result = record.result
    detail, half = result.detail, longest // 2
    if len(detail) > longest:
        detail = detail[:half] + _CUT.format(len(detail) - 2 * half) + detail[-half:]
    return _names(record.cell) | {
        "status": result.status.value,
        "kind": "environment" if result.status is Status.INFRA_ERROR else record.outcome,
        "reason": result.reason or record.surprise,
        "headline": _headline(result),
        "fault": [*result.leads, *[("first wrong kernel", result.kernel)] * bool(result.kernel)],
        "diagnosis": describe_diagnosis(result.diagnosis),
        "culprits": _culprits(result),
        "detail": detail,
        "repro": record.repro,
        "figures": list(_figures(record)),
        "facts": [fact for fact in _facts(record) if fact[1]],
        "margin": number(result.margin) if _margin_tells(result) else None,
        "error": number(result.error),
        "noise": number(result.noise),
    }


def _headline(result: Result) -> str | None:
    """The reason is of the first wrong tensor. If another is worse, the panel leads with that."""
    failure, worst = result.failure, result.worst_tensor
    if not (failure and worst and failure.kind in _OF_NUMBERS and (result.margin or 0) > 1):
        return None
    return None if worst.rsplit(" ", 3)[0] == failure.tensor else f"{worst} is {_excess(result)}"


def _culprits(result: Result) -> list[str]:
    """What a search finds a cell by, besides its names and its reason."""
    found, operator = result.diagnosis or Diagnosis(), result.failure and result.failure.operator
    named = (operator, result.kernel, result.cure, found.operator, found.stage, found.layer)
    return [each for each in named if each]


def _excess(result: Result) -> str:
    margin = result.margin or 0.0
    return f"at {margin:.3g} times its limit" if margin < float("inf") else "past any limit"


def _margin_tells(result: Result) -> bool:
    """Not for a failure within tolerance, such as a wrong shape, integer or kernel."""
    return result.margin is not None and (result.status is Status.PASS or result.margin > 1)


def _figures(record: Record) -> Iterator[tuple[str, str]]:
    """Pairs of what was measured, and its figures."""
    result, errors = record.result, []
    if result.error is not None:
        errors.append(f"compiled error {result.error:.3g}")
    if result.noise is not None:
        errors.append(f"eager error {result.noise:.3g}")
    margin = result.margin or 0.0
    if margin > 1:
        size = _excess(result).removeprefix("at ")
        yield _titled("the worst tensor", result.worst_tensor), ", ".join([size, *errors])
        return
    if _margin_tells(result):
        yield _titled("the tensor nearest its limit", result.worst_tensor), f"{margin:.1%} of it"
    if errors and record.cell.config.protocol == "upstream":
        yield "the largest tensor", ", ".join(errors)
    elif errors:
        within = "" if result.margin is None or _margin_tells(result) else ", within its limit"
        gradient = " or the median gradient" if record.cell.config.training else ""
        yield f"the worst float output{gradient}{within}", ", ".join(errors)


def _titled(title: str, name: str | None) -> str:
    return f"{title}, {name}" if name else title


def _facts(record: Record) -> list[tuple[str, Any]]:
    result = record.result
    return [
        ("expected", record.expected and f"{record.expected} ({record.expected_from})"),
        ("expected because", record.expected_reason),
        ("against its row", result.reason and record.surprise),
        ("reused", "from an earlier run, by --resume" if record.resumed else ""),
        ("reruns", result.steadiness),
        ("trigger", result.trigger and str(result.trigger)),
        ("resolution", result.resolution and f"{result.resolution:.2g}"),
        ("kernel resolution", result.kernel_resolution and f"{result.kernel_resolution:.2g}"),
        ("kernel coverage", result.kernel_coverage is not None and f"{result.kernel_coverage:.3f}"),
        ("reference", result.reference),
        ("graph breaks", result.counters and str(result.counters.get("graph_breaks", 0))),
        *(("because of a", str(each)) for each in result.graph_break_reasons[:_MOST_NOTES]),
        ("operators compiled", (share := result.compiled_share) is not None and f"{share:.0%}"),
        ("took", result.seconds and f"{result.seconds:.0f} s, {result.peak_memory >> 20} MiB"),
        *(("note", str(note)) for note in result.notes[:_MOST_NOTES]),
    ]


def _links(record: Record, results: Path | None, folder: Path) -> Iterator[tuple[str, str]]:
    """Pairs of a label and a relative URL. Each file is linked, as a server may list no folder."""
    for words, path in files_of(record, results) if results else ():
        for file in sorted(path.iterdir())[-_MOST_LINKED_GRAPHS:] if path.is_dir() else [path]:
            with contextlib.suppress(ValueError):  # Windows has no relative path to another drive.
                relative = Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix()
                label = f"{words}: {file.name}" if path.is_dir() else words
                if file.stat().st_size:
                    yield label, quote(os.fsencode(relative))
