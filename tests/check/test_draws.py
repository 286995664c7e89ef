"""Random draws in the kernel check, and the test of Inductor's own generator."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor.codegen.cpp import CppOverrides
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.check import pipeline
from pytest_inductor_accuracy.check.explore import distributions, generator
from pytest_inductor_accuracy.core.failure import FailureKind
from tests.check.faults import kernel_report, rewriting, scaling_the_first, wrong_lowering
from tests.checking import randn

aten, prims = torch.ops.aten, torch.ops.prims
torch.manual_seed(0)
LAYER = nn.Linear(32, 32)
GENERATORS = pytest.mark.parametrize("own", [False, True], ids=["eager's", "Inductor's"])


def dropping(x):
    return functional.dropout(LAYER(x).T, 0.2).T.tanh()


def noisy(x):
    x = checkpoint(dropping, x, use_reentrant=False) + torch.rand_like(x) + torch.randn(32)
    x = x * torch.empty(len(x), 1).bernoulli_(0.8) + torch.randint(0, 5, (32,))
    return dropping(x + torch.empty_like(x).exponential_() + torch.bernoulli(x.detach().sigmoid()))


@GENERATORS
def test_both_graphs_get_the_same_draws(own):
    report = kernel_report(noisy, randn(40, 32), training=True, own_generator=own)
    assert (report.finding, report.coverage, report.notes) == (None, 1, [])
    assert report.rewrites_checked and report.resolution < 1e-4


@GENERATORS
def test_a_wrong_rewrite_is_caught_behind_dropout(own):
    with scaling_the_first(aten.tanh.default):
        report = kernel_report(dropping, randn(40, 32), training=True, own_generator=own)
    assert report.finding.failure.kind is FailureKind.WRONG_REWRITE


def test_a_kernel_that_holds_own_draws_is_checked_exactly():
    with wrong_lowering(aten.tanh.default, 1.001):
        finding = kernel_report(dropping, randn(40, 32), own_generator=True).finding
    assert finding.failure.kind is FailureKind.WRONG_KERNEL and "dropout" in finding.kernel


def with_other_seeds(choose):
    def change(graph):
        lookups = graph.find_nodes(op="call_function", target=prims.inductor_lookup_seed.default)
        is_backward = any("tangent" in node.name for node in graph.nodes)
        for node in lookups:
            node.update_arg(1, choose(node.args[1], is_backward))

    return rewriting(change)


def twice(x):
    return checkpoint(lambda x: dropping(dropping(x)), x, use_reentrant=False)


def test_two_draws_from_one_seed_fail():
    with with_other_seeds(lambda index, is_backward: 0):
        finding = kernel_report(twice, randn(40, 32), own_generator=True).finding
    assert finding.failure.kind is FailureKind.WRONG_DRAWS


@contextlib.contextmanager
def drawing_at(position):
    def draw(seed, offset):
        return f"normalized_rand_cpu({seed}, {position.format(offset)})"

    with (
        torch._inductor.config.patch({"cpp.simdlen": 1}),
        mock.patch.object(CppOverrides, "rand", staticmethod(draw)),
    ):
        yield


def test_a_generator_that_we_do_not_know_is_not_called_wrong():
    with drawing_at("{} + 1"):
        report = kernel_report(dropping, randn(40, 32), own_generator=True)
    assert (report.finding, report.coverage) == (None, 0)
    assert "generator is not the one that we know" in report.notes[0]


def explore(function, dtype="float32", **keywords):
    """Without the variations of the calls."""
    with mock.patch.object(pipeline, "explore", lambda subject, result, *_: result):
        inputs = (randn(40, 32).requires_grad_("mode" in keywords),)
        return assert_compiles_accurately(function, inputs, dtype=dtype, explore=True, **keywords)


def test_exploring_holds_the_backward_mask_to_the_forward_one():
    assert "own generator" in explore(twice, mode="training").notes[-1]
    with (
        with_other_seeds(lambda index, is_backward: 1 - index if is_backward else index),
        pytest.raises(
            AssertionError, match=r"^fail_accuracy: with Inductor's own.* backward graph"
        ),
    ):
        explore(twice, mode="training")


def test_exploring_holds_draws_to_their_range():
    """torch 2.14 rounds a float32 draw to bfloat16, and so gives a 1 about once in 500 draws."""
    reaches_one = torch.compile(lambda: torch.rand(10**5, dtype=torch.bfloat16))().max() == 1
    failure = pytest.raises(AssertionError, match=r"aten.rand_like in bfloat16 .* outside \[0, 1\)")
    with failure if reaches_one else contextlib.nullcontext():
        explore(lambda x: x + torch.rand_like(x), "bfloat16")
    with torch._inductor.config.patch(fallback_random=True):
        assert not explore(lambda x: x + torch.rand_like(x), "bfloat16").notes


def test_a_generator_that_could_not_be_tested_is_not_passed_over_in_silence():
    with mock.patch.object(generator, "run_once", return_value=[]):
        [note] = explore(lambda x: x + torch.rand_like(x)).notes
    assert "generator was not tested" in note


def test_unusual_draws_raise_no_false_alarm():
    def model(x):
        x = x.view(4, 8, 8, 5) * torch.empty(5).uniform_(1, 1)
        noise = torch.randn_like(x, memory_format=torch.channels_last)
        return (x + noise) * torch.empty_like(x, dtype=torch.bool).bernoulli_(0.9)

    assert len(explore(model).notes) == 1


def test_exploring_holds_draws_to_their_mean():
    with (
        wrong_lowering(prims.inductor_random.default, 0.97),
        pytest.raises(AssertionError, match=r"aten.rand_like .* their mean is 0.48"),
    ):
        explore(lambda x: x + torch.rand_like(x))


def test_exploring_demands_independent_draws():
    with (
        drawing_at("{} % 65536"),
        pytest.raises(AssertionError, match=r"correlation of .* between positions 65536 apart"),
    ):
        explore(lambda x: x + torch.rand_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fill",
    [
        lambda x: x.normal_(1, 2),
        lambda x: x.cauchy_(),
        lambda x: x.geometric_(0.3),
        lambda x: x.bernoulli_(0.9) / 0.9,
        lambda x: x.bernoulli_(1e-5),
    ],
)
def test_sound_draws_pass_however_they_are_rounded(fill, dtype):
    torch.manual_seed(0)
    drawn, exact = (
        fill(torch.empty(1 << 17)).to(dtype).double(),
        fill(torch.empty(1 << 17)).double(),
    )
    assert distributions.why_not_alike(drawn, exact, torch.finfo(dtype).eps) is None
    assert distributions.strongest_dependence(drawn) is None


TRITONS_DRAWS = """
import torch, triton, triton.language as tl
from pytest_inductor_accuracy.kernels.definitions import philox

@triton.jit
def draw(uniform, normal, seed):
    places = tl.arange(0, 256)
    tl.store(uniform + places, tl.rand(tl.load(seed), places.to(tl.uint32)))
    tl.store(normal + places, tl.randn(tl.load(seed), places.to(tl.uint32)))

uniform, normal, seed = torch.empty(256), torch.empty(256), torch.tensor(-0x123456789ABCDEF)
draw[(1,)](uniform, normal, seed)
assert uniform.equal(philox.floats([256], seed, "rand", in_cpp=False))
torch.testing.assert_close(normal, philox.floats([256], seed, "randn", in_cpp=False))
"""


def test_our_generator_for_gpus_draws_what_tritons_interpreter_does(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "draw.py").write_text(TRITONS_DRAWS)
    subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_attention_without_dropout_is_no_draw_in_a_checkpoint():
    """torch 2.11 saves the generator's state around it all the same."""

    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x).sin()

    def model(x):
        return checkpoint(attend, x, use_reentrant=False)

    report = kernel_report(model, randn(2, 2, 8, 16).requires_grad_(), training=True)
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)
