"""Any pytest run in the checkout loads this file, so it imports nothing from the test extras."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

# A shell's background job ignores Ctrl-C, and the runs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

CHECKOUT = Path(__file__).parent.parent
MODEL_IMPORTS = """\
import os, time
import pytest
from pytest_inductor_accuracy import Workload, accuracy_model

def simple():
    import torch
    return Workload(torch.nn.Linear(3, 2), (torch.randn(4, 3),))
"""
# One cell for each model, and no C++ to wait for.
QUICK = ("--backend=eager", "--shape=static")
# With an empty cache, torch builds a probe for each instruction set, which takes many seconds.
# A run that builds no kernel can do without them.
NO_PROBES = {"TORCHINDUCTOR_VEC_ISA_OK": "0"}
# These change what pytest does, so a test must ask for them. With the first two it repeats every
# failure in its summary, the next two colour its output, and the last moves its cache.
NOT_INHERITED = ("CI", "BUILD_NUMBER", "FORCE_COLOR", "PY_COLORS", "TOX_ENV_DIR")


@dataclass
class Run:
    code: int
    output: str
    folder: Path

    @property
    def ids(self):
        return [line for line in self.output.splitlines() if line.count("::") == 2]

    @property
    def records(self):
        """The lines of the newest results.jsonl."""
        newest = max(self.folder.glob("**/results.jsonl"), key=lambda path: path.stat().st_mtime)
        return [json.loads(line) for line in newest.read_text().splitlines()]

    @property
    def by_model(self):
        return {record["model"]: record for record in self.records}


class Project:
    """A user's folder, in which real pytest processes run."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if name not in NOT_INHERITED and not name.startswith("PYTEST_")
        }
        self.environment["COLUMNS"] = "200"

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def models(self, text, name="test_models.py"):
        return self.write(name, MODEL_IMPORTS + textwrap.dedent(text)).name

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [sys.executable, "-m", "pytest", *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output = process.communicate(timeout=900)[0]
        print(output)
        return Run(process.returncode, output, self.folder)

    def report(self, *arguments):
        return self.command("report", *arguments)

    def command(self, *arguments):
        command = [sys.executable, "-m", "pytest_inductor_accuracy.cli", *arguments]
        ran = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True
        )
        return Run(ran.returncode, ran.stdout + ran.stderr, self.folder)

    def collect(self, *arguments):
        return self.run("--collect-only", "-q", *arguments)


@pytest.fixture(autouse=True, scope="session")
def no_job_summary():
    """On GitHub, the made-up failures of these tests would be added to the real job's page."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        yield


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
