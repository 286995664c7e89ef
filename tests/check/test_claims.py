"""A cell proves at run time that it did what its id says, and that its reference can see."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_inductor_accuracy.compiler import draws
from pytest_inductor_accuracy.core.notes import CautionKind
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.reports.terminal import summary
from pytest_inductor_accuracy.results.findings import Findings
from tests.checking import check, compiling, mlp, randn
from tests.records import record


def unproven(result):
    assert result.status is Status.PASS, result.detail
    return [each.text for each in result.cautions if each.kind is CautionKind.UNPROVEN]


def test_max_autotune_that_tuned_nothing_says_so_in_the_result_and_the_summary():
    result = check(nn.Tanh(), randn(4, 8), backend="inductor", max_autotune=True)
    (note,) = unproven(result)
    assert note.startswith("max-autotune tuned nothing") and "--freezing" in note
    lines = "\n".join(summary(Findings([record("mlp", notes=result.notes)])))
    assert "a requested option had no effect" in lines and note in lines


@pytest.mark.parametrize("wrapper", ["default", pytest.param("aoti", marks=pytest.mark.slow)])
def test_freezing_counts_what_it_folded(wrapper):
    frozen = {"backend": "inductor", "freezing": True, "wrapper": wrapper}
    result = check(mlp(), randn(4, 8), **frozen)
    assert (unproven(result), result.counters["frozen_constants"] >= 2) == ([], True)
    without_weights = check(nn.Tanh(), randn(4, 8), **frozen)
    assert unproven(without_weights) == ["freezing folded no weight into a constant"]


def replaying_old_inputs(graph, example_inputs):
    """As CUDA graphs would, if they forgot to copy the inputs: from each size's third call on."""
    calls = {}

    def run(*args):
        earlier = calls.setdefault(str([getattr(arg, "shape", arg) for arg in args]), [])
        earlier.append(args)
        return graph(*earlier[min(1, len(earlier) - 1)])

    return run


@pytest.mark.parametrize(("shape", "call"), [("static", 3), ("dynamic", 4)])
@pytest.mark.parametrize("kind", ["floats", "tokens"])
def test_cudagraphs_get_a_third_call_with_new_values_at_each_size(shape, call, kind):
    model, inputs = mlp(), randn(4, 8)
    if kind == "tokens":
        model, inputs = nn.Embedding(32, 4), torch.arange(32).view(4, 8)
    stale = {"backend": f"{__name__}:replaying_old_inputs", "shape": shape}
    assert check(model, inputs, **stale).status is Status.PASS
    result = check(model, inputs, **stale, cudagraphs=True)
    assert (result.status, result.reason[-9:]) == (Status.FAIL_ACCURACY, f"on call {call}")


def test_cudagraphs_that_never_replayed_or_got_no_new_values_say_so():
    assert unproven(check(mlp(), randn(4, 8), cudagraphs=True)) == ["no CUDA graph was replayed"]
    notes = unproven(check(nn.Embedding(4, 4), torch.arange(4), cudagraphs=True))
    assert notes[0].startswith("no call with new inputs could be made")


@torch.library.custom_op("claims_test::fused_mask", mutates_args=())
def fused_mask(scores: torch.Tensor, rate: float) -> torch.Tensor:
    return (torch.rand(scores.shape[::-1]).permute(3, 2, 1, 0) >= rate).contiguous()


fused_mask.register_fake(lambda scores, rate: torch.empty_like(scores, dtype=torch.bool))


@pytest.fixture
def fused_attention(monkeypatch):
    """As on a GPU: the fused kernel draws its own mask, and float64 has only the plain way."""
    plain = functional.scaled_dot_product_attention

    def attention(query, key, value, mask=None, rate=0.0, is_causal=False):
        if query.dtype == torch.float64 or not rate:
            return plain(query, key, value, mask, rate, is_causal)
        scores = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1)
        return scores * fused_mask(scores.detach(), rate) / (1 - rate) @ value

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention)


def encoder(factor=1.0, rate=0.1):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, rate, batch_first=True)
    layer.linear2.register_forward_hook(lambda _, __, out: out * factor if compiling() else out)
    return layer


@pytest.mark.usefixtures("fused_attention")
@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.01), ("amp_bf16", 1.5)])
def test_a_reference_that_drew_other_numbers_is_replaced(dtype, factor):
    sound = check(encoder(), randn(2, 10, 64), mode="training", dtype=dtype)
    assert (sound.status, sound.reference) == (Status.PASS, "eager")
    assert "drew other random numbers than eager, in claims_test.fused_mask" in sound.notes[0]
    faulty = check(encoder(factor), randn(2, 10, 64), mode="training", dtype=dtype)
    assert faulty.status is Status.FAIL_ACCURACY


@pytest.mark.slow
@pytest.mark.usefixtures("fused_attention")
@pytest.mark.parametrize("dtype", ["float32", "amp_bf16", "bfloat16"])
def test_inductor_passes_against_the_replacement(dtype):
    result = check(encoder(), randn(2, 10, 64), mode="training", dtype=dtype, backend="inductor")
    assert (result.status, result.reference) == (Status.PASS, "eager"), result.detail


@pytest.mark.usefixtures("fused_attention")
def test_other_draws_that_change_nothing_keep_the_fp64_reference():
    result = check(encoder(rate=1e-30), randn(2, 10, 64), mode="training")
    assert (result.status, result.reference) == (Status.PASS, "fp64")


def test_equal_draws_keep_the_fp64_reference():
    result = check(encoder(), randn(2, 10, 64), mode="training")
    assert (result.status, result.reference) == (Status.PASS, "fp64")


def test_without_weights_the_replacement_gets_its_noise_from_the_inputs():
    def noisy(x):
        x = x * fused_mask(x, 0.1)
        return ((x * 3).sin() * 5).cos()

    result = check(noisy, randn(2, 4, 16, 16), dtype="bfloat16", backend="inductor")
    assert (result.status, result.reference) == (Status.PASS, "eager"), result.detail


def test_dropout_at_a_negligible_rate_never_drops_even_if_the_kernel_does():
    class DropsTheFirst:
        def call_boxed(self, keys, tensor, rate, train):
            mask = torch.arange(tensor.numel()).view(tensor.shape) > 0
            return tensor * mask, mask

    x = randn(3, 4).t()
    kept, mask = draws._dropout(DropsTheFirst(), None, x, 1e-30, True)
    assert mask.all() and kept.equal(x) and kept.stride() == x.stride()
    assert not draws._dropout(DropsTheFirst(), None, x, 0.1, True)[1].all()
