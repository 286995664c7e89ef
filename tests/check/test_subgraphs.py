"""The kernel check inside control flow, regions and flex attention."""

import contextlib
import importlib
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._inductor.select_algorithm import extern_kernels
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from pytest_inductor_accuracy.core.failure import FailureKind
from pytest_inductor_accuracy.kernels.definitions import flex
from pytest_inductor_accuracy.kernels.planning.recording import Recording
from tests.check.faults import kernel_report, scaling_the_first, wrong_lowering
from tests.checking import randn

aten = torch.ops.aten
flex_operators = importlib.import_module("torch._higher_order_ops.flex_attention")
torch.manual_seed(0)
LAYER = nn.Linear(32, 32)


def block(x):
    return x + LAYER(x).tanh()


region = torch.compiler.nested_compile_region(lambda x: block(x))


def loop(x):
    return torch.while_loop(
        lambda i, x: i < 2, lambda i, x: (i + 1, block(x)), (torch.tensor(0), x)
    )


def branching(x):
    return torch.cond(x.abs().sum() > 0, block, torch.cos, (x,))


SURROUNDINGS = {
    "cond": branching,
    "while_loop": lambda x: loop(x)[1],
    "scan": lambda x: scan(lambda c, row: (block(c + row), c.clone()), x[0].clone(), x)[1],
    "map": lambda x: map_rows(block, x),
    "region": lambda x: region(region(x)),
}


@pytest.fixture(autouse=True)
def loops_can_be_compiled():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        yield


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_a_subgraph_is_checked_and_its_wrong_kernel_named(name):
    report = kernel_report(SURROUNDINGS[name], randn(4, 8, 32))
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)
    with wrong_lowering(aten.tanh.default):
        finding = kernel_report(SURROUNDINGS[name], randn(4, 8, 32)).finding
    assert finding.failure.kind is FailureKind.WRONG_KERNEL and "tanh" in finding.kernel


def test_a_wrong_rewrite_in_a_subgraph_is_placed_there():
    with scaling_the_first(aten.tanh.default):
        finding = kernel_report(lambda x: branching(x).sin(), randn(8, 32)).finding
    assert finding.failure.kind is FailureKind.WRONG_REWRITE and "tanh" in finding.kernel


def test_the_backward_pass_of_a_subgraph_is_checked():
    report = kernel_report(branching, randn(8, 32), training=True)
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)
    [note] = report.notes
    assert re.match(r"the branch false_graph was never taken.* at .*torch.cond\(", note)

    def wrong_mm(*args, out):
        torch.mm(*args, out=out).mul_(1.01)

    with mock.patch.object(extern_kernels, "mm", wrong_mm):
        sentence = kernel_report(branching, randn(8, 32), training=True).finding.sentence
    assert sentence.startswith("kernel extern_kernels.mm") and "backward" in sentence


def test_a_graph_from_the_cache_has_its_subgraphs_watched():
    def twice(x):
        torch.compile(SURROUNDINGS["region"])(x)
        torch.compiler.reset()
        with mock.patch.object(Recording, "wrapper_written", side_effect=AssertionError):
            return torch.compile(SURROUNDINGS["region"])(x)

    report = kernel_report(twice, randn(8, 32), compiled=False)
    assert (report.coverage, report.rewrites_checked, report.notes) == (1, True, [])


def test_a_loop_whose_gradient_is_wrong_in_eager_too_is_no_fault_of_the_compiler():
    x = randn(8, 32)
    gradients = [
        torch.autograd.grad(output.sum(), LAYER.weight)[0]
        for output in (loop(x)[1], block(block(x)))
    ]
    report = kernel_report(lambda x: loop(x)[1], x, training=True)
    assert (report.finding, report.rewrites_checked) == (None, True)
    assert any("wrong gradients" in note for note in report.notes) != torch.allclose(*gradients)


DOCUMENTS, SLOPES = torch.arange(96) // 40, torch.tensor([0.1, 0.2, 0.3, 0.4])


def within_documents(batch, head, query, key):
    """The first query of each document sees no key."""
    return (DOCUMENTS[query] == DOCUMENTS[key]) & (query > key)


def capped(score, batch, head, query, key):
    return 3 * torch.tanh(score / 3) + SLOPES[head] * (key - query) / 10


def attention_inputs():
    mask = create_block_mask(within_documents, None, None, 96, 96, device="cpu", BLOCK_SIZE=16)
    return randn(2, 4, 96, 16), randn(2, 2, 96, 16, seed=1), randn(2, 2, 96, 16, seed=2), mask


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_kernel_of_flex_attention_is_held_to_the_same_score_mod_and_mask(is_wrong):
    def attend(query, key, value, mask):
        return flex_attention(query, key, value, capped, mask, enable_gqa=True)

    with wrong_lowering(aten.tanh.default) if is_wrong else contextlib.nullcontext():
        report = kernel_report(attend, *attention_inputs())
    if is_wrong:
        assert report.finding.failure.kind is FailureKind.WRONG_KERNEL
    else:
        assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)


def test_plain_flex_attention_is_torchs_own_in_both_passes(monkeypatch):
    """The CPU has no kernel for the backward pass."""
    monkeypatch.setattr(flex, "_MOST_SCORES", 20_000)
    *tensors, mask = attention_inputs()
    tensors, listed = [each.double() for each in tensors], mask.as_tuple()
    ours = flex.DEFINITIONS["flex_attention"](*tensors, capped, listed, 0.3, {})
    theirs = flex_operators.sdpa_dense(*tensors, capped, listed, 0.3, {})
    torch.testing.assert_close(ours, theirs)

    def softcap(score, *indices):
        return 3 * torch.tanh(score / 3)

    output, logsumexp, _ = flex_operators.sdpa_dense(*tensors, softcap, listed, 0.3, {})
    directions = randn(*output.shape, seed=3).double(), torch.zeros_like(logsumexp)
    scalars = torch.zeros((), requires_grad=True), *[torch.tensor(0)] * 4
    graphs = flex_operators.create_fw_bw_graph(softcap, scalars, ())
    args = (*tensors, output, logsumexp, *directions, *graphs, listed, 0.3, {}, (), ())
    ours = flex.DEFINITIONS["flex_attention_backward"](*args)
    torch.testing.assert_close(ours, flex_operators.sdpa_dense_backward(*args))


@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="it is a fault of that torch")
def test_a_loop_that_overwrites_an_input_which_is_still_needed_is_caught():
    def two_scans(rows, weight):
        def step(state, row):
            state = (weight * state + row).tanh()
            return state.clone(), state * 2

        for _ in range(2):
            rows = scan(step, torch.zeros_like(weight), rows.sin())[1]
        return rows.sin()

    inputs = randn(3, 4).requires_grad_(), randn(4, seed=1).requires_grad_()
    compiled = torch.compile(two_scans, fullgraph=True)
    finding = kernel_report(compiled, *inputs, training=True, compiled=False).finding
    assert finding.failure.kind is FailureKind.OVERWRITTEN_BUFFER
