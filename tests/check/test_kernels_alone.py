"""The kernel check around plain calls of torch.compile, with no model or eager run."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import config, lowering

from pytest_inductor_accuracy.core.errors import Misfit
from pytest_inductor_accuracy.core.failure import FailureKind
from pytest_inductor_accuracy.kernels import standalone
from pytest_inductor_accuracy.kernels.standalone import check_kernels
from pytest_inductor_accuracy.kernels.watching.tally import Tally
from tests.check.faults import kernel_report, wrong_lowering

aten = torch.ops.aten
JOB = """
import sys, torch
from torch._inductor import lowering
from pytest_inductor_accuracy.kernels.standalone import check_kernels

layer, x = torch.nn.Linear(32, 32), torch.randn(40, 32)
compiled = torch.compile(lambda x: layer(x).erf())
with check_kernels() as check:
    compiled(x).sum().backward()
print(check.report.finding, check.report.coverage, check.report.rewrites_checked)

right = lowering.lowerings[torch.ops.aten.erf.default]
lowering.lowerings[torch.ops.aten.erf.default] = lambda x: lowering.mul(right(x), 1.001)
with check_kernels() as check:
    compiled(x)
print(check.report.finding.failure.kind.value, check.report.finding.failure.operator)
print(*sorted({name.split(".")[1] for name in sys.modules if "inductor_accuracy." in name}))
"""


def wrong_tanh(factor):
    return wrong_lowering(aten.tanh.default, factor)


def test_it_finds_a_wrong_kernel_with_nothing_imported_from_the_end_to_end_check():
    ran = subprocess.run([sys.executable, "-c", JOB], capture_output=True, text=True)
    assert ran.stdout.splitlines() == [
        "None 1.0 True",
        "wrong_kernel aten.erf",
        "api compiler core kernels numerics tensors",
    ], ran.stderr


def test_inductors_names_are_imported_only_once_kernels_are_checked():
    """A torch that has moved one of them must still serve --no-kernel-check."""
    code = (
        "import sys, pytest_inductor_accuracy.check.pipeline;"
        "sys.exit('pytest_inductor_accuracy.compiler.lowering_names' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_each_graph_is_held_to_its_own_precision():
    """In bfloat16 an error of 0.1% is rounding, and in float32 it is a fault."""
    layer, x = nn.Linear(32, 32), torch.randn(40, 32)
    with wrong_tanh(1.001), check_kernels() as check:
        with torch.autocast("cpu", torch.bfloat16):
            torch.compile(lambda x: layer(x).float().tanh())(x)
        assert check.finding is None
        torch.compile(lambda x: x.tanh())(x)
    assert check.report.finding.kernel == "cpp_fused_tanh_0"


def test_one_cast_does_not_make_a_float32_graph_one_of_half_precision():
    layer, x = nn.Linear(32, 32), torch.randn(40, 32)
    with wrong_tanh(1.0005), check_kernels() as check:
        torch.compile(lambda x: (layer(x).tanh(), x.half()))(x)
    assert "tanh" in check.report.finding.kernel


def test_half_precision_elsewhere_in_a_graph_hides_no_fault_of_a_float32_result():
    x, half = torch.randn(40, 32), torch.randn(400, 32).bfloat16()
    with wrong_tanh(1.002), check_kernels() as check:
        torch.compile(lambda x, half: (x.tanh(), half @ half.T + 1))(x, half)
    assert check.report.finding.failure.operator == "aten.tanh"


def test_a_function_that_was_compiled_before_is_checked_and_nothing_else_changes():
    layer, x = nn.Linear(32, 32), torch.randn(40, 32)
    compiled = torch.compile(lambda x: layer(x).tanh())
    before = compiled(x)
    before.sum().backward()
    gradient, state = layer.weight.grad.clone(), torch.get_rng_state()
    layer.zero_grad()
    standalone._prove.cache_clear()
    with check_kernels() as check:
        watched = compiled(x)
        watched.sum().backward()
    assert (check.report.coverage, check.report.rewrites_checked) == (1, True)
    assert watched.equal(before) and layer.weight.grad.equal(gradient)
    assert torch.get_rng_state().equal(state) and compiled(x).equal(before)


@pytest.mark.parametrize("region", [torch.inference_mode, torch.no_grad])
def test_a_region_around_the_check_raises_no_false_alarm(region):
    with region(), check_kernels() as check:
        torch.compile(lambda x: x.float().sin().to(torch.bfloat16).cos())(torch.randn(40, 64))
    assert (check.report.finding, check.report.rewrites_checked) == (None, True)


def test_a_wrong_rewrite_is_found():
    def scale(final):
        for node in final.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.update_arg(1, 2.001)

    with config.patch(post_grad_custom_post_pass=scale), check_kernels() as check:
        torch.compile(lambda x: x.tanh() * 2.0)(torch.randn(50))
    assert check.report.finding.failure.kind is FailureKind.WRONG_REWRITE


def test_integers_are_held_to_the_same_rule_as_end_to_end():
    """Rounding flips some of these by 1. It explains no flip by 100, however few there are."""
    right = lowering.lowerings[aten.bitwise_or.Scalar]

    def with_one_far_off(x, other):
        is_far = lowering.lowerings[aten.eq.Scalar](x, 999)
        return lowering.lowerings[aten.add.Tensor](right(x, other), lowering.mul(is_far, 100))

    x = torch.cat([torch.tensor([333.0]), torch.randint(1, 100, (500,)) / 3])
    with check_kernels() as check:
        torch.compile(lambda x: (x * 3).long() | 0)(x)
    assert check.report.finding is None
    wrong = mock.patch.dict(lowering.lowerings, {aten.bitwise_or.Scalar: with_one_far_off})
    with wrong, check_kernels() as check:
        torch.compile(lambda x: (x * 3).long() | 0)(x)
    assert "gets 1 of the 501 elements" in check.report.finding.sentence


def test_kernels_that_cannot_be_watched_count_as_not_checked():
    with check_kernels() as check:
        torch.compile(torch.sin, options={"cpp_wrapper": True})(torch.randn(50))
    assert check.report.coverage == 0


@pytest.mark.parametrize("region", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("inputs", [(torch.ones(50),), ()], ids=["an input", "none"])
def test_a_check_that_has_gone_blind_raises(region, inputs):
    standalone._prove.cache_clear()
    with (
        mock.patch.object(Tally, "judge_call", return_value=None),
        pytest.raises(Misfit, match="did not catch a wrong value"),
        region(),
        check_kernels(),
    ):
        torch.compile(lambda *inputs: sum(inputs, torch.arange(50.0)).sin())(*inputs)


@pytest.mark.parametrize("reduction", ["amin", "sum"])
@pytest.mark.parametrize("is_returned", [False, True])
def test_a_slice_of_a_concatenation_may_be_changed_in_place(reduction, is_returned):
    def aggregate(x, index, weight):
        pooled = torch.zeros_like(x).scatter_reduce(0, index, x, reduction, include_self=False)
        joined = torch.cat([x.tanh(), pooled, x.sum(0).expand_as(x)], 1)
        return joined if is_returned else joined @ weight

    inputs = torch.randn(4, 8), torch.tensor([[0], [0], [1], [1]]).expand(4, 8), torch.randn(24, 8)
    report = kernel_report(aggregate, *inputs)
    assert (report.finding, report.coverage, report.notes) == (None, 1, [])
