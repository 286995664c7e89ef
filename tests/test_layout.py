"""What would break without a sound if a file were moved, or a suite were added by halves."""

import ast
import re
import shutil
from collections import Counter

import pytest
import torch

from pytest_inductor_accuracy import Workload, catalog
from pytest_inductor_accuracy.child import fingerprint
from pytest_inductor_accuracy.child.cells import open_cell
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.plumbing.files import PACKAGE_FOLDER
from pytest_inductor_accuracy.core.suites import SUITES
from pytest_inductor_accuracy.core.workload import Loaded
from pytest_inductor_accuracy.execution.endings import TENSOR_READERS, explain_stack
from pytest_inductor_accuracy.expectations.platforms import read_platforms
from pytest_inductor_accuracy.expectations.sheet import Place, Sheet
from pytest_inductor_accuracy.suites.loaders import Loader, loader_of
from tests.conftest import CHECKOUT


def test_the_package_folder_is_the_packages():
    assert PACKAGE_FOLDER.samefile(CHECKOUT / "pytest_inductor_accuracy")


@pytest.mark.parametrize("reader", TENSOR_READERS)
def test_a_crash_in_each_reader_of_tensors_is_explained(reader):
    file = next(PACKAGE_FOLDER.glob(f"{reader}*"))
    stack = f'Current thread 0x1 (most recent call first):\n  File "{file}", line 1 in f'
    assert "wrote out of bounds" in explain_stack(stack)


@pytest.mark.parametrize(
    "file",
    [
        "check/runs/program.py",
        "tensors/leaves.py",
        "suites/preparation/weights.py",
        "catalog/timm.toml",
    ],
)
def test_an_edit_anywhere_in_the_package_changes_the_key_of_shared_runs(
    tmp_path, monkeypatch, file
):
    package = shutil.copytree(PACKAGE_FOLDER, tmp_path / PACKAGE_FOLDER.name)
    monkeypatch.setattr("pytest_inductor_accuracy.core.plumbing.files.PACKAGE_FOLDER", package)
    job = Job(Cell("test_it.py", "model", Configuration()))
    with open_cell(job, lambda job: Loaded(Workload(torch.nn.ReLU(), ()))) as subject:
        before = fingerprint.model_fingerprint(job, subject)
        assert fingerprint.model_fingerprint(job, subject) == before
        (package / file).write_bytes((package / file).read_bytes() + b"\n")
        assert fingerprint.model_fingerprint(job, subject) != before


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_has_a_list_a_loader_and_a_tolerance_for_the_upstream_protocol(suite):
    assert isinstance(loader_of(suite), Loader)
    cell = Cell(suite, catalog.model_names(suite)[0], Configuration())
    assert catalog.upstream_rules(cell).tolerance > 0


def test_each_shipped_row_says_where_it_was_recorded():
    files = list((CHECKOUT / "expected").rglob("*.csv"))
    assert files
    for file in files:
        table = Sheet(Place(file)).table
        assert {table.get(row, "name") for row in table.rows} == read_platforms(file).keys(), file


def sources():
    for file in PACKAGE_FOLDER.rglob("*.py"):
        yield file.relative_to(PACKAGE_FOLDER), ast.parse(file.read_text(encoding="utf-8"))


def test_no_two_modules_or_classes_have_the_same_name():
    names = Counter(path.name for path, _ in sources() if path.name != "__init__.py")
    for _, tree in sources():
        names.update(node.name for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_torchs_private_names_stay_in_their_home():
    private = re.compile(r"(from |import )?torch(\.\w+)*\._[a-zA-Z]")
    users = {
        "compiler" if path.parts[0] == "compiler" else path.as_posix()
        for path, tree in sources()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
        and private.match(ast.unparse(node))
    }
    # A diagnosis's script runs without this package, and so cannot go through compiler/.
    assert users == {"compiler", "tensors/eager_internals.py", "diagnosis/script_body.py"}
