"""A failure's status and cause come from data, so they outlast releases and any rewording."""

import ast
import json
import re
import shutil

import pytest
import torch

from pytest_inductor_accuracy.core.failure import Failure, FailureKind
from pytest_inductor_accuracy.core.plumbing.files import PACKAGE_FOLDER
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.signatures import failure_cause
from pytest_inductor_accuracy.expectations.expectation import parse_causes
from pytest_inductor_accuracy.results.saved import read_records
from tests import failing_models
from tests.conftest import CHECKOUT

RELEASED = CHECKOUT / "tests/released/71b5975"
# The texts in these files are stored formats, and no messages.
FORMATS = (
    *(f"core/{name}.py" for name in ("failure", "notes", "particulars", "signatures")),
    *("core/stored_text.py", "check/runs/observation.py"),
)
# Patterns, source code, signatures and single words are no sentences.
_CODE = re.compile(r"[\\#]|^def |^import | = |^[\w.]+\(|^[^ ]*$")
# No row of 71b5975 can hold these. Other tests have cells that end in them.
NOT_RECORDED = {"timeout", "zeros_would_pass", "low_coverage", "no_proof", "untyped"}
NOT_RECORDED |= {"unwritten_buffer", "overwritten_buffer", "wrong_argument", "wrong_draws"}
NOT_RECORDED |= {"stray_read", "race", "misaligned"}


class Rewording(ast.NodeTransformer):
    """Changes each word of each sentence, and in another way at each place in the source."""

    def __init__(self):
        self.count = 0

    def visit_Call(self, node):
        return node if ast.unparse(node.func).startswith("re.") else self.generic_visit(node)

    def visit_Expr(self, node):
        return node if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Constant(self, node):
        if isinstance(node.value, str) and not _CODE.search(node.value):
            word = r"(?<![^ ])[a-z]{2,}(?=[ ,:;]|$)"
            node.value, changed = re.subn(word, lambda m: f"{m[0][::-1]}{self.count}", node.value)
            self.count += bool(changed)
        return node


def reworded_package(folder):
    package = shutil.copytree(PACKAGE_FOLDER, folder / PACKAGE_FOLDER.name)
    rewording = Rewording()
    for file in sorted(package.rglob("*.py")):
        if file.relative_to(package).as_posix() not in FORMATS:
            tree = rewording.visit(ast.parse(file.read_text(encoding="utf-8")))
            file.write_text(ast.unparse(tree), encoding="utf-8")
    assert rewording.count > 500
    return folder


@pytest.fixture
def recorded(project):
    shutil.copy(failing_models.__file__, project.folder / "test_models.py")
    shutil.copytree(RELEASED / "expected", project.folder / "expected")
    return project


def run(project, name, **variables):
    options = ["-k", f"{name}_", f"--results-dir=out/{name}", *failing_models.RUNS[name]]
    return project.run("test_models.py", *options, "--graph-breaks=ignore", **variables)


def verdicts(folder):
    return {
        cell: (
            each.result.status,
            failure_cause(each.result),
            each.outcome,
            [caution.kind for caution in each.result.cautions],
        )
        for cell, each in read_records(folder).items()
    }


@pytest.mark.skipif(
    torch.__version__.partition("+")[0] != "2.14.1", reason="some causes quote torch's errors"
)
@pytest.mark.parametrize(
    "reworded", [pytest.param(False, marks=pytest.mark.slow), True], ids=["as_it_is", "reworded"]
)
def test_each_failure_matches_the_row_that_71b5975_recorded(recorded, tmp_path_factory, reworded):
    if reworded:
        recorded.environment["PYTHONPATH"] = str(reworded_package(tmp_path_factory.mktemp("site")))
    records = {}
    for name in failing_models.RUNS:
        finished = run(recorded, name)
        assert finished.code == 0
        assert verdicts(recorded.folder / "out" / name) == verdicts(RELEASED / name)
        records |= finished.by_model
    assert ("is off by" in records["plain_wrong_input"]["reason"]) != reworded
    kinds = {each["failure"]["kind"] for each in records.values() if each["failure"]}
    assert kinds == {kind.value for kind in FailureKind} - NOT_RECORDED

    def place(model):
        return [records[model]["failure"][key] for key in ("kind", "tensor", "step", "operator")]

    assert place("plain_wrong_gradient") == ["wrong_values", "model.bias.grad", 1, None]
    assert place("kernel_wrong_kernel") == ["wrong_kernel", "buf0", 1, "aten.tanh"]
    assert place("kernel_wrong_kernel_and_output") == ["wrong_values", "output", 1, "aten.tanh"]
    assert "tanh" in records["kernel_wrong_kernel_and_output"]["failure"]["kernel"]


def test_what_is_diagnosed_and_what_a_bisection_says_outlast_a_rewording(
    recorded, tmp_path_factory
):
    recorded.environment["PYTHONPATH"] = str(reworded_package(tmp_path_factory.mktemp("site")))
    cell = "test_models.py::{}::inference-float32-static-default-cpu-backend_eager".format
    counts = recorded.run(cell("plain_right"), GRAPH_BREAK="1")
    assert counts.code == 1 and "graph_breaks" in counts.records[0]["changed_counts"]
    recorded.environment["GRAPH_BREAK"] = "1"
    assert recorded.command("bisect", "--any-failure", cell("plain_right")).code == 1

    shutil.rmtree(recorded.folder / "expected")
    bits = recorded.run(cell("bits_unlike_eager") + "-bitwise_eager", "--diagnose")
    assert (bits.code, bits.records[0]["diagnosis"]) == (1, None)


@pytest.mark.parametrize(
    "error",
    [
        "TypeError: loss must be a function, not str",
        "TypeError: f[a b] must return a Workload, not int",
    ],
)
def test_a_row_matches_an_error_that_reads_like_an_old_one_of_ours(error):
    failure = Failure(FailureKind.ERROR, facts={"error": error})
    cause = failure_cause(Result(Status.MODEL_FAIL_TO_LOAD, error, failure=failure))
    assert parse_causes(f"model_fail_to_load: {error}") == parse_causes(cause) == (cause,)
    assert "cannot be used" in cause


def test_a_verdict_with_a_reason_must_say_what_failed():
    with pytest.raises(ValueError, match="must say as data"):
        Result(Status.FAIL_ACCURACY, "output is off")


def test_a_failure_is_stored_as_plain_data():
    failure = Failure(FailureKind.WRONG_KERNEL, "buf0", 2, "cpp_fused_erf_0", "aten.erf")
    stored = json.loads(json.dumps(Result(Status.FAIL_ACCURACY, failure=failure).to_dict()))
    assert list(stored["failure"])[:5] == ["kind", "tensor", "step", "kernel", "operator"]
    assert Result.from_dict(stored).failure == failure
