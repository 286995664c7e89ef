"""Exploring finds faults that the given calls do not reach, and names the simplest trigger."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_inductor_accuracy import Workload, assert_compiles_accurately
from pytest_inductor_accuracy.check.check_options import CheckOptions
from pytest_inductor_accuracy.check.explore import candidates, changes
from pytest_inductor_accuracy.check.explore.sizes import Sizes
from pytest_inductor_accuracy.check.explore.trials import Bench, Fate
from pytest_inductor_accuracy.check.phases import announce_nothing
from pytest_inductor_accuracy.check.pipeline import check_workload, open_subject
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.signatures import failure_cause
from pytest_inductor_accuracy.core.variation import Call, Change, Variation
from pytest_inductor_accuracy.core.workload import Loaded
from tests.check.generated_code import after_the_tanh_kernel
from tests.checking import Stateful, check, compiling, randn, wrong_when

on_the_torch_with_these_faults = pytest.mark.skipif(
    torch.__version__.partition("+")[0] != "2.14.1", reason="another torch may not have them"
)


def explored(model, *inputs, backend=None, explore=True, seed=1, **config):
    config = Configuration(backend="eager", explore=explore, **config)
    options = CheckOptions(config, seed, backend_function=backend)
    return check_workload(Workload(model, inputs), options)


def halved(x):
    return x / 2 + 1


def shared_start(x, y):
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


TRIGGERS = {
    "dimension 1 of input 0 at size 17": lambda x: x.shape[1] == 17,
    "dimension 0 of input 0 at size 1": lambda x: len(x) == 1,
    "input 0 transposed": lambda x: x.stride(0) == 1 < x.stride(1),
    "input 0 sliced with a step": lambda x: x.stride(1) == 2,
    "input 0 sliced at an offset": lambda x: x.storage_offset() == 1,
    "input 0 expanded along its first dimension": lambda x: x.stride(0) == 0,
    "input 0 with rows of zeros": lambda x: bool(x.any() and not x.any(1).all()),
    "input 0 with ties": lambda x: bool(x.any(1).all()) and len(x.unique()) < x.numel() / 2,
    "input 0 times 1e4": lambda x: x.abs().max() > 1e4,
    "input 0 times 1e-9": lambda x: 0 < x.abs().max() < 1e-7,
}


@pytest.mark.parametrize("words", TRIGGERS)
def test_a_fault_that_the_given_input_misses_is_found_and_shrunk(words):
    backend = wrong_when(TRIGGERS[words])
    assert explored(halved, randn(6, 10), backend=backend, explore=False).status is Status.PASS
    result = explored(halved, randn(6, 10), backend=backend)
    assert result.status is Status.FAIL_ACCURACY
    assert result.reason.endswith(f"; trigger: {words}, on call 1")
    assert failure_cause(result) == "fail_accuracy: an output has wrong values"
    assert Result.from_dict(result.to_dict()).trigger == result.trigger


@pytest.mark.parametrize(
    ("words", "condition"),
    [
        ("as the same tensor", lambda x, y=None: y is None),
        ("overlapping in memory", lambda x, y=None: y is not None and shared_start(x, y)),
    ],
)
def test_inputs_that_share_memory(words, condition):
    inputs = randn(4, 6), randn(4, 6, seed=1)
    result = explored(lambda x, y: x * y, *inputs, backend=wrong_when(condition))
    assert str(result.trigger) == f"input 0 and input 1 {words}, on call 1"


def test_the_ends_of_an_integers_range():
    backend = wrong_when(lambda x: bool((x == -128).any()))
    result = explored(halved, torch.arange(12, dtype=torch.int8), backend=backend)
    assert str(result.trigger) == "input 0 at the ends of its dtype, on call 1"


def test_a_size_beyond_the_graphs_own_guard():
    def model(x):
        return x * (1.01 if compiling() and 700 < len(x) < 704 else 1.0) + 1

    assert str(explored(model, randn(6)).trigger) == "dimension 0 of input 0 at size 701, on call 1"


def test_a_size_is_shrunk_to_the_nearest_that_fails():
    result = explored(halved, randn(10), backend=wrong_when(lambda x: len(x) > 12))
    assert str(result.trigger) == "dimension 0 of input 0 at size 13, on call 1"


def test_a_layout_that_is_wrong_only_with_a_tail():
    backend = wrong_when(lambda x: x.stride(0) == 1 < x.stride(1) and len(x) % 8 == 1 < len(x))
    words = str(explored(halved, randn(8, 16), backend=backend).trigger)
    assert "input 0 transposed" in words and "dimension 0 of input 0 at size" in words


def test_values_that_need_a_graph_of_their_own():
    def model(x):
        return x * (1.01 if compiling() else 1.0) + 1 if x.abs().max() > 50 else x + 1

    assert str(explored(model, randn(6)).trigger) == "input 0 times 100, on call 1"


def test_a_wrong_side_of_a_boundary_is_not_taken_for_rounding():
    result = explored(lambda x: (x > 1 if compiling() else x >= 1, x * 2), randn(6, 10))
    assert str(result.trigger) == "input 0 with ties, on call 1"


def fate_of(model, inputs, *made, backend="aot_eager", **config):
    options = CheckOptions(Configuration(backend=backend, **config))
    with open_subject(lambda: Loaded(Workload(model, inputs)), options) as given:
        bench = Bench(
            given, Result(Status.PASS, reference="fp64"), announce_nothing, lambda _: None
        )
        return bench.try_alone(Variation((Call(made),))).fate


def written_into(x, cache):
    cache[:, :4] = x
    return cache * 2


def newton_root(square):
    root = torch.ones_like(square)
    while (root * root - square.abs()).abs().max() > 1e-4:
        root = (root + square.abs() / root) / 2
    return root


def normalised(x):
    if not compiling():
        return functional.layer_norm(x, x.shape[-1:])
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


FIRST, BOTH = ("[0]",), ("[0]", "[1]")


@pytest.mark.parametrize(
    ("model", "shapes", "change", "fate"),
    [
        (written_into, [(6, 4), (6, 5)], Change("overlapping in memory", BOTH), Fate.REFUSED),
        (
            lambda x, y: x.mul_(2) + y,
            [(6,), (6,)],
            Change("overlapping in memory", BOTH),
            Fate.PASSED,
        ),
        (
            lambda x: x.masked_fill_(x.isnan(), 0) * 2,
            [(6, 4)],
            Change("expanded along its first dimension", FIRST),
            Fate.REFUSED,
        ),
        (newton_root, [(64,)], Change("times 1e4", FIRST), Fate.REFUSED),
    ],
)
def test_what_cannot_be_judged_is_dropped(model, shapes, change, fate):
    assert fate_of(model, [randn(*shape) for shape in shapes], change) is fate


@pytest.mark.parametrize("width", [7, 333, 3000])
def test_a_normalisation_of_equal_values_is_no_alarm(width):
    fate = fate_of(normalised, [randn(6, width)], Change("all equal", FIRST))
    assert fate in (Fate.PASSED, Fate.ILL_CONDITIONED)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_elements_that_no_rounding_takes_across_a_cut_fail(dtype):
    def filtered(x):
        return x.masked_fill(torch.arange(len(x)) < 100 + 2 * compiling(), -torch.inf)

    assert fate_of(filtered, [randn(500)], Change("times 100", FIRST), dtype=dtype) is Fate.FAILED


@pytest.mark.parametrize(("offset", "fate"), [(1e-7, Fate.ILL_CONDITIONED), (1, Fate.FAILED)])
def test_a_nan_is_dropped_only_if_rounding_can_make_it(offset, fate):
    def root(x):
        inside = torch.cat([x, -x], -1).double().sum(-1).float() + offset
        return (inside * (-1 if compiling() else 1)).sqrt()

    assert fate_of(root, [randn(9, 4)], Change("all positive", FIRST)) is fate


def test_equal_values_get_no_room_that_the_model_does_not_need():
    def model(x):
        return x.float() * (1.08 if compiling() else 1.0)

    assert (
        fate_of(model, [randn(2000)], Change("all equal", FIRST), dtype="bfloat16") is Fate.FAILED
    )


def test_a_kernel_must_give_an_exact_zero_exactly():
    model = nn.Sequential(nn.Tanh(), nn.Linear(8, 8))
    with after_the_tanh_kernel("rest[0].add_(1e-9)"):
        fate = fate_of(model, [randn(4, 8)], Change("all zero", FIRST), backend="inductor")
    assert fate is Fate.FAILED


def test_a_users_own_marks_stay_on_a_changed_input():
    inputs = [randn(4, 6), randn(4, 6)]
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    assert fate_of(torch.mul, inputs, Change("transposed", FIRST)) is Fate.PASSED


def test_a_fault_of_the_fifth_call():
    def backend(graph, example_inputs):
        calls = []
        return wrong_when(lambda x: calls.append(1) or len(calls) > 4)(graph, example_inputs)

    trigger = explored(halved, randn(4), backend=backend).trigger
    assert str(trigger) == "the given inputs, on calls 1, 2, 3, 4 and 5"


def test_a_fault_on_the_way_back_to_an_earlier_size():
    def backend(graph, example_inputs):
        seen = []

        def is_back(x):
            seen.append(len(x))
            return len(x) in seen[:-1] and seen[-2] != len(x)

        return wrong_when(is_back)(graph, example_inputs)

    calls = explored(halved, randn(4), backend=backend).trigger.calls
    assert len(calls) > 2 and calls[-1] in calls[:-2] and calls[-1] != calls[-2]


@pytest.mark.parametrize(
    ("mode", "words", "condition"),
    [
        ("inference", "in train mode", lambda self: self.training),
        ("training", "in eval mode", lambda self: not self.training),
        ("inference", "with gradients", lambda self: torch.is_grad_enabled()),
        ("training", "without gradients", lambda self: not torch.is_grad_enabled()),
    ],
)
def test_the_other_mode_and_gradients(mode, words, condition):
    def forward(self, x):
        return self.layer(x) * (1.01 if compiling() and condition(self) else 1.0)

    result = explored(Stateful(forward, layer=nn.Linear(4, 4)), randn(3, 4), mode=mode)
    assert result.status is Status.FAIL_ACCURACY
    assert str(result.trigger).startswith(words)


def test_an_error_is_reported_unless_a_wrong_value_is_found_too():
    def raising(x):
        if not x.any():
            raise RuntimeError("no kernel")

    result = explored(halved, randn(4), backend=wrong_when(raising))
    assert result.status is Status.FAIL_TO_RUN
    assert result.reason == "RuntimeError: no kernel; trigger: input 0 all zero, on call 1"
    result = explored(halved, randn(4), backend=wrong_when(lambda x: raising(x) or len(x) == 33))
    assert result.status is Status.FAIL_ACCURACY


def test_a_fault_at_extreme_values_gives_way_to_one_at_ordinary_ones():
    def is_extreme(x):
        return x.abs().max() > 1e15

    backend = wrong_when(lambda x: is_extreme(x) or len(x) == 33)
    assert "size 33" in str(explored(halved, randn(4), backend=backend).trigger)


@pytest.mark.slow
def test_a_pass_says_what_was_tried_and_dropped_and_repeats_exactly():
    def model(ids, x):
        # Far from zero, this way to a variance cancels, and eager's own result means nothing.
        return functional.one_hot(ids, 5), x.square().mean() - x.mean().square()

    first, again = (explored(model, torch.arange(5), randn(64)) for _ in range(2))
    assert first.status is Status.PASS
    record = first.exploration
    assert record == again.exploration and str(record) in first.notes
    assert "input 0 at the ends of its dtype, on call 1" in record.refused
    assert "input 1 plus 1000, on call 1" in record.ill_conditioned
    assert "input 1 times 100, on call 1" in record.tried
    assert record.compilations <= 36


def test_a_value_that_happens_to_cancel_is_no_alarm():
    """Eager's order of adding happens to be exact here. The other is as right, and is not."""

    def total(x):
        return (x[0] + x[2]) + x[1] if compiling() else x.sum()

    given = torch.tensor([1.7, -1.2, -0.499])
    assert fate_of(total, [given], Change("contiguous", FIRST)) is Fate.PASSED


def test_dimensions_that_belong_together_change_together():
    weight = randn(8, 2)
    tensors = {"[0]": randn(1, 8, 8), "[1]": torch.ones(1, 8), "[2]": randn(6)}

    def model(x, mask, pairs):
        return (x @ weight)[mask.bool()], pairs.view(-1, 3)

    def accepts(made):
        with open_subject(
            lambda: Loaded(Workload(model, list(tensors.values()))), CheckOptions()
        ) as given:
            (inputs,) = changes.varied(given, Variation((Call(made),))).calls
        try:
            return bool(model(*inputs))
        except (RuntimeError, IndexError):
            return False

    assert {axis.places: axis.accepted for axis in Sizes(tensors, accepts, 10**6).axes} == {
        (("[0]", 0), ("[1]", 0)): 3,
        (("[0]", 1), ("[1]", 1)): 9,
        (("[2]", 0),): 12,
    }


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.complex64, torch.uint8, torch.bool]
)
@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 3, 4, 4)])
def test_each_change_keeps_the_form_and_a_layout_the_values(dtype, shape):
    inputs = [(3 * randn(shape, seed=seed).abs()).to(dtype) for seed in (0, 1)]
    inputs[1].requires_grad_(dtype == torch.float32)
    workload = Workload(lambda **named: None, {"x": inputs[0], "rest": [inputs[1], "text"]})
    options = CheckOptions(Configuration(dtype="as_given"))
    with open_subject(lambda: Loaded(workload), options) as given:
        tensors = changes.changeable_tensors(given.calls[0])
        kinds = candidates.layouts_of_all, candidates.values_of_all, candidates.sharing
        for made in (each for kind in kinds for each in kind(tensors)):
            (call,) = changes.varied(given, Variation((Call(made),))).calls
            for old, new in zip(inputs, [call["x"], call["rest"][0]], strict=True):
                assert (new.shape, new.dtype, new.is_leaf) == (old.shape, old.dtype, True), made
                if made[0].how in changes.LAYOUTS.keys() - changes.EXPANDED.keys():
                    assert new.equal(old), made
            assert call["rest"][0].requires_grad == (dtype == torch.float32)
        assert given.calls[0]["x"].equal(inputs[0])


class Phase:
    pass


class PingPong(nn.Module):
    """Dynamo does not guard which object an attribute holds: pytorch/pytorch#196173."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.ping, self.pong = Phase(), Phase()
        self.phase = self.ping

    def forward(self, x):
        if self.phase is self.ping:
            self.phase = self.pong
            return self.first(x)
        self.phase = self.ping
        return self.second(x)


@on_the_torch_with_these_faults
def test_state_in_a_plain_object_earns_a_third_call():
    assert check(PingPong(), randn(4, 8)).reason.endswith("on call 3")
    trigger = explored(PingPong(), randn(4, 8)).trigger
    assert str(trigger) == "the given inputs, on calls 1, 2 and 3"


def test_a_model_with_state_gets_four_calls_and_another_two():
    def counting(self, x):
        self.count += 1
        return x * self.count

    def full_after_two(self, x):
        self.slots[int(self.count)] = x
        return counting(self, x)

    def calls_of(forward):
        calls = []
        model = Stateful(forward, count=torch.zeros(()), slots=torch.zeros(2, 3))
        result = explored(
            model, randn(3), backend=wrong_when(lambda *_: calls.append(1)), explore=False
        )
        assert result.status is Status.PASS
        return len(calls), result.notes

    assert calls_of(counting) == (4, [])
    assert calls_of(lambda self, x: x + self.count) == (2, [])
    assert "calls to check that raised (IndexError" in calls_of(full_after_two)[1][0]


@on_the_torch_with_these_faults
def test_the_one_call_finds_a_real_fault_and_names_its_trigger():
    """An unused output's 0 x inf spoils a row of the gradient: pytorch/pytorch#131794."""
    with pytest.raises(
        AssertionError, match=r"NaN .*; trigger: input 0 with rows of zeros, on call 1"
    ):
        assert_compiles_accurately(
            lambda x: (x.sum(-1), x.square().sum(-1).sqrt()),
            (randn(4, 8).requires_grad_(),),
            loss=lambda outputs: outputs[0].square().sum(),
            mode="training",
            backend="aot_eager",
            explore=True,
        )


@on_the_torch_with_these_faults
def test_a_variation_gets_the_kernel_check():
    """A uint8 minimum counts a vector's unused lanes as zeros: pytorch/pytorch#191499."""
    images = torch.randint(256, (4, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    result = check(lambda x: x.flatten(1).amin(1), images, backend="inductor", explore=True)
    assert result.status is Status.FAIL_ACCURACY
    assert result.trigger and "amin" in result.kernel


def test_a_known_trigger_is_tried_alone_and_the_search_follows_only_if_it_passes():
    calls = []

    def backend(graph, inputs):
        def run(*args):
            calls.append(args)
            return [each * 1.01 if args[-1].stride(0) == 1 else each for each in graph(*args)]

        return run

    def check_with(trigger):
        calls.clear()
        config = Configuration(backend="eager", explore=True)
        options = CheckOptions(config, 1, backend_function=backend, trigger=trigger)
        return check_workload(Workload(halved, (randn(4, 3),)), options), len(calls)

    found, calls_of_the_search = check_with(None)
    again, calls_of_the_trigger = check_with(found.trigger)
    assert (again.status, again.trigger) == (Status.FAIL_ACCURACY, found.trigger)
    assert again.exploration is None and calls_of_the_trigger < calls_of_the_search / 2
    assert check_with(Variation((Call(),)))[0].trigger == found.trigger
