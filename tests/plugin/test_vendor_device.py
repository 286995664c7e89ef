"""Whole runs on `acme`, a PrivateUse1 device that tests/vendor/torch_acme.py registers."""

import subprocess
import sys

import pytest

from pytest_inductor_accuracy.core.plumbing.resources import usable_cores
from tests.conftest import CHECKOUT

ACME = ("--device=acme", "--shape=static", "--backend=aot_eager")
DROPOUT = """
    def with_dropout(factor):
        import torch
        from torch import nn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.3), nn.Linear(32, 8))

            def forward(self, x):
                assert x.device.type == "acme" or x.dtype == torch.float64
                return self.layers(x) * (factor if torch.compiler.is_compiling() else 1)

        return Workload(Net(), (torch.randn(16, 8),))

    @accuracy_model(mode="all")
    def sound(): return with_dropout(1)

    @accuracy_model(mode="training")
    def faulty(): return with_dropout(1.01)
"""
# Each waits for the other to start, so both pass only if they are on the card together.
MEETING = """
    def meet(me, other):
        open(me, "w").close()
        deadline = time.time() + 120
        while not os.path.exists(other):
            assert time.time() < deadline
            time.sleep(0.1)

    @accuracy_model
    def modest():
        meet("modest", "greedy")
        return simple()

    @accuracy_model
    def greedy():
        import torch
        if not os.path.exists("greedy"):
            meet("greedy", "modest")
            raise torch.OutOfMemoryError("acme is full")
        return simple()
"""


@pytest.fixture(autouse=True)
def vendors_package(project):
    project.environment["PYTHONPATH"] = str(CHECKOUT / "tests/vendor")


def outcomes(run):
    return {
        (r["model"], r["id"].split("::")[2].partition("-")[0]): (r["status"], r["reference"])
        for r in run.records
    }


def test_a_vendors_device_runs_cells_by_its_name(project):
    run = project.run(project.models(DROPOUT), *ACME)
    assert outcomes(run) == {
        ("sound", "inference"): ("pass", "fp64"),
        ("sound", "training"): ("pass", "fp64"),
        ("faulty", "training"): ("fail_accuracy", "fp64"),
    }
    assert run.records[0]["platform"]["hardware"] == "acme"


def test_without_fp64_the_cpu_serves_unless_its_generator_blinds_it(project):
    run = project.run(project.models(DROPOUT), *ACME, ACME_FP64="no")
    assert outcomes(run) == {
        ("sound", "inference"): ("pass", "fp64 on cpu"),
        ("sound", "training"): ("pass", "eager"),
        ("faulty", "training"): ("fail_accuracy", "eager"),
    }
    assert "the fp64 on cpu run drew other random numbers than eager" in run.output
    half = project.run("test_models.py::sound", *ACME, "--dtype=bf16", ACME_FP64="no")
    assert outcomes(half)["sound", "training"] == ("pass", "float32")


@pytest.mark.slow
def test_a_diagnosis_on_the_device_draws_from_its_generator(project):
    project.models(DROPOUT)
    (record,) = project.run(
        "test_models.py::faulty", *ACME, "--diagnose", "--results-dir=r"
    ).records
    assert (record["diagnosis"]["stage"], record["diagnosis"]["script_fails"]) == ("Dynamo", True)
    script = project.folder / "r" / record["diagnosis"]["script"]
    script.write_text(script.read_text().replace("with_dropout(1.01)", "with_dropout(1)"))
    mended = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (mended.returncode, mended.stdout.split("\n")[-2]) == (0, "compiled agrees with eager")


@pytest.mark.skipif(usable_cores() < 2, reason="each running cell needs a physical core")
def test_cells_share_a_card_and_one_that_runs_out_is_tried_alone(project):
    run = project.run(project.models(MEETING), *ACME, "-n2", ACME_MEMORY=str(80 << 30))
    assert run.code == 0
    assert "so it was rerun alone" in run.by_model["greedy"]["notes"][0]
    assert not run.by_model["modest"]["notes"]


def test_a_device_that_inductor_cannot_compile_for_is_one_usage_error(project):
    run = project.run(project.models(DROPOUT), "--device=acme", "--wrapper=default")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "Inductor cannot run any kernel on acme with the default wrapper" in run.output
