"""What is shipped: the examples with their rows, and the package as pip installs it."""

import shutil
import subprocess
import sys

import pytest
import torch

from tests.conftest import CHECKOUT

SHIPPED_CELL = (
    "huggingface::ElectraForQuestionAnswering::inference-float32-static-default-cpu-small"
)


@pytest.mark.skipif(
    torch.__version__.partition("+")[0] != "2.14.1",
    reason="another torch may not have these faults",
)
def test_every_known_miscompilation_is_caught(project):
    for folder in ("examples", "expected"):
        shutil.copytree(CHECKOUT / folder, project.folder / folder)
    # The stock build has the last word on a failure anyway. Starting with it saves a run of each.
    records = project.run("examples/test_miscompiles.py", "-n2", "--stock-build").by_model
    assert len(records) == 22
    assert records.pop("copysign_stride")["status"] == "pass"
    for record in records.values():
        assert record["expected"] not in (None, "pass")
        assert record["status"] in ("fail_accuracy", "fail_to_run", "crash"), record["id"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_reads_its_shipped_rows(project, tmp_path_factory, source):
    work = tmp_path_factory.mktemp(source)
    clone, site = work / "clone", work / "site-packages"
    for folder in ("pytest_inductor_accuracy", "expected"):
        shutil.copytree(CHECKOUT / folder, clone / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / file, clone)

    def run(*command):
        subprocess.run(command, cwd=clone, check=True)

    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "--target=wheel")
        requirement = next(clone.glob("dist/*.whl"))
    else:
        run("git", "init", "-q")
        run("git", "add", ".")
        run(
            "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "x"
        )
        requirement = f"git+{clone.as_uri()}"
    options = ("--no-deps", "--no-build-isolation", "--no-index", f"--target={site}")
    run(sys.executable, "-m", "pip", "install", "-q", *options, requirement)

    result = project.run(SHIPPED_CELL, PYTHONPATH=str(site))
    assert result.code == 0
    assert result.records[0]["expected"] == "pass"
    assert result.records[0]["expected_from"].startswith(str(site.resolve()))
    assert "(shipped)" in result.output


def test_the_example_workflow_installs_the_plugin_and_not_the_users_repository():
    workflow = (CHECKOUT / "examples/nightly.yml").read_text()
    installs = [line for line in workflow.splitlines() if "run: pip install" in line]
    assert len(installs) == 2
    assert all("PLUGIN" in line and "." not in line.split() for line in installs)
