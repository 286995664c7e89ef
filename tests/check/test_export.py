"""--export, and translation validation: the checks of what comes before any kernel."""

import functools
from unittest import mock

import pytest
import sympy
import z3
from torch.fx.experimental import validator
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from pytest_inductor_accuracy.child import probe
from pytest_inductor_accuracy.child.cells import check_cell
from pytest_inductor_accuracy.compiler import dynamo, internals
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.core.workload import Loaded, Workload
from tests.checking import Stateful, check, compiling, mlp, randn

EXPORT = {"export": True, "backend": "inductor"}
VALIDATION = {"fx.experimental._config.translation_validation": True}


@pytest.mark.parametrize("protocol", ["strict", "upstream"])
def test_export_runs_the_exported_graph_and_no_compiler(protocol):
    with mock.patch("torch._inductor.graph.GraphLowering.run", side_effect=AssertionError):
        result = check(mlp(), randn(4, 8), **EXPORT, shape="dynamic", protocol=protocol)
    assert (result.status, result.symbolic, result.notes) == (Status.PASS, True, [])
    assert result.counters["unique_graphs"] == 1


def test_a_wrong_export_fails_and_one_that_cannot_trace_does_not_run():
    wrong = Stateful(lambda self, x: x * (1.01 if compiling() else 1))
    assert check(wrong, randn(4), **EXPORT).status is Status.FAIL_ACCURACY
    branching = Stateful(lambda self, x: x if x.sum() > 0 else -x)
    assert check(branching, randn(4), **EXPORT).status is Status.FAIL_TO_RUN


def test_translation_validation_finds_a_wrong_guard_that_the_outputs_do_not_show():
    def check_shapes(**job):
        workload = Workload(lambda x: x.sin() if len(x) > 3 else x.cos(), (randn(4, 3),))
        cell = Cell("test_it.py", "model", Configuration(shape="dynamic", backend="eager"))
        return check_cell(Job(cell, **job), loader=lambda job: Loaded(workload, "test"))

    assert check_shapes(torch_config=VALIDATION).status is Status.PASS
    evaluate = ShapeEnv._maybe_evaluate_static

    def too_sure(env, expression, **options):
        """It takes the branch's condition for always true, so that it gets no guard."""
        return (
            sympy.true if str(expression).endswith("> 3") else evaluate(env, expression, **options)
        )

    with mock.patch.object(ShapeEnv, "_maybe_evaluate_static", too_sure):
        assert check_shapes().status is Status.PASS
        # In torch 2.16, the search for the node that brought the wrong guard raises by itself.
        no_search = {"fx.experimental._config.translation_validation_no_bisect": True}
        result = check_shapes(torch_config=VALIDATION | no_search)
    assert result.status is Status.FAIL_TO_RUN
    assert "translation validation failed" in result.detail


def test_translation_validation_without_z3_is_refused():
    assert probe.find_option_problem([], VALIDATION, []) is None
    with mock.patch.dict("sys.modules", z3=None):
        assert "pip install z3-solver" in probe.find_option_problem([], VALIDATION, [])


def test_a_guard_with_many_shared_terms_is_written_out_briefly():
    size = z3.Int("s0")
    shared = functools.reduce(lambda term, _: z3.If(term > 1, term, -term), range(6), size)
    with internals.patched_settings(VALIDATION), dynamo.quick_validation():
        assert validator.z3str(size > 3) == "(> s0 3)"
        brief = validator.z3str(shared > 3)
    assert 10 * len(brief) < len(validator.z3str(shared > 3))
