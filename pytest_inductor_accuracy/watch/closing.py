"""Ends the watching of a job: writes its reports, and words its verdicts for the terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..core.record import Record
from ..core.result import Diagnosis, Result, Status
from ..reports.writing import write_reports
from ..results.findings import Findings, script_state
from ..results.folder import HTML_REPORT
from ..results.saved import read_saved

# The suite of the cells that stand for processes.
SUITE = "watch"
# Among a result's counters.
CHECKED_CALLS, MISSED_CALLS = "checked_kernel_calls", "missed_kernel_calls"
NEVER_WATCHED = (
    "not watched: Dynamo's tracing and guards, code outside Inductor's graphs, AOTInductor's "
    "packages, and the results of custom operators and collectives"
)


def report_on(folder: Path, is_last: bool = True) -> list[Record]:
    """Writes the reports of what the folder holds by now."""
    saved = read_saved([folder])
    write_reports(folder, Findings(saved.records, folders=saved.folders), is_last)
    return saved.records


def describe_verdict(result: Result, folder: Path | None) -> str:
    first, _, rest = result.detail.partition("\n")
    if result.status is Status.PASS:
        lines = [f"pass: {first}", textwrap.indent(rest, "    ")]
    else:
        lead = [f"    {name}: {value}" for name, value in result.leads]
        lines = [f"{result.status}: {result.reason}", *lead, rest if first == result.reason else ""]
    found = result.diagnosis or Diagnosis()
    files = {
        "generated code": result.kernel_file,
        "script for the kernel": found.kernel_script,
        f"script ({script_state(found)})": found.script,
    }
    lines += [f"    {words}: {folder / name}" for words, name in files.items() if folder and name]
    lines += [f"    diagnosis: {note}" for note in found.notes]
    lines += [f"    note: {note}" for note in result.notes]
    return "\n".join(filter(None, lines))


def describe_records(records: Sequence[Record], folder: Path) -> Iterator[str]:
    for record in records:
        yield f"{record.cell.model}: {describe_verdict(record.result, folder)}"


def last_lines(folder: Path) -> list[str]:
    return [NEVER_WATCHED, f"report: {folder / HTML_REPORT}"]
