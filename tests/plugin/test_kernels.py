"""The kernel check as a user meets it: options, caches, twins, the results folder and scripts."""

import inspect
import shutil
import subprocess
import sys
import textwrap

from pytest_inductor_accuracy.numerics import rule

MODELS = """
@accuracy_model(shape="static", wrapper="default", dtype="amp_bf16")
def wrong():
    import torch
    from torch._inductor import lowering
    tanh = torch.ops.aten.tanh.default
    right = lowering.lowerings[tanh]
    lowering.lowerings[tanh] = lambda x: lowering.mul(right(x), 1.02)
    return Workload(lambda x: x @ x.T + 0.01 * (x.tanh() @ x.T), (torch.randn(40, 32),))
"""
NEEDS_THE_PATCH = "the short script does not show the failure; it passes in a process of its own"
SMALL = ("--model=alexnet", "--scale=small", "--shape=static")


def test_a_wrong_kernel_is_named_and_gets_its_source_and_a_script(project):
    file = project.models(MODELS)
    run = project.run(file, "--results-dir=out", "--diagnose", "--stock-build")
    (record,) = run.records
    assert (run.code, record["status"]) == (1, "fail_accuracy")
    assert f"first wrong kernel: {record['kernel']}" in run.output
    assert "kernel_source" not in record
    out = project.folder / "out"
    assert f"{record['kernel']} = async_compile" in (out / record["kernel_file"]).read_text()
    assert record["kernel"] in (out / "report.md").read_text()
    assert record["diagnosis"]["notes"] == [NEEDS_THE_PATCH]
    assert record["diagnosis"]["stage"].startswith("Inductor: a lowering")

    script = out / record["diagnosis"]["kernel_script"]
    assert script.read_text().count(" = async_compile.") == 1
    assert textwrap.indent(inspect.getsource(rule.Yardstick), "    ") in script.read_text()
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout[:31]) == (1, "REPRODUCED: the RMSE against fp")
    script.write_text(script.read_text().replace("(1.02)", "(1.0)"))
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "the kernel is within its limits\n")

    run = project.run(file, "--results-dir=out", "--no-kernel-check", "--resume")
    record = run.records[-1]
    assert (run.code, record["kernel_check"], record["kernel_coverage"]) == (0, False, None)
    assert "--inductor-no-kernel-check" in record["repro"]


def test_a_warm_cache_keeps_the_check_and_a_twin_of_equal_bits_shares_it(project):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(project.folder / "cache")}

    def run(*options):
        ran = project.run(*SMALL, *options, **cache)
        assert ran.code == 0
        return ran.records[0], ran.output

    run("--wrapper=default", "--no-kernel-check")
    (cold, _), (warm, output), (twin, _) = (
        run(f"--wrapper={w}") for w in ("default", "default", "cpp")
    )
    assert warm["counters"]["compile_milliseconds"] < cold["counters"]["compile_milliseconds"]
    (stored_twins,) = project.folder.glob("cache/**/runs")
    shutil.rmtree(stored_twins)
    alone, _ = run("--wrapper=cpp")
    for record in (warm, twin, alone):
        assert record["kernel_coverage"] == cold["kernel_coverage"] == 1
        assert record["kernel_resolution"] == cold["kernel_resolution"]
    assert "which gave the same bits" in twin["notes"][0]
    assert "kernels were checked in 1 of 1 passing cells; the lowest coverage is 100%" in output


def test_a_cpp_cell_fails_with_its_twin_and_gets_the_kernels_script(project):
    run = project.run(project.models(MODELS), "--wrapper=cpp", "--stock-build", "--diagnose")
    (record,) = run.records
    assert (run.code, record["status"]) == (1, "fail_accuracy") and "tanh" in record["kernel"]
    assert record["diagnosis"]["kernel_script"] and record["diagnosis"]["operator"] == "aten.tanh"
    assert record["diagnosis"]["notes"] == [NEEDS_THE_PATCH]
