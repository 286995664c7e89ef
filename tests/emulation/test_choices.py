"""What Triton's kernels may choose: the order of ties, and the way in which they draw."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config, inductor_prims

from pytest_inductor_accuracy import assert_compiles_accurately
from tests.checking import randn
from tests.emulation.spoiling import compiled, editing, needs_emulation

pytestmark = needs_emulation

VOTES = randn(12, 7).round().clamp(-1, 1)
WEIGHTS = randn(12, 7, seed=1)
OWN_DRAWS = {"fallback_random": False}


def ranks(votes):
    return votes.sort(descending=True).indices


def last_tie_first(buffers):
    buffers[0].copy_(VOTES.sort(stable=True).indices.flip(1))


def one_index_twice(buffers):
    """It stays among equal keys, so that the indices still pick the sorted values."""
    indices = buffers[0]
    row, place = (VOTES.gather(1, indices.long()).diff() == 0).nonzero()[0]
    indices[row, place] = indices[row, place + 1]


@pytest.mark.parametrize(
    "function", [ranks, lambda votes: ranks(votes)[:, :3] + 1], ids=["returned", "passed on"]
)
def test_any_order_of_ties_is_right_and_nothing_else(function):
    with compiled(function, VOTES) as bench:
        bench.assert_all_checked()
        step = bench.steps[0]
        report = bench.run_with(step, last_tie_first)
        assert (report.finding, report.coverage) == (None, 1)
        for spoil in (one_index_twice, lambda buffers: buffers[0].copy_(buffers[0].flip(1))):
            assert bench.run_with(step, spoil).finding.kernel == step.kernel


def test_a_stable_sort_must_keep_its_ties_in_order():
    with compiled(lambda votes: votes.argsort(stable=True, descending=True), VOTES) as bench:
        bench.assert_all_checked()
        assert bench.run_with(bench.steps[0], last_tie_first).finding


def test_indices_that_are_used_in_the_same_kernel():
    def in_another_order(buffers):
        buffers[0].copy_(WEIGHTS.gather(1, VOTES.sort(stable=True).indices.flip(1)))

    with compiled(lambda votes, weights: weights.gather(1, ranks(votes)), VOTES, WEIGHTS) as bench:
        bench.assert_all_checked()
        (step,) = bench.steps
        bench.assert_each_is_named([step])
        report = bench.run_with(step, in_another_order)
        assert (report.finding, report.coverage) == (None, 0)
        assert "ordered equal keys" in report.notes[0]


def test_the_indices_of_other_selections_may_be_any_of_their_ties():
    def select(votes):
        return *votes.topk(3), votes.median(1).indices * 2, *votes.kthvalue(2, 0)

    with compiled(select, VOTES, settings={"triton.decompose_sort_ops": True}) as bench:
        bench.assert_all_checked()
        bench.assert_each_is_named(bench.steps)


@pytest.mark.filterwarnings("ignore:weak")
def test_a_model_passes_if_eager_agrees_once_it_orders_ties_alike():
    result = assert_compiles_accurately(ranks, (VOTES,), emulate="cuda")
    assert result.kernel_coverage == 1
    assert any("equal keys" in str(note) for note in result.notes)


def test_ties_excuse_no_other_difference():
    def wrong(votes):
        return ranks(votes) + torch.compiler.is_compiling()

    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_compiles_accurately(wrong, (VOTES,), emulate="cuda")


@pytest.mark.parametrize("width", [50, 5000, 70001], ids=["at once", "in a loop", "split"])
def test_the_sum_of_a_wholly_masked_row_may_be_nan_or_its_length(width):
    scores = randn(3, width)
    scores[0], scores[1, : width // 2] = -torch.inf, -torch.inf
    with compiled(lambda x: x.softmax(1).t().nan_to_num().sum(1), scores) as bench:
        bench.assert_all_checked()
        bench.assert_each_is_named(bench.steps[:1])


def in_fours():
    return OWN_DRAWS | ({"use_rand4x": True} if hasattr(config, "use_rand4x") else {})


def drawing(x):
    return F.dropout(x) + torch.randn_like(x) + torch.randint_like(x, 5)


@pytest.mark.parametrize(
    ("function", "shape", "call"),
    [
        (drawing, (1001,), "triton_helpers.randn4x"),
        (drawing, (2,), "triton_helpers.rand4x"),
        (lambda x: drawing(x).sum(1), (20, 100), "tl.randn"),
    ],
)
def test_tritons_draws_are_checked(function, shape, call):
    with compiled(function, randn(*shape), settings=in_fours()) as bench:
        torch.manual_seed(0)
        bench.assert_all_checked()
        step = bench.steps[-1]
        finding = bench.run_with(step, lambda buffers: buffers[0].add_(0.01)).finding
        assert finding.kernel == step.kernel and call in finding.source


def test_a_kernel_whose_blocks_repeat_their_draws_is_named():
    with (
        editing(r"(rand4x\(\w+, \(\w+)", r"\1 % XBLOCK"),
        compiled(torch.rand_like, randn(3000), settings=in_fours()) as bench,
    ):
        assert bench.run().finding.kernel == bench.steps[0].kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_draws_that_follow_eager_are_checked(dtype):
    state = torch.tensor([-0x123456789ABCDEF]), torch.tensor([2**32 - 1])
    settings = OWN_DRAWS | {"align_random_eager": True}
    with (
        mock.patch.object(inductor_prims, "_reserve_rng_state", return_value=state),
        mock.patch("torch._inductor.lowering.get_threads_per_round", return_value=64),
        compiled(torch.rand_like, randn(1001).to(dtype), settings=settings) as bench,
    ):
        bench.assert_all_checked()
        bench.assert_each_is_named(bench.steps)
