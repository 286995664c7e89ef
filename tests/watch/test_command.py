"""`inductor-accuracy watch`, with real jobs in real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.conftest import CHECKOUT
from tests.watch.jobs import records

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX signals and sh")

WATCH = [sys.executable, "-m", "pytest_inductor_accuracy.cli", "watch"]
COUNTS_SIGNALS = """
import signal, sys, time
got = []
for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
    signal.signal(getattr(signal, name), lambda number, frame: got.append(number))
print("ready", flush=True)
while not got:
    time.sleep(0.02)
time.sleep(1.2)
print(got)
sys.exit(3)
"""


def start(project, *arguments, **variables):
    environment = project.environment | {"PYTHONPATH": str(CHECKOUT)} | variables
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*WATCH, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)


def watch(project, *arguments, given="", **variables):
    process = start(project, *arguments, **variables)
    output, errors = process.communicate(given, timeout=600)
    print(output, errors)
    return process.returncode, output, errors


def test_a_job_that_compiles_nothing_imports_nothing_and_does_not_pass(project):
    project.write("site/sitecustomize.py", "OWN = True")
    script = """
import sys, sitecustomize
print(input(), sys.argv[1:], sitecustomize.OWN)
print([name for name in sys.modules if name.startswith(("torch", "pytest_ind"))], sys.path)
"""
    command = [sys.executable, "-c", script, "--first", "x", "--"]
    path = os.pathsep.join([str(project.folder / "site"), str(CHECKOUT)])
    code, output, errors = watch(project, "--", *command, given="hello\n", PYTHONPATH=path)
    environment = project.environment | {"PYTHONPATH": path}
    plain = subprocess.run(command, env=environment, input=b"hello\n", capture_output=True)
    assert output == plain.stdout.decode() and output.startswith(
        "hello ['--first', 'x', '--'] True"
    )
    assert code == 1 and "nothing was checked" in errors
    assert [record["status"] for record in records()] == ["not_compiled"]


@pytest.mark.parametrize(("script", "code"), [("exit 7", 7), ("kill -9 $$", 137)])
def test_the_jobs_exit_code_comes_through(project, script, code):
    assert watch(project, "sh", "-c", script)[0] == code


@pytest.mark.parametrize(
    ("name", "send"), [("SIGTERM", os.kill), ("SIGUSR1", os.kill), ("SIGINT", os.killpg)]
)
def test_the_job_gets_each_signal_once(project, name, send):
    process = start(project, "--", sys.executable, "-c", COUNTS_SIGNALS)
    assert process.stdout.readline() == "ready\n"
    send(process.pid, number := getattr(signal, name))
    assert (process.communicate(timeout=60)[0], process.returncode) == (f"[{number.value}]\n", 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--"], "needs a command"),
        (["--", "no-such-program"], "no program 'no-such-program'"),
        (["--every", "0", "--", "true"], "--every: '0' is not a whole number"),
        (["--first=x", "--", "true"], "--first: 'x' is not a whole number"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(project, arguments, words):
    code, _, errors = watch(project, *arguments)
    assert code == 2 and words in errors and list(Path().iterdir()) == []


def test_no_credential_of_the_command_is_stored(project):
    watch(project, "--", "true", "--hf-token", "hunter2hunter2", "--lr", "3")
    stored = b"".join(path.read_bytes() for path in Path().glob("accuracy-results/*/*.*"))
    assert b"--lr 3" in stored and b"hunter2" not in stored


def test_a_python_without_the_package_runs_on_and_is_reported(project):
    project.write("site/torch/__init__.py", "")
    project.write("site/torch/_inductor/compile_fx.py", "def compile_fx(): print('compiled')")
    script = """
import sys
sys.modules["pytest_inductor_accuracy"] = None
sys.path.insert(0, "site")
from torch._inductor.compile_fx import compile_fx
compile_fx()
"""
    code, output, errors = watch(project, "--", sys.executable, "-c", script)
    assert (code, output) == (1, "compiled\n")
    assert "infra_error: " in errors and "could not be watched: ModuleNotFoundError" in errors


def test_it_follows_workers_through_a_script_that_sets_its_own_path(project):
    project.write(
        "train.py",
        """
        import multiprocessing, torch
        from tests.watch.jobs import train

        def infer():
            compiled = torch.compile(torch.tanh)
            for _ in range(5):
                compiled(torch.randn(5))

        def work():
            train(steps=3)
            worker = multiprocessing.get_context("fork").Process(target=infer)
            worker.start()
            worker.join()

        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
        """,
    )
    job = ["sh", "-c", 'PYTHONPATH="$1" "$0" train.py', sys.executable, CHECKOUT]
    options = ["--first=1", "--every=4", "--results-dir=out", "--"]
    code, _, errors = watch(project, *options, *job, OMP_NUM_THREADS="1")
    assert code == 0 and "not watched: Dynamo's tracing and guards" in errors
    assert "train.py: pass: 2 of 6 calls" in errors and "train.py[2]: pass: 2 of 5" in errors
    assert {each["id"]: each["kernel_coverage"] for each in records()} == {
        "watch::train.py::training-as_given-static-default-cpu": 1,
        "watch::train.py::inference-as_given-static-default-cpu[2]": 1,
    }
    assert project.report("out").code == 0 and "train.py" in Path("out/report.html").read_text()


def test_a_finding_is_told_at_once_and_outlives_a_killed_job(project):
    script = """
import time, torch
from tests.check.faults import wrong_lowering
from tests.watch.jobs import train
with wrong_lowering(torch.ops.aten.tanh.default):
    train(steps=1)
time.sleep(600)
"""
    process = start(project, "--results-dir=out", "--", sys.executable, "-c", script)
    try:
        news = next(line for line in process.stderr if line.startswith("inductor-accuracy"))
        while not (
            Path("out/report.md").exists() and "kernel.py" in Path("out/report.md").read_text()
        ):
            time.sleep(0.05)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    record = json.loads(Path("out/results.jsonl").read_text())
    assert record["status"] == "fail_accuracy" and record["reason"] in news
    assert Path("out", record["diagnosis"]["kernel_script"]).is_file()
    assert record["kernel"] in Path("out", record["kernel_file"]).read_text()
    assert "1 fail_accuracy" in project.report("out").output
