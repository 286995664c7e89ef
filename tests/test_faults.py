"""The manual's table of torch's faults agrees with the scripts in examples/faults."""

import re
import subprocess
import sys

import pytest
import torch

from tests.conftest import CHECKOUT

PAGE = CHECKOUT / "docs/reference/faults.md"
SCRIPTS = sorted((CHECKOUT / "examples/faults").glob("*.py"))
# The releases that every script was run with, and how the table writes them.
COVERED = {"2.11.0": "2.11", "2.14.1": "2.14.1", "2.16.0": "2.16"}


def rows():
    """Each row's script, and the releases that it lists."""
    lines = [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    for line in lines[2:]:
        fault, _, releases, _, _ = (cell.strip() for cell in line.strip("|").split("|"))
        [link] = re.findall(r"\]\((.+?)\)", fault)
        yield (PAGE.parent / link).resolve(), releases.split(", ")


def test_each_script_has_one_row_and_each_row_a_script():
    assert SCRIPTS
    assert sorted(script for script, _ in rows()) == [script.resolve() for script in SCRIPTS]
    for script, releases in rows():
        assert set(releases) <= set(COVERED.values()), script.name


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_fails_on_just_the_releases_in_its_row(script, tmp_path):
    release = COVERED.get(torch.__version__.partition("+")[0])
    if release is None:
        pytest.skip("the table does not cover this torch")
    run = subprocess.run(
        [sys.executable, "-u", script], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    output = run.stdout + run.stderr
    # A script that fails before it has printed eager's result shows no fault of the compiler.
    assert "eager" in run.stdout, output
    assert (run.returncode != 0) == (release in dict(rows())[script.resolve()]), output
