"""The bisection that a history prints, in a real repository with a submodule and a pip build."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys

import pytest

from pytest_inductor_accuracy.core.plumbing.shells import shell_command
from tests.records import record, save
from tests.results.test_history import RESULTS, printed

pytestmark = pytest.mark.skipif(not shutil.which("sh"), reason="the command is for a POSIX shell")

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
# Like a compiled library, what it installs depends on the submodule as it was during the build.
BACKEND = """
import pathlib, zipfile

def build_editable(folder, config_settings=None, metadata_directory=None):
    name, info = "built-1-py3-none-any.whl", "built-1.dist-info"
    number = int(pathlib.Path("third_party/number").read_text())
    with zipfile.ZipFile(pathlib.Path(folder, name), "w") as wheel:
        wheel.writestr("built.py", f"NUMBER = {number}")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: built\\nVersion: 1\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return name
"""
# It stands in for checking a cell, which test_command.py does for real. From number 5 on the cell
# fails, and a flaky one only on every third run.
CHECK = """#!/bin/sh
printf "%s\\n" "$TRITON_X" "$@" > arguments
number=$(python -B -c 'import built; print(built.NUMBER)') || exit 128
echo >> "runs-$number"
[ "$number" -lt 5 ] || [ $(wc -l < "runs-$number") -lt {runs} ]
"""
NAME = "net[$(touch hit) 'x']"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


class Checkout:
    """Each of its eight commits moves the submodule on. The fourth cannot be built."""

    def __init__(self, folder, programs):
        self.project, self.folder = folder / "my project", folder / "torch"
        for each in (self.project, self.folder):
            each.mkdir()
        (folder / "gitconfig").write_text(
            '[user]\nname = a\nemail = a@example.com\n[protocol "file"]\nallow = always\n'
        )
        self.environment = os.environ | {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "PROJECT": str(self.project),
            "GIT_CONFIG_GLOBAL": str(folder / "gitconfig"),
            "PIP_NO_INDEX": "1",
            "PIP_NO_COMPILE": "0",  # pip reads 0 here as "do not compile".
        }
        (self.folder / "pyproject.toml").write_text(PYPROJECT)
        (self.folder / "backend.py").write_text(BACKEND)
        self.sh("git init -q ../library; git -C ../library commit -q --allow-empty -m start")
        self.sh("git init -q; git submodule -q add ../library third_party")
        self.commits = [
            self.sh(
                f"cd third_party; echo {'broken' if number == 3 else number} > number; git add .;"
                f"git commit -qm {number}; cd ..; git add .; git commit -qm {number};"
                "git rev-parse HEAD"
            )
            for number in range(8)
        ]

    def sh(self, script):
        command = ["sh", "-ec", script]
        options = {"cwd": self.folder, "env": self.environment, "text": True}
        return subprocess.check_output(command, **options).strip()


def printed_bisection(folder, capsys, strip, ends, version):
    for night, sign in enumerate(strip):
        platform = {"torch": version, "torch_commit": ends[min(night, 1)]}
        each = record(NAME, *RESULTS[sign], platform=platform)
        repro = shell_command(["pytest", each.cell.id, "--inductor-seed=3"], [("TRITON_X", "a b")])
        save(folder / str(night), dataclasses.replace(each, repro=repro))
    return "\n".join(re.findall(r"git bisect .*", printed(capsys, folder)))


@pytest.mark.parametrize(("strip", "is_nightly"), [(".X", True), (".X.X.", False)])
def test_it_builds_each_commit_and_finds_the_bad_one(tmp_path, capsys, programs, strip, is_nightly):
    checkout = Checkout(tmp_path, programs)
    ends = [checkout.commits[0], checkout.commits[-1]]
    if is_nightly:
        checkout.sh("git checkout -q --orphan nightly")
        release = "git commit -q --allow-empty -m '2026-03-04 nightly release ({})'"
        ends = [checkout.sh(f"{release.format(source)}; git rev-parse HEAD") for source in ends]
    (programs / "inductor-accuracy").write_text(CHECK.format(runs=1 if strip == ".X" else 3))
    (programs / "inductor-accuracy").chmod(0o755)
    version = "2.15.0.dev20260304" if is_nightly else "2.15.0a0"
    commands = printed_bisection(tmp_path / "nights", capsys, strip, ends, version)
    assert f"{checkout.commits[5]} is the first bad commit" in checkout.sh(commands)
    assert f"git bisect skip {checkout.commits[3]}" in checkout.sh("git bisect log")
    arguments = (checkout.project / "arguments").read_text().splitlines()
    assert arguments == ["a b", "bisect", record(NAME).cell.id, "--inductor-seed=3"]
    assert not list(tmp_path.rglob("hit"))


def test_a_project_folder_that_is_missing_blames_no_commit(tmp_path, capsys, programs):
    checkout = Checkout(tmp_path, programs)
    checkout.project.rmdir()
    commands = printed_bisection(tmp_path / "nights", capsys, ".X", checkout.commits[5::2], "2.15")
    with pytest.raises(subprocess.CalledProcessError):
        checkout.sh(commands)
    assert "first bad commit" not in checkout.sh("git bisect log")
