"""report.html never misleads: not by a link, a count, a search, a mark or what it folds away."""

import dataclasses
import random
import re

import pytest
from playwright.sync_api import expect

from pytest_inductor_accuracy.core.failure import Failure, FailureKind
from pytest_inductor_accuracy.core.result import Diagnosis
from pytest_inductor_accuracy.reports import report_cells
from pytest_inductor_accuracy.reports.writing import write_reports
from pytest_inductor_accuracy.results.baseline import Baseline
from pytest_inductor_accuracy.results.findings import Findings
from pytest_inductor_accuracy.results.folder import log_path
from tests.records import record
from tests.results.morning import CONFIGS
from tests.results.test_report_page import PLACES, chosen, titles


@pytest.fixture
def show(visit, tmp_path):
    def open_report(records, before=None, view="", width=1280):
        baseline = before and Baseline({each.cell.id: each for each in before})
        folders = {each.cell.id: tmp_path for each in records}
        write_reports(tmp_path, Findings(records, baseline=baseline, folders=folders))
        visit(tmp_path / "report.html").goto("about:blank")
        return visit(tmp_path / "report.html", view, width)

    return open_report


def raising(model, error, **more):
    return record(model, "fail_to_run", f"RuntimeError: {error}", **more)


def wrong(model, operator, size=0.02, kernel="cpp_fused_add_0", **more):
    each = record(model, "fail_accuracy", f"output is off by {size}", kernel=kernel, **more)
    each.result.failure = Failure(FailureKind.WRONG_VALUES, "output", 1, kernel, operator)
    return each


def numbers(row):
    return [int(text or 0) for text in row.locator(".number").all_text_contents()]


def test_the_largest_cause_and_the_environment_stay_in_sight_and_the_rows_add_up(show):
    old = [raising(f"old_{n}", "the large one") for n in range(180)]
    new = [raising(f"new_{n}", f"kind {letter}") for n, letter in enumerate("abcdefghjklmopq")]
    before = [*old, *(record(each.cell.model) for each in new)]
    page = show([*old, *new, record("disk", "infra_error", "No space left on device")], before)
    for words in ("the large one", "No space left on device", "All failures"):
        expect(page.locator("#causes tr", has_text=words)).to_be_in_viewport(ratio=1)
    *rows, total = map(numbers, page.locator("#causes tr:has(.new, .old)").all())
    assert total == [sum(column) for column in zip(*rows, strict=True)] == [15, 180]
    page.get_by_role("button", name="Show all").click()
    expect(page.locator("#causes a")).to_have_count(17)


def test_there_is_one_count_of_what_is_new_and_its_parts_add_up(show):
    excused = dataclasses.replace(raising("excused", "known"), outcome="xfailed")
    now = [*(raising(name, "now") for name in ("a", "b", "other", "fresh", "same")), excused]
    before = [*map(record, ("a", "b", "excused")), raising("other", "then"), raising("same", "now")]
    page = show(now, before)
    assert page.locator("#counts .new").all_text_contents() == ["4 new failures"]
    assert numbers(page.locator("#causes tr:has(a)")) == [4, 1]
    parts = page.locator("#baseline").text_content().partition("Of the new failures")[2]
    assert sorted(map(int, re.findall(r"\d+", parts))) == [1, 1, 2]
    page.click("#counts .new")
    expect(page.locator(PLACES)).to_have_count(4)


def test_a_link_leads_to_the_same_cause_and_cell_in_a_rewritten_report_or_to_a_notice(show):
    few, many = [wrong("a", "aten.sin")], [wrong(name, None) for name in "bc"]
    page = show([*few, *many])
    links = {}
    for name, words in (("a", "aten.sin"), ("c", "fail_accuracy output")):
        page.locator("#causes a", has_text=words).click()
        page.locator(PLACES).last.click()
        links[name] = page.evaluate("location.hash")
    diagnosed = [*few, wrong("b", "aten.erf"), wrong("c", "aten.cos"), wrong("d", "aten.sin")]
    page = show(diagnosed, view=links["a"])
    expect(page.locator("#show option:checked")).to_contain_text("aten.sin")
    expect(page.locator("#panel h2")).to_have_text("a")
    expect(page.locator("#notice")).to_be_hidden()
    page = show(diagnosed, view=links["c"])
    expect(page.locator("#notice")).to_contain_text("does not have the cause")
    expect(page.locator("#panel h2")).to_have_text("c")
    page = show(few, view=links["c"], width=400)
    expect(page.locator("#notice")).to_be_in_viewport(ratio=1)
    expect(page.locator("#notice")).to_contain_text("nor the cell timm::c::")
    expect(page.locator("#panel")).to_have_text("No cell to show.")


def test_a_search_finds_kernels_operators_stages_titles_and_dtypes(show):
    dtypes = ("float32", "bfloat16", "amp_bf16")
    page = show(
        [
            wrong("a", "aten.tanh", 0.02, "cpp_fused_relu_7"),
            wrong("b", "aten.tanh", 0.5),
            wrong("c", None, diagnosis=Diagnosis("Inductor: a post-grad pass: reinplace")),
            *(record(f"in_{n}", config={"dtype": dtype}) for n, dtype in enumerate(dtypes)),
        ]
    )
    for query, models in {
        "cpp_fused_relu_7": "a",
        "tanh": "a b",
        "post-grad pass": "c",
        page.locator("#causes a").first.text_content(): "a b",
        "fp32": "a b c in_0",
        "bf16": "in_1 in_2",
        "float16": "",
    }.items():
        page.fill("#search", query)
        assert sorted(title.split(",")[0] for title in titles(page)) == models.split(), query
    page.fill("#search", "fused_rel")
    expect(page.locator("#view .heading")).to_have_text("Looser matches: 1 cell")


def test_a_long_traceback_is_whole_unless_the_page_says_why_not(show, tmp_path, monkeypatch):
    traceback = "".join(f"line {n}\n" for n in range(1500))[:13_599]
    failure = raising("net", "deep", detail=traceback)
    (log := tmp_path / log_path(failure.cell)).parent.mkdir(parents=True)
    log.touch()
    page = show([failure])
    assert page.locator("#evidence").text_content() == traceback
    expect(page.locator("#panel a")).to_have_count(0)
    monkeypatch.setattr(report_cells, "_ALL_DETAILS", 5000)
    page = show([failure, raising("other", "short", detail="x" * 1000)])
    expect(page.locator("#evidence")).to_contain_text("characters are left out here")


@pytest.mark.parametrize("width", [400, 1280])
def test_a_chosen_cause_lists_its_cells_and_gives_them_the_focus(show, width):
    configs = [dataclasses.asdict(each) for each in CONFIGS]
    scattered = [raising(f"net_{n}", "scattered", config=configs[3 * n]) for n in range(12)]
    others = [raising(f"other_{n}", f"kind {letter}") for n, letter in enumerate("abcdefghjk")]
    page = show([*scattered, *others], width=width)
    page.locator("#causes a", has_text="scattered").press("Enter")
    expect(page.locator("#list tbody tr")).to_have_count(12)
    expect(page.locator(PLACES).first).to_be_focused()
    expect(page.locator(PLACES).first).to_be_in_viewport()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#panel h2")).to_have_text("net_10")


@pytest.mark.parametrize("width", [400, 1280])
def test_no_mark_lies_under_another_and_every_cell_of_a_mark_has_a_link(show, width):
    draw = random.Random(0)

    def figures():
        return {"error": 10 ** draw.uniform(-7, 0), "noise": 10 ** draw.uniform(-7, -2)}

    records = [record(f"pass_{n}", **figures()) for n in range(300)]
    records += [wrong(f"wrong_{n}", None, **figures()) for n in range(60)]
    records += [wrong(f"stacked_{n}", None, error=float("inf"), noise=0.5) for n in range(799)]
    page = show(records, view="#view=plot", width=width)
    page.locator("#plot").scroll_into_view_if_needed()
    hits = page.locator(PLACES).evaluate_all("""marks => marks.flatMap((mark) => {
        const box = mark.firstChild.getBoundingClientRect();
        const at = (x, y) =>
            document.elementFromPoint(box.x + x * box.width, box.y + y * box.height);
        const points = [at(0.5, 0.5), at(0.2, 0.5), at(0.8, 0.5), at(0.5, 0.2), at(0.5, 0.8)];
        return points.map((hit) => hit.closest("[data-place]") === mark);
    })""")
    assert len(hits) > 100 and all(hits)
    page.locator("#plot g:has(> .stack:text('799'))").click()
    page.get_by_role("button", name="749 cells left").click()
    page.locator("#neighbours a").nth(798).click()
    expect(chosen(page)).to_contain_text("stacked_")


@pytest.mark.parametrize("width", [400, 1280])
def test_the_panel_opens_with_the_operator_and_the_kernel(show, width):
    failure = wrong("net", "aten.tanh", detail="evidence\n" * 200, notes=["a note"] * 20)
    page = show([failure], view=f"#cell={failure.cell.id}", width=width)
    assert page.locator("#fault dd").all_text_contents() == ["aten.tanh", "cpp_fused_add_0"]
    expect(page.locator("#fault")).to_be_in_viewport(ratio=1)
