"""What an update records of a failure, and what it must not lose."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_inductor_accuracy.expectations.judge import judge
from pytest_inductor_accuracy.expectations.update import update_expectations
from tests.records import record
from tests.results.test_expected_files import HEADER, OWN_FILE, cell, find, write
from tests.seeded import given, st

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links and owners")
OFF = "{} is off by {} of its RMS, 31 times its limit, on call 1".format


def outcome(folder, later):
    return judge(later.result, find(folder, later.cell), "strict").outcome


@pytest.mark.parametrize(
    ("status", "recorded", "same", "other"),
    [
        ("fail_to_run", "OSError: /a/b.so # 3", "OSError: /c/d.so # 5", "TypeError: no"),
        ("fail_to_run", '=A: x || y,"z"\x1b', '=A: x || y,"z"\x1b', "=A: x"),
        ("crash", "the process died of SIGSEGV", "the process died of SIGSEGV", "exited with 3"),
        ("fail_accuracy", OFF("output", 0.1), OFF("output", 0.2), OFF("model.w.grad", 0.1)),
        (
            "fail_accuracy",
            OFF("output", 0.1),
            "output has an element at 2 times its limit on call 2",
            "output disagrees on NaN or infinity in 1 of 4 elements on call 1",
        ),
    ],
)
def test_a_row_excuses_only_its_own_cause(tmp_path, status, recorded, same, other):
    recorded, same, other = (record("net", status, text) for text in (recorded, same, other))
    update_expectations([tmp_path], [recorded])
    assert (outcome(tmp_path, same), outcome(tmp_path, other)) == ("xfailed", "failed")
    assert update_expectations([tmp_path], [same]).changes == []
    update_expectations([tmp_path], [other])
    assert (outcome(tmp_path, same), outcome(tmp_path, other)) == ("failed", "xfailed")
    update_expectations([tmp_path], [record("net")])
    assert (tmp_path / OWN_FILE).read_text().endswith("\nnet,pass,,,,\n")


def test_older_rows_keep_their_meaning_when_a_cause_is_added(tmp_path):
    header = f"{HEADER},reason"
    path = write(tmp_path, f"{header}\na,crash,,slow, then, dead\n{header}\nb,crash,\n")
    update_expectations([tmp_path], [record("b", "crash", "old"), record("c", "crash", "new")])
    assert find(tmp_path, cell("a")).reason == "slow, then, dead"
    assert "\nb,crash,\n" in path.read_text()
    outcomes = [outcome(tmp_path, record(model, "crash", "another")) for model in "abc"]
    assert outcomes == ["xfailed", "xfailed", "failed"]


def test_a_later_folder_takes_the_cause_along_with_a_changed_count(tmp_path):
    base, platform = tmp_path / "base", tmp_path / "platform"
    for folders, breaks in (([base], 0), ([base, platform], 1)):
        wrong = record("net", "fail_accuracy", OFF("output", 1), counters={"graph_breaks": breaks})
        update_expectations(folders, [wrong])
    assert outcome(platform, wrong) == "xfailed"
    assert outcome(platform, record("net", "fail_accuracy", OFF("inputs[0]", 1))) == "failed"


def test_upstreams_files_get_no_new_column(tmp_path):
    path = write(tmp_path, f"{HEADER}\na,pass,0\n", "cpu_inductor_timm_inference.csv")
    update_expectations([tmp_path], [record("a", "crash", "died")])
    assert path.read_text() == f"{HEADER}\na,crash,0\n"


def test_a_file_that_cannot_hold_a_new_row_becomes_utf8(tmp_path):
    write(tmp_path, f"{HEADER},reason\na,crash,,café\n".encode("cp1252"))
    assert update_expectations([tmp_path], [record("模型", "timeout")]).refusals == []
    assert (find(tmp_path, cell("a")).reason, find(tmp_path, cell("模型")).text) == (
        "café",
        "timeout",
    )


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=40),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_unicode_is_never_taken_for_another_encoding(tmp_path_factory, text, encoding):
    folder, quoted = tmp_path_factory.mktemp("rows"), text.replace('"', '""')
    write(folder, f'{HEADER},reason\na,crash,,"<{quoted}>"\n'.encode(encoding))
    assert find(folder, cell("a")).reason == f"<{text}>"


@posix_only
def test_updates_through_links_to_one_file_lose_nothing(tmp_path):
    padding = "".join(f"row{number},pass,0\n" for number in range(500))
    real = write(tmp_path / "real", f"{HEADER}\n{padding}")

    def update_through_link(number):
        link = tmp_path / str(number) / OWN_FILE
        link.parent.mkdir(parents=True)
        link.symlink_to(real)
        for model in "abcde":
            update_expectations([tmp_path / str(number)], [record(f"net_{model}{number}")])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_through_link, range(4)))
    assert real.read_text().count("net_") == 20


def test_a_read_only_file_is_left_alone(tmp_path):
    path = write(tmp_path, f"{HEADER}\n")
    path.chmod(0o444)
    (refusal,) = update_expectations([tmp_path], [record("net")]).refusals
    assert "read-only" in refusal
    assert path.read_text() == f"{HEADER}\n"


@pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="only root gives files away"
)
def test_a_file_keeps_its_owner_and_mode(tmp_path):
    path = write(tmp_path, f"{HEADER}\n")
    os.chown(path, 1234, 5678)
    path.chmod(0o640)
    assert update_expectations([tmp_path], [record("net")]).changes
    assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == (
        1234,
        5678,
        0o640,
    )


def test_an_update_takes_time_in_proportion_to_its_results(tmp_path):
    def seconds(count, attempt):
        records = [record(f"net{number}") for number in range(count)]
        started = time.process_time()
        update_expectations([tmp_path / f"{count}-{attempt}"], records)
        return time.process_time() - started

    few, many = (min(seconds(count, attempt) for attempt in range(3)) for count in (200, 2000))
    assert many < 20 * few


@given(st.lists(st.text(' #[],;"a=', max_size=6), min_size=1, max_size=3, unique=True))
def test_any_parameter_id_gets_one_row_of_its_own(tmp_path_factory, ids):
    folder = tmp_path_factory.mktemp("rows")
    ids = [*ids, "issue #1", "issue #2"]
    records = [record(f"net[{each}]", "crash", "died", suite="test_it.py") for each in ids]
    assert len(update_expectations([folder], records).changes) == len(ids)
    assert update_expectations([folder], records).changes == []
    assert {outcome(folder, each) for each in records} == {"xfailed"}
