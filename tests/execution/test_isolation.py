"""Whatever a cell does to its process, the run gives it a status and goes on."""

import os
import signal
import sys
import time

import psutil
import pytest
from filelock import FileLock

from tests.conftest import QUICK

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

FATAL_MODELS = """
    @accuracy_model
    def segfault():
        import ctypes
        print("last words")
        ctypes.string_at(0)

    @accuracy_model
    def wild_output():
        import ctypes, torch
        unmapped = torch.frombuffer((ctypes.c_float * 64).from_address(64), dtype=torch.float32)
        return Workload(lambda x: unmapped, (torch.ones(2),))

    @accuracy_model
    def abort(): os.abort()

    @accuracy_model
    def silent_exit(): os._exit(0)

    @accuracy_model
    def polite_exit(): raise SystemExit(0)

    @accuracy_model
    def hang(): time.sleep(600)

    @accuracy_model
    def huge_allocation():
        import torch
        torch.empty(1 << 50)

    @accuracy_model
    def killed_for_memory(): os.kill(os.getpid(), 9)

    @accuracy_model
    def missing_package(): import no_such_package

    @accuracy_model
    def optional_package(): pytest.importorskip("no_such_package")

    @accuracy_model
    def survivor(): return simple()
"""

# It holds the GIL, so no thread of its own process could end it.
STUCK_MODEL = """
    @accuracy_model
    def first():
        open("built", "a").write("x")
        return simple()

    @accuracy_model
    def stuck():
        if os.path.exists("pids"):
            return simple()
        import ctypes, subprocess
        compiler = subprocess.Popen(["sleep", "600"])
        with open("pids.tmp", "w") as file:
            print(os.getpid(), compiler.pid, file=file)
        os.rename("pids.tmp", "pids")
        ctypes.PyDLL(None).sleep(600)
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@posix_only
def test_every_way_to_die_gets_a_status_and_only_real_faults_are_recorded(project):
    file = project.models(FATAL_MODELS)
    project.write(
        "conftest.py",
        "from pytest_inductor_accuracy.plugin import progress\nprogress.INTERVAL_SECONDS = 2",
    )
    run = project.run(file, *QUICK, "-n3", "--cell-timeout=15", "--update-expected")
    records = run.by_model
    assert {model: record["status"] for model, record in records.items()} == {
        "segfault": "crash",
        "wild_output": "crash",
        "abort": "crash",
        "silent_exit": "crash",
        "polite_exit": "model_fail_to_load",
        "hang": "timeout",
        "huge_allocation": "OOM",
        "killed_for_memory": "infra_error",
        "missing_package": "infra_error",
        "optional_package": "skipped",
        "survivor": "pass",
    }
    assert "SIGSEGV in its 'building the model' phase" in records["segfault"]["reason"]
    assert "last words" in records["segfault"]["detail"]
    assert "wrote out of bounds" in records["wild_output"]["detail"]
    assert "wrote out of bounds" not in records["segfault"]["detail"]
    assert "in hang" in records["hang"]["detail"]
    assert "no_such_package" in records["missing_package"]["reason"]
    assert run.code == 1
    assert "2 failed, 1 passed, 1 skipped, 7 xfailed" in run.output
    rows = next(project.folder.glob("expected/test_models/*.csv")).read_text()
    assert "hang,timeout" in rows
    assert "package" not in rows and "killed" not in rows
    assert "of 11 cells done" in run.output
    assert "; 2 failed so far" in run.output or "; 1 failed so far" in run.output
    assert "hang::inference-float32-static-default-cpu-backend_eager: building" in run.output


@posix_only
@pytest.mark.parametrize(
    ("how", "workers", "forks"),
    [
        ("ctrl-c", 0, True),
        pytest.param("kill", 0, False, marks=pytest.mark.slow),
        pytest.param("ctrl-c", 2, True, marks=pytest.mark.slow),
        pytest.param("kill", 2, True, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_leaves_no_process_and_resumes(project, how, workers, forks):
    if not forks:
        project.write(
            "conftest.py",
            "from pytest_inductor_accuracy.execution import launcher\nlauncher.CAN_FORK = False",
        )
    arguments = (project.models(STUCK_MODEL), *QUICK, f"-n{workers}")
    pytest_process = project.start(*arguments)
    wait_until((project.folder / "pids").exists)
    wait_until(lambda: any(p.stat().st_size for p in project.folder.glob("*/*/results.jsonl")))
    family = psutil.Process(pytest_process.pid).children(recursive=True)
    assert {int(pid) for pid in (project.folder / "pids").read_text().split()} <= {
        process.pid for process in family
    }
    if how == "kill":
        pytest_process.kill()
    else:
        os.killpg(pytest_process.pid, signal.SIGINT)
    pytest_process.communicate(timeout=60)
    wait_until(lambda: not any(is_running(process) for process in family), seconds=30)

    if how == "kill":
        with next(project.folder.glob("*/*/results.jsonl")).open("a") as results:
            results.write('{"format_version": 1, "id": "cut o')
        resumed = project.run(*arguments, "--resume")
        assert (resumed.code, "2 passed" in resumed.output) == (0, True)
        assert (project.folder / "built").read_text() == "x"


def test_a_cell_is_stopped_before_the_machine_runs_out_of_memory(project):
    project.write(
        "conftest.py",
        """
        import os
        from pytest_inductor_accuracy.core.plumbing import resources
        real = resources.available_memory
        resources.available_memory = lambda: 0 if os.path.exists("full") else real()
        """,
    )
    file = project.models("@accuracy_model\ndef greedy(): open('full', 'w'); time.sleep(600)")
    record = project.run(file, *QUICK).by_model["greedy"]
    assert record["status"] == "infra_error"
    assert "ran out of memory" in record["reason"]


def test_a_lost_worker_still_gives_its_cell_a_result(project):
    project.write("conftest.py", "import os\ndef pytest_runtest_call(): os._exit(1)")
    run = project.run(project.models("@accuracy_model\ndef lost(): ..."), *QUICK, "-n1")
    assert (run.code, run.by_model["lost"]["status"]) == (1, "infra_error")


DETACHING_MODEL = """
    @accuracy_model
    def detaches():
        import signal, subprocess
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # The shell ends at once, so that its child is in no session or process tree of the cell's.
        shell = "sleep 600 >/dev/null & echo $!"
        pid = subprocess.check_output(shell, shell=True, start_new_session=True, text=True)
        with open("pids.tmp", "w") as file:
            print(os.getpid(), pid, file=file)
        os.rename("pids.tmp", "pids")
        while not os.path.exists("go on"):
            time.sleep(0.1)
        return simple()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("normal", marks=pytest.mark.slow),
        pytest.param("keeper terminated", marks=pytest.mark.slow),
        pytest.param("all terminated", marks=pytest.mark.slow),
        "killed",
    ],
)
def test_no_process_or_folder_outlives_a_cell(project, ending):
    scratch = project.folder / "tmp"
    scratch.mkdir()
    pytest_process = project.start(project.models(DETACHING_MODEL), *QUICK, TMPDIR=str(scratch))
    wait_until((project.folder / "pids").exists)
    family = [psutil.Process(int(pid)) for pid in (project.folder / "pids").read_text().split()]
    try:
        if ending == "normal":
            (project.folder / "go on").touch()
        elif ending == "killed":
            pytest_process.kill()
        else:
            os.killpg(os.getpgid(family[0].ppid()), signal.SIGTERM)
        if ending == "all terminated":
            os.killpg(pytest_process.pid, signal.SIGTERM)
        output = pytest_process.communicate(timeout=60)[0]
        if ending == "keeper terminated":
            assert "infra_error: the process was told to end" in output
        wait_until(lambda: not any(map(is_running, family)), seconds=15)
        wait_until(lambda: not any(scratch.glob("inductor-accuracy-*")), seconds=15)
    finally:
        pytest_process.kill()
        for process in filter(is_running, family):
            process.kill()


def test_a_run_removes_what_dead_runs_left_but_nothing_of_a_live_one(project):
    scratch, dead = project.folder / "tmp", 2**22 + 1  # Above any process id.
    project.write(f"tmp/inductor-accuracy-dead/tenants/{dead}-a", "")
    project.write(f"tmp/inductor-accuracy-live/tenants/{os.getpid()}-a", "")
    project.write("tmp/inductor-accuracy-notes/mine.txt", "")
    contained = project.write(f"tmp/inductor-accuracy-container/tenants/{dead}-a", "")
    with FileLock(contained.with_name(f"held-{dead}-a")):
        project.run(project.models("@accuracy_model\ndef net(): ..."), *QUICK, TMPDIR=str(scratch))
    left = {path.name.rpartition("-")[2] for path in scratch.glob("inductor-accuracy-*")}
    assert left == {"live", "notes", "container"}
