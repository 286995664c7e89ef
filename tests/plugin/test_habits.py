"""Parameters, classes, fixtures, hooks and -s, as pytest's users know them."""

import json
import subprocess
import sys

from tests.conftest import QUICK

CONFIG = "inference-float32-static-default-cpu-backend_eager"
FAMILY = """
    @pytest.mark.parametrize("name", ["a::b", "c,d", pytest.param("e", marks=pytest.mark.skip)])
    @accuracy_model
    def family(name="default"):
        assert name == "a::b"
        return simple()

    class TestModels:
        @staticmethod
        @accuracy_model
        def test_static():
            import torch
            return Workload(torch.nn.Linear(8, 8), (torch.randn(2, 9),))
"""


def test_each_parameter_set_has_its_own_id_and_row(project):
    file = project.models(FAMILY)
    run = project.run(file, *QUICK, "--update-expected", "-n2")
    assert {model: record["status"] for model, record in run.by_model.items()} == {
        "family[a::b]": "pass",
        "family[c,d]": "model_fail_to_load",
        "family[e]": "skipped",
        "TestModels::test_static": "eager_1st_run_fail",
    }
    rows = (project.folder / f"expected/test_models/{CONFIG}.csv").read_text()
    assert rows.startswith("name,accuracy,graph_breaks,fallbacks_to_eager,calls_captured")
    assert "\nfamily[a::b],pass,0,0,1" in rows and '\n"family[c,d]",model_fail_to_load' in rows

    def collected(*arguments):
        return [line for line in project.collect(*arguments).output.splitlines() if "::" in line]

    ids = sorted(record["id"] for record in run.records)
    assert ids[1] == f"{file}::family::{CONFIG}[a::b]"
    assert sorted(collected(*ids)) == ids
    assert collected(f"{file}::family[a::b]", *QUICK) == [ids[1]]
    assert len(collected(file, *QUICK, "--model=family")) == 3
    project.write(".pytest_cache/v/cache/lastfailed", json.dumps({ids[1]: True}))
    assert collected("--lf") == [ids[1]]


def test_fixtures_take_effect_in_the_cells_own_process(project):
    project.write(
        "conftest.py",
        """
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--width", type=int, default=0)

        @pytest.fixture(autouse=True)
        def fused(monkeypatch, tmp_path):
            import torch
            monkeypatch.setattr(torch, "fused", torch.sin, raising=False)
        """,
    )
    file = project.models(
        """
        import unittest

        @pytest.fixture
        def inputs(pytestconfig):
            import torch
            yield (torch.randn(pytestconfig.getoption("width")),)
            open("torn down", "w").close()

        class TestModels:
            def setup_method(self):
                self.ready = True

            @accuracy_model
            def method(self, inputs):
                import torch
                assert self.ready and len(inputs[0]) == 5
                return Workload(torch.fused, inputs)

        @accuracy_model
        def misspelt(inpts): ...

        class Unchecked(unittest.TestCase):
            @accuracy_model
            def test_model(self):
                return simple()
        """
    )
    run = project.run(file, *QUICK, "--width=5", "--junitxml=junit.xml")
    assert run.by_model["TestModels::method"]["status"] == "pass"
    assert (project.folder / "torn down").exists()
    misspelt = run.by_model["misspelt"]
    assert misspelt["status"] == "infra_error" and "'inpts'" in misspelt["reason"]
    assert "call assert_compiles_accurately instead" in run.output
    assert "2 failed, 1 passed" in run.output
    assert run.by_model["TestModels::method"]["repro"].endswith(" --width=5")
    resumed = project.run(file, *QUICK, "--width", "6", "--resume", "-k", "method")
    assert resumed.by_model["TestModels::method"]["status"] == "model_fail_to_load"


def test_a_conftests_hooks_reach_built_in_cells(project):
    project.write(
        "tests/conftest.py",
        """
        import pytest

        def pytest_runtest_setup(item):
            pytest.skip("not on this machine")
        """,
    )
    run = project.run("--model=alexnet", *QUICK)
    assert [record["reason"] for record in run.records] == ["not on this machine"]


def test_with_s_a_cell_streams_its_output_and_stops_at_a_breakpoint(project):
    file = project.models(
        """
        @accuracy_model
        def stopped():
            workload = simple()
            breakpoint()
            return workload
        """
    )
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-s", file, *QUICK],
        cwd=project.folder,
        env=project.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        # The cell cannot end before it gets its answer, so this line was streamed.
        assert any(line.startswith("-> ") for line in process.stdout)
        output = process.communicate("p workload.inputs[0].shape\ncontinue\n")[0]
    assert "torch.Size([4, 3])" in output and "1 passed" in output


def test_the_summary_says_how_much_was_compiled_and_why(project):
    file = project.models(
        """
        def loop(x):
            x = step(x)
            for _ in range(9):
                if x.tanh().sum() > 100:
                    break
            return x.argmax()

        def step(x):
            return x * 2

        @accuracy_model
        def looping():
            import torch
            assert torch._dynamo.config.assume_static_by_default is False
            return Workload(loop, (torch.randn(3),))
        """
    )
    project.write(
        f"expected/test_models/{CONFIG}.csv", "name,accuracy,graph_breaks\nlooping,pass,7"
    )
    setting = "_dynamo.config.assume_static_by_default=False"
    run = project.run(file, *QUICK, f"--torch-config={setting}")
    (record,) = run.records
    failure, summary = run.output.split("accuracy of torch.compile")
    place = f"{project.folder / file}:{record['graph_break_reasons'][0]['line']}"
    assert "graph_breaks went from 7" in failure and f"{place}: Data-dependent" in failure
    assert "could have missed an error:" in summary and "but ran mostly in eager:" in summary
    assert record["repro"].endswith(f"--inductor-torch-config={setting}")
    run = project.run(file, *QUICK, "--torch-config=_dynamo.config.verbos=1")
    assert run.code == 4 and "Did you mean verbose" in run.output


def test_fullgraph_and_as_given_in_ids(project):
    file = project.models("served = accuracy_model(lambda: simple())")
    run = project.collect(file, *QUICK, "--fullgraph", "--dtype=as_given,all")
    assert len(run.ids) == 6
    assert run.ids[-1].endswith("inference-as_given-static-default-cpu-backend_eager-fullgraph")
    run = project.collect("--suite=timm", "--dtype=as_given")
    assert run.code == 4 and "for your own models" in run.output
