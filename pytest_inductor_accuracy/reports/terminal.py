"""The text of a failure, and the summary that ends a run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..core.plumbing.grouping import group_by
from ..core.plumbing.text import list_some, one_line
from ..core.record import Record
from ..core.result import CURE, Status
from ..expectations.lookup import shipped_folder
from ..results.baseline import FELL, GREW
from ..results.causes import Cause, without_model_name
from ..results.findings import LOST, Findings, describe_diagnosis, describe_fault, plural
from ..results.folder import CODE, LOG, files_of

_LISTED = 10
_CHANGES_LISTED = 30
_MODELS_NAMED = 3


def status_line(record: Record) -> str:
    result = record.result
    if result.status is Status.PASS:
        return record.surprise or "pass"
    return f"{result.status}: {result.reason}"


def failure_text(record: Record) -> str:
    result = record.result
    paragraphs = [status_line(record), _listed(describe_fault(result)), result.detail]
    paragraphs.append("\n".join(map(str, record.breaks_to_show)))
    paragraphs.append("\n".join(f"note: {note}" for note in result.notes))
    paragraphs.append(result.steadiness)
    if record.resumed:
        paragraphs.append("This verdict was reused from an earlier run, by --resume.")
    paragraphs.append(_listed(describe_diagnosis(result.diagnosis)))
    if result.status is not Status.PASS:
        paragraphs.append(record.surprise)
    commands = f"rerun this cell:\n    {record.repro}"
    if result.status.recordable and record.surprise:
        commands += f"\nif the change is right, record it:\n    {record.repro} --update-expected"
    return "\n\n".join(paragraph for paragraph in (*paragraphs, commands) if paragraph)


def _listed(facts: Iterable[tuple[str, str]]) -> str:
    return "\n".join(map(": ".join, facts))


def list_files(record: Record, folder: Path) -> list[str]:
    """The generated code and the log. The kernel and the diagnosis name their own files."""
    return [f"{words}: {path}" for words, path in files_of(record, folder) if words in (CODE, LOG)]


def summary(findings: Findings) -> Iterator[str]:
    records = findings.records
    for suite, statuses in findings.counts.items():
        yield f"{suite}: {', '.join(f'{n} {status}' for status, n in statuses.most_common())}"
    if findings.kernel_check:
        yield findings.kernel_check
    yield from choice_lines(findings)
    yield from _causes(plural(len(findings.causes), "cause"), findings.causes, findings)
    yield from _causes("faults of the environment", findings.environment_faults, findings)
    for title, lines in findings.caveats().items():
        # Shorten only the list of lost cells, which can run to thousands. List the other caveats in
        # full, because a run that passes would otherwise hide them.
        yield from _section(title, lines, _LISTED if title == LOST else len(lines))
    if findings.resumed:
        yield f"{plural(findings.resumed, 'verdict')} reused from an earlier run, by --resume"
    yield from _section(
        "reruns by --confirm",
        [f"{r.cell.id}: {r.result.steadiness}" for r in records if r.result.reruns],
    )
    yield from _against_baseline(findings)
    yield from _rows_used(records)
    skips = ((r.result.reason, r) for r in records if r.result.status is Status.SKIPPED)
    yield from _grouped("skipped", skips)
    warnings = ((r.surprise, r) for r in records if r.surprise and r.outcome != "failed")
    yield from _grouped("warnings", warnings)
    breaks = ((str(each), r) for r in records if r.outcome != "failed" for each in r.breaks_to_show)
    yield from _grouped("graph breaks, where a count has changed", breaks)
    notes = ((note, r) for r in findings.passes for note in r.result.notes)
    yield from _grouped("notes", ((note, r) for note, r in notes if isinstance(note, str)))
    for title, cells in (
        ("passed close to the limit", findings.close),
        ("poor resolution", findings.poor),
        ("low kernel coverage", findings.thinly_covered),
    ):
        yield from _section(title, [f"{record.cell.id}: {words}" for record, words in cells])


def choice_lines(findings: Findings) -> Iterator[str]:
    for title, lines in findings.about_choices().items():
        # A run that only collects, or has no cell to run, writes no report to look the rest up in.
        yield from _section(title, lines, _CHANGES_LISTED if findings.records else len(lines))


def _causes(title: str, causes: Sequence[Cause], findings: Findings) -> Iterator[str]:
    entries = []
    for number, cause in enumerate(causes, 1):
        lines = [f"{number}. {one_line(cause.title)}", _who(cause.records, _LISTED)]
        example = cause.example
        diagnosed = [(CURE, cure)] if (cure := example.result.cure) else []
        diagnosed += describe_diagnosis(example.result.diagnosis)
        lines += [f"{name}: {one_line(value)}" for name, value in diagnosed]
        if folder := findings.folders.get(example.cell.id):
            lines += map(one_line, list_files(example, folder))
        entries.append("\n     ".join(lines))
    yield from _section(title, entries)


def _against_baseline(findings: Findings) -> Iterator[str]:
    if (comparison := findings.comparison) is None:
        return
    counts = ", ".join(f"{len(cells)} {name}" for name, cells in comparison.groups.items())
    yield f"against the baseline: {counts}"
    for name, changes in comparison.groups.items():
        lines = [f"{c.cell_id}: {c.before or 'nothing'} -> {c.now or 'nothing'}" for c in changes]
        yield from _section(name, lines)
    yield from _section(GREW, [f"{growth.cell_id}: {growth}" for growth in comparison.grown])
    yield from _section(FELL, [f"{fall.cell_id}: {fall}" for fall in comparison.fallen])
    differences = [
        f"{n}: {old} -> {now}" for n, now, old in findings.environments() if old and old != now
    ]
    yield from _section("the environments differ", differences)


def _rows_used(records: Sequence[Record]) -> Iterator[str]:
    ran = [record for record in records if record.result.status is not Status.SKIPPED]
    files = Counter(Path(r.expected_from.rpartition(":")[0]) for r in ran if r.expected_from)
    lines = [
        f"{count} from {file}{' (shipped)' if file.is_relative_to(shipped_folder()) else ''}"
        for file, count in sorted(files.items())
    ]
    if without := len(ran) - files.total():
        lines.insert(0, f"{without} without a row, and so expected to pass")
    yield from _section("expectations", lines)


def _grouped(title: str, entries: Iterable[tuple[str, Record]]) -> Iterator[str]:
    """Texts that differ only in their model's name share a line."""
    groups = group_by(entries, lambda entry: without_model_name(entry[0], entry[1].cell))
    lines = []
    for common, members in groups.items():
        texts, records = zip(*members, strict=True)
        lines.append(f"{texts[0] if len(set(texts)) == 1 else common} [{_who(records)}]")
    yield from _section(title, lines)


def _who(records: Sequence[Record], named: int = _MODELS_NAMED) -> str:
    if len(records) == 1:
        return records[0].cell.id
    models = list(dict.fromkeys(record.cell.model for record in records))
    return f"{len(records)} cells of {list_some(models, named)}"


def _section(title: str, lines: Sequence[str], listed: int = _LISTED) -> Iterator[str]:
    if lines:
        yield f"{title}:"
        yield from (f"  {line}" for line in lines[:listed])
    if len(lines) > listed:
        yield f"  and {len(lines) - listed} more, in report.html"
