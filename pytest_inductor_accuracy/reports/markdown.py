"""report.md: ready to paste as a GitHub issue."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..core.plumbing.grouping import group_by
from ..core.plumbing.text import list_some, printable
from ..core.record import Record
from ..core.result import Status
from ..results.baseline import FELL, GREW
from ..results.causes import Cause
from ..results.findings import Findings, describe_diagnosis, describe_fault, moment, plural

# GitHub allows an issue 65,536 characters.
SIZE_LIMIT = 65_000

# The list lengths to try, longest first, until the report fits in SIZE_LIMIT.
_ROWS = (200, 100, 50, 25, 12, 6, 3, 1)
_TEXT_LIMIT = 300
_EXCERPT_LINES = 20
_EXCERPT_FRAMES = 3
_COMMAND_LIMIT = 2000
# The table of versions and hardware keeps this many rows, however short the other lists get.
_ENVIRONMENT_ROWS = 40
_USUAL_HOMES = (
    r"[A-Za-z]:[\\/]+Users[\\/]+(?:[\w.@ -]+(?=[\\/])|[\w.@-]+)",
    r"(?:/[\w.-]+){0,3}/(?:home|Users)/[\w.@-]+",
    "/root",
)


def render_markdown(findings: Findings) -> str:
    """Cut every list to the same length: the longest at which the report fits in SIZE_LIMIT."""
    for rows in _ROWS:
        text = printable("\n\n".join(_Page(findings, rows).blocks())) + "\n"
        if len(text.encode()) <= SIZE_LIMIT:
            break
    return text


class _Page:
    def __init__(self, findings: Findings, rows: int) -> None:
        self._findings = findings
        self._rows = rows

    def blocks(self) -> Iterator[str]:
        findings = self._findings
        yield "# Accuracy of torch.compile"
        if findings.started:
            yield f"Run of {moment(findings.started)}."
        yield f"{findings.headline}."
        statuses = [s for s in Status if any(s in counts for counts in findings.counts.values())]
        yield from self._table(
            ["suite", *statuses],
            ([code(suite), *(str(n[s]) for s in statuses)] for suite, n in findings.counts.items()),
        )
        if findings.kernel_check:
            yield f"{findings.kernel_check.capitalize()}."
        for title, lines in findings.about_choices().items():
            yield from self._section(title[0].upper() + title[1:], ["what"], _coded(zip(lines)))
        for title, lines in findings.caveats().items():
            yield from self._section(title[0].upper() + title[1:], ["cell"], _coded(zip(lines)))
        yield from self._causes("Causes", findings.causes)
        yield from self._baseline()
        yield from self._scenarios()
        yield from self._causes("Faults of the environment", findings.environment_faults)
        for title, cells in (
            ("Close to the limit", findings.close),
            ("Poor resolution", findings.poor),
            ("Low kernel coverage", findings.thinly_covered),
        ):
            rows = ([code(record.cell.id), words] for record, words in cells)
            yield from self._section(title, ["cell", "passed, but"], rows)
        yield from self._environments()

    def _causes(self, title: str, causes: Sequence[Cause]) -> Iterator[str]:
        if causes:
            yield f"## {title}"
        for number, cause in enumerate(causes[: self._rows], 1):
            sample = cause.example
            result = sample.result
            yield f"### {number}. {code(cause.title)}"
            yield f"{plural(len(cause.records), 'cell')} of {self._names(cause.models)}."
            facts = [("example", sample.cell.id), *describe_fault(result)]
            facts += describe_diagnosis(result.diagnosis)
            facts += [("reruns", result.steadiness)] * bool(result.reruns)
            yield "\n".join(f"- {name}: {code(value)}" for name, value in facts)
            yield fenced(_excerpt(sample))
            if sample.repro:
                yield fenced(without_home(sample.repro)[:_COMMAND_LIMIT], "sh")
        yield from self._more(len(causes))

    def _baseline(self) -> Iterator[str]:
        comparison = self._findings.comparison
        if comparison is None:
            return
        yield "## Against the baseline"
        yield ", ".join(f"{len(cells)} {name}" for name, cells in comparison.groups.items()) + "."
        for name, changes in comparison.groups.items():
            rows = _coded((c.cell_id, c.before or "-", c.now or "-") for c in changes)
            yield from self._section(name.capitalize(), ["cell", "baseline", "target"], rows, 3)
        rows = ([code(growth.cell_id), str(growth)] for growth in comparison.grown)
        yield from self._section(GREW.capitalize(), ["cell", "error"], rows, 3)
        rows = ([code(fall.cell_id), str(fall)] for fall in comparison.fallen)
        yield from self._section(FELL.capitalize(), ["cell", "coverage"], rows, 3)

    def _scenarios(self) -> Iterator[str]:
        ran = [r for r in self._findings.records if r.result.status is not Status.SKIPPED]
        scenarios = group_by(ran, lambda record: record.cell.config.name)
        models = group_by(ran, lambda record: (record.cell.suite, record.cell.model))
        if scenarios:
            yield "## Scenarios"
        worst_first = sorted(
            scenarios, key=lambda name: (not any(map(_listed, scenarios[name])), name)
        )
        for name in worst_first[: self._rows]:
            records = scenarios[name]
            passed = sum(record.result.status is Status.PASS for record in records)
            yield f"### {code(name)}: {passed} of {len(records)} pass"
            listed = sorted(filter(_listed, records), key=lambda r: r.outcome != "failed")
            yield from self._table(
                ["suite", "name", "thread", "status", "reason"], map(_row, listed)
            )
        yield from self._more(len(scenarios))
        always = [
            (suite, model, ", ".join(sorted({r.result.status for r in records})))
            for (suite, model), records in models.items()
            if len(records) > 1 and all(r.result.status is not Status.PASS for r in records)
        ]
        yield from self._section(
            "Failed in every scenario", ["suite", "name", "status"], _coded(always)
        )

    def _environments(self) -> Iterator[str]:
        rows = self._findings.environments()
        header, table = ["", "target"], _coded(row[:2] for row in rows)
        if any(before for _, _, before in rows):
            header += ["baseline", ""]
            table = (
                [*map(code, (name, now, old or "")), "" if now == old else "**differs**"]
                for name, now, old in rows
            )
        yield from self._section("Versions and hardware", header, table, limit=_ENVIRONMENT_ROWS)

    def _section(
        self,
        title: str,
        header: list[str],
        rows: Iterable[list[str]],
        level: int = 2,
        limit: int | None = None,
    ) -> Iterator[str]:
        if table := list(self._table(header, rows, limit)):
            yield f"{'#' * level} {title}"
            yield from table

    def _table(
        self, header: Sequence[str], rows: Iterable[list[str]], limit: int | None = None
    ) -> Iterator[str]:
        listed = list(rows)
        if listed:
            lines = [header, ["---"] * len(header), *listed[: limit or self._rows]]
            escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
            yield "\n".join(f"| {' | '.join(line)} |" for line in escaped)
            yield from self._more(len(listed), limit)

    def _more(self, count: int, limit: int | None = None) -> Iterator[str]:
        if (left_out := count - (limit or self._rows)) > 0:
            yield f"And {left_out} more, in report.html."

    def _names(self, names: Sequence[str]) -> str:
        return list_some(list(map(code, names)), self._rows)


def code(text: str) -> str:
    """Put text in a code span, so that GitHub does not read it as markup, a mention or a link."""
    text = " ".join(without_home(text).split())
    if len(text) > _TEXT_LIMIT:
        text = text[:_TEXT_LIMIT] + "..."
    ticks = "`" * (_longest_run_of_ticks(text) + 1)
    gap = " " if "`" in text else ""
    return f"{ticks}{gap}{text}{gap}{ticks}" if text else ""


def without_home(text: str) -> str:
    """Write home folders as ~, including the usual ones of other machines and systems."""
    own = os.path.expanduser("~")  # noqa: PTH111 - Path.home() raises if there is none.
    forms = {own, os.path.realpath(own)} if os.path.isabs(own) and Path(own).name else ()  # noqa: PTH117
    homes = [*sorted(map(re.escape, forms), key=len, reverse=True), *_USUAL_HOMES]
    return re.sub(
        rf"(?:(?<![\w.~-])|(?<=\s-[A-Za-z]))(?:{'|'.join(homes)})(?![\w-]|\.\w)", "~", text
    )


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_run_of_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _longest_run_of_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _coded(rows: Iterable[Iterable[str]]) -> Iterator[list[str]]:
    return ([code(text) for text in row] for row in rows)


def _listed(record: Record) -> bool:
    return record.outcome != "passed"


def _row(record: Record) -> list[str]:
    result, threads = record.result, record.cell.config.threads
    status = result.status + (" (expected)" if record.outcome == "xfailed" else "")
    status += f" ({result.steadiness})" if result.reruns else ""
    thread = {None: "multiple", 1: "single"}.get(threads, str(threads))
    reason = code(result.reason or record.surprise)
    return [code(record.cell.suite), code(record.cell.model), thread, status, reason]


def _excerpt(record: Record) -> str:
    """The first lines of a failure's detail, or the last few frames if it is a traceback."""
    result = record.result
    lines = (result.detail or result.reason or record.surprise).splitlines()
    lines = [without_home(str(line)) for line in (*lines, *record.breaks_to_show)]
    frames = [n for n, line in enumerate(lines) if line.lstrip().startswith('File "')]
    start = frames[-_EXCERPT_FRAMES:][0] if frames and result.status is not Status.CRASH else 0
    shown = [line[:_TEXT_LIMIT] for line in lines[start : start + _EXCERPT_LINES]]
    complaint = next((line for line in lines if ": error: " in line), None)
    if complaint and not any(": error: " in line for line in shown):
        shown += ["...", complaint[-_TEXT_LIMIT:]]
    return "\n".join(shown)
