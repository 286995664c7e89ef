"""The acceptance run: `pytest tests/acceptance -m gpu -n 4`.

The same bodies run on the CPU, with C++ kernels and with CUDA emulated.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.conftest import CHECKOUT

MODELS = Path(__file__).with_name("models.py")
BUILT_IN = "ElectraForCausalLM,deit_tiny_patch16_224.fb_in1k,squeezenet1_1"
on_a_card = pytest.mark.parametrize(
    "device", [pytest.param("card", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        "emulated",
        pytest.param("card", marks=pytest.mark.gpu),
    ]
)
def device(request):
    if request.param != "card":
        return request.param
    if (card := torch.accelerator.current_accelerator(check_available=True)) is None:
        pytest.skip("needs a card")
    return card.type


@pytest.fixture
def run(project, device):
    """It works from a checkout that is not installed, and allows no download."""

    def run_pytest(*options):
        path = [str(CHECKOUT), *filter(None, [project.environment.get("PYTHONPATH")])]
        where = "--emulate=cuda" if device == "emulated" else f"--device={device}"
        return project.run(
            *("-p", "pytest_inductor_accuracy.plugin", where, "--shape=static"),
            *options,
            PYTHONPATH=os.pathsep.join(path),
            HF_HUB_OFFLINE="1",
        )

    return run_pytest


@pytest.fixture
def twins(project, run):
    """Checks that only the twin with the fault fails, and returns both records."""

    def run_twins(model, *options, wrapper="default"):
        project.write("test_models.py", MODELS.read_text())
        records = run(f"test_models.py::{model}", f"--wrapper={wrapper}", *options).by_model
        sound, faulty = records[f"{model}[sound]"], records[f"{model}[faulty]"]
        assert (sound["status"], faulty["status"]) == ("pass", "fail_accuracy")
        assert not [note for note in sound["notes"] if note.startswith("unproven")]
        return sound, faulty

    return run_twins


@pytest.mark.parametrize("wrapper", ["default", "cpp", "aoti"])
def test_a_wrong_lowering_fails_under_each_wrapper(twins, wrapper, device):
    if device == "emulated" and wrapper != "default":
        pytest.skip("only the default wrapper is emulated")
    sound, faulty = twins("lowering", wrapper=wrapper)
    assert sound["reference"] == "fp64"
    assert faulty["reason"].startswith("output is off by")


def test_attention_dropout_hides_no_fault_in_training(twins):
    sound, _ = twins("attention", "--no-kernel-check")
    assert sound["resolution"] < 0.01


def test_max_autotune_tunes_and_a_fault_beside_its_kernels_fails(twins):
    sound, _ = twins("lowering", "--max-autotune", "--freezing")
    assert sound["counters"]["autotunings"] and sound["counters"]["frozen_constants"]


@on_a_card
def test_a_cuda_graph_that_replays_on_old_inputs_fails(twins, device):
    if device != "cuda":
        pytest.skip("needs CUDA")
    sound, faulty = twins("replay", "--cudagraphs")
    assert sound["counters"]["graph_replays"]
    assert faulty["reason"].endswith("on call 3")


def test_the_kernel_check_names_a_wrong_kernel_that_the_output_hides(twins, device):
    sound, faulty = twins("damped")
    assert sound["kernel_coverage"] == 1
    assert faulty["reason"].startswith("kernel cpp_" if device == "cpu" else "kernel triton_")
    assert "tanh" in faulty["kernel"]


def test_three_built_in_models_pass_side_by_side(run):
    ran = run("-n4", "--scale=small", "--wrapper=default", f"--model={BUILT_IN}")
    assert [record["status"] for record in ran.records] == ["pass"] * 3
    assert ran.code == 0


@on_a_card
def test_the_emulated_kernels_are_the_real_ones_and_give_their_results(device, tmp_path):
    if device != "cuda" or torch.version.hip:
        pytest.skip("needs CUDA")
    pytest.importorskip("triton", "3.8")
    runs = []
    for where, variables in (("cuda", {}), ("cpu", {"CUDA_VISIBLE_DEVICES": "-1"})):
        command = [sys.executable, "-m", "tests.acceptance.kernels_of", where, tmp_path / where]
        subprocess.run(command, cwd=CHECKOUT, env=os.environ | variables, check=True)
        runs.append(torch.load(tmp_path / where))
    (real_kernels, real_results), (kernels, results) = runs
    assert kernels and kernels == real_kernels
    for real, emulated in zip(real_results, results, strict=True):
        assert emulated.dtype == real.dtype
        assert (emulated - real).norm() <= 2 * torch.finfo(torch.bfloat16).eps * real.norm()
