"""An AOTInductor package that was built beforehand, given through `compile`."""

import copy
import dataclasses

import pytest
import torch

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.core.notes import CautionKind, is_caution
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.execution.diagnosing import can_be_diagnosed
from tests.check.faults import wrong_lowering
from tests.checking import Stateful, check, mlp, randn

X = randn(4, 8)


def counting(self, x):
    self.calls.add_(1)
    return self.net(x) * self.calls[0]


def build(model, folder, x=X):
    batch = {0: torch.export.Dim("batch", max=6)}
    program = torch.export.export(model, (x,), dynamic_shapes=((batch,),))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "it.pt2"))
    return lambda: torch._inductor.aoti_load_package(path)


def make_model():
    torch.manual_seed(0)
    return Stateful(counting, net=mlp(), calls=torch.zeros(2, 8))


def held_to(model, package, x=X, **keywords):
    return assert_compiles_accurately(model, (x,), compile=lambda _: package, **keywords)


def test_a_package_is_held_to_its_model(tmp_path):
    """It is one test, so that only one of pytest's workers builds the package."""
    model = make_model()
    load = build(model, tmp_path)
    for requirement in (
        a_right_one_passes,
        other_weights_fail,
        only_a_call_that_eager_lacks_counts,
        it_gets_no_inputs_that_it_cannot_take,
        what_has_no_effect_is_pointed_out,
        a_coarse_comparison_is_not_enough,
    ):
        requirement(model, load)


def a_right_one_passes(model, load):
    passed = held_to(model, load())
    assert passed.kernel_coverage is None and passed.resolution < 1e-4
    assert len(passed.notes) == 1 and "built beforehand" in passed.notes[0]
    package = load()
    held_to(model, Stateful(lambda self, x: package(x)))
    held_to(model, load(), shape="dynamic", more_inputs=[(randn(6, 8),)])
    beside_graphs = load()
    compiled = torch.compile(lambda x: beside_graphs(x * 1) * 1, backend="eager")
    assert held_to(model, compiled).kernel_coverage is None


def other_weights_fail(model, load):
    other = copy.deepcopy(model)
    other.net[2].weight.data *= 1.01
    with pytest.raises(AssertionError, match=r"^fail_accuracy: output"):
        held_to(other, load())


def only_a_call_that_eager_lacks_counts(model, load):
    def warms_up(model):
        load()(X)
        return model

    for unchanged in (lambda m: m, warms_up):
        with pytest.raises(AssertionError, match=r"^not_compiled"):
            assert_compiles_accurately(model, (X,), compile=unchanged)
    with pytest.raises(AssertionError, match=r"^not_compiled"):
        assert_compiles_accurately(lambda x: load()(x), (X,), compile=lambda m: m)


def it_gets_no_inputs_that_it_cannot_take(model, load):
    for x in (randn(7, 8), randn(8, 4).T):
        with pytest.raises(TypeError, match="not built for these inputs"):
            held_to(model, load(), x)
    for keywords, words in (
        ({"shape": "dynamic"}, "more_inputs"),
        ({"dtype": "bfloat16"}, "as_given"),
        ({"mode": "training"}, "no backward pass"),
    ):
        with pytest.raises(ValueError, match=words):
            held_to(model, load(), **keywords)
        cell = check(copy.deepcopy(model), X, compile=lambda _: load(), **keywords)
        assert cell.status is Status.SKIPPED


def what_has_no_effect_is_pointed_out(model, load):
    with pytest.warns(UserWarning, match="no variation was tried"):
        held_to(model, load(), explore=True)
    result = check(model, X, compile=lambda _: load(), backend="inductor", wrapper="cpp")
    assert result.status is Status.PASS and result.kernel_coverage is None
    assert any(is_caution(note, CautionKind.UNPROVEN) for note in result.notes)
    assert not can_be_diagnosed(dataclasses.replace(result, status=Status.FAIL_ACCURACY))


def a_coarse_comparison_is_not_enough(model, load):
    with pytest.raises(AssertionError, match=r"^unchecked: a package's kernels"):
        held_to(model, load(), multiplier=1e6)
    held_to(model, load(), multiplier=1e6, kernel_check=False)


@pytest.mark.slow
def test_a_package_with_a_wrong_lowering_fails(tmp_path):
    model = make_model()
    with wrong_lowering(torch.ops.aten.erf.default):
        load = build(model, tmp_path)
    with pytest.raises(AssertionError, match=r"^fail_accuracy: output"):
        held_to(model, load())


@pytest.mark.slow
def test_a_package_in_half_precision_passes_only_without_the_kernel_check(tmp_path):
    model, x = make_model().bfloat16(), X.bfloat16()
    load = build(model, tmp_path, x)
    with pytest.raises(AssertionError, match=r"^unchecked: a package's kernels"):
        held_to(model, load(), x)
    assert held_to(model, load(), x, kernel_check=False).resolution < 0.1
