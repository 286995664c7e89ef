"""Causes, --confirm and --diagnose, in whole runs."""

import json
import re
import signal
import subprocess
import sys

import pytest

from pytest_inductor_accuracy.results.saved import read_records
from tests.conftest import CHECKOUT, NO_PROBES, QUICK

RECTIFIERS = "".join(
    f"""
    @accuracy_model(shape="static", wrapper="default")
    def net_{n}(): return rectifier({n + 2})
"""
    for n in range(10)
)
RECTIFIER = """
    def rectifier(width):
        import torch
        from torch import nn
        layers = nn.Linear(3, width), nn.Sequential(nn.Identity(), nn.ReLU()), nn.Linear(width, 2)
        return Workload(nn.Sequential(*layers), (torch.randn(4, 3),))
"""
RELU_BUG = "--inductor-config=cpp.inject_relu_bug_TESTING_ONLY="


def test_one_compiler_error_in_ten_models_and_two_others_are_three_causes(project):
    others = """
    @accuracy_model(shape="static", wrapper="default")
    def unbuilt(): raise ValueError("no such size")

    @accuracy_model(shape="static", wrapper="default")
    def dies(): os.abort()
    """
    file = project.models(RECTIFIER + RECTIFIERS + others)
    run = project.run(
        file, RELU_BUG + "compile_error", "--results-dir=out", "-n2", "--tb=no", "--stock-build"
    )
    assert "\n3 causes:\n" in run.output
    assert "10 cells of net_0, " in run.output
    assert len(re.findall(r"^### \d\. ", (project.folder / "out/report.md").read_text(), re.M)) == 3
    page = (project.folder / "out/report.html").read_text()
    data = json.loads(re.search(r'application/json">(.*)</script>', page)[1])
    assert [len(each["cells"]) for each in data["filters"] if each["group"] == "cause"] == [
        10,
        1,
        1,
    ]


def test_confirm_tells_flaky_from_steady_and_an_update_records_the_set(project):
    file = project.models("""
    @accuracy_model
    def flaky():
        if not os.path.exists("tried"):
            open("tried", "w").close()
            os.abort()
        return simple()

    @accuracy_model
    def steady(): raise ValueError("no")

    @accuracy_model
    def fine(): return simple()
    """)
    run = project.run(file, *QUICK, "--confirm=2", "--update-expected")
    assert "flaky: crash in 1 of 3 runs, pass in 2 of 3 runs" in run.output
    assert "steady: model_fail_to_load in 3 of 3 runs" in run.output
    assert run.by_model["fine"]["reruns"] == []
    assert "\nflaky,pass|crash," in next(project.folder.glob("expected/*/*.csv")).read_text()


@pytest.mark.slow
def test_diagnose_finds_the_faulty_layer_of_a_real_model(project):
    layer = "electra.encoder.layer.1.intermediate.dense"
    project.write(
        "vendor.py",
        f"""
        from benchmarks.faults import LAYER_OFF, Fault, backend, injector
        injector.fault = Fault(LAYER_OFF, {layer!r}, 0.01)
        """,
    )
    run = project.run(
        *("--model=ElectraForQuestionAnswering", "--scale=small", "--shape=static"),
        *("--backend=vendor:backend", "--diagnose"),
        PYTHONPATH=str(CHECKOUT),
    )
    found = run.records[0]["diagnosis"]
    assert (found["layer"], found["stage"]) == (layer, "the backend vendor:backend")
    assert found["script_fails"]


def test_the_script_compiles_layers_past_the_default_recompile_limit(project):
    project.write(
        "vendor.py",
        """
        import itertools
        graphs = itertools.count(1)
        def backend(graph, inputs):
            if next(graphs) == 12:
                raise RuntimeError("no kernel")
            return graph
        """,
    )
    file = project.models("""
    @accuracy_model(shape="static")
    def deep():
        import torch
        class Layer(torch.nn.Module):
            def forward(self, x):
                torch._dynamo.graph_break()
                return x + self.number
        layers = [Layer() for _ in range(12)]
        for number, layer in enumerate(layers):
            layer.number = number
        return Workload(torch.nn.Sequential(*layers), (torch.randn(4, 3),))
    """)
    run = project.run(file, "--backend=vendor:backend", "--diagnose")
    assert "no kernel" in run.records[0]["detail"]
    assert run.records[0]["diagnosis"]["script_fails"]


def test_a_diagnosis_that_runs_out_of_time_keeps_the_verdict(project):
    project.write("vendor.py", "def backend(graph, inputs): raise RuntimeError('no kernel')")
    file = project.models("@accuracy_model(shape='static')\ndef net(): return simple()")
    run = project.run(file, "--backend=vendor:backend", "--diagnose", "--diagnose-timeout=0.01")
    assert run.records[0]["status"] == "fail_to_run"
    assert "--diagnose-timeout ran out" in run.output


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_verdict_is_shown_and_stored_while_its_diagnosis_goes_on(project, workers):
    project.write("vendor.py", "def backend(graph, inputs): raise RuntimeError('no kernel')")
    file = project.models("""
    @accuracy_model(shape="static")
    def net():
        while os.path.exists("checked"):  # The diagnosis waits for the test.
            time.sleep(0.1)
        open("checked", "w").close()
        return simple()
    """)
    options = ("--backend=vendor:backend", "--diagnose", "--results-dir=out", workers)
    process = project.start(file, *options, **NO_PROBES)
    try:
        assert any(line.startswith(f"FAILED {file}::net::") for line in process.stdout)
        assert "no kernel" in process.stdout.readline()
        (stored,) = read_records(project.folder / "out").values()
        assert (stored.result.status, stored.result.diagnosis) == ("fail_to_run", None)
    finally:
        process.send_signal(signal.SIGINT)
        process.communicate()


# Each fault would pass a laxer comparison than the check's, and goes once MENDED is set.
SUBTLE_FAULTS = """
    import torch
    def faulty(): return torch.compiler.is_compiling() and not MENDED
    MENDED = "MENDED" in os.environ

    @accuracy_model(dtype="bfloat16")
    def between_the_multipliers():
        def forward(x):
            wave = (x * 37).sin()
            return wave + 0.2 if faulty() else wave
        return Workload(forward, (torch.randn(4096),))

    @accuracy_model
    def beside_a_mask():
        def forward(x):
            return (x * (1.01 if faulty() else 1)).masked_fill(x > 1, -1e9)
        return Workload(forward, (torch.randn(64),))

    class Counter(torch.nn.Module):
        def forward(self, x):
            self.last = x + faulty()
            return x + 1

    @accuracy_model
    def in_an_attribute(): return Workload(Counter(), (torch.randn(4),))

    def two_steps(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(2):
            model(x).square().sum().backward()
            optimizer.step()
            yield

    def plainly(model):
        model.compile(backend="eager")

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1.01 if faulty() else 1)

    @pytest.mark.parametrize("width", [4])
    @accuracy_model(mode="training")
    def in_a_program(width):
        inputs = (torch.randn(2, width),)
        return Workload(Scaled(width, 2), inputs, program=two_steps, compile=plainly)

    @accuracy_model
    def aliased_outputs():
        def forward(x):
            y = x + 1
            return y, y if faulty() else y.clone()
        return Workload(forward, (torch.randn(4),))
"""


def test_the_script_fails_for_what_the_cell_fails_for_and_no_longer(project):
    run = project.run(project.models(SUBTLE_FAULTS), *QUICK, "--diagnose", "--results-dir=out")
    assert len(run.records) == 5
    for record in run.records:
        assert record["diagnosis"]["script_fails"], record["id"]
        script = project.folder / "out" / record["diagnosis"]["script"]
        mended = subprocess.run([sys.executable, script], env=project.environment | {"MENDED": "1"})
        assert mended.returncode == 0, record["id"]


def test_a_trigger_is_named_even_for_a_crash_and_the_script_replays_it(project):
    project.write(
        "vendor.py",
        """
        import os
        def backend(graph, inputs):
            def run(x):
                if x.shape[0] == 5 and not x.any():
                    os.abort()
                wrong = x.shape[0] == 4 and x.stride(0) == 1
                return [output * 1.01 if wrong else output for output in graph(x)]
            return lambda *args: run(*args) if len(args) == 1 else graph(*args)
        """,
    )
    file = project.models("""
    @accuracy_model
    def wrong():
        import torch
        return Workload(torch.sigmoid, (torch.randn(4, 3),))

    @accuracy_model
    def dies():
        import torch
        return Workload(torch.sigmoid, (torch.randn(5, 3),))
    """)
    options = ("--explore", "--backend=vendor:backend", "--shape=static", "--results-dir=out")
    run = project.run(file, *options, "--diagnose", PYTHONPATH=str(project.folder))
    wrong, dies = run.by_model["wrong"], run.by_model["dies"]
    assert wrong["id"].endswith("-explore") and wrong["exploration"]["tried"]
    assert wrong["reason"].endswith("; trigger: input 0 transposed, on call 1")
    assert dies["status"] == "crash"
    assert "trigger: " in dies["reason"] and "input 0 all zero" in dies["reason"]
    assert wrong["diagnosis"]["stage"] == "the backend vendor:backend"
    assert wrong["diagnosis"]["script_fails"] and dies["diagnosis"]["script_fails"]


def test_a_wrong_export_at_dynamic_sizes_gets_its_stage_and_a_script(project):
    file = project.models("""
    @accuracy_model(shape="dynamic")
    def net():
        import torch
        wrong = lambda x: x.sin() * (1.01 if torch.compiler.is_compiling() else 1)
        return Workload(wrong, (torch.randn(4, 3),))
    """)
    (record,) = project.run(file, "--export", "--diagnose").records
    assert record["id"].endswith("dynamic-default-cpu-export")
    assert (record["diagnosis"]["stage"], record["diagnosis"]["script_fails"]) == (
        "torch.export",
        True,
    )
