"""One sampler says what another correct implementation could give."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_inductor_accuracy.core import thresholds
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.numerics.sampled_run import SampledRun
from pytest_inductor_accuracy.numerics.sampler import Sampler
from tests.check.faults import kernel_report
from tests.checking import check, compiling, randn

STEP = torch.finfo(torch.float32).eps
PACKAGE = Path(thresholds.__file__).parent.parent


def sampled(function, *inputs, number=0, steps=thresholds.MOST_STEPS):
    with SampledRun(Sampler(number, steps), inputs[0].dtype, has_fp64=True):
        return function(*inputs)


@pytest.mark.parametrize("steps", [1, 16])
@pytest.mark.parametrize(
    "function", [torch.exp, lambda x: x.abs().sum(-1), lambda x: x.softmax(-1)]
)
def test_an_inexact_result_moves_by_about_its_reach(function, steps):
    x = randn(500, 4)
    error = (sampled(function, x, steps=steps) / function(x.double()) - 1).abs().max()
    assert steps * STEP / 2 < error < 8 * steps * STEP


def test_half_precision_goes_to_one_of_its_neighbours():
    x = randn(5000).bfloat16()
    other, exact = sampled(torch.exp, x), x.double().exp()
    assert 0.05 < (other != x.exp()).double().mean() < 0.3
    assert ((other / exact - 1).abs() <= torch.finfo(torch.bfloat16).eps).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).relu().neg(),
        lambda x: torch.cat([x, x.flip(0)])[torch.tensor([3, 70])],
        lambda x: functional.max_pool1d(x, 2),
        lambda x: x.sort().values,
        lambda x: (x > 0).float().sum(-1),
        lambda x: x.bfloat16().float(),
        lambda x: x.as_strided((9,), (3,), 5).clone(),
    ],
)
def test_what_is_exact_or_only_copied_stays_as_it_is(function):
    x = randn(50, 8)
    assert sampled(function, x).equal(function(x))


def test_ties_stay_ties_and_pairs_err_in_opposite_directions():
    x = torch.full((100,), 0.3)
    one, other = (sampled(torch.exp, x, number=number) - x.double().exp() for number in (0, 1))
    assert len(one.unique()) == 1 and one[0] * other[0] < 0


def test_the_mean_of_equal_values_is_not_taken_for_a_copy():
    x = torch.full((64, 12), 3.3)
    assert not sampled(lambda x: x.mean(0), x).equal(x.mean(0))


def test_a_probability_stays_one():
    """On a GPU, the loss would end the process otherwise."""
    x = torch.linspace(10, 17, 500)
    assert sampled(torch.sigmoid, x).max() <= 1 and Sampler(0).moved(x.sigmoid()).max() <= 1


def test_a_sampled_run_draws_and_updates_state_once():
    def run(x):
        torch.manual_seed(0)
        norm, total = nn.BatchNorm1d(8), torch.zeros(8)
        return functional.dropout(norm(x)), norm.running_mean, total.add_(x[0].exp()), torch.rand(1)

    torch.testing.assert_close(sampled(run, randn(50, 8)), run(randn(50, 8)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x, -x], -1).sum(-1),
        lambda x: torch.cat([x.abs(), -x.abs()], -1).sum(),
        lambda x: (x - x.mean(-1, keepdim=True)).sum(-1),
        lambda x: (x[:, :1].expand(x.shape) * 1.1).var(-1),
    ],
)
def test_a_kernel_whose_sum_cancels_to_zero_is_no_alarm(function):
    report = kernel_report(function, randn(4, 4096))
    assert report.finding is None and report.coverage == 1


@pytest.mark.parametrize(("residue", "status"), [(1e-6, Status.PASS), (1e-2, Status.FAIL_ACCURACY)])
def test_a_zero_may_be_missed_only_by_the_rounding_of_its_terms(residue, status):
    def model(x):
        return torch.cat([x, -x], -1).double().sum(-1).float() + residue * compiling(), x * 2

    assert check(model, randn(40, 30)).status is status


def whitened(x):
    centred = x - x.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(x))
    return centred @ axes * (variances + 1e-5).rsqrt()


@pytest.mark.parametrize(
    "model", [whitened, lambda x: torch.linalg.svd(x, False), lambda x: torch.linalg.eig(x[:12])]
)
def test_signs_of_vectors_are_the_same_in_every_run(model):
    results = [check(model, randn(64, 12, seed=seed)) for seed in range(6)]
    assert all(each.status is Status.PASS and each.resolution < 1e-3 for each in results)


@pytest.mark.slow
def test_a_whitening_passes_under_explore():
    assert check(whitened, randn(64, 12), backend="inductor", explore=True).status is Status.PASS


@pytest.mark.parametrize(("shift", "status"), [(0, Status.PASS), (1, Status.FAIL_ACCURACY)])
def test_another_choice_among_ties_is_no_fault(shift, status):
    def model(x):
        if not compiling():
            return x.topk(2).indices.sum(-1)
        return (x.shape[-1] - 1 - x.flip(-1).topk(2 + shift).indices[:, shift:]).sum(-1)

    x = randn(60, 6)
    x[:6] = x[:6].sign()
    assert check(model, x).status is status


def nucleus(logits):
    ordered = (logits * 1.3).sort(stable=True, descending=True).values
    return ordered.masked_fill(ordered.softmax(-1).cumsum(-1) > 0.9, -torch.inf)


@pytest.mark.slow
def test_elements_that_rounding_takes_across_a_cut_are_no_alarm():
    result = check(nucleus, randn(6, 50), backend="inductor", dtype="bfloat16", explore=True)
    assert result.status is Status.PASS, result.reason


def test_the_verdict_has_at_most_twenty_constants_and_the_manual_lists_them():
    names = [name for name in vars(thresholds) if name.isupper()]
    manual = (PACKAGE.parent / "docs/reference/tolerances.md").read_text(encoding="utf-8")
    assert len(names) <= 20 and [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    "module",
    [
        *("numerics/rule", "numerics/sampler", "numerics/sampled_run", "check/sufficiency"),
        *("check/compare/noise", "check/compare/pairing", "check/compare/preconditions"),
        *("check/compare/assessment", "check/explore/conditioning", "kernels/doubts"),
        *("kernels/arithmetic", "kernels/watching/judging", "kernels/watching/choices"),
    ],
)
def test_no_module_of_the_verdict_has_a_fraction_of_its_own(module):
    nodes = ast.walk(ast.parse((PACKAGE / f"{module}.py").read_text(encoding="utf-8")))
    assert {n.value for n in nodes if isinstance(getattr(n, "value", None), float)} <= {0.0, 1.0}
