"""What report.html shows of each cell."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..core.cell import Cell
from ..core.record import Record
from ..core.result import Result, Status
from ..results.causes import failure_title, lasting_cause
from ..results.findings import LOST, Findings, describe_diagnosis, describe_kernel
from ..results.folder import files_of
from .single_file import number

# Characters of detail for each cell. With 10,000 failing cells, the page stays under 50 MB.
_DETAIL_LIMIT = 4000
_MOST_NOTES = 20
_MOST_LINKED_GRAPHS = 20


def page_cells(findings: Findings, folder: Path) -> dict[str, dict[str, Any]]:
    """By id. A cell that is lost, or that only the baseline has, gets a place too."""
    cells = {}
    for record in findings.records:
        cell_id = record.cell.id
        links = _links(record, findings.folders.get(cell_id), folder)
        cells[cell_id] = _with_result(record) | {"files": list(links)}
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
        if still_fails and old and lasting_cause(old) != lasting_cause(record):
            shown.update(otherwise=True, before=failure_title(old))
    return dict(sorted(cells.items()))


def _names(cell: Cell) -> dict[str, Any]:
    return {"id": cell.id, "suite": cell.suite, "model": cell.model, "config": cell.config.name}


def _with_result(record: Record) -> dict[str, Any]:
    result = record.result
    detail, half = result.detail, _DETAIL_LIMIT // 2
    return _names(record.cell) | {
        "status": result.status.value,
        "kind": "environment" if result.status is Status.INFRA_ERROR else record.outcome,
        "reason": result.reason or record.surprise,
        "detail": f"{detail[:half]}\n...\n{detail[-half:]}" if len(detail) > 2 * half else detail,
        "repro": record.repro,
        "figures": list(_figures(record)),
        "facts": [fact for fact in _facts(record) if fact[1]],
        "margin": number(result.margin) if _margin_tells(result) else None,
        "error": number(result.error),
        "noise": number(result.noise),
    }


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
        size = f"{margin:.3g} times its limit" if margin < float("inf") else "past any limit"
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
        *describe_kernel(result),
        *describe_diagnosis(result.diagnosis),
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
                label += "" if file.stat().st_size else " (empty)"
                yield label, quote(os.fsencode(relative))
