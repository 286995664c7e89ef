"""The strict protocol from both sides: what it must catch, and what it must let pass."""

import dataclasses
import itertools
import threading
import types
from urllib.error import URLError

import numpy as np
import pytest
import torch
from torch import nn

from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.numerics.float64 import Float64, in_float64
from tests.checking import Stateful, check, compiling, randn


@dataclasses.dataclass
class Boxes:
    corners: torch.Tensor
    label: str | None = None


def one_element_off(y):
    y = y.clone()
    y[3, 3] += 2e-4
    return y


def masked(y):
    return y.masked_fill(torch.eye(64, dtype=torch.bool), torch.finfo(y.dtype).min)


# (what eager returns, what the compiled model returns, part of the reason)
WRONG_OUTPUTS = {
    "tiny values": (lambda y: y * 1e-12, lambda y: y * 1.001e-12, "off by 0.001"),
    "huge values": (lambda y: y * 1e30, lambda y: y * 1.001e30, "off by 0.001"),
    "one element": (lambda y: y, one_element_off, "has an element at"),
    "beside a mask": (masked, lambda y: masked(y * 1.001), "off by 0.001"),
    "beside nan": (lambda y: y.sqrt(), lambda y: y.sqrt() * 1.001, "off by 0.001"),
    "beside inf": (lambda y: y / y.triu(), lambda y: y * 1.001 / y.triu(), "off by 0.001"),
    "a new nan": (lambda y: y.abs().sqrt(), lambda y: y.sqrt(), "NaN or infinity"),
    "a lost nan": (lambda y: y.sqrt(), lambda y: y.sqrt().nan_to_num(), "NaN or infinity"),
    "the sign of inf": (lambda y: y / 0, lambda y: -y / 0, "NaN or infinity"),
    "not zero": (lambda y: y * 0, lambda y: y * 1e-20, "off by"),
    "shape": (lambda y: y[:1], lambda y: y[0], "shape (64,)"),
    "dtype": (lambda y: y, lambda y: y.double(), "float64"),
    "container": (lambda y: (y,), lambda y: [y], "a list"),
    "missing": (lambda y: {"a": y, "b": None}, lambda y: {"a": y}, "['b'] is absent"),
    "dataclass": (lambda y: [Boxes(y)], lambda y: [Boxes(-y)], "output[0].corners"),
    "text": (lambda y: Boxes(y, "a"), lambda y: Boxes(y, "b"), "output.label"),
    "number": (lambda y: (y, 1.5), lambda y: (y, 1.6), "output[1]"),
    "index": (lambda y: y.argmax(1), lambda y: y.argmax(1).clamp(max=50), "differs in"),
    "bool": (lambda y: y > 0, lambda y: y > 0.001, "differs in"),
    "large integer": (lambda y: y.long() + 2**60, lambda y: y.long() + 2**60 + 1, "differs in"),
    "complex": (lambda y: y * 1j, lambda y: (y * 1j).conj(), "off by"),
    "numpy": (lambda y: y.numpy(), lambda y: np.abs(y.numpy()), "off by"),
    "twin outputs": (lambda y: (y, y.clone()), lambda y: (y, y), "shares memory with output[1]"),
}


@pytest.mark.parametrize(("right", "wrong", "reason"), WRONG_OUTPUTS.values(), ids=WRONG_OUTPUTS)
def test_a_wrong_output_fails_and_the_right_one_passes(right, wrong, reason):
    result = check(lambda x: (wrong if compiling() else right)(x.sin()), randn(64, 64))
    assert result.status is Status.FAIL_ACCURACY
    assert reason in result.reason
    assert check(lambda x: right(x.sin()), randn(64, 64)).status is Status.PASS


def test_a_failure_prints_upstreams_line_with_enough_digits():
    detail = check(lambda x: x * (1.0001 if compiling() else 1), torch.ones(2, 3)).detail
    assert (
        "RMSE (res-fp64): 1.00017e-04, (ref-fp64): 0.00000e+00 and shape=torch.Size([2, 3])"
        in detail
    )
    assert "multiplier: 3, tol: 1.000e-05" in detail


def test_a_tiny_gradient_that_is_zeroed_fails():
    def forward(self, x):
        gain = self.gain.detach() if compiling() else self.gain
        return self.layer(x) + 1e-6 * gain * x

    model = Stateful(forward, layer=nn.Linear(8, 8), gain=nn.Parameter(torch.ones(8)))
    assert "model.gain.grad" in check(model, randn(4, 8), mode="training").reason


def test_the_default_loss_sees_through_a_softmax():
    def forward(x):
        return (x.detach() + (x - x.detach()) * (2 if compiling() else 1)).softmax(-1)

    result = check(forward, randn(4, 8).requires_grad_(), mode="training")
    assert "inputs[0].grad is off by 1 of its RMS" in result.reason


def test_a_given_loss_decides_the_gradients():
    def forward(x):
        return x.sin(), (x.detach() if compiling() else x).cos()

    x = randn(4).requires_grad_()
    assert check(forward, x, mode="training", loss=lambda out: out[0].sum()).status is Status.PASS
    assert "grad" in check(forward, x, mode="training", loss=lambda out: out[1].sum()).reason


@pytest.mark.parametrize("state", [torch.zeros(3), nn.Parameter(torch.zeros(3)), 0, 0.5])
def test_a_lost_update_of_state_fails(state):
    def forward(self, x):
        if not compiling():
            self.seen += 1
        return x.sin()

    assert check(Stateful(forward, seen=state), randn(3)).reason.startswith("model.seen")


def test_an_input_that_is_overwritten_fails():
    assert (
        "inputs[0]" in check(lambda x: (x.mul_(2) if compiling() else x * 2) + 1, randn(3)).reason
    )


def test_a_mutation_through_a_cast_that_copies_only_in_fp64_is_compared():
    def forward(x):
        return (x / 255 if compiling() else x.float().div_(255)) * 2

    assert check(forward, randn(9)).reason.startswith("inputs[0] is off")


def test_state_in_a_plain_object_or_behind_a_method_is_compared():
    def forward(self, x):
        self.cache.keys.add_(0 if compiling() else 1)
        return x.sin()

    model = Stateful(forward, cache=types.SimpleNamespace(keys=torch.zeros(3)))
    assert "cache.keys" in check(model, randn(3)).reason
    assert "cache.keys" in check(model.forward, randn(3)).reason


@pytest.mark.parametrize(("garbage", "status"), [(0, Status.PASS), (10**6, Status.FAIL_ACCURACY)])
def test_integers_may_flip_as_eagers_do_but_not_hold_garbage(garbage, status):
    def forward(x):
        steps = ((x.float() if compiling() else x) * 100).long()
        return steps + garbage * compiling() * (torch.arange(500) == 7)

    assert check(forward, randn(500), dtype="bfloat16").status is status


def test_a_batch_of_one_gets_two_symbolic_sizes():
    result = check(lambda x: x + (len(x) == 5) * compiling(), randn(1, 3), shape="dynamic")
    assert result.reason.endswith("on call 3")


def test_a_sum_that_is_truly_zero_raises_no_false_alarm():
    def forward(x):
        return 1 - (x.flip(0) if compiling() else x).softmax(0).cumsum(0)[-1] * 1.0

    assert {check(forward, randn(16, seed=seed)).status for seed in range(8)} == {Status.PASS}


def test_a_models_own_generator_and_lazy_weights():
    def forward(self, x):
        return self.layer(x) * torch.randn(20, generator=self.generator)

    model = Stateful(forward, layer=nn.LazyLinear(20), generator=torch.Generator())
    assert check(model, randn(4, 3)).resolution < 2e-5


def test_an_alias_that_appears_or_disappears_fails():
    gained = check(lambda x: (x + 1, x if compiling() else x.clone()), randn(3))
    lost = check(lambda x: (x + 1, x.clone() if compiling() else x), randn(3))
    assert "with inputs[0] in the compiled run, but not in eager" in gained.reason
    assert "with inputs[0] in eager, but not in the compiled run" in lost.reason


def test_separate_slices_of_one_buffer_are_no_aliases():
    def forward(x):
        halves = (x.sin(), x.cos())
        return torch.cat(halves, 1).chunk(2, 1) if compiling() else halves

    result = check(forward, randn(4, 4))
    assert result.status is Status.PASS
    assert "output[0] has stride (8, 1), where eager's is (4, 1)" in result.notes


def test_every_call_is_compared():
    def forward(self, x):
        self.calls += 1
        return x + (self.calls == 2) * compiling()

    result = check(Stateful(forward, calls=torch.zeros(())), randn(3), more=[(randn(3),)] * 2)
    assert result.reason.endswith("on call 2")


def test_a_dynamic_cell_is_given_an_odd_second_batch():
    def forward(x):
        return x + (len(x) % 2 if compiling() else 0)

    assert check(forward, randn(4, 3)).status is Status.PASS
    assert check(forward, randn(4, 3), shape="dynamic").reason.endswith("on call 2")


def test_whether_a_size_stayed_symbolic_is_recorded():
    free = check(lambda x: x.sin(), randn(4, 3), more=[(randn(4, 5),)], shape="dynamic")
    assert (free.symbolic, free.counters["unique_graphs"]) == (True, 1)
    fixed = check(lambda x: x + torch.ones(4, 3), randn(4, 3), shape="dynamic")
    assert (fixed.status, fixed.symbolic) == (Status.PASS, False)
    assert "only one size was tried" in fixed.notes[0]


def test_inputs_keep_their_strides_and_shared_memory():
    def forward(whole, part):
        assert part.stride() == (1, 6)
        whole.zero_()
        return part + 1 if compiling() else torch.ones_like(part)

    whole = randn(4, 6)
    result = check(forward, whole, whole[1:, :3].t(), dtype="bfloat16")
    assert (result.status, result.reference) == (Status.PASS, "fp64")


def test_resolution_is_the_smallest_error_that_fails():
    def with_error(error):
        model = Stateful(lambda self, x: self.layer(x) * (1 + error * compiling()), layer=layer)
        return check(model, randn(32, 64))

    layer = nn.Linear(64, 64)
    resolution = with_error(0).resolution
    assert 1e-5 < resolution < 2e-5
    assert with_error(resolution * 0.8).status is Status.PASS
    assert with_error(resolution * 1.2).status is Status.FAIL_ACCURACY


def test_a_multiplier_loosens_the_bound():
    def forward(x):
        return x.sin() * (1.02 if compiling() else 1)

    assert check(forward, randn(999), dtype="bfloat16").status is Status.FAIL_ACCURACY
    assert check(forward, randn(999), dtype="bfloat16", multiplier=30).status is Status.PASS


def test_the_reference_stays_fp64_through_the_models_own_casts():
    x = torch.tensor([1 + 2.0**-40], dtype=torch.float64)
    weight = torch.ones(1, 1)
    with Float64([]):
        results = [x.float(), x.to(torch.bfloat16), x.sum(dtype=torch.float32), x @ weight]
    assert [result.item() for result in results] == [x.item()] * 4


@pytest.mark.parametrize("gradients", [torch.enable_grad, torch.inference_mode])
def test_what_takes_torchs_default_dtype_is_exact_in_the_reference(gradients):
    def made():
        count = torch.arange(1, 8)
        return [
            *(torch.tensor(0.1), torch.as_tensor([[0.1, 1]]), torch.asarray((0.1j, 0.3))),
            *(torch.arange(0, 1, 0.1), torch.linspace(0, 1, 7), torch.full((2,), 0.1)),
            *(torch.hann_window(7), torch.zeros(2).add_(0.1), torch.fft.rfft(count)),
            *(count / 7, count / count.flip(0), count.log(), 0.1**count, 0.1 - count, count * 0.1j),
            *((count > 2) * 0.1, torch.where(count > 2, 0.1, 0.3), count.clamp(min=2.1)),
            *(count.logsumexp(0), *torch.gradient(count**2, spacing=0.3)),
            *(torch.tensor([1, 2]), torch.full((2,), 3), count // 2, count > 2.5),
        ]

    with gradients(), in_float64(Float64([])):
        actual = made()
    torch.set_default_dtype(torch.float64)
    try:
        expected = made()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_missing_fp64_reference_is_reported_and_the_check_still_bites():
    def forward(x):
        assert x.dtype == torch.float32
        return x.sin() * (1.001 if compiling() else 1)

    result = check(forward, randn(9))
    assert (result.status, result.reference) == (Status.FAIL_ACCURACY, "eager")
    assert "cannot run wholly in fp64 (AssertionError" in result.notes[0]


@pytest.mark.parametrize("dtype", ["float32", "amp_bf16"])
def test_randomness_does_not_turn_the_reference_into_noise(dtype):
    def forward(self, x):
        hidden = self.drop(self.layer(x))
        return hidden + torch.randn_like(hidden) + torch.rand(32)

    model = Stateful(forward, layer=nn.Linear(32, 32), drop=nn.Dropout(0.5))
    result = check(model, randn(16, 32), mode="training", dtype=dtype)
    assert result.status is Status.PASS
    assert result.resolution < (2e-5 if dtype == "float32" else 0.02)


def test_a_model_that_asks_for_fresh_seeds_gets_the_same_ones_in_every_run():
    seeds = []

    def forward(x):
        seeds.append(torch.seed())
        return x.sin() + torch.rand(64)

    result = check(forward, randn(64))
    assert result.status is Status.PASS
    assert result.resolution < 2e-5
    assert seeds[0] != seeds[1]


def test_a_gradient_that_is_truly_zero_raises_no_false_alarm():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    result = check(model, randn(4, 3, 9, 9), mode="training", backend="aot_eager_decomp_partition")
    assert result.status is Status.PASS


def test_an_activation_on_a_kink_raises_no_false_alarm():
    def forward(self, x):
        return (self.weight * x - 2 + (8e-7 if compiling() else -8e-7)).relu().sum()

    x = randn(40).abs() + 2
    x[7] = 2 / 1.3
    model = Stateful(forward, weight=nn.Parameter(torch.full((40,), 1.3)))
    assert check(model, x, mode="training").status is Status.PASS


def test_a_scalar_may_be_one_rounding_step_from_an_exact_eager():
    def off_by(steps):
        one = torch.ones(())
        return check(lambda x: x + steps * 2**-7 * compiling(), one, dtype="bfloat16").status

    assert (off_by(1), off_by(2)) == (Status.PASS, Status.FAIL_ACCURACY)


def test_one_lucky_sample_of_noise_raises_no_false_alarm():
    def forward(self, x):
        # Eager cancels exactly; the other order of the same sum leaves a rounding error.
        if compiling():
            return (x + self.large) - self.large
        return torch.stack([self.large, -self.twin, x], -1).cumsum(-1)[:, -1]

    large = randn(50) * 100
    model = Stateful(forward, large=nn.Parameter(large), twin=nn.Parameter(large.clone()))
    assert check(model, randn(50, seed=1) * 0.01).status is Status.PASS


@pytest.mark.parametrize(
    ("wobble", "status"), [(1e-4, Status.PASS), (0.5, Status.EAGER_TWO_RUNS_DIFFER)]
)
def test_unsteady_eager_widens_the_noise_until_it_is_too_unsteady(wobble, status):
    unseeded = np.random.default_rng(0)
    draw = torch.compiler.disable(lambda x: torch.tensor(unseeded.normal(size=999), dtype=x.dtype))
    assert check(lambda x: x.sin() + wobble * draw(x), randn(999)).status is status


def test_what_cannot_be_compared_is_reported():
    handle = object()
    partly = check(lambda x: (x.sin(), handle), randn(3))
    assert (partly.status, partly.notes) == (
        Status.PASS,
        ["output[1] was not compared: it is a object"],
    )
    assert check(lambda x: (x.sin(), handle)[1], randn(3)).status is Status.EAGER_1ST_RUN_FAIL
    assert "no finite element" in check(lambda x: (x.sin(), x / 0), randn(3)).notes[0]
    assert "NaN" in check(lambda x: x * torch.nan, randn(3)).reason


def test_a_model_that_cannot_be_copied_is_built_again():
    model = Stateful(lambda self, x: x.sin(), lock=threading.Lock())
    assert check(model, randn(3)).status is Status.PASS


@pytest.mark.parametrize(("fault", "status"), [(0, Status.PASS), (1, Status.FAIL_ACCURACY)])
def test_runs_share_no_state_when_the_same_uncopyable_model_is_built_again(fault, status):
    def forward(self, x):
        self.total.add_(x + (fault if compiling() else 0))
        return self.total * 2

    model = Stateful(forward, total=torch.zeros(3), guards={"ready": threading.Event()})
    assert check(model, randn(3)).status is status
    assert model.total.dtype == torch.float32 and not model.total.any()


@pytest.mark.parametrize(("fault", "status"), [(0, Status.PASS), (0.01, Status.FAIL_ACCURACY)])
def test_runs_take_turns_with_a_model_that_can_be_neither_copied_nor_built_again(fault, status):
    class Singleton(torch.nn.Linear):
        calls = 0

        def __deepcopy__(self, memo):
            return self

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * (self.calls + fault * compiling())

    result = check(Singleton(3, 2), randn(4, 3), shape="dynamic", mode="training")
    assert (result.status, result.reference) == (status, "fp64")


@pytest.mark.parametrize("protocol", ["strict", "upstream"])
@pytest.mark.parametrize("returned", [lambda y: y[:0], lambda y: None, lambda y: {"none": [y[:0]]}])
def test_an_output_with_no_element_is_not_a_pass(returned, protocol):
    result = check(lambda x: returned(x.sin()), randn(3), protocol=protocol)
    assert result.status is Status.EAGER_1ST_RUN_FAIL
    assert "no element" in result.reason


def test_an_empty_output_is_a_note_beside_something_that_was_compared():
    for function in (lambda x: (x[:0] + 1, x.sin()), lambda x: (x.sin_()[:0] + 1,)):
        result = check(function, randn(3))
        assert result.status is Status.PASS
        assert result.notes == ["output[0] has no element, so only its shape was compared"]


def test_the_first_of_many_compilations_still_counts():
    class Layer(torch.nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x + self.number

    layers = torch.nn.Sequential(*(Layer() for _ in range(70)))
    for number, layer in enumerate(layers):
        layer.number = number

    def forward(self, x):  # Only the first graph has a symbolic size.
        total = x.sum(0)
        torch._dynamo.graph_break()
        return self.run(total)

    model = Stateful(forward, run=torch.nn.Sequential(layers))
    result = check(model, randn(4, 3), shape="dynamic")
    assert (result.counters["unique_graphs"], result.symbolic) == (71, True)


def test_nothing_compiled_is_not_a_pass():
    assert check(torch.compiler.disable(lambda x: x.sin()), randn(3)).status is Status.NOT_COMPILED


@pytest.mark.parametrize(
    ("failing_call", "error", "status"),
    [
        (0, ValueError("mine"), Status.EAGER_1ST_RUN_FAIL),
        (2, ValueError("mine"), Status.EAGER_2ND_RUN_FAIL),
        (6, ValueError("mine"), Status.FAIL_TO_RUN),
        (6, torch.OutOfMemoryError("card full"), Status.OOM),
        (6, OSError(28, "No space left on device"), Status.INFRA_ERROR),
        (0, ImportError("libGL.so.1: cannot open shared object file"), Status.INFRA_ERROR),
        (0, ConnectionError("hub down"), Status.INFRA_ERROR),
        (0, URLError("hub down"), Status.INFRA_ERROR),
        *(
            (6, type(name, (Exception,), {})("mine"), Status.FAIL_TO_RUN)
            for name in ("Skipped", "HTTPError", "OutOfMemoryError", "BrokenEnvironment")
        ),
    ],
)
def test_an_exception_is_blamed_on_its_phase_or_on_the_machine(failing_call, error, status):
    calls = itertools.count()

    @torch.compiler.disable
    def maybe_raise():
        if next(calls) == failing_call:
            raise error

    result = check(lambda x: (x.sin(), maybe_raise()), randn(3))
    assert result.status is status
    assert type(error).__name__ in result.reason


@pytest.mark.parametrize(("fault", "status"), [(0, Status.PASS), (1e-3, Status.FAIL_ACCURACY)])
def test_a_warm_cache_that_is_filled_again_has_a_reference(fault, status):
    def forward(self, x):
        self.cache[0] = x + fault if compiling() else x + 1000 - 1000
        return x + 1

    model = Stateful(forward, cache=torch.zeros(4, 64))
    model(randn(64, seed=1))
    assert check(model, randn(64, seed=1)).status is status


def test_an_error_at_the_second_size_says_that_the_first_ran():
    def baked(x):
        return x.view(4, 3) if compiling() else x

    result = check(lambda x: baked(x) + 1, randn(4, 3), more=[(randn(5, 3),)])
    assert result.status is Status.FAIL_TO_RUN
    assert result.notes == ["the first call ran; it was call 2 that raised"]
