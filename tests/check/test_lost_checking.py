"""A pass needs enough to have been checked, and each wrong result that once slipped by fails."""

import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.compile_fx import compile_fx

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.check import proof
from pytest_inductor_accuracy.check.explore import outcome
from pytest_inductor_accuracy.check.explore.search import Budget, Search, single
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.core.variation import RESIZED, Change
from pytest_inductor_accuracy.kernels import rewrites
from pytest_inductor_accuracy.kernels.graph_plan import Role
from pytest_inductor_accuracy.kernels.planning import translation
from pytest_inductor_accuracy.kernels.watching.checksums import checksum
from pytest_inductor_accuracy.tensors.copies.copier import Copier
from tests.check.generated_code import editing_generated_code
from tests.checking import check, randn
from tests.seeded import given, st


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return x + 0.3 * self.b(self.a(x).tanh())


def check_residual(**keywords):
    return assert_compiles_accurately(Residual(), (randn(16, 64),), dtype="amp_bf16", **keywords)


def wrong_tanh():
    """In amp_bf16, only the kernel check can see this in `Residual`."""
    wrong = staticmethod(lambda a: f"({a}.tanh() * decltype({a})(1.03))")
    return mock.patch.object(CppVecOverrides, "tanh", wrong)


def with_its_own_cpp_wrapper(model):
    return torch.compile(model, options={"cpp_wrapper": True})


UNWATCHABLE = pytest.mark.parametrize(
    "way",
    [{"wrapper": "cpp"}, {"wrapper": "aoti"}, {"compile": with_its_own_cpp_wrapper}],
    ids=["cpp", "aoti", "own"],
)


@UNWATCHABLE
def test_kernels_that_are_called_from_cpp_get_the_verdict_of_a_twin(way):
    passed = check_residual(**way)
    assert passed.kernel_coverage == 1 and 2**-8 < passed.kernel_resolution < 0.02
    with wrong_tanh(), pytest.raises(AssertionError, match=r"^fail_accuracy: kernel cpp_\w*tanh"):
        check_residual(**way)


def test_without_the_kernel_check_that_fault_passes():
    with wrong_tanh():
        passed = check_residual(kernel_check=False)
    assert (passed.kernel_coverage, passed.kernel_resolution) == (None, None)


def test_a_twin_with_other_bits_vouches_for_nothing():
    def only_under_cpp(source):
        return source.replace("(0.3)", "(0.301)") if "CppWrapperCodeCache" in source else source

    with (
        editing_generated_code(only_under_cpp),
        pytest.raises(AssertionError, match=r"(?s)^unchecked: only 0%.*differ from those of"),
    ):
        check_residual(wrapper="cpp")


def test_a_twin_that_cannot_be_watched_either_vouches_for_nothing():
    def always_cpp(graph, inputs):
        return compile_fx(graph, inputs, config_patches={"cpp_wrapper": True})

    with wrong_tanh(), pytest.raises(AssertionError, match=r"^unchecked: only 0%"):
        check_residual(backend=always_cpp)


class OtherwiseForOneRow(Residual):
    def forward(self, x):
        return super().forward(x) if len(x) == 1 else x + self.a(x)


def explore_one_row(**keywords):
    """Of all variations, only the one that reaches the tanh is tried."""

    def search_one_row(bench):
        search = Search(bench, Budget(compilations=1, sizes=0, values=0, elements=10**6))
        with bench.session() as session:
            search.attempt(session, single((Change(RESIZED, tuple(search.tensors), (0,), 1),)))
        return search

    with mock.patch.object(outcome, "search_thoroughly", search_one_row):
        return assert_compiles_accurately(
            OtherwiseForOneRow(), (randn(2, 64),), dtype="amp_bf16", explore=True, **keywords
        )


def test_the_kernels_of_a_variation_are_checked_through_the_twin_too():
    assert explore_one_row(wrapper="cpp").kernel_coverage == 1
    with wrong_tanh(), pytest.raises(AssertionError, match=r"^fail_accuracy: kernel.*trigger"):
        explore_one_row(wrapper="cpp")


def test_kernels_that_nothing_watched_count_on_a_variation_too():
    with hiding_the_tanh_kernel(), pytest.raises(AssertionError, match=r"^unchecked"):
        explore_one_row()


def test_training_has_its_own_proof(monkeypatch):
    right = rewrites._gradients

    def broken_in_training(outputs, leaves):
        if leaves and torch.is_grad_enabled():
            raise TypeError("grad() got an unexpected keyword argument")
        return right(outputs, leaves)

    assert check_residual(mode="training").kernel_coverage == 1
    monkeypatch.setattr(rewrites, "_gradients", broken_in_training)
    with pytest.raises(RuntimeError, match="does not fit the installed torch"):
        check_residual(mode="training")


def test_the_proof_does_not_depend_on_the_users_choice_of_kernels(monkeypatch):
    monkeypatch.setattr(proof, "_IN_THIS_PROCESS", proof.Proofs())
    with torch._inductor.config.patch(fallback_by_default=True):
        assert check_residual().resolution < 0.1


def chaotic():
    layer = nn.Linear(64, 64)
    nn.init.normal_(layer.weight, std=0.4)
    return nn.Sequential(*[layer, nn.Tanh()] * 20), (torch.randn(8, 64),)


def test_where_zeros_would_pass_only_the_kernel_check_makes_a_pass():
    def zeros(graph, inputs):
        return lambda *args: [torch.zeros_like(out) for out in graph(*args)]

    model, inputs = chaotic()
    for keywords in ({"backend": zeros}, {"kernel_check": False}):
        with pytest.raises(AssertionError, match=r"^unchecked: an output of zeros would have"):
            assert_compiles_accurately(model, inputs, dtype="amp_bf16", **keywords)
    passed = assert_compiles_accurately(model, inputs, dtype="amp_bf16")
    assert passed.resolution > 1 and passed.kernel_coverage == 1


def hiding_the_tanh_kernel():
    """Its call is then not the statement that the plan has."""
    call = re.compile(r"^ +cpp_\w*tanh.*", re.MULTILINE)
    return editing_generated_code(lambda source: call.sub(r"\g<0>  # Hidden.", source))


@pytest.mark.parametrize(
    ("keywords", "status"),
    [
        ({"dtype": "bfloat16"}, Status.UNCHECKED),
        ({"dtype": "float32", "multiplier": 1e6}, Status.UNCHECKED),
        ({"dtype": "float32"}, Status.PASS),
        ({"dtype": "bfloat16", "kernel_check": False}, Status.PASS),
    ],
)
def test_kernels_that_nothing_watched_count_where_end_to_end_is_coarse(keywords, status):
    with hiding_the_tanh_kernel():
        assert check(torch.tanh, randn(64), backend="inductor", **keywords).status is status


def test_an_external_call_that_cannot_be_checked_does_not_make_a_cell_unchecked():
    right = translation.role_of

    def role_of(node):
        return Role.UNKNOWN if node.target is torch.ops.aten.addmm.default else right(node)

    with mock.patch.object(translation, "role_of", role_of):
        result = check(Residual(), randn(16, 64), backend="inductor", dtype="bfloat16")
    assert result.status is Status.PASS and result.kernel_coverage == 0.5


def test_other_bits_are_not_taken_for_bits_that_passed():
    weight, x = nn.Linear(64, 64).bfloat16(), (torch.rand(16, 64) + 0.1).bfloat16()
    keeps_the_sign = mock.patch.object(CppVecOverrides, "abs", staticmethod(lambda a: f"({a})"))
    with keeps_the_sign, pytest.raises(AssertionError, match="fail_accuracy"):
        assert_compiles_accurately(
            lambda x: torch.addmm(x, x.abs(), weight.weight, alpha=0.002), (x,), more_inputs=[(-x,)]
        )


@given(st.sampled_from([torch.bfloat16, torch.float32, torch.complex128]), st.integers(2, 9))
def test_a_checksum_tells_signs_and_orders_apart(dtype, side):
    x = randn(2 * side, 2 * side).to(dtype)
    changed = [x, -x, x.flip(0), x.flip(1), x.roll(1, 1), x.T, x.T.contiguous(), x[:, ::2]]
    assert len(set(map(checksum, changed))) == len(changed)
    assert [checksum(each) for each in Copier().copy(changed)] == list(map(checksum, changed))


def test_an_ill_conditioned_output_does_not_keep_the_others_from_being_explored():
    def model(x):
        return (x + 1000) - 1000 + 1e-9 * x, x * 2

    def backend(graph, inputs):
        def run(*args):
            lossy, doubled = graph(*args)
            return lossy, doubled * (1.1 if 0 < doubled.abs().max() < 1e-2 else 1)

        return run

    with pytest.raises(AssertionError, match=r"^fail_accuracy: output\[1\]"):
        assert_compiles_accurately(model, (randn(4, 8),), backend=backend, explore=True)


def test_an_ill_conditioned_output_excuses_no_gradient_that_does_not_pass_through_it():
    def model(x):
        return (x.detach() + 1000) - 1000 + 1e-9 * x.detach(), x * 2

    def backend(graph, inputs):
        def run(*args):
            lossy, doubled = graph(*args)
            is_tiny = 0 < doubled.abs().max() < 1e-2
            return lossy, doubled.detach() + 0 * doubled if is_tiny else doubled

        return run

    inputs = (randn(4, 8).requires_grad_(),)
    with pytest.raises(AssertionError, match=r"^fail_accuracy: inputs\[0\].grad"):
        assert_compiles_accurately(model, inputs, mode="training", backend=backend, explore=True)


@pytest.mark.parametrize("lazy", [torch.conj, lambda x: x.conj().imag], ids=["conj", "neg"])
def test_an_input_keeps_its_lazy_sign(lazy):
    """Inductor has ignored the flag: https://github.com/pytorch/pytorch/issues/145093"""

    def ignoring_the_flag(graph, inputs):
        def as_stored(x):
            return x.conj() if x.is_conj() else x._neg_view() if x.is_neg() else x

        return lambda *args: graph(*map(as_stored, args))

    x = lazy(torch.randn(4, 16, dtype=torch.complex64))
    assert_compiles_accurately(lambda v: v * 2 + 1, (x,), backend="eager")
    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_compiles_accurately(lambda v: v * 2 + 1, (x,), backend=ignoring_the_flag)
    assert x.is_conj() or x.is_neg()
