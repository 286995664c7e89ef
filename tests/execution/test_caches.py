"""What cells share, and that sharing never changes a verdict."""

import dataclasses
import os
import subprocess
import sys

import psutil
import pytest
import torch

from pytest_inductor_accuracy import Workload
from pytest_inductor_accuracy.check.pipeline import prepare
from pytest_inductor_accuracy.child import disk_runs
from pytest_inductor_accuracy.child.cells import check_cell, open_cell, shared_runs_for
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.core.workload import Loaded
from pytest_inductor_accuracy.execution.caches import Caches
from tests.checking import Stateful, compiling, randn
from tests.conftest import NO_PROBES


@pytest.fixture
def run(tmp_path):
    def check(model=None, recipe=True, job=None, inputs=None, **config):
        def load(job):
            workload = Workload(model or torch.nn.Linear(3, 2), (inputs or (randn(4, 3),)))
            return Loaded(workload, "test", read_only_weights=recipe)

        cell = Cell("test_it.py", "model", Configuration(**{"backend": "eager", **config}))
        shared = Job(cell, shared_runs=str(tmp_path))
        return check_cell(dataclasses.replace(shared, **job or {}), loader=load)

    return check


@pytest.mark.parametrize("protocol", ["strict", "upstream"])
def test_cells_share_what_they_would_compute_alike(run, protocol):
    first = run(protocol=protocol)
    second = run(protocol=protocol, backend="aot_eager")
    assert (first.reused, second.reused) == ([], ["eager", "reference"])
    assert (second.status, second.error, second.noise) == (Status.PASS, first.error, first.noise)


def test_float32_and_amp_share_the_reference_alone(run):
    run()
    assert run(dtype="amp_bf16").reused == ["reference"]


@pytest.mark.parametrize(
    "change",
    [
        {"job": {"seed": 1}},
        {"job": {"threads": 2}},
        {"inputs": (randn(4, 3, seed=1),)},
        {"dtype": "bfloat16"},
        {"mode": "training"},
    ],
)
def test_nothing_is_shared_across_a_change_that_matters(run, change):
    run()
    assert run(**change).reused == []


def test_a_setting_or_an_unseen_global_is_not_taken_for_the_same_model(run):
    run(torch.nn.LeakyReLU(0.1))
    assert run(torch.nn.LeakyReLU(0.2)).reused == []
    factor = [2]
    model = Stateful(lambda self, x: x * factor[0])
    run(model, recipe=False)
    factor[0] = 3
    again = run(model, recipe=False)
    assert (again.status, again.reused) == (Status.PASS, [])


def test_the_compiled_model_always_runs(run):
    faulty = []
    model = Stateful(lambda self, x: x + (len(faulty) if compiling() else 0))
    assert run(model).status is Status.PASS
    faulty.append(1)
    again = run(model)
    assert (again.status, again.reused) == (Status.FAIL_ACCURACY, ["eager", "reference"])


@pytest.mark.parametrize("spoil", [lambda data: data[:100], lambda data: data[::-1]])
def test_a_torn_entry_is_made_again(run, tmp_path, spoil):
    run()
    for entry in tmp_path.glob("*.pt"):
        entry.write_bytes(spoil(entry.read_bytes()))
    again = run()
    assert (again.status, again.reused) == (Status.PASS, [])
    assert run().reused == ["eager", "reference"]


@pytest.mark.skipif(sys.platform != "linux", reason="lists the mapped files")
def test_the_cell_that_made_the_runs_holds_them_on_disk(tmp_path):
    loaded = Loaded(Workload(torch.nn.Linear(3, 2), (randn(4, 3),)), "test", read_only_weights=True)
    job = Job(Cell("test_it.py", "model", Configuration()), shared_runs=str(tmp_path))
    with open_cell(job, lambda job: loaded) as subject:
        check = prepare(subject, shared_runs_for(job))
    mapped = {region.path for region in psutil.Process().memory_maps()}
    assert not check.shared.reused
    assert [str(path) in mapped for path in tmp_path.glob("*.pt")] == [True, True]


def test_shared_runs_stay_within_their_limit(run, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_runs, "RUNS_LIMIT", 1)
    for seed in range(3):
        run(job={"seed": seed})
    assert len(list(tmp_path.glob("*.pt"))) == 1


def test_runs_are_not_shared_across_drivers_or_with_cudagraphs(run):
    run(job={"platform": {"driver": "580"}})
    assert run(job={"platform": {"driver": "580"}}).reused
    assert not run(job={"platform": {"driver": "590"}}).reused
    assert not run(job={"platform": {"driver": "580"}}, cudagraphs=True).reused


def test_cudagraphs_take_their_twins_kernel_figures_despite_their_further_calls(run, monkeypatch):
    assert run(backend="inductor", cudagraphs=True).kernel_coverage == 1
    monkeypatch.setattr("pytest_inductor_accuracy.check.twins.phase", None)  # It is not run again.
    assert run(backend="inductor", cudagraphs=True).kernel_coverage == 1


def test_compiled_code_is_bounded_and_only_whole_files_are_kept(tmp_path):
    caches = Caches(tmp_path, limit=25)
    for age, name in enumerate(("whole", "torn", "old")):
        (caches.compiled / name).write_bytes(bytes(10))
        os.utime(caches.compiled / name, (1000 - age, 1000 - age))
    caches.close()
    (caches.compiled / "torn").write_bytes(bytes(5))
    (caches.compiled / "from_a_killed_run").touch()
    assert [path.name for path in Caches(tmp_path).compiled.iterdir()] == ["whole"]


def test_what_a_killed_cell_was_writing_is_dropped(tmp_path):
    caches = Caches(tmp_path)
    (caches.compiled / "kernel.so").touch()
    caches.note_kill()
    caches.close()
    assert not list(caches.compiled.iterdir())


def test_what_a_killed_run_wrote_is_not_listed_by_the_run_that_outlives_it(tmp_path):
    earlier = Caches(tmp_path)
    for name in ("whole.so", "zeroed.so"):
        (earlier.compiled / name).write_bytes(b"code")
        os.utime(earlier.compiled / name, (1000, 1000))
    earlier.close()
    (earlier.compiled / "zeroed.so").write_bytes(bytes(4))
    survivor = Caches(tmp_path)
    dies = f"""
import os, pathlib
from {Caches.__module__} import Caches
(Caches(pathlib.Path({str(tmp_path)!r})).compiled / "empty.so").touch()
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", dies], check=True)
    survivor.close()
    assert [path.name for path in Caches(tmp_path).compiled.iterdir()] == ["whole.so"]


ONE_KERNEL_TWICE = """
    def waves():
        import pathlib, torch
        pathlib.Path(__file__).with_name("loaded").touch()
        return Workload(torch.sin, (torch.randn(64),))

    @accuracy_model
    def first(): return waves()

    @accuracy_model
    def second(): return waves()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="wraps g++ in a shell script")
def test_a_linker_that_is_killed_spoils_no_later_cell(project):
    # The first time that it links a model's kernel, it leaves zeros and dies with the cell.
    compiler = project.write(
        "dying-g++",
        f"""\
        #!/bin/sh
        for word; do
            case "$word" in *.main.so)
                if [ -e {project.folder}/loaded ] && mkdir {project.folder}/died 2>/dev/null; then
                    head -c 20000 /dev/zero > "$word"
                    kill -9 0
                fi
            esac
        done
        exec g++ "$@"
        """,
    )
    compiler.chmod(0o755)
    file = project.models(ONE_KERNEL_TWICE)
    run = project.run(file, "--shape=static", "--wrapper=default", "--cold", CXX=str(compiler))
    assert [record["status"] for record in run.records] == ["infra_error", "pass"]


def test_another_install_of_torch_finds_none_of_the_last_ones_kernels(tmp_path, monkeypatch):
    """Its C++ headers may differ while a kernel's source is the same."""
    version = tmp_path / "site/torch/version.py"
    version.parent.mkdir(parents=True)
    version.with_name("__init__.py").touch()
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.syspath_prepend(tmp_path / "site")
    folders = []
    for text, time in (("1", 1000), ("1", 1000), ("2", 1000), ("2", 2000)):
        version.write_text(text)
        os.utime(version, (time, time))
        folders.append(Caches(tmp_path / "cache").for_this_torch)
    assert folders[0] == folders[1]
    assert len(set(folders)) == 3


def test_workers_share_runs_and_cold_starts_empty(project):
    cells = ("--model=ElectraForQuestionAnswering", "--scale=small", "--protocol=upstream")
    cells += ("--backend=eager", "--cold", "-n2")
    project.environment |= NO_PROBES
    for _ in range(2):
        reused = [name for record in project.run(*cells).records for name in record["reused"]]
        assert sorted(reused) == ["eager", "reference"]


@pytest.mark.skipif(sys.platform != "linux", reason="wraps g++ in a shell script")
def test_a_header_is_looked_up_once_in_each_run(project):
    calls = project.folder / "calls"
    compiler = project.write("logging-g++", f'#!/bin/sh\necho "$@" >> {calls}\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    file = project.models(ONE_KERNEL_TWICE)
    for runs in (1, 2):
        run = project.run(file, "--shape=static", "--wrapper=default", CXX=str(compiler))
        assert [record["status"] for record in run.records] == ["pass", "pass"]
        lookups = [call for call in calls.read_text().splitlines() if "header.hpp" in call]
        assert len(lookups) == runs


@pytest.mark.parametrize(("drift", "status"), [(0, Status.PASS), (1, Status.EAGER_TWO_RUNS_DIFFER)])
def test_a_recipes_second_eager_run_is_cut_short_only_if_it_repeats(run, drift, status):
    eager_calls = []

    def forward(self, x):
        if not compiling() and x.dtype == torch.float32:
            eager_calls.append(x)
            return x + drift * len(eager_calls)
        return x + 0

    assert run(Stateful(forward)).status is status
    assert len(eager_calls) == (5 if drift else 3)
