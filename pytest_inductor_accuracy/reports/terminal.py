"""The text of a failure, and the summary that ends a run."""

import os
import shlex
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_inductor_accuracy.expectations.folders import shipped_folder
from pytest_inductor_accuracy.record import Record
from pytest_inductor_accuracy.result import CLOSE_MARGIN, Status, is_poor_resolution

_LISTED = 10


def shell_command(words: Sequence[str], variables: Iterable[tuple[str, str]] = ()) -> str:
    if os.name == "nt":
        settings = "".join(f'set "{name}={value}" && ' for name, value in variables)
        return settings + subprocess.list2cmdline(words)
    return "".join(f"{name}={shlex.quote(value)} " for name, value in variables) + shlex.join(words)


def headline(record: Record) -> str:
    result = record.result
    if result.status is Status.PASS:
        return record.surprise or "pass"
    return f"{result.status}: {result.reason}"


def failure_text(record: Record) -> str:
    result = record.result
    paragraphs = [headline(record), result.detail]
    paragraphs.append("\n".join(f"note: {note}" for note in result.notes))
    if result.status is not Status.PASS:
        paragraphs.append(record.surprise)
    commands = f"rerun this cell:\n    {record.repro}"
    if result.status.recordable and record.surprise:
        commands += f"\nif the change is right, record it:\n    {record.repro} --update-expected"
    return "\n\n".join(paragraph for paragraph in (*paragraphs, commands) if paragraph)


def summary(records: Sequence[Record]) -> Iterator[str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        counts[record.cell.suite][record.result.status] += 1
    for suite, statuses in sorted(counts.items()):
        yield f"{suite}: {', '.join(f'{n} {status}' for status, n in statuses.most_common())}"
    yield from _rows_used(records)
    passes = [record for record in records if record.result.status is Status.PASS]
    yield from _grouped("skipped", _reasons(records, Status.SKIPPED))
    yield from _grouped("faults of the environment", _reasons(records, Status.INFRA_ERROR))
    warnings = ((r.surprise, r) for r in records if r.surprise and r.outcome != "failed")
    yield from _grouped("warnings", warnings)
    yield from _grouped("notes", ((note, r) for r in passes for note in r.result.notes))
    yield from _section(
        "passed close to the limit",
        [
            f"{record.cell.id}: {margin:.0%} of it"
            for record in passes
            if (margin := record.result.margin) and margin > CLOSE_MARGIN
        ],
    )
    yield from _section(
        "poor resolution",
        [
            f"{record.cell.id}: an error of {resolution:.1%} could pass"
            for record in passes
            if (resolution := record.result.resolution)
            and is_poor_resolution(resolution, record.cell.config.dtype)
        ],
    )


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


def _reasons(records: Sequence[Record], status: Status) -> Iterator[tuple[str, Record]]:
    return ((r.result.reason, r) for r in records if r.result.status is status)


def _grouped(title: str, entries: Iterable[tuple[str, Record]]) -> Iterator[str]:
    groups: dict[str, list[Record]] = defaultdict(list)
    for text, record in entries:
        groups[text].append(record)
    yield from _section(title, [f"{text} [{_who(members)}]" for text, members in groups.items()])


def _who(records: Sequence[Record]) -> str:
    if len(records) == 1:
        return records[0].cell.id
    models = list(dict.fromkeys(record.cell.model for record in records))
    more = f" and {len(models) - 3} more" if len(models) > 3 else ""
    return f"{len(records)} cells of {', '.join(models[:3])}{more}"


def _section(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield f"{title}:"
        yield from (f"  {line}" for line in lines[:_LISTED])
    if len(lines) > _LISTED:
        yield f"  and {len(lines) - _LISTED} more, in results.jsonl"
