"""--emulate as a user meets it: ids, expected files, exploring and the scripts of a diagnosis."""

import subprocess
import sys

import pytest

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.expectations.layouts import pytorch
from pytest_inductor_accuracy.results.upstream_csv import read_upstream_csvs

EDITED = """
def editing(old, new):
    from torch._inductor.codegen.triton import TritonKernel
    generate = TritonKernel.codegen_kernel
    TritonKernel.codegen_kernel = lambda *args, **named: generate(*args, **named).replace(old, new)

@accuracy_model(shape="static")
def wrong():
    import torch
    from torch._inductor import lowering
    tanh = torch.ops.aten.tanh.default
    right = lowering.lowerings[tanh]
    lowering.lowerings[tanh] = lambda x: lowering.mul(right(x), 1.02)
    return Workload(torch.nn.Tanh(), (torch.randn(40, 32),))

@accuracy_model(shape="static")
def stray():
    import torch
    editing("in_ptr0 + (x0), xmask", "in_ptr0 + (x0)")
    return Workload(torch.nn.Tanh(), (torch.randn(300),))

@accuracy_model(shape="dynamic")
def wrong_when_larger():
    import torch
    editing("libdevice.tanh(tmp0)", "libdevice.tanh(tmp0) + (xnumel > 12)")
    return Workload(torch.nn.Tanh(), (torch.randn(6),))
"""


def test_the_token_stands_last_and_only_the_default_wrapper_is_collected(project):
    options = "--model=alexnet", "--emulate=CUDA", "--explore", "--bitwise=rerun"
    assert project.collect(*options).ids == [
        f"torchbench::alexnet::inference-float32-{shape}-default-cpu-explore-bitwise_rerun"
        "-emulated_cuda"
        for shape in ("static", "dynamic")
    ]
    for wrong, words in (("--emulate=xpu", "--emulate"), ("--device=cuda", "on the cpu device")):
        refused = project.collect("--model=alexnet", "--emulate=cuda", wrong)
        assert refused.code == pytest.ExitCode.USAGE_ERROR and words in refused.output


def test_no_file_of_the_upstream_harness_speaks_of_an_emulated_cell(tmp_path):
    plain, emulated = (
        Cell("timm", "resnet50", Configuration(emulate=emulate)) for emulate in (None, "cuda")
    )
    assert pytorch.locate(tmp_path, plain, False) and not pytorch.locate(tmp_path, emulated, False)
    (tmp_path / "accuracy.csv").write_text("name,accuracy\nresnet50,pass\n")
    (row,) = read_upstream_csvs(tmp_path)
    assert row.describes(plain) and not row.describes(emulated)


@pytest.mark.parametrize(("model", "mended"), [("wrong", "1.02"), ("stray", None)])
def test_a_diagnosis_gives_scripts_that_show_the_fault(project, model, mended):
    file = project.models(EDITED)
    run = project.run(f"{file}::{model}", "--emulate=cuda", "--diagnose", "--results-dir=out")
    (record,) = run.records
    assert record["status"] == "fail_accuracy" and "-default-cpu-emulated_cuda" in record["id"]
    assert record["kernel"] == "triton_poi_fused_tanh_0"
    diagnosis = record["diagnosis"]
    assert diagnosis["kernel_script"]
    assert [note.partition(":")[0] for note in diagnosis["notes"]] == ["no short script"]
    # Only a fault that shows in the outputs gets a script of the model.
    assert diagnosis["script_fails"] is (True if mended else None)
    assert diagnosis["stage"].startswith("Inductor")
    if mended:
        script = project.folder / "out" / diagnosis["kernel_script"]
        script.write_text(script.read_text().replace(mended, "1.0"))
        ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
        assert (ran.returncode, ran.stdout) == (0, "the kernel is within its limits\n")


def test_exploring_finds_the_size_at_which_a_triton_kernel_is_wrong(project):
    run = project.run(f"{project.models(EDITED)}::wrong_when_larger", "--emulate=cuda", "--explore")
    (record,) = run.records
    assert record["status"] == "fail_accuracy" and record["trigger"]
    assert record["kernel"].startswith("triton_")
