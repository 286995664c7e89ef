"""report.html: a self-contained page. Its script inserts results as text, never as markup."""

import base64
import hashlib
import json
import math
from pathlib import Path
from string import Template
from typing import Any

from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.core.result import CLOSE_MARGIN
from pytest_inductor_accuracy.results.causes import Cause
from pytest_inductor_accuracy.results.findings import Findings, describe_diagnosis, describe_kernel

_PAGE = Path(__file__).with_name("page")
# Characters of detail for each cell. With 10,000 failing cells, the page stays under 50 MB.
_DETAIL_LIMIT = 4000
_MOST_NOTES = 20


def render_html(findings: Findings) -> str:
    page, style, script = (
        (_PAGE / name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "page.js")
    )
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    data = json.dumps(_data(findings), separators=(",", ":")).replace("<", "\\u003c")
    return Template(page).substitute(style=style, script=script, script_hash=script_hash, data=data)


def _data(findings: Findings) -> dict[str, Any]:
    comparison = findings.comparison
    groups = {**comparison.groups} if comparison else {}
    changes = {
        change.cell_id: [group, f"{change.before or 'nothing'} → {change.now or 'nothing'}"]
        for group, members in groups.items()
        for change in members
    }
    lists = {
        "causes": findings.causes,
        "environment": findings.environment_faults,
        "expected": findings.expected_causes,
    }
    cause_of = {
        record.cell.id: f"{name}-{number}"
        for name, causes in lists.items()
        for number, cause in enumerate(causes)
        for record in cause.records
    }
    poor = {record.cell.id for record, _ in findings.poor}
    thin = {record.cell.id for record, _ in findings.thinly_covered}
    return {
        "headline": findings.headline,
        "kernelCheck": findings.kernel_check,
        "closeMargin": CLOSE_MARGIN,
        "cells": [
            _cell(r)
            | {
                "cause": cause_of.get(r.cell.id),
                "poor": r.cell.id in poor,
                "thin": r.cell.id in thin,
            }
            for r in findings.records
        ],
        "causes": {name: list(map(_cause, causes)) for name, causes in lists.items()},
        "changes": changes,
        "changeCounts": {group: len(members) for group, members in groups.items()},
        "caveats": {title.capitalize(): lines for title, lines in findings.caveats().items()},
        "environments": findings.environments(),
    }


def _cause(cause: Cause) -> dict[str, Any]:
    return {"title": cause.title, "cells": len(cause.records), "models": cause.models}


def _cell(record: Record) -> dict[str, Any]:
    result = record.result
    facts = [
        ("expected", record.expected and f"{record.expected} ({record.expected_from})"),
        ("expected because", record.expected_reason),
        ("against its row", record.surprise),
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
        *(("note", note) for note in result.notes[:_MOST_NOTES]),
    ]
    detail, half = result.detail, _DETAIL_LIMIT // 2
    return {
        "id": record.cell.id,
        "suite": record.cell.suite,
        "model": record.cell.model,
        "config": record.cell.config.name,
        "status": result.status.value,
        "outcome": record.outcome,
        "reason": result.reason,
        "detail": f"{detail[:half]}\n...\n{detail[-half:]}" if len(detail) > 2 * half else detail,
        "repro": record.repro,
        "facts": [fact for fact in facts if fact[1]],
        **{name: _number(getattr(result, name)) for name in ("margin", "error", "noise")},
    }


def _number(value: float | None) -> float | str | None:
    """Round to three digits. Infinity becomes a string, because JSON has no such number."""
    if value is None:
        return None
    return float(f"{value:.3g}") if math.isfinite(value) else "Infinity"
