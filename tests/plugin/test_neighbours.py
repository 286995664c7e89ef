"""Living beside a project's own options and its own versions of the libraries."""

import importlib.metadata

import pytest
from packaging.requirements import Requirement

from tests.conftest import QUICK

BERT = "huggingface::BertForMaskedLM"
OWNS_DEVICE = "def pytest_addoption(parser): parser.addoption('--device')"


@pytest.mark.parametrize("workers", ["0", "1"])
def test_an_unrelated_project_is_left_alone(project, workers):
    project.write("conftest.py", OWNS_DEVICE)
    project.write(
        "test_it.py",
        """
        import sys
        def test_it(request):
            assert request.config.getoption("--device") == "phone"
            assert not {"torch", "pytest_inductor_accuracy.plugin.session"} & set(sys.modules)
        """,
    )
    run = project.run(
        "--device", "phone", "-n", workers, "-p", "no:cacheprovider", PYTHONDONTWRITEBYTECODE="1"
    )
    assert run.code == 0
    assert "1 passed" in run.output
    assert {path.name for path in project.folder.iterdir()} == {"conftest.py", "test_it.py"}


def test_an_alias_that_another_plugin_owns_is_not_silently_ignored(project):
    project.write("conftest.py", OWNS_DEVICE)
    assert "use --inductor-device" in project.collect(BERT, "--device=cuda").output
    assert project.collect(BERT, "--inductor-device=cuda").ids[0].endswith("-cuda")


def test_a_real_cell_passes_under_xdist_where_a_conftest_owns_the_device_option(project):
    project.write("conftest.py", OWNS_DEVICE)
    cell = ("--model=squeezenet1_1", "--scale=small", "--shape=static", "--wrapper=default")
    run = project.run(*cell, "--device", "phone", "-n2")
    assert (run.code, [record["status"] for record in run.records]) == (0, ["pass"])
    assert "use --inductor-device" in run.output


def test_an_alias_takes_a_value_with_spaces(project):
    assert len(project.collect(BERT, "--dtype=bf16, fp16").ids) == 8


@pytest.mark.parametrize(
    ("library", "version"),
    [("pytest", "7.3.2"), ("pytest-xdist", "3.3.1"), ("transformers", "4.30"), ("timm", "0.9")],
)
def test_installing_the_plugin_upgrades_none_of_these(library, version):
    required = map(Requirement, importlib.metadata.requires("pytest-inductor-accuracy"))
    assert version in next(each for each in required if each.name == library).specifier


def test_a_suite_says_that_its_library_is_too_old_and_the_rest_still_runs(project):
    project.write("transformers-4.57.6.dist-info/METADATA", "Name: transformers\nVersion: 4.57.6")
    advice = "need transformers 5 or later, and 4.57.6 is installed"
    for asked in (
        ["--suite=huggingface", "-kElectra"],
        ["--suite=huggingface", "--model=ViTModel"],
    ):
        run = project.run(*asked)
        assert (run.code, run.output.count(advice)) == (pytest.ExitCode.USAGE_ERROR, 1)

    mixed = project.run("--model=BertForMaskedLM,squeezenet1_1", "--scale=small", *QUICK)
    assert (mixed.code, mixed.by_model["squeezenet1_1"]["status"]) == (1, "pass")
    assert mixed.by_model["BertForMaskedLM"]["status"] == "infra_error"
    assert advice in mixed.by_model["BertForMaskedLM"]["reason"]
