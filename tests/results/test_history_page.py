"""history.html in real browsers."""

import dataclasses

import pytest
from playwright.sync_api import expect

from tests.records import AWKWARD, ERROR, record, save
from tests.results.test_history import BROKE, PAST, on_commit, printed, write_nights, wrong


@pytest.fixture
def history(tmp_path, capsys, visit):
    def open_page(view=""):
        printed(capsys, tmp_path, f"--output={tmp_path / 'nights.html'}")
        return visit(tmp_path / "nights.html", view)

    return open_page


def test_a_searched_cell_has_its_own_commands_and_its_own_nights(tmp_path, history):
    write_nights(tmp_path, a_mended="..XX.", other="..XXX", unseen=".!!XX")
    page = history()
    commands, entry = page.locator(".command pre"), page.locator("article")
    expect(commands.first).to_have_text(record("other").repro)
    expect(entry).to_contain_text("on night-1, 2 cells passed, 1 cell had no verdict")

    page.fill("#search", "unseen")
    expect(commands.first).to_have_text(record("unseen").repro)
    expect(commands.last).to_contain_text("git bisect start c0ffee3 c0ffee0")
    expect(commands.last).to_contain_text(record("unseen").cell.id)
    expect(entry).to_contain_text("on night-0, it passed")
    assert "night-1" not in entry.text_content()

    page.fill("#search", "a_mended")
    expect(page.locator("#entries h2")).to_have_text(PAST)
    expect(entry).to_contain_text("1 cell passed on night-4")


def test_a_healthy_cell_is_told_from_a_typo(tmp_path, history):
    write_nights(tmp_path, broken=".X.X", healthy=".! .")
    page = history("#q=healthy")
    expect(page.locator("article")).to_contain_text("Never failed")
    page.locator(".nights").focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".night")).to_have_text("night-2: not in the run")
    page.fill("#search", "helthy")
    expect(page.locator("#entries")).to_have_text("No entry and no cell matches.")


def test_each_entry_has_a_link_of_its_own_and_an_unknown_one_gets_a_notice(tmp_path, history):
    write_nights(tmp_path, broke=".XXXX", flaky=".X.X.", newcomer=" XXXX")
    page = history()
    links = page.locator("h3 a").evaluate_all("links => links.map(link => link.hash)")
    assert len(set(links)) == len(links) == 3
    expect(page.locator("#notice")).to_be_hidden()
    page = history("#entry=0123456789")
    expect(page.locator("#notice")).to_contain_text("does not have the entry")
    expect(page.locator("article")).to_have_count(3)


def test_an_operator_or_a_dtype_finds_its_cells(tmp_path, history):
    def in_dtype(each, dtype):
        config = dataclasses.replace(each.cell.config, dtype=dtype)
        return dataclasses.replace(each, cell=dataclasses.replace(each.cell, config=config))

    failures = [in_dtype(wrong("a", "aten.tanh"), "bfloat16"), wrong("b", "aten.sin")]
    save(tmp_path / "1", *failures, in_dtype(record("c", platform=on_commit(0)), "float16"))
    page = history()
    for query, model in (("tanh", "a"), ("bf16", "a"), ("fp32", "b"), ("float16", "c")):
        page.fill("#search", query)
        expect(page.locator(".cell code")).to_contain_text(f"timm::{model}::")


def test_the_page_has_a_strip_for_each_cell_and_a_link_to_each_entry(tmp_path, capsys, visit):
    many = {f"net_{n}": "...XX" for n in range(6)}
    printed(capsys, write_nights(tmp_path, shaky=".C-C.C", **many), "--output", tmp_path / "out")
    page = visit(tmp_path / "out/history.html")
    broken = page.locator("article").first
    expect(broken.locator(".strip")).to_have_count(4)
    broken.get_by_text("Show more").click()
    expect(broken.locator(".strip")).to_have_count(6)
    broken.locator(".command button").last.click()
    expect(broken.locator(".command button").last).to_have_text("Copied")
    assert page.evaluate("window.copied").startswith("git bisect start c0ffee3 ")

    page.click("h3 a:has-text('SIGSEGV')")
    page.reload()
    expect(page.locator("#entries h2")).to_have_text("flaky")
    page.locator(".nights").focus()
    expect(page.locator(".night")).to_have_text("night-1: failed")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".night")).to_have_text("night-2: skipped")
    page.locator(".strip").hover(position={"x": 3, "y": 12})
    expect(page.locator(".night")).to_have_text("night-0: passed")

    page.fill("#search", record("net_5").repro)
    expect(page.locator("article").first.locator(".cell code")).to_have_text(
        record("net_5").cell.id
    )
    page.evaluate("history.back()")
    expect(page.locator("#search")).to_have_value("")
    expect(page.locator(".cell code")).to_have_text(record("shaky").cell.id)
    page.fill("#search", "c0ffee2")
    expect(page.locator("#entries h2")).to_have_text(BROKE)
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_cell_that_never_reached_torch_adds_no_build_to_its_night(tmp_path, capsys, visit):
    skipped = dataclasses.replace(record("large", "skipped", "too large"), platform={})
    save(tmp_path / "night", record("net"), skipped)
    printed(capsys, tmp_path / "night", "--output", tmp_path / "out")
    page = visit(tmp_path / "out/history.html")
    expect(page.locator("#nights td").nth(1)).to_have_text("5c48869 (2.14.1)")


def test_users_text_stays_text(tmp_path, capsys, visit):
    save(tmp_path / "<i>night", *AWKWARD, record("\udcff\x1b[2J", "crash", "x\n::error::y"))
    text = printed(capsys, tmp_path, f"--output={tmp_path / 'nights.html'}")
    assert "\x1b" not in text and "\n::error" not in text
    page = visit(tmp_path / "nights.html")
    assert f"fail_to_run: {ERROR}" in page.locator("h3").all_text_contents()
    assert page.locator("img, i").count() == 0
