"""Whole runs, as a user starts them."""

import csv
import shlex
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
import torch

from tests.conftest import QUICK

RELU_MODEL = """
    @accuracy_model(shape="static", wrapper="default")
    def rectifier():
        import torch
        return Workload(torch.nn.ReLU(), (torch.randn(4, 5),))
"""
TWO_MODELS = """
    @accuracy_model
    def broken(): raise ValueError("<b>=1, 'x'")

    @accuracy_model(multiplier=5, reason="it sums a lot")
    def fine(): return simple()
"""
SMALL_MODEL = ("--model=ElectraForQuestionAnswering", "--scale=small")


def test_a_compiler_fault_fails_then_is_expected_then_improves(project):
    file, status = project.models(RELU_MODEL), "fail_accuracy"
    failed = project.run(file, "--inductor-config", "cpp.inject_relu_bug_TESTING_ONLY=accuracy")
    assert (failed.code, failed.records[0]["status"]) == (1, status)
    assert "RMSE (res-fp64): " in failed.output
    assert "_pytest" not in failed.output
    assert failed.records[0]["repro"] in failed.output
    repro = shlex.split(failed.records[0]["repro"])[1:]

    updated = project.run(*repro, "--update-expected", "--resume", "-n2")
    assert updated.code == 0
    assert f"rectifier: accuracy {status} (new)" in updated.output

    expected = project.run(*repro)
    assert (expected.code, expected.records[0]["outcome"]) == (0, "xfailed")

    improved = project.run(file)
    assert improved.code == 1
    assert "improved: it passes" in improved.output
    assert "--update-expected" in improved.output


def test_results_junit_and_upstreams_csv(project):
    file = project.models(TWO_MODELS)
    project.write("out/mine.txt", "kept")
    project.write("out/results.jsonl", "older")
    run = project.run(
        file, *QUICK, "--results-dir=out", "--junitxml=junit.xml", "-n2",
        TORCHDYNAMO_DISABLE="1", TORCHINDUCTOR_SIZE_ASSERTS="0",
    )  # fmt: skip
    fine = run.by_model["fine"]
    assert (fine["format_version"], fine["suite"], fine["status"]) == (1, file, "pass")
    assert fine["platform"]["torch"] == torch.__version__
    assert fine["repro"].startswith("TORCHINDUCTOR_SIZE_ASSERTS=0 pytest ")
    assert "ignored because they would override options: TORCHDYNAMO_DISABLE" in run.output
    assert "multiplier 5: it sums a lot" in run.output

    assert (project.folder / "out/mine.txt").read_text() == "kept"
    assert next(project.folder.glob("out/before-*/results.jsonl")).read_text() == "older"

    cases = {
        case.get("classname"): case
        for case in ET.parse(project.folder / "junit.xml").iter("testcase")
    }
    assert "<b>=1, 'x'" in cases["test_models.broken"].find("failure").text
    assert cases["test_models.fine"].find(".//property[@name='status']").get("value") == "pass"

    with next(project.folder.glob("out/upstream-csv/test_models/*.csv")).open() as table:
        rows = [
            (row["name"], row["accuracy"], row["unique_graphs"]) for row in csv.DictReader(table)
        ]
    assert rows == [("broken", "model_fail_to_load", "0"), ("fine", "pass", "1")]


def test_stopping_at_the_first_failure_and_rerunning_it(project):
    project.write("faulty.py", "def backend(graph, inputs): raise RuntimeError('no kernel')")
    first = project.run(*SMALL_MODEL, "--backend=faulty:backend", "-x")
    assert [record["status"] for record in first.records] == ["fail_to_run"]
    assert "1 cells did not run" in first.output
    assert project.collect("--lf").ids == [first.records[0]["id"]]
    assert project.collect(*SMALL_MODEL, "--backend=faulty:backend", "--lf").ids == [
        first.records[0]["id"]
    ]


@pytest.mark.skipif(torch.xpu.is_available(), reason="needs a machine without an XPU")
def test_an_absent_device_skips_its_cells_and_fails_the_run(project):
    run = project.run("-k", "DebertaV2", "--device", "xpu", "--update-expected")
    assert run.code == 1
    assert "8 skipped" in run.output
    assert "finds no xpu device" in run.output
    assert not (project.folder / "expected").exists()


def test_a_run_in_which_every_cell_is_skipped_fails(project):
    run = project.run(
        "--model=Speech2Text2ForCausalLM,moco,openai/gpt-oss-20b", *QUICK, "--batch-size=9999"
    )
    assert run.code == 1
    assert "every cell was skipped" in run.output
    assert "has no Speech2Text2ForCausalLM" in run.by_model["Speech2Text2ForCausalLM"]["reason"]
    assert "python install.py moco" in run.by_model["moco"]["reason"]
    assert "GiB of memory" in run.by_model["openai/gpt-oss-20b"]["reason"]


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_malformed_file_stops_the_run_before_any_model(project, workers):
    file = project.models(RELU_MODEL)
    name = "expected/test_models/inference-float32-static-default-cpu.csv"
    project.write(name, "name,accuracy,graph_breaks\nother,passs,0\n")
    run = project.run(file, workers)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert f"{name}:2: 'passs' is not a status" in run.output
    assert not (project.folder / "accuracy-results").exists()


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["-n2"], {"CXX": "no-such-compiler"}, "Inductor needs a C++ compiler"),
        (["--inductor-config=cpp.simdlne=8"], {}, "Did you mean cpp.simdlen"),
        (["--backend=aot_eagre"], {}, "Did you mean aot_eager"),
    ],
)
def test_what_would_fail_every_cell_is_said_once(project, arguments, variables, message):
    run = project.run("--suite=timm", *arguments, **variables)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert run.output.count(message) == 1


def test_upstreams_files_make_its_protocol_the_default(project):
    project.write("theirs/cpu_inductor_timm_inference.csv", "name,accuracy,graph_breaks\n")
    ids = project.collect("--model=dla102", "--expected-dir=theirs").ids
    assert [id.rpartition("-")[2] for id in ids] == ["upstream"] * 4


def test_neither_an_xfail_mark_nor_a_class_name_hides_a_failure(project):
    file = project.models("""
        @pytest.mark.xfail
        @accuracy_model
        def unchecked(): import no_such_package

        @pytest.mark.xfail
        @accuracy_model
        def excused(): raise ValueError

        class Skipped(Exception): pass

        @accuracy_model
        def lookalike(): raise Skipped("a batch")
    """)
    run = project.run(file, *QUICK)
    assert f"FAILED {file}::unchecked::" in run.output
    assert run.by_model["lookalike"]["status"] == "model_fail_to_load"
    assert (run.code, "2 failed, 1 xfailed" in run.output) == (1, True)


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_summary_names_excused_failures_and_rows_without_a_model(project, workers):
    file = project.models(TWO_MODELS + "\n    @accuracy_model\n    def unselected(): ...")
    header = "name,accuracy,graph_breaks\n"
    rows = project.write(
        "expected/test_models/inference-float32-static-default-cpu-backend_eager.csv",
        f"{header}broken,pass_due_to_skip,0\nfien,pass,0\nunselected,pass,0\n",
    )
    other = project.write("expected/test_models/training.csv", f"{header}renamed,crash,\n")
    project.write("expected/test_uncollected/training.csv", f"{header}absent,crash,\n")
    run = project.run(file, *QUICK, workers, "-k", "not unselected")
    assert run.code == 0
    assert f"backend_eager: model_fail_to_load, by pass_due_to_skip at {rows}:2" in run.output
    assert [line.strip() for line in run.output.splitlines() if "has no model" in line] == [
        f"{rows}:3: {file} has no model fien. Did you mean fine?",
        f"{other}:2: {file} has no model renamed.",
    ]


def test_a_row_of_a_suite_may_name_any_model_of_its_library(project):
    rows = project.write(
        "theirs/cpu_inductor_timm_inference.csv",
        "name,accuracy\nDLA102,pass\nresnet10t,pass\ndla120,pass\n",
    )
    run = project.run(
        "--model=vovnet39a",
        "--suite=timm",
        "--expected-dir=theirs",
        "--scale=small",
        "--shape=static",
        "--wrapper=default",
        "--cell-timeout=0.01",
    )
    unmatched = [line.strip() for line in run.output.splitlines() if "has no model" in line]
    assert len(unmatched) == 1
    assert unmatched[0].startswith(f"{rows}:4: timm has no model dla120. Did you mean dla102")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_results_disk_fails_the_run_but_loses_no_update(project):
    project.write(
        "conftest.py",
        """
        from pathlib import Path
        def pytest_runtest_setup():
            for name in ("results.jsonl", "cell-logs", "upstream-csv"):
                Path("out", name).unlink(missing_ok=True)
                Path("out", name).symlink_to("/dev/full")
        """,
    )
    run = project.run(project.models(TWO_MODELS), *QUICK, "--results-dir=out", "--update-expected")
    assert run.code == 1
    assert "some results were not written" in run.output and "No space left" in run.output
    rows = next(project.folder.glob("expected/*/*.csv")).read_text()
    assert "broken,model_fail_to_load" in rows and "fine,pass" in rows


@pytest.mark.parametrize("option", ["--seed=1337", "-cother.ini"])
def test_the_rerun_command_keeps_the_seed_whatever_the_ini_file_says(project, option):
    project.write("pytest.ini", "[pytest]\ninductor_seed = 5")
    project.write("other.ini", "[pytest]")
    file = project.models("@accuracy_model\ndef net(): ...")
    (first,) = project.run(file, *QUICK, option).records
    (again,) = project.run(*shlex.split(first["repro"])[1:]).records
    assert (first["seed"], again["seed"]) == (1337, 1337)


def test_an_option_that_leaves_out_the_projects_own_models_says_so(project):
    project.write("conftest.py", "import pytest\ndef pytest_collection(): pytest.exit('enough')")
    assert "NOTE" not in project.run("--update-expected").output
    project.models("@accuracy_model\ndef net(): ...", "tests/test my models.py")
    project.write("tests/test_plain.py", "def test_it(): pass")
    project.write("pytest.ini", "[pytest]\npython_files = test*.py")
    said = project.run("--update-expected", "-q").output
    assert "leaves out this project's own models" in said
    assert "    pytest 'tests/test my models.py' --update-expected -q\n" in said
    assert "NOTE" not in project.run("--update-expected", "--suite=timm").output
