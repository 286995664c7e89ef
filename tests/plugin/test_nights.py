"""What real runs leave for the morning: a history, generated code and logs."""

import re
from datetime import datetime, timezone
from pathlib import Path

import pytest

from pytest_inductor_accuracy.core.plumbing import handoff
from pytest_inductor_accuracy.execution.launcher import Child
from tests.conftest import QUICK
from tests.plugin.test_triage import RECTIFIER, RELU_BUG

ONE_CELL = ("--shape=static", "--wrapper=default", "--stock-build")


def paths_in(text, words):
    return [Path(path) for path in re.findall(rf"^ *{words}: (.*)$", text, re.MULTILINE)]


def test_over_five_runs_history_names_the_night_and_the_cause_and_calls_the_other_flaky(project):
    models = """
    @accuracy_model
    def narrow(): return rectifier(4)

    @accuracy_model
    def wide(): return rectifier(8)

    @accuracy_model
    def shaky():
        if os.environ["NIGHT"] == "2":
            os.abort()
        return simple()
    """
    file, began = project.models(RECTIFIER + models), datetime.now(timezone.utc)
    # The names do not sort in the order of the nights, so only the recorded times can give it.
    for night, name in enumerate(("mon", "tue", "wed", "thu", "fri"), 1):
        fault = [RELU_BUG + "accuracy"] * (night >= 4)
        run = project.run(file, *ONE_CELL, *fault, f"--results-dir=all/{name}", NIGHT=str(night))
    (started,) = {record["started"].replace("Z", "+00:00") for record in run.records}
    assert began < datetime.fromisoformat(started) < datetime.now(timezone.utc)

    history = project.command("history", "all")
    print(history.output)
    _, broken, flaky = history.output.split("\n\n")
    assert history.code == 0
    assert broken.startswith("broke, and still failing:\n  1. fail_accuracy: aten.relu: output is")
    assert "began: thu (" in broken and "before that: on wed (" in broken
    assert "also changed: config cpp.inject_relu_bug_TESTING_ONLY: unset -> 'accuracy'\n" in broken
    cells = re.findall(r"\[(.*)\] \S+::(\w+)::\S+ (.*), error (\w+)", broken)
    assert cells == [("...XX", name, "1 flip", "rose") for name in ("narrow", "wide")]
    assert flaky.startswith("flaky:\n  1. crash: the process died of SIGABRT")
    assert re.search(r"\[\.X\.\.\.\] \S+::shaky::\S+ 2 flips", flaky)


def test_a_failure_gives_the_paths_of_its_code_and_its_whole_log(project):
    models = """
    @accuracy_model(mode="training")
    def net():
        print("the first line", "and much more\\n" * 1000)
        return rectifier(4)
    """
    file = project.models(RECTIFIER + models)
    options = (file, *ONE_CELL, "--results-dir=out", "--junitxml=junit.xml")
    run = project.run(*options, RELU_BUG + "accuracy")
    # Each stands once with the failure, and once with its cause.
    (code, again), (log, _) = (paths_in(run.output, w) for w in ("generated code", "whole log"))
    assert code == again and str(code) in (project.folder / "junit.xml").read_text()
    assert "the first line" in log.read_text() and "the first line" not in run.output
    graphs = sorted(code.iterdir())
    assert [graph.name for graph in graphs] == ["0001-forward.py", "0002-backward.py"]
    assert f"{run.records[0]['kernel']} = async_compile" in graphs[0].read_text()

    assert project.run(*options, "--resume").code == 0
    assert not code.exists()


@pytest.mark.parametrize(("variables", "times"), [({}, 2), ({"CI": "true"}, 3)])
def test_the_path_of_a_log_stays_whole_where_pytest_repeats_a_failure_for_ci(
    project, variables, times
):
    file = project.models("@accuracy_model\ndef net(): print('said once'); raise ValueError")
    logs = paths_in(project.run(file, *QUICK, **variables).output, "whole log")
    assert ["said once" in log.read_text() for log in logs] == [True] * times


@pytest.mark.parametrize(
    ("options", "fault", "status", "graph"),
    [
        (["--wrapper=cpp", "-n1"], "accuracy", "fail_accuracy", "graph.py"),
        (["--wrapper=aoti"], "accuracy", "fail_accuracy", "wrapper.cpp"),
        (["--wrapper=default"], "compile_error", "fail_to_run", "inference.py"),
    ],
)
def test_the_code_is_kept_for_each_wrapper_and_each_way_to_fail(
    project, options, fault, status, graph
):
    file = project.models(RECTIFIER + "\n    @accuracy_model\n    def net(): return rectifier(4)")
    run = project.run(file, "--shape=static", *options, RELU_BUG + fault)
    assert run.records[0]["status"] == status
    code = paths_in(run.output, "generated code")[0]
    assert "cpp_fused_" in (code / f"0001-{graph}").read_text()


def test_the_code_is_kept_after_a_crash(project):
    file = project.models("""
    @accuracy_model
    def dies():
        import torch
        @torch.library.custom_op("tests::die", mutates_args=())
        def die(x: torch.Tensor) -> torch.Tensor: os.abort()
        die.register_fake(torch.empty_like)
        return Workload(lambda x: die(x) if torch.compiler.is_compiling() else +x, (torch.ones(3),))
    """)
    run = project.run(file, *ONE_CELL)
    assert run.records[0]["status"] == "crash"
    (graph,) = paths_in(run.output, "generated code")[0].iterdir()
    assert "torch.ops.tests.die" in graph.read_text()


def test_of_too_much_code_the_newest_is_kept(tmp_path):
    (tmp_path / handoff.CODE).mkdir()
    for number in range(1, 5):
        (tmp_path / handoff.CODE / f"{number:04}-graph.py").write_bytes(b"#" * (12 << 20))
    assert sorted(Child(tmp_path, None).generated_code()) == ["0003-graph.py", "0004-graph.py"]


def test_the_code_is_kept_when_the_graph_comes_from_a_cache(project):
    cell = ("--model=alexnet", "--scale=small", *ONE_CELL, RELU_BUG + "accuracy")
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(project.folder / "cache")}
    kept = []
    for cached in (False, True):
        output = project.run(*cell, **cache, TORCH_LOGS="+torch._inductor.codecache").output
        assert ("fx graph cache hit" in paths_in(output, "whole log")[0].read_text()) == cached
        kept.append([file.read_text() for file in paths_in(output, "generated code")[0].iterdir()])
    assert kept[0] == kept[1] != []


def test_torchs_own_logs_and_trace_work_as_the_guide_says(project):
    file = project.models(RECTIFIER + "\n    @accuracy_model\n    def net(): return rectifier(4)")
    variables = {"TORCH_LOGS": "aot_graphs", "TORCH_TRACE": "trace"}
    run = project.run(file, *ONE_CELL, "--cold", RELU_BUG + "accuracy", **variables)
    assert "torch.ops.aten.relu" in paths_in(run.output, "whole log")[0].read_text()
    trace = max((project.folder / "trace").iterdir(), key=lambda file: file.stat().st_size)
    assert "inductor_output_code" in trace.read_text()


def test_a_reused_verdict_keeps_the_time_and_the_log_of_its_own_run(project):
    file = project.models("@accuracy_model\ndef net(): print('said once'); raise ValueError")
    (first,) = project.run(file, *QUICK, "--results-dir=out").records
    resumed = project.run(file, *QUICK, "--results-dir=out", "--resume", "--confirm=1")
    assert (resumed.records[-1]["resumed"], resumed.records[-1]["started"]) == (
        True,
        first["started"],
    )
    assert "said once" in paths_in(resumed.output, "whole log")[0].read_text()


def test_an_error_of_aoti_while_its_code_is_being_kept_is_still_the_compilers(project):
    file = project.models("""
    @accuracy_model
    def net():
        from torch._inductor import codecache
        def refuse(*args, **kwargs): raise ValueError("no options")
        codecache.CppTorchDeviceOptions = refuse
        return simple()
    """)
    (record,) = project.run(file, "--shape=static", "--wrapper=aoti", "--stock-build").records
    assert "save_package" in record["detail"]
    assert record["status"] == "fail_to_run"
