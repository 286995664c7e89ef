"""`inductor-accuracy history`, on made-up nights. tests/plugin/test_nights.py has real ones."""

import dataclasses
import re
import subprocess
import sys
from datetime import datetime, timedelta, timezone

import pytest

from pytest_inductor_accuracy.cli import main
from pytest_inductor_accuracy.core.failure import Failure, FailureKind
from pytest_inductor_accuracy.core.result import Diagnosis, Status
from pytest_inductor_accuracy.reports.history_html import render_history
from pytest_inductor_accuracy.reports.history_text import history_lines
from pytest_inductor_accuracy.results.folder import ResultsFolder
from pytest_inductor_accuracy.results.history.entries import find_entries
from pytest_inductor_accuracy.results.history.nights import read_nights
from pytest_inductor_accuracy.results.run_plan import RunPlan
from tests.conftest import CHECKOUT
from tests.records import PLATFORM, record, save, without_typed_fields
from tests.seeded import given, settings, st

RESULTS = {
    ".": ("pass",),
    "X": ("fail_accuracy", "output is off by 0.{n} of its RMS, 3{n} times its limit, on call 1"),
    "Y": ("fail_accuracy", "output has an element at {n} times its limit on call 2"),
    "C": ("crash", "the process died of SIGSEGV"),
    "!": ("infra_error", "no space left"),
    "-": ("skipped", "too large"),
}
BROKE, PAST, ALWAYS = "broke, and still failing", "past failures", "failing since first checked"


def on_commit(night):
    return PLATFORM | {"torch_commit": f"c0ffee{night}"}


def write_nights(folder, platform=on_commit, **strips):
    """Each strip has a sign of RESULTS for each night, or a space if the cell did not run."""
    for night in range(max(map(len, strips.values()))):
        records = [
            record(name, *(t.format(n=night + 1) for t in RESULTS[sign]), platform=platform(night))
            for name, strip in strips.items()
            if (sign := strip[night : night + 1].strip())
        ]
        save(folder / f"night-{night}", record("steady"), *records)
    return folder


def outline(*folders):
    return [
        (entry.section, entry.first, [e.timeline.cell_id.split("::")[1] for e in entry.episodes])
        for entry in find_entries(read_nights(folders))
    ]


def printed(capsys, *arguments):
    assert main(["history", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def at(moment, each):
    return dataclasses.replace(each, started=moment)


@pytest.mark.parametrize(
    ("strip", "expected"),
    [
        (".....", []),
        ("...XX", [(BROKE, 3)]),
        ("..XYX", [(BROKE, 2)]),  # Wrong values are one cause, whichever bound they break.
        ("..X!- X", [(BROKE, 2)]),
        (".!-.!.", []),
        ("XXXXX", [(ALWAYS, 0)]),
        ("  XXX", [(ALWAYS, 2)]),
        ("XXX..", [(PAST, 0)]),
        ("..X..", [(PAST, 2)]),  # A commit, and its revert.
        (".XXX...XXX", [(BROKE, 7), (PAST, 1)]),
        (".XXCC", [(BROKE, 3), (PAST, 1)]),
        (".X.X.", [("flaky", 1)]),
        ("X.X.X", [("flaky", 0)]),
        (".X.........X..", [("flaky", 1)]),
        ("XXX.XXXX.XX", [("flaky", 0)]),
        ("..XXXCXXX", [(BROKE, 2), (PAST, 5)]),
        ("XCXCX", [(PAST, 1), (ALWAYS, 0)]),
        ("...X.XXX", [(BROKE, 5), (PAST, 3)]),  # A commit, its revert, and the commit again.
        (". . . ", []),
        (". .   ", [("without a verdict", 3)]),
        ("..--!", [("without a verdict", 4)]),
        (".X.X..XXXXX", [(BROKE, 6), ("flaky", 1)]),
        (".C.C..XX", [(BROKE, 6), ("flaky", 1)]),
        ("...!!", [("without a verdict", 3)]),
        ("!!!!!", [("without a verdict", 0)]),
        ("...  ", [("without a verdict", 3)]),
        ("-----", []),
    ],
)
def test_what_a_strip_of_nights_means(tmp_path, strip, expected):
    assert [entry[:2] for entry in outline(write_nights(tmp_path, net=strip))] == expected


@settings(max_examples=60)
@given(strips=st.lists(st.text(".XC!- ", min_size=8, max_size=8), min_size=2, max_size=2))
def test_every_failure_is_in_an_entry_and_every_bisection_runs_from_a_pass(
    tmp_path_factory, strips
):
    nights = read_nights(
        [write_nights(tmp_path_factory.mktemp("nights"), a=strips[0], b=strips[1])]
    )
    entries = find_entries(nights)
    covered = {
        (episode.timeline.cell_id, night)
        for entry in entries
        for episode in entry.episodes
        for night in range(episode.first, episode.last + 1)
    }
    for name, strip in zip("ab", strips, strict=True):
        assert {
            (record(name).cell.id, n) for n, sign in enumerate(strip) if sign in "XC"
        } <= covered
    text = "\n".join(history_lines(nights, entries))
    for bad, good, name in re.findall(r"start c0ffee(\d) c0ffee(\d)\n.*timm::(\w)::", text):
        assert re.fullmatch(r"\.[! -]*[XC]", strips[name == "b"][int(good) : int(bad) + 1])


def test_one_flicker_is_flaky_if_nothing_changed(tmp_path):
    write_nights(tmp_path, lambda night: PLATFORM, flickers="..X..", broke=".XCXX")
    expected = [(BROKE, 1, ["broke"]), ("flaky", 2, ["flickers"]), (PAST, 2, ["broke"])]
    assert outline(tmp_path) == expected


@pytest.mark.parametrize(
    ("facts", "section"),
    [
        ({"reruns": [Status.CRASH, Status.PASS]}, "flaky"),
        ({"notes": ["flaky: it did not fail again with either build"]}, "flaky"),
        ({"reruns": [Status.CRASH, Status.TIMEOUT]}, BROKE),
    ],
)
def test_a_failure_that_passed_a_rerun_is_flaky(tmp_path, facts, section):
    save(tmp_path / "1", record("net"))
    save(tmp_path / "2", record("net", "crash", "died", **facts))
    assert outline(tmp_path) == [(section, 1, ["net"])]


def test_cells_that_broke_on_one_night_for_one_cause_are_one_entry(tmp_path, capsys):
    write_nights(
        tmp_path, a="..XXX", b="..YYY", mended="..XX.", unseen="..!XX", later="...XX", c="..CCC"
    )
    assert outline(tmp_path) == [
        (BROKE, 3, ["later"]),
        (BROKE, 2, ["a", "b", "unseen", "mended"]),
        (BROKE, 2, ["c"]),
    ]
    assert "ended: 1 cell passed on night-4, with torch c0ffee3" in printed(capsys, tmp_path)


def test_a_cell_that_was_long_away_does_not_join_a_failure_that_has_ended(tmp_path):
    write_nights(tmp_path, brief=".X...", away=".   X")
    assert outline(tmp_path) == [(BROKE, 4, ["away"]), (PAST, 1, ["brief"])]


def test_diagnosed_stages_tell_entries_apart_but_not_nights(tmp_path):
    def staged(name, stage=None):
        return record(name, "fail_accuracy", "output is off", diagnosis=Diagnosis(stage))

    save(tmp_path / "1", *map(record, "abc"))
    save(tmp_path / "2", staged("a", "relu_1"), staged("b"), staged("c", "atan2"))
    save(tmp_path / "3", staged("a"), staged("b", "relu_2"), staged("c"))
    assert outline(tmp_path) == [(BROKE, 1, ["a", "b"]), (BROKE, 1, ["c"])]


def test_a_changed_count_is_a_failure_and_an_unexpected_pass_is_none(tmp_path):
    def red(name, surprise):
        failed = dataclasses.replace(record(name), outcome="failed", surprise=surprise)
        return without_typed_fields(failed)

    save(tmp_path / "1", record("breaks"), record("better", "crash"))
    save(tmp_path / "2", red("breaks", "graph_breaks went from 0 to 2"), red("better", "improved"))
    assert outline(tmp_path) == [(BROKE, 1, ["breaks"]), (PAST, 0, ["better"])]


def test_an_entry_gives_both_commits_the_other_changes_the_flips_and_the_trend(tmp_path, capsys):
    files = {"/project/test_it.py": "aa", "einops": "0.7", "scipy": "1"}
    save(tmp_path / "0", record("net", "crash", platform=on_commit(0)))
    for night in (1, 2, 3):
        save(
            tmp_path / str(night),
            record("net", platform=on_commit(night), error=1e-7, sources=files),
        )
    failure = record(
        "net",
        "fail_accuracy",
        "output is off",
        platform=on_commit(4) | {"hardware": "another CPU"},
        error=0.25,
        sources={"/project/test_it.py": "bb", "einops": "0.8"},
    )
    save(tmp_path / "4", dataclasses.replace(failure, environment={"TORCHINDUCTOR_X": "1"}))
    text = printed(capsys, tmp_path).partition(PAST)[0]
    assert "began: 4\n     before that: on 3, it passed\n" in text
    assert "torch: c0ffee3 (2.14.1) -> c0ffee4 (2.14.1)\n" in text
    assert re.search("also changed: (.*)", text)[1].split("; ") == [
        "the content of /project/test_it.py",
        "einops: 0.7 -> 0.8",
        "hardware: some CPU -> another CPU",
        "TORCHINDUCTOR_X: unset -> 1",
    ]
    assert f"[X...X] {failure.cell.id}: 2 flips, error rose from 1e-07 to 0.25\n" in text
    assert "git bisect start c0ffee4 c0ffee3\n" in text


def test_a_failure_that_replaced_another_is_bisected_from_the_last_pass(tmp_path, capsys):
    text = printed(capsys, write_nights(tmp_path, net=".XXCC")).partition(PAST)[0]
    assert "last passed: night-0" in text
    assert "git log --oneline c0ffee2..c0ffee3\n" in text
    assert "git bisect start c0ffee1 c0ffee0\n" in text


@pytest.mark.parametrize("commit", ["5c48869", "Unknown", "$(touch x)", "--help"])
def test_there_is_no_bisection_without_two_commits(tmp_path, capsys, commit):
    platforms = [PLATFORM, PLATFORM | {"torch_commit": commit}]
    text = printed(capsys, write_nights(tmp_path, platforms.__getitem__, net=".X"))
    assert "began: night-1" in text and "git " not in text


@pytest.mark.parametrize(
    ("errors", "began"),
    [
        ([1, 1, 9, 9], 2),
        ([1, 2, 3, 5, 8], 3),
        ([1, 9, 1], None),
        ([9, 1, 9, 9], None),
        ([9, 1, 1, 9], 3),
        ([1, float("nan")], 1),
        ([0, 0.5], None),  # It is still below eager's own error.
    ],
)
def test_a_passing_cell_is_listed_from_the_night_when_its_error_grew(tmp_path, errors, began):
    for night, error in enumerate(errors):
        save(tmp_path / str(night), record("net", error=error * 1e-7, noise=1e-7))
    assert outline(tmp_path) == ([("error grew", began, ["net"])] if began else [])


def test_of_grown_errors_the_worst_is_the_title_and_comes_first(tmp_path):
    for night, errors in enumerate([(1e-5, 1e-7, 1e-7), (5e-5, 9e-6, 9e-7)]):
        records = (record(n, error=e, noise=1e-7) for n, e in zip("abc", errors, strict=True))
        save(tmp_path / str(night), *records)
    assert outline(tmp_path) == [("error grew", 1, ["b", "c", "a"])]
    (entry,) = find_entries(read_nights([tmp_path]))
    assert entry.title == "passes, but its error grew from 1e-07 to 9e-06, and the like"
    assert entry.commands()[0] == ("show it again", record("b").repro)


def test_runs_are_ordered_by_their_times_and_older_ones_by_their_names(tmp_path):
    noon = datetime(2026, 3, 4, 12, tzinfo=timezone.utc)
    in_tokyo = (noon - timedelta(hours=1)).astimezone(timezone(timedelta(hours=9)))
    save(tmp_path / "a", at(noon, record("net")))
    save(tmp_path / "b", at(in_tokyo, record("net")))
    for name in ("old-10", "Old-9"):
        save(tmp_path / name, record("net"))
    for folders in ([tmp_path], sorted(tmp_path.iterdir())):
        assert list(map(str, read_nights(folders))) == [
            *("Old-9", "old-10"),
            *("b (2026-03-04 20:00 UTC+09:00)", "a (2026-03-04 12:00 UTC)"),
        ]


def test_a_run_may_be_a_folder_of_shards(tmp_path, capsys):
    for night, status in enumerate(("pass", "crash", "crash")):
        save(tmp_path / f"{night}/shard-1", record("first", status), shard=(1, 2))
        if night < 2:
            save(tmp_path / f"{night}/shard-2", record("second"), shard=(2, 2))
    (tmp_path / "latest").symlink_to("2")
    (tmp_path / "notes").mkdir()
    expected = [(BROKE, 1, ["first"]), ("without a verdict", 2, ["second"])]
    assert outline(tmp_path) == outline(*(tmp_path / n for n in "201")) == expected
    assert outline(*tmp_path.glob("?/shard-*")) == expected
    assert len(read_nights([tmp_path / "0"])) == 1
    assert "\n2: no result for all of shard 2/2\n" in printed(capsys, tmp_path)


def test_shards_of_several_nights_in_one_folder_are_not_joined_across_nights(tmp_path):
    for night, status in enumerate(("pass", "pass", "crash")):
        for shard, name in enumerate("ab", 1):
            began = datetime(2026, 3, 1 + night, shard, tzinfo=timezone.utc)
            save(tmp_path / f"{shard}-{night}", at(began, record(name, status)), shard=(shard, 2))
    assert outline(tmp_path) == [(BROKE, 4, ["a", "b"])]


def test_a_link_to_an_entry_holds_when_its_folder_is_renamed_and_its_cell_turns_flaky(tmp_path):
    def add(day, status):
        began = datetime(2026, 3, day, tzinfo=timezone.utc)
        return save(tmp_path / str(day), at(began, record("net", status)))

    def keys():
        nights = read_nights([tmp_path])
        return re.findall(r'"key":"(\w+)"', render_history(nights, find_entries(nights)))

    add(1, "pass")
    broken = add(2, "crash")
    (key,) = keys()
    broken.rename(tmp_path / "moved")
    add(3, "pass")
    assert keys() == [key] and outline(tmp_path)[0][0] == "flaky"


def test_a_results_folder_that_was_used_again_holds_its_earlier_runs(tmp_path):
    save(tmp_path / "out", at(datetime.now(timezone.utc), record("net", "crash")))
    save(tmp_path / "out/before-2026-03-04-021700", record("net"))
    assert outline(tmp_path / "out") == [(BROKE, 1, ["net"])]


def test_a_run_that_died_before_its_first_result_is_still_the_last_night(tmp_path, capsys):
    earlier = at(datetime(2026, 3, 4, tzinfo=timezone.utc), record("net"))
    save(tmp_path / "b", earlier)
    ResultsFolder(tmp_path / "a", tmp_path, False, RunPlan([earlier.cell.id])).finish([])
    assert outline(tmp_path) == [("without a verdict", 1, ["net"])]
    assert "it has no result at all" in printed(capsys, tmp_path)


def test_runs_that_were_given_as_one_are_pointed_out(tmp_path, capsys):
    months = [write_nights(tmp_path / month, net=".X") for month in ("march", "april")]
    assert "march: its folders disagree on 1 cell" in printed(capsys, *months)
    for shard in (1, 2):
        for name in (f"job/{shard}", f"job/{shard}/before-1"):
            save(tmp_path / name, record(f"net{shard}"), shard=(shard, 2))
    assert "its shards hold earlier runs" in printed(capsys, tmp_path / "job")


def test_bad_input_is_named(tmp_path, capsys):
    assert main(["history", str(tmp_path / "nowhere")]) == 2
    assert "nowhere" in capsys.readouterr().err
    results = write_nights(tmp_path, net="..") / "night-1/results.jsonl"
    results.write_text(results.read_text().replace('"started": null', '"started": "Tuesday"'))
    assert main(["history", str(tmp_path)]) == 2
    assert re.search(r"night-1.results\.jsonl:1: .*started", capsys.readouterr().err)


def test_released_results_have_a_history_that_needs_few_libraries():
    """examples/nightly.yml installs the command without torch, pytest or psutil."""
    script = (
        "import sys; sys.modules.update(torch=None, numpy=None, pytest=None, psutil=None)\n"
        "from pytest_inductor_accuracy.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "history", CHECKOUT / "tests/released/a3c8df6"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "from first to second" in text
    assert re.search(r"\[xx\] test_models.py::wrong::.*: 0 flips, error steady at 0.01\n", text)


def wrong(name, operator=None, night=0, kind=FailureKind.WRONG_VALUES):
    each = record(name, "fail_accuracy", "output is off by 0.02", platform=on_commit(night))
    each.result.failure = Failure(kind, "output", 1, operator=operator)
    return each


def test_operators_tell_entries_apart_and_a_night_without_one_changes_nothing(tmp_path):
    save(tmp_path / "1", *map(record, "abcd"))
    save(
        tmp_path / "2",
        wrong("a"),
        wrong("b", "aten.tanh"),
        wrong("c", "aten.sin"),
        wrong("d", "aten.sin"),
    )
    as_nan = wrong("b", "aten.tanh", kind=FailureKind.NAN_OR_INFINITY)
    save(tmp_path / "3", wrong("a", "aten.tanh"), as_nan, wrong("c"), wrong("d", "aten.erf"))
    assert outline(tmp_path) == [(BROKE, 2, ["d"]), (BROKE, 1, ["a", "b"]), (BROKE, 1, ["c", "d"])]
    titles = [entry.title for entry in find_entries(read_nights([tmp_path]))]
    assert [title.split(": ")[1] for title in titles] == ["aten.erf", "aten.tanh", "aten.sin"]
