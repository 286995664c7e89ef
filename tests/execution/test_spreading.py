"""Shards, the order of cells, and workers on other machines."""

import socket
import subprocess
import sys

import execnet.script.socketserver

from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.catalog.estimates import estimate_seconds
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXIS_DEFAULTS, Configuration, multiply
from pytest_inductor_accuracy.core.suites import SUITES
from pytest_inductor_accuracy.execution import schedule
from pytest_inductor_accuracy.plugin.progress import long_run_warning
from tests.conftest import QUICK
from tests.seeded import given, st

CELLS = [
    Cell(suite, model, config)
    for suite in SUITES
    for model in catalog.model_names(suite)
    for config in multiply(AXIS_DEFAULTS, Configuration())
]


@given(st.lists(st.sampled_from(CELLS), unique=True, max_size=30), st.integers(1, 6))
def test_no_cell_is_lost_or_repeated_whatever_the_order(cells, count):
    shards = [schedule.shard(cells, index + 1, count) for index in range(count)]
    assert sorted(c.id for shard in shards for c in shard) == sorted(c.id for c in cells)
    assert schedule.shard(cells[::-1], 1, count) == shards[0]
    assert sorted(schedule.order_for_workers(cells, count), key=cells.index) == cells


def test_shards_cost_alike_and_long_cells_go_first():
    costs = [sum(map(estimate_seconds, schedule.shard(CELLS, n + 1, 8))) for n in range(8)]
    assert max(costs) < 1.05 * min(costs)
    first = schedule.order_for_workers(CELLS, 2)[0]
    assert estimate_seconds(first) == max(map(estimate_seconds, CELLS))


def test_the_cpp_wrapper_of_a_long_graph_counts():
    """It about doubles the time of MobileBert, which has 1200 operators."""
    default, cpp = (
        estimate_seconds(Cell("huggingface", "MobileBertForMaskedLM", Configuration(wrapper=name)))
        for name in ("default", "cpp")
    )
    assert 1.5 < cpp / default < 2.5


def test_a_run_of_hours_is_announced():
    assert "--scale small" in long_run_warning(CELLS, 2)
    assert long_run_warning(CELLS[:1], 2) is None


def test_cells_that_will_be_skipped_are_not_announced(project):
    """At this batch, either would take days if it ran."""
    run = project.run("--model=vgg16,moco", *QUICK, "--batch-size=1000000")
    assert "GiB of memory" in run.by_model["vgg16"]["reason"]
    assert "needs TorchBench" in run.by_model["moco"]["reason"]
    assert "take roughly" not in run.output


def test_a_run_of_hours_is_announced_at_its_start(project):
    project.write("stop.py", "import pytest\ndef pytest_runtest_setup(): pytest.exit('enough')")
    assert "take roughly" in project.run("-pstop", "--suite=timm", "--mode=training").output


def test_shards_of_a_run_add_up_even_if_one_is_empty(project):
    file = project.models("@accuracy_model\ndef net(): return simple()")
    for index, workers in ((1, "-n0"), (2, "-n2")):
        arguments = (f"--shard={index}/2", f"--results-dir=out/{index}", workers)
        assert project.run(file, *QUICK, *arguments).code == 0
    report = [sys.executable, "-m", "pytest_inductor_accuracy.cli", "report", "out"]
    assert subprocess.run(report, cwd=project.folder).returncode == 0
    assert "1 cell: 1 passed" in (project.folder / "out/report.md").read_text()


def test_a_remote_worker_needs_no_shared_disk(project, tmp_path_factory):
    remote = tmp_path_factory.mktemp("remote")
    name = "expected/huggingface/inference-float32-static-default-cpu-backend_eager-small.csv"
    rows = project.write(name, "name,accuracy,graph_breaks\nElectraForCausalLM,crash,0\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # On the worker alone, the controller's files cannot be opened.
    script = execnet.script.socketserver.__file__
    serve = f"""
import runpy, sys
def hide(event, arguments):
    if event in ("open", "os.scandir", "os.listdir") and {str(project.folder)!r} in str(arguments):
        raise FileNotFoundError(arguments[0])
sys.addaudithook(hide)
runpy.run_path({script!r}, run_name="__main__")
"""
    with subprocess.Popen(
        [sys.executable, "-u", "-c", serve, address],
        cwd=remote,
        env=project.environment | {"TMPDIR": str(remote)},
        stdout=subprocess.PIPE,
    ) as server:
        try:
            server.stdout.readline()
            run = project.run(
                *("--model=ElectraForCausalLM", "--scale=small", *QUICK, "--update-expected"),
                *("-d", f"--tx=socket={address}"),
            )
        finally:
            server.kill()
    assert run.code == 0
    assert (run.records[0]["expected"], run.records[0]["expected_from"]) == ("crash", f"{rows}:2")
    assert "ElectraForCausalLM,pass,0" in rows.read_text()
    assert not (remote / "expected").exists()
