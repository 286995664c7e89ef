"""What is found out about every wrong result: its operator, its cure, and if it is rounding."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

from examples import test_miscompiles
from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.check.narrowing import explaining
from pytest_inductor_accuracy.core.result import STALE_CACHE, Status
from pytest_inductor_accuracy.core.signatures import failure_cause
from tests import checking
from tests.check.faults import rewriting, wrong_lowering
from tests.checking import randn

aten = torch.ops.aten
check = functools.partial(checking.check, narrows=True)
ON_THE_RECORDED_TORCH = pytest.mark.skipif(
    not torch.__version__.startswith("2.14."), reason="another torch may differ in this"
)


def fused(x):
    return (x.sin() * x.tanh() + x.exp()).softmax(-1).erf()


@pytest.mark.parametrize("operator", [aten.tanh, aten.amax])
def test_of_a_fused_kernel_the_operator_that_is_wrong_by_itself_is_named(operator):
    function = fused if operator is aten.tanh else lambda x: x.sin().amax(-1, keepdim=True) - x
    with wrong_lowering(operator.default):
        result = check(function, randn(8, 32), backend="inductor")
    assert result.failure.operator == str(operator)
    # This is what expected rows store.
    assert failure_cause(result) == "fail_accuracy: an output has wrong values"


def test_the_one_call_leads_with_an_operator_that_only_a_decomposition_has():
    with wrong_lowering(aten.erf.default), pytest.raises(AssertionError) as raised:
        assert_compiles_accurately(lambda x: functional.gelu(x.sin()), (randn(8, 32),))
    assert str(raised.value).splitlines()[1] == "operator: aten.erf"


def test_operators_that_are_wrong_only_together_are_named_as_the_smallest_group():
    def spoil_sine_of_tanh(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            node.meta["is_spoilt"] = node.args[0].target is aten.tanh.default

    lowerings = torch._inductor.lowering.lowerings
    right = lowerings[aten.sin.default]

    def sine(x):
        is_spoilt = torch._inductor.virtualized.V.graph.current_node.meta["is_spoilt"]
        return right(torch._inductor.lowering.mul(x, 1.02) if is_spoilt else x)

    with rewriting(spoil_sine_of_tanh), pytest.MonkeyPatch.context() as patch:
        patch.setitem(lowerings, aten.sin.default, sine)
        result = check(lambda x: x.exp().tanh().sin().erf() + x, randn(64), backend="inductor")
    assert result.failure.operator == "aten.sin + aten.tanh"


def test_an_error_in_the_narrowing_leaves_the_verdict(monkeypatch):
    monkeypatch.setattr(explaining, "with_wrong_operator", lambda finding: 1 / 0)
    with wrong_lowering(aten.tanh.default):
        result = check(fused, randn(8, 32), backend="inductor")
    assert result.status is Status.FAIL_ACCURACY and result.kernel
    assert "the failure could not be narrowed down: ZeroDivisionError" in result.notes[-1]


class Triplet(nn.Module):
    def __init__(self, is_hard):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.is_hard = nn.Linear(32, 32), is_hard

    def forward(self, x, same):
        embeddings = functional.normalize(self.embed(x), dim=-1)
        distances = torch.cdist(embeddings, embeddings)
        if self.is_hard:
            near = distances.masked_fill(~same, 0).amax(1)
            far = distances.masked_fill(same, 9).amin(1)
        else:
            near, far = (distances * same).mean(1), (distances * ~same).mean(1)
        return functional.relu(3 * near - far + 0.5).mean()


def check_triplet_loss(is_hard):
    labels = torch.arange(32) % 4
    inputs = randn(32, 32), labels[:, None] == labels
    return check(Triplet(is_hard), *inputs, backend="inductor", mode="training", dtype="amp_bf16")


@ON_THE_RECORDED_TORCH
def test_cdist_in_a_triplet_loss_names_the_operator_and_the_setting_that_cures_it():
    result = check_triplet_loss(is_hard=False)
    assert result.status is Status.FAIL_ACCURACY and result.kernel is None
    assert result.failure.operator == "aten.cdist"
    assert result.cure == "torch._functorch.config.backward_pass_autocast = 'off'"


def test_a_backward_kernel_that_finds_a_saved_maximum_again_is_not_blamed():
    assert check_triplet_loss(is_hard=True).kernel is None


@ON_THE_RECORDED_TORCH
def test_a_cast_that_is_left_out_is_cured_by_emulating_casts():
    result = check(lambda x: x.half().float().sin(), randn(256), backend="inductor")
    assert result.cure == "torch._inductor.config.emulate_precision_casts = True"
    assert not any("just as sensitive" in str(note) for note in result.notes)


def test_rounding_that_eager_amplifies_as_much_is_called_so(monkeypatch):
    # Without its usual samples of noise, the check fails a model that is merely sensitive.
    monkeypatch.setattr("pytest_inductor_accuracy.check.compare.noise.MOST_SAMPLES", 0)
    x = randn(4, 4096) + 100

    def cancels(x):
        return x.sum(-1) - x[:, :2048].sum(-1) - x[:, 2048:].sum(-1) + 0.5

    result = check(cancels, x, backend="inductor", multiplier=0.25)
    assert result.status is Status.FAIL_ACCURACY and result.failure.operator is None
    assert any("eager is just as sensitive" in str(note) for note in result.notes)


@ON_THE_RECORDED_TORCH
def test_a_stale_cache_entry_is_blamed_on_the_cache():
    given = test_miscompiles.annealed_float_goes_stale()
    result = check(given.model, *given.inputs, more=given.more_inputs, backend="inductor")
    assert (result.cure, result.failure.operator) == (STALE_CACHE, None)
