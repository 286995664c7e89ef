"""The data of report.html. Which cells belong to what is decided here, as for the other reports."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from ..core.configuration import AXES
from ..core.result import Status
from ..results.causes import Cause, describe_failure
from ..results.findings import LOST, Findings, moment
from .report_cells import NEW, OLD, describe_news, page_cells
from .single_file import link_key, render_page

_SHORT_COMMIT = 10


def render_html(findings: Findings, folder: Path) -> str:
    """`folder` is where the page will be, which its links to logs and code start from."""
    cells, comparison = page_cells(findings, folder), findings.comparison
    place = {cell_id: index for index, cell_id in enumerate(cells)}
    filters = [
        each | {"cells": [place[cell_id] for cell_id in each["cells"]]}
        for each in _filters(findings, cells)
        if each["cells"]
    ]
    caveats = findings.about_choices() | findings.caveats()
    # A whole shard, or a row of the upstream harness, has no place in the grid.
    alarms = [f"{each}: {LOST}" for each in caveats.pop(LOST) if each not in cells]
    alarms += filter(None, (choice.problem for choice in findings.choices))
    missing = comparison.groups["missing"] if comparison else []
    caveats["missing rows of the baseline"] = [c.cell_id for c in missing if c.cell_id not in cells]
    data = {
        "run": _describe_run(findings.started, findings.conditions),
        "baseline": comparison and _describe_run(comparison.started, comparison.conditions),
        "news": describe_news(cells.values()) if comparison else "",
        "headline": findings.headline,
        "kernelCheck": findings.kernel_check,
        "alarms": alarms,
        "cells": list(cells.values()),
        "configs": sorted({cell["config"] for cell in cells.values()}, key=_column_order),
        "filters": filters,
        "caveats": {title: lines for title, lines in caveats.items() if lines},
        "environments": findings.environments(),
    }
    return render_page("report", data)


def _column_order(config: str) -> list[tuple[int, str]]:
    """Sort the values of each axis as in the options, with the default first."""
    usual = [value for values in AXES.values() for value in values]
    return [(usual.index(t) if t in usual else len(usual), t) for t in config.split("-")]


def _describe_run(started: datetime | None, conditions: Mapping[str, str]) -> str:
    words = moment(started) if started else "an unrecorded date"
    if "torch" in conditions:
        words += f", torch {conditions['torch']}"
    if "torch_commit" in conditions:
        commits = (commit[:_SHORT_COMMIT] for commit in conditions["torch_commit"].split("; "))
        words += f" ({', '.join(commits)})"
    return words


def _filters(findings: Findings, cells: Mapping[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The page's filters. Their keys appear in URLs, so they must not change."""

    def where(field: str, value: object) -> list[str]:
        return [cell_id for cell_id, cell in cells.items() if cell.get(field) == value]

    for kind, label in (
        ("failed", "unexpected"),
        ("environment", "stopped by the environment"),
        ("lost", "lost"),
        ("xfailed", "failing as expected"),
        ("skipped", "skipped"),
    ):
        yield _filter("outcome", kind, label, where("kind", kind))
    if comparison := findings.comparison:
        yield _filter("baseline", "new-failures", "new failures", where("age", NEW))
        yield _filter("baseline", "old-failures", "old failures", where("age", OLD))
        for name in comparison.groups:
            label = "not in the baseline" if name == "new" else name
            yield _filter("baseline", name.replace(" ", "-"), label, where("change", name))
        yield _filter("baseline", "otherwise", "failing in a new way", where("otherwise", True))
        yield _ranking("baseline", "grew", "error grew", [(g.cell_id, g) for g in comparison.grown])
        fallen = [(fall.cell_id, fall) for fall in comparison.fallen]
        yield _ranking("baseline", "fell", "kernel coverage fell", fallen)
    for key, label, ranked in (
        ("close", "close to the limit", findings.close),
        ("poor", "poor resolution", findings.poor),
        ("thin", "low kernel coverage", findings.thinly_covered),
    ):
        yield _ranking("passes", key, label, [(record.cell.id, words) for record, words in ranked])
    for group, causes in (
        ("cause", findings.causes),
        ("environment", findings.environment_faults),
        ("expected", findings.expected_causes),
    ):
        yield from (_cause(group, cause) for cause in causes)
    for status in Status:
        yield _filter("status", f"status-{status}", status, where("status", status))


def _filter(group: str, key: str, label: str, cell_ids: list[str]) -> dict[str, Any]:
    return {"group": group, "key": key, "label": label, "cells": cell_ids}


def _ranking(group: str, key: str, label: str, ranked: list[tuple[str, Any]]) -> dict[str, Any]:
    """`ranked` has the worst cell first, each with its amount."""
    amounts = [str(amount).replace("->", "→") for _, amount in ranked]
    return _filter(group, key, label, [cell_id for cell_id, _ in ranked]) | {"amounts": amounts}


def _cause(group: str, cause: Cause) -> dict[str, Any]:
    key = f"{group}-{link_key(cause.status, cause.identity)}"
    shown = _filter(group, key, cause.title, [r.cell.id for r in cause.records])
    words = describe_failure(cause.example)
    return shown | {"status": cause.status, "words": words, "models": cause.models}
