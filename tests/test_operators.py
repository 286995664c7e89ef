"""The suite of torch's operators."""

import subprocess
import sys

import pytest
import torch

from benchmarks import lowering_sites
from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.child.cells import check_cell
from pytest_inductor_accuracy.child.sample_search import check_samples
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.errors import CannotRunHere
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.operator_samples import SampleAccount
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.signatures import failure_cause
from pytest_inductor_accuracy.suites import operators
from pytest_inductor_accuracy.suites.operators.sample_model import IN_PLACE, NEIGHBOURS
from pytest_inductor_accuracy.tensors.leaves import tensors_in
from tests.checking import off_by_a_percent, wrong_when

HERE = __name__


def job(name, seed=1, **config):
    config.setdefault("backend", "eager")
    return Job(Cell("operators", name, Configuration(**config)), seed, threads=2)


def loaded(name, seed=1, **config):
    torch.manual_seed(seed)
    return operators.load(job(name, seed, **config))


def has_input(graph_inputs, condition):
    return any(isinstance(each, torch.Tensor) and condition(each) for each in graph_inputs)


def raises_on_scalars_and_is_wrong_when_large(graph, inputs):
    if has_input(inputs, lambda tensor: tensor.ndim == 0):
        raise ValueError("no scalars")
    is_large = has_input(inputs, lambda tensor: 37 in tensor.shape)
    return off_by_a_percent(graph, inputs) if is_large else graph


def raises_on_booleans(graph, inputs):
    if has_input(inputs, lambda tensor: tensor.dtype == torch.bool):
        raise ValueError("no booleans")
    return graph


wrong_at_other_sizes = wrong_when(lambda tensor, *_: not {*tensor.shape} <= {20, 37})


def test_the_list_has_every_operator_of_this_torch():
    assert set(operators.known_names()) <= set(catalog.model_names("operators"))
    assert not torch.backends.flags_frozen()


def test_the_suite_runs_only_when_named_and_is_collected_without_torch(project):
    project.write(
        "conftest.py",
        """
        import sys
        def pytest_collection_finish():
            assert "torch" not in sys.modules
        """,
    )
    one_each = ("--shape=static", "--wrapper=default")
    assert not any("operators::" in each for each in project.collect("--suite=all", *one_each).ids)
    run = project.collect("--suite=all,operators", *one_each)
    assert run.code == 0 and any(each.startswith("timm::") for each in run.ids)
    assert "operators::linalg.eigh::inference-float32-static-default-cpu" in run.ids


def test_all_is_the_name_of_one_operator(project):
    run = project.collect("--suite=operators", "--model=all,any", "--shape=static")
    assert {each.split("::")[1] for each in run.ids} == {"all", "any"}


def test_a_cell_has_given_samples_larger_ones_neighbours_integers_and_booleans():
    cell = loaded("add")
    names = list(cell.samples.tried)
    for neighbour in (*NEIGHBOURS, IN_PLACE):
        assert any(name.endswith(f"at size 37, {neighbour}") for name in names)
    dtypes = {tensor.dtype for _, tensor in tensors_in(cell.workload.inputs)}
    assert {torch.float32, torch.int64, torch.bool} < dtypes
    assert len(names) <= 16 < cell.samples.given


@pytest.mark.parametrize(("operator", "seeds"), [("addbmm", range(8)), ("addcdiv", (1, 2))])
def test_a_call_in_place_has_no_input_that_is_broadcast(operator, seeds):
    """Eager's `addbmm_` resizes one. The database marks samples of `addcdiv` that have none."""
    for seed in seeds:
        workload = loaded(operator, seed).workload
        [tensors] = workload.inputs
        [name] = (name for name in tensors if name.endswith(IN_PLACE))
        before = tensors[name][0].shape
        assert workload.model({name: tensors[name]})[name].shape == before


def test_the_choice_follows_the_seed():
    first, again, other = (loaded("sum", seed) for seed in (1, 1, 2))
    assert first.samples == again.samples != other.samples
    torch.testing.assert_close(first.workload.inputs, again.workload.inputs)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("argmax", {"mode": "training"}),  # It has no gradient.
        ("empty_like", {}),  # It returns fresh memory.
        ("nonzero", {}),  # Its size depends on the data, and some results are empty.
        ("bitwise_xor", {}),  # It has no floats.
        ("nn.functional.dropout", {"mode": "training"}),
        ("_foreach_mul", {"dtype": "bfloat16"}),
        ("sgn", {"mode": "training"}),  # Its gradient is a zero that has no memory.
    ],
)
def test_an_unusual_operator_gets_a_verdict_from_one_graph(name, config):
    result = check_cell(job(name, **config))
    assert (result.status, result.counters["unique_graphs"], result.notes) == (Status.PASS, 1, [])


def test_a_dynamic_cell_has_symbolic_sizes():
    assert check_cell(job("cumsum", shape="dynamic", scale="small")).symbolic


def test_samples_that_eager_refuses_are_counted(monkeypatch):
    def picky(tensor, **options):
        assert tensor.ndim, "no scalars"
        return tensor.sum(**options)

    monkeypatch.setattr(operators.operator_infos()["sum"], "op", picky)
    result = check_cell(job("sum"))
    assert result.status is Status.PASS and result.samples.refused
    assert all("[]" in call for call in result.samples.refused.values())


def test_larger_sizes_and_neighbours_that_eager_refuses_are_counted(monkeypatch):
    def picky(tensor):
        assert 37 not in tensor.shape and tensor.is_contiguous()
        return tensor.tanh()

    monkeypatch.setattr(operators.operator_infos()["tanh"], "op", picky)
    account = loaded("tanh").samples
    assert not any("37" in name for name in account.tried)
    assert {"float32 sample 0 at size 37", "float32 sample 0, after a view"} <= {*account.refused}


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("jiterator_unary", {}, "eager refuses all"),
        ("linalg.eigh", {"dtype": "bfloat16"}, "no sample of linalg.eigh in bfloat16"),
        ("triu_indices", {"dtype": "bfloat16"}, "no sample of triu_indices in bfloat16"),
        ("add", {"batch_size": 3}, "do not apply to operators"),
        ("of_a_later_torch", {}, "has no operator"),
    ],
)
def test_a_cell_without_a_sample_is_skipped_and_never_passes(name, config, reason):
    result = check_cell(job(name, **config))
    assert result.status is Status.SKIPPED and reason in result.reason


def test_the_cpu_is_no_reference_for_an_operator_that_cuda_defines_otherwise():
    with pytest.raises(CannotRunHere, match="no reference under emulation"):
        loaded("native_batch_norm", emulate="cuda", backend="inductor")


def test_an_error_is_narrowed_to_its_sample():
    result = check_cell(job("sum", backend=f"{HERE}:raises_on_booleans"))
    (name,) = result.samples.failing
    assert result.status is Status.FAIL_TO_RUN and f"in {name}: sum(bool[" in result.reason


def test_an_error_in_one_sample_hides_no_wrong_value_in_another():
    result = check_cell(job("sum", backend=f"{HERE}:raises_on_scalars_and_is_wrong_when_large"))
    (name,) = result.samples.failing
    assert result.status is Status.FAIL_ACCURACY and "at size 37" in name
    assert failure_cause(result) == "fail_accuracy: an output has wrong values"


def test_exploring_varies_single_samples():
    config = {"scale": "small", "explore": True}
    failed = check_cell(job("tanh", backend=f"{HERE}:wrong_at_other_sizes", **config))
    assert failed.status is Status.FAIL_ACCURACY and "at size" in str(failed.trigger)
    assert len(failed.samples.failing) == 1


@pytest.mark.parametrize("status", [Status.OOM, Status.INFRA_ERROR, Status.UNCHECKED])
def test_a_sample_that_cannot_be_explored_leaves_no_pass(status):
    def check(job):
        account = SampleAccount(1, {"a sample": "tanh(float32[2])"}, {})
        return Result(status if job.cell.config.explore else Status.PASS, samples=account)

    assert check_samples(job("tanh", explore=True), check).status is status


@pytest.mark.parametrize("name", ["bfloat16", "double", "float", "chalf"])
def test_a_cast_before_a_write_to_its_input_is_no_alarm(name):
    names = loaded(name).samples.tried
    written = [each for each in names if each.endswith("write to its input")]
    cell = job(name, backend="inductor")
    result = check_cell(Job(cell.cell, cell.seed, samples=written, threads=2))
    assert (result.status, result.kernel_coverage) == (Status.PASS, 1) and result.resolution < 0.02


def test_an_operator_is_kept_from_neighbours_that_it_does_not_allow():
    recipes = [catalog.recipe("operators", name) for name in catalog.model_names("operators")]
    assert {neighbour for recipe in recipes for neighbour in recipe.never} <= set(NEIGHBOURS)
    names = ", ".join(loaded("unsafe_split").samples.tried)
    assert "used twice" in names and "before a write" not in names


def test_a_fault_in_the_vector_loop_alone_is_caught():
    with lowering_sites.planted("CppVecOverrides.erfc"):
        result = check_cell(job("erfc", backend="inductor", scale="small"))
    assert result.status is Status.FAIL_ACCURACY and result.failure.operator == "aten.erfc"


def test_a_failure_gets_a_script_that_needs_only_torch(project):
    project.write(
        "backends.py",
        """
        def wrong(graph, inputs):
            return lambda *args: tuple(each * 2 for each in graph(*args))
        """,
    )
    arguments = ["--suite=operators", "--model=nn.functional.dropout2d", "--shape=static"]
    (record,) = project.run(
        *arguments, "--backend=backends:wrong", "--scale=small", "--diagnose"
    ).records
    assert record["diagnosis"]["script_fails"] and len(record["samples"]["failing"]) == 1
    (script,) = project.folder.glob("**/repro.py")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ran.returncode == 1 and "dropout2d(" in script.read_text()
