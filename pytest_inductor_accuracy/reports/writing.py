"""Writes the reports of a run, and the page of a history."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..core.plumbing.files import write_atomically
from ..results.findings import Findings
from ..results.folder import HTML_REPORT, MARKDOWN_REPORT
from ..results.history.entries import Entry
from ..results.history.nights import Night
from .history_html import render_history
from .markdown import render_markdown
from .report_html import render_html

_HISTORY_PAGE = "history.html"


def write_reports(folder: Path, findings: Findings, is_last: bool = True) -> None:
    """GitHub's summary of a job can only be added to, so it gets only the last report."""
    markdown = render_markdown(findings).encode()
    write_atomically(folder / MARKDOWN_REPORT, markdown)
    write_atomically(folder / HTML_REPORT, render_html(findings, folder).encode())
    if is_last and (job_summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        with Path(job_summary).open("ab") as file:
            file.write(b"\n" + markdown)


def write_history(output: Path, nights: Sequence[Night], entries: Sequence[Entry]) -> Path:
    """`output` is the page itself if its name says so, or else a folder for it."""
    page = output if output.suffix.lower() in (".html", ".htm") else output / _HISTORY_PAGE
    page.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(page, render_history(nights, entries).encode())
    return page
