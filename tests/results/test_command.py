"""The inductor-accuracy command."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from pytest_inductor_accuracy.cli import main
from pytest_inductor_accuracy.core.result import Diagnosis, Status
from tests.conftest import NO_PROBES
from tests.records import record, save

COMMAND = (sys.executable, "-m", "pytest_inductor_accuracy.cli")


def run(*arguments):
    return main(list(map(str, arguments)))


def test_report_merges_shards_and_imports_no_torch(tmp_path):
    save(tmp_path / "all/1", record("first"), shard=(1, 2))
    save(tmp_path / "all/2", record("second", "crash", "died"), shard=(2, 2))
    save(tmp_path / "old", record("first"), record("second"))
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "report", "all", "--baseline=old"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0
    assert "1 newly failing, 0 fixed" in ran.stdout
    imported = [line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()]
    assert "pytest_inductor_accuracy.core.record" in imported and "torch" not in imported
    assert "2 cells: 1 failed, 1 passed" in (tmp_path / "all/report.md").read_text()


def test_report_fails_for_a_lost_shard(tmp_path, capsys):
    assert run("report", save(tmp_path / "1", record("first"), shard=(1, 2))) == 1
    assert "all of shard 2/2" in capsys.readouterr().out


def test_a_file_cut_off_mid_line_loads_and_its_cell_is_lost(tmp_path, capsys):
    results = save(tmp_path / "out", record("whole"), record("torn")) / "results.jsonl"
    results.write_bytes(results.read_bytes()[:-40])
    assert run("report", results.parent) == 1
    printed = capsys.readouterr().out
    assert "timm: 1 pass" in printed
    assert "planned, but without a result:\n  timm::torn::" in printed


@pytest.mark.parametrize(
    ("resave", "code"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), 0),
        (lambda text: text.replace("\n", "\r"), 0),
        (lambda text: text.replace("\n", ",\n"), 2),
        (lambda text: f"[\n{text}]", 2),
    ],
)
def test_resaved_results_are_read_whole_or_refused(tmp_path, capsys, resave, code):
    results = save(tmp_path / "out", record("first"), record("second")) / "results.jsonl"
    results.write_bytes(resave(results.read_text()).encode())
    assert run("report", results.parent) == code
    assert ("results.jsonl:1: " if code else "timm: 2 pass") in "".join(capsys.readouterr())


@pytest.mark.parametrize("command", ["report", "update"])
def test_a_folder_without_results_is_a_usage_error(tmp_path, capsys, command):
    assert run(command, tmp_path) == 2
    assert f"no results.jsonl in or under {tmp_path}" in capsys.readouterr().err


def test_update_records_flaky_sets_and_no_fault_of_the_environment(tmp_path):
    folder = save(
        tmp_path / "out",
        record("flaky", "fail_accuracy", reruns=[Status.PASS, Status.INFRA_ERROR]),
        record("offline", "infra_error"),
    )
    assert run("update", folder, "--expected-dir", tmp_path / "expected") == 1
    rows = next(tmp_path.glob("expected/timm/*.csv")).read_text().split()
    assert rows[1:] == ["flaky,pass|fail_accuracy,,,"]


def test_a_mistyped_bisect_ends_the_bisection():
    assert run("bisect", "timm::dla102") == 128
    assert run("bisect") == 128


def test_git_bisect_ends_at_the_bad_commit_past_a_broken_one(project):
    file = project.models("@accuracy_model\ndef net(): return simple()")
    cell = f"{file}::net::inference-float32-static-default-cpu-backend_vendor_backend"
    project.environment |= NO_PROBES
    good = "def backend(graph, inputs): return graph"
    bad = "def backend(graph, inputs): return lambda *args: [2 * graph(*args)[0]]"

    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        return subprocess.check_output(
            ["git", *identity, *arguments], cwd=project.folder, env=project.environment, text=True
        )

    git("init", "-q")
    history = {"start": good, "broken": good, "sound": good, "culprit": bad, "end": bad}
    for message, source in history.items():
        project.write("vendor.py", source)
        if message == "broken":
            project.write("torch.py", "raise ImportError('half built')")
        else:
            (project.folder / "torch.py").unlink(missing_ok=True)
        git("add", "-A")
        git("commit", "-qm", message, "--allow-empty")
    git("bisect", "start", "HEAD", "HEAD~4")
    git("checkout", "-q", "HEAD~1")
    assert git("log", "-1", "--format=%s") == "broken\n"
    printed = git("bisect", "run", *COMMAND, "bisect", cell, "--backend=vendor:backend")
    assert "cannot be judged" in printed
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "culprit\n"
    assert "is the first bad commit" in printed


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_of_conflicting_results_the_failure_counts(tmp_path, capsys, order):
    save(tmp_path / "a", record("net", "fail_accuracy"), record("retried", "infra_error"))
    save(tmp_path / "b", record("net"), record("retried"))
    assert run("report", *(tmp_path / name for name in order), "--output", tmp_path) == 0
    printed = capsys.readouterr().out
    assert "conflicting results" in printed
    assert f"fail_accuracy (failed) in {tmp_path / 'a'}" in printed
    assert f"pass (passed) in {tmp_path / 'b'}" in printed
    page = (tmp_path / "report.md").read_text()
    assert "2 cells: 1 failed, 1 passed" in page and "Conflicting results" in page


@pytest.mark.parametrize("command", ["report", "update"])
@pytest.mark.parametrize(
    ("records", "plan", "message"),
    [
        ([record("net"), record("lost", "infra_error", "pytest lost the cell")], {}, "lost the"),
        ([], {}, "nothing was checked"),
        ([record("net", "skipped")], {}, "nothing was checked"),
        (
            [record("net"), replace(record("gpu", "skipped"), platform={})],
            {},
            "nothing was checked on",
        ),
        ([record("net")], {"planned": [record("missing").cell.id]}, "timm::missing::"),
        ([record("net")], {"shard": (1, 2)}, "all of shard 2/2"),
    ],
)
def test_a_missing_verdict_fails(tmp_path, monkeypatch, capsys, command, records, plan, message):
    monkeypatch.chdir(tmp_path)
    assert run(command, save(tmp_path / "out", *records, **plan)) == 1
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    "spoil",
    [
        lambda line: line.replace('"pass"', "pass"),
        lambda line: line.replace(', "reason"', ' "reason"'),
        lambda line: line[:-1] + ",}",
        lambda line: "{broken",
    ],
)
def test_a_whole_but_malformed_line_is_refused(tmp_path, capsys, spoil):
    results = save(tmp_path / "out", record("net")) / "results.jsonl"
    results.write_text(results.read_text() + spoil(results.read_text().strip()) + "\n")
    assert run("report", results.parent) == 2
    assert "results.jsonl:2: not a result" in capsys.readouterr().err


def test_a_line_cut_anywhere_is_lost_and_never_stands_for_the_earlier_pass(tmp_path):
    results = save(tmp_path / "out", record("net")) / "results.jsonl"
    whole = results.read_text()
    later = json.dumps(record("net", "crash", 'é "\\', margin=-1e-9, symbolic=True).to_dict())
    for length in range(1, len(later)):
        results.write_text(whole + later[:length])
        assert run("update", results.parent, "--expected-dir", tmp_path) == 1, later[:length]


@pytest.mark.parametrize("wrong", [None, 1.5, "text", [None], {"a": None}])
def test_a_field_of_another_type_is_read_or_named_with_its_line(tmp_path, capsys, wrong):
    failed = record("net", "crash", "died", diagnosis=Diagnosis("Dynamo"))
    results = save(tmp_path / "out", failed) / "results.jsonl"
    line = failed.to_dict()
    spoilt = [line | {name: wrong} for name in line]
    for part in ("config", "diagnosis"):
        spoilt += [line | {part: line[part] | {name: wrong}} for name in line[part]]
    for fields in spoilt:
        results.write_text(json.dumps(fields))
        for command in (["report"], ["update", "--expected-dir", tmp_path / "expected"]):
            code = run(*command, results.parent)
            assert (code == 2) == ("results.jsonl:1: " in capsys.readouterr().err)
    results.write_text(json.dumps(line | {"reason": None}))
    assert run("report", results.parent) == 2
    assert "reason" in capsys.readouterr().err


def test_merged_shards_get_the_file_names_that_torch_xpu_ops_reads(project):
    config = {"device": "xpu", "dtype": "amp_bf16", "mode": "training"}
    save(project.folder / "shards/1", record("dla102", "fail_accuracy", config=config))
    dynamic = record("dpn107", config=config | {"shape": "dynamic", "scale": "small"})
    save(project.folder / "shards/2", record("dpn107", config=config), dynamic)
    assert project.report("shards", "--output=merged").code == 0
    folder = project.folder / "merged/xpu-ops-csv"
    name = "inductor_timm_models_amp_bf16_training_xpu_accuracy.csv"
    assert sorted(folder.glob("*/*")) == [
        folder / "dynamic-default-small" / name,
        folder / "static-default" / name,
    ]
    rows = [line.split(",")[:4] for line in (folder / "static-default" / name).read_text().split()]
    assert rows[1:] == [["xpu", "dla102", "0", "fail_accuracy"], ["xpu", "dpn107", "0", "pass"]]
