"""report.md as a CommonMark parser reads it, and report.html in a real browser."""

import dataclasses
import shutil
import time

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from pytest_inductor_accuracy.core.configuration import AXES, Configuration, multiply
from pytest_inductor_accuracy.reports.markdown import render_markdown
from pytest_inductor_accuracy.reports.writing import write_reports
from pytest_inductor_accuracy.results.baseline import Baseline
from pytest_inductor_accuracy.results.findings import Findings
from pytest_inductor_accuracy.results.upstream_csv import write_upstream_csvs
from tests.records import PLATFORM, record

NAME = "=cmd|' /C calc'!A0 <b>x</b>"
ERROR = '</script><img src=x onerror=alert(1)> `a` | "b" ``` [c](d) @e \\| $style **f**'
AWKWARD = [record(NAME, "fail_to_run", ERROR, detail=f"```\n# {ERROR}"), record("plain")]


def many_records():
    configs = multiply({**AXES, "device": ["cpu"]}, Configuration())
    return [
        record(
            f"model_{model}",
            *(("fail_to_run", f"Error{model % 40}: " + "long " * 70) if model % 3 else ()),
            config=dataclasses.asdict(config),
            detail="a line of a traceback\n" * 40 * bool(model % 3),
            margin=0.3,
            error=1e-6 * (1 + model),
            noise=1e-6,
        )
        for model in range(200)
        for config in configs
    ]


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    page, surprises = browser.new_page(), []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda surprise: surprises.append(surprise))
    page.on("request", lambda ask: ask.url.startswith("file:") or surprises.append(ask.url))

    def open_report(findings):
        write_reports(tmp_path, findings)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert not surprises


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


def test_markdown_fits_a_github_issue():
    text = render_markdown(Findings(many_records()))
    assert 10_000 < len(text) < 65_536
    assert "## Versions and hardware" in text


def test_users_text_stays_text_in_the_page(show):
    page = show(Findings(AWKWARD))
    assert page.locator("#detail h2").text_content() == f"{NAME}: fail_to_run"
    assert page.locator("#detail p").text_content() == ERROR
    assert page.locator("img").count() == 0


def test_filters_details_and_the_plot(show):
    records = [
        record("near", margin=0.9, error=1e-4, noise=1e-4),
        record("wrong", "fail_accuracy", "output is off", margin=float("inf")),
        record("bert", suite="huggingface", margin=0.1),
    ]
    page = show(Findings(records))
    boxes = page.locator("#grid td[tabindex]")
    assert boxes.all_text_contents() == ["✓ 10%", "✓ 90%", "✕ wrong"]
    page.select_option("#show", "close")
    assert boxes.all_text_contents() == ["✓ 90%"]
    page.click("#causes button")
    assert boxes.all_text_contents() == ["✕ wrong"]
    page.select_option("#show", "")
    page.fill("#search", "BERT")
    boxes.click()
    assert page.locator("#detail pre").text_content() == records[2].repro
    page.fill("#search", "")
    page.click("#plot", position=page.evaluate("({x: points[0].x, y: points[0].y})"))
    assert page.locator("#detail h2").text_content() == "near: pass"


def test_the_page_stays_quick_with_ten_thousand_cells(show):
    page = show(Findings(many_records()))
    assert page.locator("#shown").text_content() == "10000 of 10000 cells"
    started = time.monotonic()
    page.fill("#search", "model_199")
    page.locator("#grid td[tabindex]").last.click()
    assert page.locator("#shown").text_content() == "50 of 10000 cells"
    assert time.monotonic() - started < 10
