"""The acceptance run: `pytest tests/acceptance -m gpu -n 4`. The same bodies run on the CPU."""

import os
from pathlib import Path

import pytest
import torch

from tests.conftest import CHECKOUT

MODELS = Path(__file__).with_name("models.py")
BUILT_IN = "ElectraForCausalLM,deit_tiny_patch16_224.fb_in1k,squeezenet1_1"


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("card", marks=pytest.mark.gpu),
    ]
)
def device(request):
    if request.param == "cpu":
        return "cpu"
    if (card := torch.accelerator.current_accelerator(check_available=True)) is None:
        pytest.skip("needs a card")
    return card.type


@pytest.fixture
def run(project, device):
    """It works from a checkout that is not installed, and allows no download."""

    def run_pytest(*options):
        path = [str(CHECKOUT), *filter(None, [project.environment.get("PYTHONPATH")])]
        return project.run(
            *("-p", "pytest_inductor_accuracy.plugin", f"--device={device}", "--shape=static"),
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
def test_a_wrong_lowering_fails_under_each_wrapper(twins, wrapper):
    sound, faulty = twins("lowering", wrapper=wrapper)
    assert sound["reference"] == "fp64"
    assert faulty["reason"].startswith("output is off by")


def test_attention_dropout_hides_no_fault_in_training(twins):
    sound, _ = twins("attention", "--no-kernel-check")
    assert sound["resolution"] < 0.01


def test_max_autotune_tunes_and_a_fault_beside_its_kernels_fails(twins):
    sound, _ = twins("lowering", "--max-autotune", "--freezing")
    assert sound["counters"]["autotunings"] and sound["counters"]["frozen_constants"]


@pytest.mark.parametrize("device", [pytest.param("card", marks=pytest.mark.gpu)], indirect=True)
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
