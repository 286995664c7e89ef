"""--diagnose writes a few lines of plain torch, which fail by themselves."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.conftest import CHECKOUT

ABORTS_ON_TANH = """
    import os
    def backend(graph, inputs):
        if any(node.target == "tanh" for node in graph.graph.nodes):
            os.abort()
        return graph
"""
CHAIN = """
    @accuracy_model(shape="static")
    def net():
        import torch
        return Workload(lambda x: (x.sin().exp().tanh() + 1).cos(), (torch.randn(40, 30),))
"""


def lines_of_code(script):
    lines = (line.strip() for line in script.read_text().splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def test_a_model_with_fixtures_gets_a_script_with_the_setting_that_a_fixture_made(project):
    file = project.models("""
    import torch

    @pytest.fixture
    def width():
        with torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
            yield 24

    @accuracy_model(shape="static", wrapper="default")
    def net(width):
        layers = torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.ReLU()
        return Workload(torch.nn.Sequential(*layers), (torch.randn(40, width),))
    """)
    run = project.run(file, "--diagnose", "--results-dir=out")
    found = run.records[0]["diagnosis"]
    assert run.records[0]["failure"]["operator"] == found["operator"] == "aten.relu"
    assert "1. fail_accuracy: aten.relu: output is off" in run.output
    assert found["stage"] == "Inductor: a lowering: relu"
    assert (found["layer"], found["submodule"], found["script_fails"]) == ("2", "2", True)
    script = project.folder / "out" / found["script"]
    assert len(lines_of_code(script)) <= 16 and "x0 = torch.randn((2, 2))" in script.read_text()
    script.write_text(script.read_text().replace("'accuracy'", "None"))
    assert subprocess.run([sys.executable, script]).returncode == 0


def test_the_search_goes_on_after_each_crash_and_its_script_crashes(project):
    project.write("vendor.py", ABORTS_ON_TANH)
    options = ("--backend=vendor:backend", "--diagnose", "--results-dir=out")
    (record,) = project.run(project.models(CHAIN), *options).records
    assert (record["status"], record["failure"]["operator"]) == ("crash", "aten.tanh")
    script = project.folder / "out" / record["diagnosis"]["script"]
    assert record["diagnosis"]["script_fails"] and "return x0.tanh()" in lines_of_code(script)


def test_a_search_for_a_submodule_that_runs_out_of_time_does_not_name_the_whole_model(project):
    project.write(
        "vendor.py",
        """
        import inspect, time
        def backend(graph, inputs):
            if any(frame.function == "failing_parts" for frame in inspect.stack(0)):
                time.sleep(600)
            raise RuntimeError("no kernel")
        """,
    )
    file = project.models("""
    @accuracy_model(shape="static")
    def net():
        import torch
        return Workload(torch.nn.Sequential(torch.nn.Tanh()), (torch.randn(2, 2),))
    """)
    run = project.run(file, "--backend=vendor:backend", "--diagnose", "--diagnose-timeout=25")
    assert "while looking for the smallest submodule, --diagnose-timeout ran out" in run.output
    assert run.records[0]["diagnosis"]["submodule"] is None and "whole model" not in run.output


def test_a_crash_while_the_operator_is_sought_leaves_the_verdict(project):
    file = project.models("""
    import torch
    from torch._inductor import lowering
    tanh, calls = lowering.lowerings[torch.ops.aten.tanh.default], []

    def wrong_then_fatal(x):
        calls.append(x)
        return os.abort() if calls[1:] else lowering.mul(tanh(x), 1.02)

    @accuracy_model(shape="static", wrapper="default")
    def net():
        lowering.lowerings[torch.ops.aten.tanh.default] = wrong_then_fatal
        return Workload(lambda x: x.sin().tanh(), (torch.randn(4, 3),))
    """)
    (record,) = project.run(file, "--stock-build").records
    assert (record["status"], record["failure"]["operator"]) == (
        "fail_accuracy",
        "aten.sin + aten.tanh",
    )
    assert "could not be narrowed down: the process died of SIGABRT" in record["notes"][-1]


@pytest.mark.skipif(os.name == "nt", reason="the tests of the command need POSIX")
def test_a_watched_job_gets_its_operator_and_a_script(project):
    job = project.write(
        "job.py",
        """
        import torch, torch._inductor.config
        torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"
        layers = torch.nn.Linear(24, 24), torch.nn.Tanh(), torch.nn.ReLU()
        torch.compile(torch.nn.Sequential(*layers))(torch.randn(40, 24)).sum().backward()
        """,
    )
    run = project.command("watch", "--diagnose", "--results-dir=out", "--", sys.executable, job)
    assert run.code == 1 and "operator: aten.relu" in run.output, run.output
    found = run.records[0]["diagnosis"]
    assert found["script_fails"] and found["kernel_script"]
    assert len(lines_of_code(project.folder / "out" / found["script"])) <= 16


@pytest.mark.slow
@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="they are its faults")
def test_most_of_the_known_miscompiles_get_a_short_script(project):
    shutil.copy(CHECKOUT / "examples/test_miscompiles.py", project.folder)
    run = project.run("test_miscompiles.py", "--diagnose", "--results-dir=out", "-n2")
    found = [record["diagnosis"] for record in run.records if record["status"] != "pass"]
    assert len(found) == 21 and all(each["script_fails"] for each in found)
    lengths = [len(lines_of_code(project.folder / "out" / each["script"])) for each in found]
    assert sum(length <= 25 for length in lengths) >= 18
