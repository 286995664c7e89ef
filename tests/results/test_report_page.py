"""report.html in a real browser, mostly on a night of 5,400 cells with a baseline."""

import dataclasses
import functools
import re
import shlex
import time

import pytest
import torch
from playwright.sync_api import expect

from pytest_inductor_accuracy import Workload
from pytest_inductor_accuracy.check.check_options import CheckOptions
from pytest_inductor_accuracy.check.pipeline import check_workload
from pytest_inductor_accuracy.cli import main
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.reports.writing import write_reports
from pytest_inductor_accuracy.results.baseline import Baseline
from pytest_inductor_accuracy.results.findings import Findings
from pytest_inductor_accuracy.results.folder import code_path, log_path
from tests.records import AWKWARD, ERROR, NAME, many_records, record, save, without_typed_fields
from tests.results import morning
from tests.results.morning import PLAIN, cell_id

PLACES = "#view [data-place]"


@pytest.fixture(scope="module")
def nightly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nightly")
    write_reports(folder, morning.morning())
    return folder


@pytest.fixture
def report(visit, nightly):
    return functools.partial(visit, nightly / "report.html")


@pytest.fixture
def show(visit, tmp_path):
    def open_report(*records, view=""):
        write_reports(tmp_path, Findings(records))
        return visit(tmp_path / "report.html", view)

    return open_report


def box(page, model, config=PLAIN):
    return page.locator(f'#grid td[title^="{model}, {config}:"]')


def chosen(page):
    return page.locator("#panel code").first


def column(page, number):
    return page.locator(f"#list tbody td:nth-child({number})").all_text_contents()


def titles(page):
    return page.locator(PLACES).evaluate_all("places => places.map(place => place.title)")


def test_the_first_screen_has_the_date_and_every_cause_with_new_told_from_old(report):
    page = report()
    expect(page.locator("#run")).to_contain_text("Run of 2026-03-04 02:17 UTC")
    expect(page.locator("#baseline")).to_contain_text("2026-03-03 02:17 UTC")
    causes = page.locator("#causes tr:has(a)").all()
    for part in (*causes, page.locator("#panel .command")):
        expect(part).to_be_in_viewport(ratio=1)
    expect(page.locator("#grid tbody th").nth(4)).to_be_in_viewport(ratio=1)
    counts = [cause.locator(".number").all_text_contents() for cause in causes]
    assert counts == [["24", ""]] * 5 + [["", "24"]] * 3 + [["1"]]
    assert not re.search(r"\bN\b|bufN", page.locator("#causes").text_content())
    menu = page.locator('#show optgroup[label="Causes"] option').all_text_contents()
    assert len(menu) == 8 and "not_compiled: no graph was compiled (24)" in menu
    expect(page.locator("#reason")).to_contain_text("new failure")


def test_a_reload_keeps_the_cause_and_the_cell(report):
    page = report()
    page.click("#causes a:has-text('SIGSEGV')")
    expect(page.locator(PLACES)).to_have_count(24)
    page.locator(PLACES).last.click()
    cell = chosen(page).text_content()
    page.reload()
    expect(chosen(page)).to_have_text(cell)
    expect(page.locator(PLACES)).to_have_count(24)
    expect(page.locator(PLACES).last).to_have_attribute("aria-selected", "true")
    expect(page.locator("#show option:checked")).to_contain_text("SIGSEGV")


def test_back_and_forward_go_through_the_filters_and_apply_them(report):
    page = report()
    page.select_option("#suite", "torchbench")
    page.locator("#search").press_sequentially("nanog")
    steps = [("", "", "5,400"), ("torchbench", "", "240"), ("torchbench", "nanog", "40")]
    for move, step in ((-1, 1), (-1, 0), (1, 1), (1, 2)):
        page.evaluate(f"history.go({move})")
        suite, query, count = steps[step]
        expect(page.locator("#shown")).to_have_text(f"{count} of 5,400 cells")
        assert (page.input_value("#suite"), page.input_value("#search")) == (suite, query)


def test_back_returns_to_the_earlier_cell_and_takes_the_focus_along(report):
    page = report("#sort=model")
    first = box(page, "hf_T5")
    first.click()
    box(page, "net_99").click()
    page.evaluate("history.back()")
    expect(first).to_be_focused()
    expect(first).to_be_in_viewport()


def test_another_error_than_the_baselines_is_new_and_an_unexpected_pass_is_not(visit, tmp_path):
    def failing(name, error):
        return record(name, "fail_to_run", f"RuntimeError: {error}")

    old = [failing("same", "buf1 is odd"), failing("other", "it was"), failing("fixed", "once")]
    improved = dataclasses.replace(record("fixed"), outcome="failed", surprise="improved")
    now = [failing("same", "buf2 is odd"), failing("other", "it is"), improved]
    write_reports(tmp_path, Findings(now, baseline=Baseline({r.cell.id: r for r in old})))
    page = visit(tmp_path / "report.html")
    expect(page.locator("#causes tr:has(a):has(.new)")).to_contain_text("it is")
    expect(page.locator("#causes tr:has(a):has(.old)")).to_contain_text("buf2 is odd")
    expect(page.locator("#causes tr:has(.fixed)")).to_contain_text("improved")
    expect(page.locator("#panel")).to_contain_text("it was fail_to_run: RuntimeError: it was")


@pytest.mark.parametrize("width", [400, 1280])
def test_keys_alone_lead_from_a_search_to_the_command_of_a_failure(report, width):
    page = report(width=width)
    page.fill("#search", "crash: the process died of SIGSEGV")
    for key in ("Enter", "Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#panel .command button")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#panel .command button")).to_have_text("Copied")
    page.get_by_role("link", name="24 cells of 6 models").press("Enter")
    expect(page.locator('#view [tabindex="0"]')).to_be_focused()


def test_an_address_that_names_nothing_shows_everything(report):
    page = report("#show=constructor&view=__proto__&sort=-toString&cell=gone&%zz")
    expect(page.locator("#shown")).to_have_text("5,400 of 5,400 cells")


def test_cells_close_to_the_limit_are_those_of_the_markdown_and_the_worst_comes_first(
    report, nightly
):
    page = report()
    page.select_option("#show", "close")
    shares = [float(text.removesuffix("% of its limit")) for text in column(page, 3)]
    assert shares == sorted(shares, reverse=True) and shares[0] > 91
    section = (nightly / "report.md").read_text().split("## Close to the limit")[1].split("##")[0]
    in_markdown = section.count("of its limit") + int(re.search(r"And (\d+) more", section)[1])
    assert len(shares) == in_markdown > 600
    listed = set(zip(column(page, 1), column(page, 2), strict=True))
    assert [(model, PLAIN) in listed for model in morning.EDGES] == [True, False]


def test_grown_errors_are_listed_with_their_amounts_and_can_be_sorted(report):
    page = report()
    page.click("#counts a:has-text('error grew')")
    expect(page.locator(PLACES)).to_have_count(3)
    assert [text.split(", ")[1] for text in column(page, 3)] == ["300 times", "40 times", "8 times"]
    page.click("#sort-model")
    assert column(page, 1) == ["net_110", "net_111", "net_112"]
    page.keyboard.press("Enter")
    page.reload()
    assert column(page, 1) == ["net_112", "net_111", "net_110"]
    expect(page.locator("th:has(#sort-model)")).to_have_attribute("aria-sort", "descending")


def test_the_panel_follows_a_search_or_empties(report):
    page = report()
    page.locator(PLACES).and_(page.locator(".new")).first.click()
    page.fill("#search", "nanogpt")
    expect(page.locator("#panel h2")).to_have_text("nanogpt")
    expect(page.locator("#panel .command pre")).to_contain_text("::nanogpt::")
    page.fill("#search", "no such model")
    expect(page.locator("#panel")).to_have_text("No cell to show.")


def test_the_keyboard_reaches_any_cell_and_copies_its_command(report):
    page = report("#suite=torchbench&sort=model")
    press = page.keyboard.press
    press("Tab")
    press("Enter")  # The first stop skips to the cells.
    expect(page.locator('#view [tabindex="0"]')).to_be_focused()
    for key in ("End", "Home", "ArrowRight", "ArrowDown", "ArrowDown", "ArrowUp"):
        press(key)
    wanted = cell_id("hf_T5", "inference-float32-static-cpp-cpu")
    expect(chosen(page)).to_have_text(wanted)
    press("Tab")
    expect(page.locator("#panel .command pre")).to_be_focused()
    press("Tab")
    press("Enter")
    expect(page.locator("#panel .command button")).to_have_text("Copied")
    assert page.evaluate("window.copied") == f"pytest {wanted}"
    press("Shift+Tab")
    press("Shift+Tab")
    expect(box(page, "hf_T5", "inference-float32-static-cpp-cpu")).to_be_focused()
    assert page.url.endswith(f"cell={wanted}")


def test_arrows_reach_a_cell_that_has_no_neighbour_in_its_row_or_column(show):
    page = show(record("a"), record("b", config={"dtype": "float16"}))
    box(page, "a").click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#panel h2")).to_have_text("b")


@pytest.mark.parametrize("is_older", [False, True])
def test_of_two_wrong_tensors_the_headline_and_the_figures_are_of_the_worst(show, is_older):
    def both(x):
        off = torch.compiler.is_compiling()
        return x * (1 + 0.01 * off), x * (2 + off)

    workload = Workload(both, (torch.randn(50),))
    result = check_workload(workload, CheckOptions(Configuration(backend="eager")))
    assert result.worst_tensor == "output[1] on call 1"
    shown = dataclasses.replace(record("both", "fail_accuracy"), result=result)
    page = show(without_typed_fields(shown) if is_older else shown)
    expect(page.locator("#reason")).to_contain_text("output[1] on call 1 is at 5e+04 times its")
    expect(page.locator("#figures p")).to_have_text(
        re.compile(
            r"the worst tensor, output\[1\] on call 1: \S+ times its limit, compiled error 0\.5,"
        )
    )


def test_a_failure_of_another_kind_shows_no_share_of_a_limit(show):
    reason = "output[1] differs in 3 of 8 elements on call 1"
    page = show(record("ties", "fail_accuracy", reason, margin=0.004, error=1e-8, noise=1e-8))
    expect(page.locator("#figures")).to_contain_text("the worst float output, within its limit")
    page.click("#views :text('list')")
    assert "%" not in page.locator("#panel").text_content() + page.locator("#list").text_content()


def test_at_400_pixels_several_columns_fit_and_a_chosen_cell_brings_its_panel(report):
    page = report("#suite=torchbench&sort=model", width=400)
    expect(page.locator("#panel")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    page.locator("#view").scroll_into_view_if_needed()
    expect(page.locator(PLACES).nth(4)).to_be_in_viewport(ratio=1)
    box(page, "nanogpt").click()
    expect(page.locator("#panel h2")).to_have_text("nanogpt")
    expect(page.locator("#panel .command")).to_be_in_viewport(ratio=1)
    cell, panel = box(page, "nanogpt").bounding_box(), page.locator("#panel").bounding_box()
    assert 0 < cell["y"] + cell["height"] <= panel["y"] + 1
    page.keyboard.press("Escape")
    expect(page.locator("#panel")).to_be_hidden()
    expect(box(page, "nanogpt")).to_have_attribute("tabindex", "0")


@pytest.mark.parametrize("width", [400, 1280])
def test_the_plot_counts_stacked_and_absent_cells_and_a_mark_leads_to_its_panel(report, width):
    page = report("#view=plot", width=width)
    counts = re.fullmatch(
        r"(\d+) failures on 2 marks, and ([\d,]+) passes on \d+ marks\. "
        r"Left out, as no error was measured: (\d+) cells \(.*24 crash.*\)\.",
        page.locator("#plotted").text_content(),
    )
    assert counts[1] == "72" and sum(int(n.replace(",", "")) for n in counts.groups()) == 5400
    assert sorted(page.locator("#plot .stack").all_text_contents()) == ["24", "48"]
    mark = page.locator("#plot g:has(> .stack:text('48'))")
    mark.hover()
    expect(page.locator("#tip")).to_contain_text(
        re.compile(r"48 cells here.*net_.*compiled 0\.1", re.S)
    )
    mark.click()
    expect(page.locator("#panel h2")).to_be_in_viewport(ratio=1)
    expect(page.locator("#reason")).to_contain_text("output is off by")
    expect(page.locator("#neighbours a")).to_have_count(48)
    page.locator("#neighbours a").last.click()
    expect(page.locator("#reason")).to_contain_text("model.fc.grad")
    expect(page.locator("#panel h2")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(
    ("query", "best", "count"),
    [
        ("float32", "-float32-", 1080),
        ("HF_T5", "hf_T5, ", 40),
        ("nan", "fail_accuracy", 24),
        ("hf_T5 training cpp", "hf_T5, training", 10),
        ("pytest torchbench::hf_T5::inference-float32", "hf_T5, inference-float32", 4),
    ],
)
def test_exact_matches_come_first(report, query, best, count):
    page = report("#view=grid")
    page.fill("#search", query)
    expect(page.locator("#shown")).to_contain_text(f"the best {count:,} first")
    found = titles(page)
    assert all(best in title for title in found[:count])
    assert not any(best in title for title in found[count:])


def test_a_pasted_id_or_command_finds_its_one_cell(show):
    models = ("net", "net[a b]", "net[a 'b']")
    records = [record(name, suite="tests/test_it.py") for name in models]
    records.append(record("net", suite="tests/test_it.py", config={"scale": "small"}))
    records = [dataclasses.replace(r, repro=shlex.join(["pytest", r.cell.id])) for r in records]
    page = show(*records)
    for each in records:
        own = each.cell.id
        others = (f" FAILED {own} - wrong", f"X=1 pytest '{own.removeprefix('tests/')}' --seed=3")
        for pasted in (own, each.repro, *others):
            page.fill("#search", pasted)
            expect(page.locator(PLACES)).to_have_count(1)
            expect(chosen(page)).to_have_text(own)


@pytest.mark.parametrize(
    ("chip", "model", "sign", "words"),
    [
        ("1 failing as expected", morning.EXPECTED, "(error)", "it is sparse"),
        ("1 stopped by the environment", morning.OFFLINE, "env", "No space left"),
        ("1 skipped", morning.SKIPPED, "\N{EN DASH}", "needs 90 GiB"),
        ("1 fixed", morning.FIXED, "fixed", "fixed: it was crash"),
        ("3 missing", morning.MISSING, "gone", "only the baseline has it"),
        ("1 lost", morning.LOST, "lost", "planned, but without a result"),
        ("1 not in the baseline", morning.FRESH, "%", "it had no verdict"),
    ],
)
def test_every_kind_of_cell_is_counted_drawn_and_explained(report, chip, model, sign, words):
    page = report("#q=nanogpt")
    page.get_by_role("link", name=chip, exact=True).click()
    expect(page.locator(PLACES)).to_have_count(int(chip[0]))
    expect(box(page, model)).to_contain_text(sign)
    box(page, model).click()
    expect(page.locator("#panel")).to_contain_text(words)
    expect(page.locator("#panel .command pre")).to_have_text(f"pytest {cell_id(model)}")
    expect(page.locator("#alarms")).to_contain_text("all of shard 4/4")


def test_a_run_without_cells_says_so(show):
    expect(show().locator("#run")).to_contain_text("nothing was checked")


@pytest.mark.parametrize("view", ["grid", "list", "plot"])
def test_users_text_stays_text(show, view):
    page = show(*AWKWARD, view=f"#view={view}")
    assert page.locator("#panel h2").text_content() == NAME
    assert page.locator("#reason").text_content().endswith(ERROR)
    page.fill("#search", ERROR)
    expect(page.locator("#shown")).to_have_text("1 of 2 cells")
    assert page.locator("img").count() == 0


def test_a_merged_report_links_to_the_code_and_the_log_in_a_shard(visit, tmp_path):
    failure = record("net", "crash", "died")
    shard = save(tmp_path / "shard #1", failure)
    files = {f"{code_path(failure.cell)}/0001-inference.py": "code", log_path(failure.cell): "log"}
    for name, text in files.items():
        (shard / name).parent.mkdir(parents=True)
        (shard / name).write_text(text)
    assert main(["report", str(shard), f"--output={tmp_path / 'merged'}"]) == 0
    links = visit(tmp_path / "merged/report.html").locator("#panel li a")
    assert links.all_text_contents() == ["generated code: 0001-inference.py", "whole log"]
    addresses = links.evaluate_all("links => links.map(link => link.href)")
    assert addresses == [(shard / name).as_uri() for name in files]


def test_each_view_of_all_the_cells_stays_quick(report):
    page = report()
    for view in ("list", "plot", "grid"):
        started = time.monotonic()
        page.click(f"#views :text('{view}')")
        page.locator(PLACES).last.dispatch_event("click")
        assert time.monotonic() - started < 10


def test_the_page_stays_quick_with_ten_thousand_cells(show):
    page = show(*many_records())
    assert page.locator("#shown").text_content() == "10,000 of 10,000 cells"
    started = time.monotonic()
    page.fill("#search", "model_199")
    page.locator(PLACES).last.click()
    assert page.locator("#shown").text_content() == "50 of 10,000 cells"
    assert time.monotonic() - started < 10
