"""report.md as a CommonMark parser reads it."""

import re

from markdown_it import MarkdownIt

from pytest_inductor_accuracy.reports.markdown import render_markdown
from pytest_inductor_accuracy.reports.writing import write_reports
from pytest_inductor_accuracy.results.baseline import Baseline
from pytest_inductor_accuracy.results.findings import Findings
from pytest_inductor_accuracy.results.upstream_csv import write_upstream_csvs
from tests.records import AWKWARD, ERROR, NAME, PLATFORM, many_records, record
from tests.results.morning import morning


def test_users_text_stays_text_in_markdown():
    tokens = MarkdownIt("commonmark").enable("table").parse(render_markdown(Findings(AWKWARD)))
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline"}
    assert not any("calc" in t.content or "alert" in t.content for t in inline if t.type == "text")
    cells = [t for n, t in enumerate(tokens) if tokens[n - 1].type == "td_open"]
    row = ["timm", NAME, "multiple", "fail_to_run", ERROR]
    texts = ["".join(child.content for child in cell.children) for cell in cells]
    assert any(texts[start : start + 5] == row for start in range(len(texts)))
    assert f"```\n# {ERROR}\n" in [token.content for token in tokens if token.type == "fence"]


def test_a_name_is_no_formula_in_a_spreadsheet(tmp_path):
    write_upstream_csvs(tmp_path, AWKWARD)
    assert ",'=cmd|" in next(tmp_path.rglob("*.csv")).read_text()


def test_markdown_has_what_an_issue_needs(tmp_path, monkeypatch):
    failures = [
        record("dla102", "crash", "died of SIGSEGV", config={"threads": n}) for n in (1, None)
    ]
    old = record("dla102", platform=PLATFORM | {"torch_commit": "0a1b2c3"})
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    write_reports(tmp_path, Findings(failures, baseline=Baseline({old.cell.id: old})))
    text = (tmp_path / "report.md").read_text()
    assert "| `timm` | `dla102` | single | crash | `died of SIGSEGV` |" in text
    assert "## Failed in every scenario" in text
    assert "| `torch_commit` | `5c48869` | `0a1b2c3` | **differs** |" in text
    assert f"```sh\n{failures[1].repro}\n```" in text
    assert text in (tmp_path / "summary").read_text()


def test_markdown_has_the_date_a_real_error_for_each_cause_and_the_amounts_of_growth():
    text = render_markdown(morning())
    assert "Run of 2026-03-04 02:17 UTC." in text
    assert "expected float32 for buf18, but it has size [18, 96], and the like`" in text
    assert re.findall(r"\| 1e-07 -> \S+, (\d+) times \|", text) == ["300", "40", "8"]


def test_markdown_fits_a_github_issue():
    text = render_markdown(Findings(many_records()))
    assert 10_000 < len(text) < 65_536
    assert "## Versions and hardware" in text
