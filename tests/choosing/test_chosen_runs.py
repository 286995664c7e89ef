"""--footprints, --changed and --budget in real runs of pytest."""

import importlib.util
import json
import re
import shlex
from pathlib import Path

import msgspec

from pytest_inductor_accuracy.choosing.past_runs import read_past_runs
from pytest_inductor_accuracy.footprints.compiler_sources import KERNEL_HEADER
from pytest_inductor_accuracy.results.baseline import read_baseline
from tests.choosing.made_up import diff_of, id_of, names, save_night
from tests.conftest import CHECKOUT, NO_PROBES, QUICK

TORCH = Path(importlib.util.find_spec("torch").origin).parent
OPERATORS = ("--suite=operators", "--shape=static", "--wrapper=default")
FOUR = (*OPERATORS, "--model=abs,erf,std,var")


def with_a_statement_added(path, function):
    """A diff of the installed torch, in which every line has moved."""
    text = "import os\n" * 7 + (TORCH / path).read_text(encoding="utf-8")
    head, indent = re.search(rf"^ *def {function}\((?s:.*?):\n( +)", text, re.M).group(0, 1)
    return diff_of(head, f"{head}added = 1\n{indent}", text, f"torch/{path}")


def test_real_footprints_select_by_a_lowering_or_a_header(project):
    cells = (*OPERATORS, "--model=erf,var")
    # The second run would find its graph in the cache.
    assert project.run(*OPERATORS, "--model=erf", "--results-dir=night").code == 0
    run = project.run(*cells, "--footprints", "--resume", "--results-dir=night")
    assert run.code == 0 and "1 earlier verdict not reused" in run.output
    past = read_past_runs(read_baseline(project.folder / "night"))
    erf, var = (past.footprints[id_of(name)] for name in ("erf", "var"))
    assert "aten.erf" in erf.operators and "aten.erf" not in var.operators
    assert "welford_combine" in var.functions and "welford_combine" not in erf.functions
    sources = past.sources(erf.sources)
    for path in ("_dynamo/output_graph.py", "_functorch/aot_autograd.py", "_inductor/scheduler.py"):
        assert sources.in_file(erf.lines, path).bit_count() > 20

    def selected(diff):
        project.write("it.diff", "").write_text(diff, encoding="utf-8")
        return project.collect(*cells, "--baseline=night", "--changed=it.diff")

    lowering = selected(with_a_statement_added("_inductor/lowering.py", "var_mean_helper_"))
    assert names(lowering.ids) == ["var"]
    assert "NOT in the installed torch" in lowering.output
    header = sources.texts[KERNEL_HEADER]
    member = "struct Welford {\n"
    edited = diff_of(member, f"{member}  int added;\n", header, f"torch/{KERNEL_HEADER}")
    assert names(selected(edited).ids) == ["var"]
    config = sources.texts["_inductor/config.py"]
    default = re.search(r"^realize_reads_threshold\b.*", config, re.M)[0]
    assert (
        len(selected(diff_of(default, f"{default}0", config, "torch/_inductor/config.py")).ids) == 2
    )
    never = selected(with_a_statement_added("_inductor/lowering.py", "avg_pool2d_backward"))
    assert never.code == 5 and re.search(
        r"no cell reaches:\n.*lowering.py:\d+: added", never.output
    )


def test_what_dynamo_traces_of_torch_is_in_the_footprint_and_breaks_no_graph(project):
    file = project.models("""
        @accuracy_model
        def net():
            import functools, torch
            return Workload(lambda *xs: functools.reduce(torch.add, xs), (torch.randn(3),) * 3)
    """)
    options = ("--fullgraph", "--footprints", "--results-dir=night")
    assert project.run(file, *QUICK, *options, **NO_PROBES).code == 0
    diff = with_a_statement_added("_dynamo/polyfills/functools.py", "reduce")
    project.write("it.diff", "").write_text(diff, encoding="utf-8")
    run = project.collect(file, *QUICK, "--fullgraph", "--baseline=night", "--changed=it.diff")
    assert "cells that run a changed line: 1," in run.output


def test_nights_with_a_budget_take_turns_in_shards_and_nothing_is_missing(project):
    file = project.models("""
        @pytest.mark.parametrize("number", range(4))
        @accuracy_model
        def net(number):
            return simple()
    """)

    def night(*options):
        run = project.run(file, *QUICK, *options, **NO_PROBES)
        assert run.code == 0
        return run

    def folder(name):
        return project.folder / "nights" / name

    night("--footprints", "--results-dir=nights/0")
    # Each of these cells takes about as long as the others. This makes it exactly so.
    for path in folder("0").glob("footprints/*.footprint"):
        path.write_bytes(_with_seconds(path.read_bytes(), 10))
    tonight = ("--budget=25s", "--baseline=nights/0")
    first = night(*tonight, "--footprints", "--shard=1/2", "--results-dir=nights/1/a", "-n2")
    assert "chose 2 of 4 cells" in first.output and "0 missing" in first.output
    night(*tonight, "--footprints", "--shard=2/2", "--results-dir=nights/1/b")
    report = project.report("nights/1", "--baseline=nights/0")
    assert report.code == 0 and "0 missing" in report.output
    assert "2 left out by" in (folder("1") / "report.md").read_text()
    assert "not in the run" not in project.command("history", "nights").output

    # The last night alone knows every footprint, and whose turn it is.
    assert len(read_past_runs(read_baseline(folder("1"))).footprints) == 4
    choice = json.loads((folder("1") / "a/plan.json").read_text())["choice"]
    turn = project.collect(file, *QUICK, "--budget=10s", "--baseline=nights/1").ids
    assert len(turn) == 1 and turn[0] in choice["left_out"]

    # The baseline now has tonight's results too, which would change the choice.
    resumed = ("--budget=25s", "--baseline=nights", "--resume", "--results-dir=nights/1/a")
    assert project.collect(file, *QUICK, *resumed).ids == choice["chosen"]


def _with_seconds(packed, seconds):

    return msgspec.msgpack.encode(msgspec.msgpack.decode(packed) | {"seconds": float(seconds)})


def test_a_change_that_no_cell_reaches_fails_the_run_even_beside_passing_tests(project):
    save_night(project.folder / "night")
    project.write("it.diff", "").write_text(diff_of("fallback(x)", "x"))
    project.write("test_other.py", "def test_it(): pass")
    project.write("pytest.ini", "[pytest]\ninductor_changed = it.diff\ninductor_baseline = night")
    run = project.run("test_other.py", *FOUR, "-n2")
    assert run.code == 1 and "1 passed" in run.output
    assert "the change was not checked" in run.output


def test_changed_needs_a_baseline_with_footprints(project):
    project.write("it.diff", "").write_text(diff_of("fallback(x)", "x"))
    assert "--changed needs --baseline" in project.collect("--changed=it.diff").output
    old = CHECKOUT / "tests/released/71b5975/plain"
    run = project.collect("--changed=it.diff", f"--baseline={old}")
    assert run.code == 4 and "has no footprints" in run.output


def test_collecting_gives_the_estimated_time(project):
    save_night(project.folder / "night")
    assert "estimated time: 40 s" in project.collect(*FOUR, "--baseline=night").output
    first_run = project.collect("--budget", "10m")
    assert "estimated time: 10 min" in first_run.output and "shipped ranking" in first_run.output


def test_the_workflow_for_a_pull_request_has_options_that_work(project):
    workflow = (CHECKOUT / "examples/pull_request.yml").read_text()
    recording, checking = (
        shlex.split(command) for command in re.findall(r"^ +pytest (.*\n +--.*)", workflow, re.M)
    )
    assert "--footprints" in recording and project.collect(*recording).code == 0
    save_night(project.folder / "baseline")
    project.write("change.diff", "").write_text(diff_of("two_pass(x)", "x"))
    assert "chose" in project.collect(*checking).output
