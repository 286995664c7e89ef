"""Writes both reports."""

import os
from pathlib import Path

from pytest_inductor_accuracy.core.plumbing.files import write_atomically
from pytest_inductor_accuracy.reports.html import render_html
from pytest_inductor_accuracy.reports.markdown import render_markdown
from pytest_inductor_accuracy.results.findings import Findings
from pytest_inductor_accuracy.results.folder import HTML_REPORT, MARKDOWN_REPORT


def write_reports(folder: Path, findings: Findings) -> None:
    markdown = render_markdown(findings).encode()
    write_atomically(folder / MARKDOWN_REPORT, markdown)
    write_atomically(folder / HTML_REPORT, render_html(findings).encode())
    if job_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(job_summary).open("ab") as file:
            file.write(b"\n" + markdown)
