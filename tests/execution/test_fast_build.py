"""Kernels built in units, the C++ wrapper at -O1, and the confirmation by the stock build."""

import dataclasses
import os
import re
import subprocess
import sys

import pytest
import torch

from pytest_inductor_accuracy.child.frame_stack import call_with_roomy_stack
from pytest_inductor_accuracy.compiler.fast_build import use_fast_build
from pytest_inductor_accuracy.compiler.fast_build.unit_source import (
    LARGEST_UNIT,
    KernelSource,
    split_into_units,
)
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.variation import Call, Exploration, Variation
from pytest_inductor_accuracy.execution.confirmation import run_and_confirm
from pytest_inductor_accuracy.execution.launcher import Traces
from tests.execution import both_builds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs g++")

ONE_CELL = ("--shape=static", "--wrapper=default")
TWO_KERNELS = """
    def two_kernels(width):
        import torch
        from torch import nn
        layers = nn.Sequential(nn.Tanh(), nn.Linear(width, width), nn.ReLU())
        return Workload(layers, (torch.randn(4, width),))

    def spoil_units(old, new):
        from pytest_inductor_accuracy.compiler.fast_build import kernel_units
        sound = kernel_units.unit_source
        kernel_units.unit_source = lambda unit: sound(unit).replace(old, new)
"""
NET = """
    @accuracy_model
    def net(): return two_kernels(5)
"""


def test_both_builds_give_the_same_bits_and_no_kernel_is_built_twice(tmp_path):
    cache, found = tmp_path / "cache", {}
    for build in ("fast", "stock"):
        command = [sys.executable, both_builds.__file__, build, tmp_path / build]
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TORCHINDUCTOR_COMPILE_THREADS": "2"}
        subprocess.run(command, env=os.environ | variables, check=True)
        found[build] = torch.load(tmp_path / build)
    for case in both_builds.CASES:
        fast, stock = (found[build][case.__name__] for build in ("fast", "stock"))
        assert (fast["fast"], fast["notes"], stock["fast"]) == (True, [], False), case
        for ours, theirs in zip(fast["tensors"], stock["tensors"], strict=True):
            assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)), case
    sources = [path.read_text() for path in cache.rglob("*.main.cpp")]
    units = {text: re.findall(r"#define kernel (\w+)", text) for text in sources}
    units = {text: set(names) for text, names in units.items() if names}
    # The last case needs the kernels of the dynamic one again, and one more.
    sizes = [len(names) for names in units.values()]
    assert sum(sizes) == len(set().union(*units.values()))
    assert 1 in sizes
    assert max(sizes) >= 3
    assert any("micro_gemm" in text and len(names) > 1 for text, names in units.items())
    assert sum('optimize("O1")' in text for text in sources) == 1


def test_two_kernels_are_built_as_one_unit_and_checked(project):
    cache = project.folder / "cache"
    run = project.run(
        project.models(TWO_KERNELS + NET), *ONE_CELL, TORCHINDUCTOR_CACHE_DIR=str(cache)
    )
    (record,) = run.records
    assert (record["status"], record["fast_build"], record["kernel_coverage"]) == ("pass", True, 1)
    sources = [path.read_text() for path in cache.rglob("*.main.cpp")]
    assert max(len(set(re.findall(r"#define kernel (\w+)", text))) for text in sources) == 2


def test_no_fault_of_the_fast_build_is_a_verdict(project):
    file = project.models(
        TWO_KERNELS
        + """
    @accuracy_model
    def sound(): return two_kernels(11)

    @accuracy_model
    def refused():
        spoil_units("namespace of_", "not C++ ")
        return two_kernels(12)

    @accuracy_model
    def refused_too(): return refused()

    @accuracy_model
    def miscompiled():
        spoil_units("tanh", "sin")
        return two_kernels(13)

    @accuracy_model
    def on_another_torch():
        from pytest_inductor_accuracy.compiler.fast_build import kernel_units
        kernel_units.codecache = None
        return two_kernels(12)
    """
    )
    run = project.run(file, *ONE_CELL, "--cold")
    statuses = {name: record["status"] for name, record in run.by_model.items()}
    assert (run.code, statuses.pop("miscompiled"), {*statuses.values()}) == (
        1,
        "infra_error",
        {"pass"},
    )
    found = {name: (r["fast_build"], *r["notes"]) for name, r in run.by_model.items()}
    assert found["sound"] == (True,)
    assert "the C++ compiler refused a unit" in found["refused"][1]
    assert run.output.count("refused a unit") == 1
    assert "ends in fail_accuracy with the fast build" in run.by_model["miscompiled"]["reason"]
    assert "do not work with this torch" in found["on_another_torch"][1]


def test_an_error_is_inductors_own_with_either_build(project):
    file = project.models(TWO_KERNELS + NET)
    bug = "--inductor-config=cpp.inject_relu_bug_TESTING_ONLY=compile_error"
    (fast,) = project.run(file, *ONE_CELL, bug).records
    (stock,) = project.run(file, *ONE_CELL, bug, "--stock-build").records
    assert (fast["status"], fast["fast_build"], fast["notes"]) == ("fail_to_run", False, [])
    assert "C++ compile error" in fast["reason"] and "cpp_builder.py" in fast["detail"]
    assert fast["reason"] == stock["reason"]
    # The command writes to a temporary folder.
    assert len({re.sub(r" -o \S+", "", record["detail"]) for record in (fast, stock)}) == 1
    assert (fast["stock_build"], stock["stock_build"]) == (False, True)
    assert stock["repro"] == f"{fast['repro']} --inductor-stock-build"


def test_stock_build_and_bisect_make_no_unit(project):
    model = """
    @accuracy_model
    def net():
        from torch._inductor.async_compile import AsyncCompile
        assert not hasattr(AsyncCompile.wait, "__wrapped__")
        return two_kernels(5)
    """
    file = project.models(TWO_KERNELS + model)
    assert project.run(file, *ONE_CELL).records[0]["status"] == "model_fail_to_load"
    (record,) = project.run(file, *ONE_CELL, "--stock-build").records
    assert (record["status"], record["fast_build"]) == ("pass", False)
    bisect = [sys.executable, "-m", "pytest_inductor_accuracy.cli", "bisect", record["id"]]
    assert subprocess.run(bisect, cwd=project.folder, env=project.environment).returncode == 0


def test_flags_that_change_the_rounding_rule_units_out(project):
    file = project.models(TWO_KERNELS + NET)
    settings = (
        "cpp.enable_floating_point_contract_flag=fast",
        "cpp_cache_precompile_headers=False",
    )
    (record,) = project.run(file, *ONE_CELL, *(f"--inductor-config={s}" for s in settings)).records
    assert (record["status"], record["fast_build"]) == ("pass", False)
    assert "a change in rounding" in record["notes"][0]


def test_a_torch_without_the_hook_keeps_its_stock_build(monkeypatch):
    from torch._inductor.async_compile import AsyncCompile

    monkeypatch.delattr(AsyncCompile, "cpp_pybinding")
    wait = AsyncCompile.wait
    (note,) = use_fast_build(pytest.fail)
    assert "does not fit this torch" in note
    assert AsyncCompile.wait is wait


@pytest.mark.parametrize(
    ("runs", "reported", "note"),
    [
        ("fast:pass", 0, None),
        ("fast:infra_error", 0, None),
        ("fast:fail_accuracy stock:crash", 1, None),
        ("fast:timeout stock:timeout", 1, None),
        ("fast:crash stock:timeout", 0, "not confirmed"),
        ("fast:crash stock:infra_error", 0, "not confirmed"),
        ("fast:crash stock:pass fast:pass", 0, "flaky"),
        ("fast:crash stock:pass fast:crash stock:crash", 3, None),
        ("fast:crash stock:pass fast:crash stock:pass", 0, None),
        ("fast:crash stock:unchecked fast:crash stock:unchecked", 0, None),
    ],
)
def test_which_run_of_a_confirmation_is_reported(runs, reported, note):
    script = enumerate(run.split(":") for run in runs.split())

    def run(job):
        number, (build, status) = next(script)
        assert (job.stock_build, job.reuse) == (build == "stock", number == 0)
        return Result(Status(status), fast_build=not job.stock_build), str(number)

    result, log = run_and_confirm(Job(Cell("a.py", "net", Configuration()), reuse=True), run)
    assert next(script, None) is None
    assert log == str(reported)
    assert (result.status is Status.PASS) == (runs == "fast:pass")
    if runs.endswith(("stock:pass", "stock:unchecked")):
        assert result.status is Status.INFRA_ERROR
    assert [str(text).startswith(note) for text in result.notes] == ([True] if note else [])


def test_a_confirmation_gets_the_trigger_and_keeps_the_search_and_the_footprint():
    trigger, searched = Variation((Call(),)), Exploration(tried=["one", "another"])

    def run(job):
        result = Result(Status.FAIL_ACCURACY, trigger=trigger)
        if job.footprints:
            return dataclasses.replace(result, exploration=searched), Traces(footprint={"a": b""})
        assert job.trigger == trigger
        return result, Traces("stock")

    job = Job(Cell("a.py", "net", Configuration(explore=True)), footprints=True)
    result, traces = run_and_confirm(job, run)
    assert (result.exploration, traces) == (searched, Traces("stock", footprint={"a": b""}))


def test_units_are_limited_in_size_and_lend_no_header():
    def kernel(name, header, size):
        return KernelSource(name, f"#include <{header}>\n" + " " * size, "")

    third = LARGEST_UNIT // 3
    kernels = [kernel(name, "a.h", third) for name in "abc"]
    kernels += [kernel("d", "b.h", 1), kernel("e", "a.h", 2 * LARGEST_UNIT)]
    names = ["".join(source.name for source in unit) for unit in split_into_units(kernels)]
    assert sorted(names) == ["ab", "c", "d", "e"]


@pytest.mark.parametrize(
    ("line", "shares"),
    [
        ("#pragma omp parallel", True),
        ("  #pragma GCC ivdep", True),
        ("#define tmp0 1", False),
        ("  # if FAST", False),
        ('#pragma GCC optimize("Ofast")', False),
    ],
)
def test_a_directive_that_outlasts_its_kernel_keeps_it_out_of_units(line, shares):
    assert KernelSource("name", f"#include <a.h>\n{line}\n", "").can_share_a_file is shares


def test_deep_recursion_causes_no_page_faults_on_the_roomy_stack():
    import resource

    def descend(depth):
        return depth and descend(depth - 1)

    def count_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(1000):
            descend(500)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert call_with_roomy_stack(count_faults) < 500
