"""The first NaN or infinity of a job is traced to its kernel, even on a call that is not due."""

import contextlib

import pytest
import torch
from torch import nn

from pytest_inductor_accuracy import watch_compiled
from pytest_inductor_accuracy.kernels.live import unchecked_call
from tests.watch.jobs import train
from tests.watch.spoiling import spoiling_a_kernel
from tests.watch.test_unnoticed import calls, noisy_double, unwatched


def first_note(job, **sampling):
    with pytest.warns(UserWarning, match="note: "), watch_compiled(**sampling) as watched:
        job()
    return watched.notes[0]


class Lengths(nn.Module):
    """The gradient of a length of zero is NaN."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8)

    def forward(self, x):
        hidden = nn.functional.dropout(self.first(x).tanh(), 0.25)
        lengths = hidden.square().sum(1).sqrt()
        return (lengths + self.norm(hidden).mean(1)).log1p()


def train_lengths():
    torch.manual_seed(0)
    model = Lengths()
    compiled = torch.compile(model)
    for step in range(1, 8):
        batch = torch.randn(6, 8) * 4
        batch[2] *= step != 6
        compiled(batch).sum().backward()
    return model.norm.running_mean.tolist(), torch.get_rng_state().tolist()


def logarithms(bad_call, function=lambda x: torch.log(x) * 2):
    compiled = torch.compile(function)
    return lambda: [
        compiled(torch.full((70,), -1.0 if n == bad_call else 1.0)) for n in range(1, 9)
    ]


@pytest.mark.parametrize("call", [1, 7])
def test_a_nan_of_the_models_own_is_named_and_is_no_failure(call):
    note = first_note(logarithms(call))
    assert note.startswith("kernel cpp_fused_log_mul_0 made a NaN from finite inputs, ")
    assert f"on call {call} of " in note and "fp64 makes it too" in note
    assert "operators: aten.log;" in note and "test_first_nan.py:" in note


def test_a_nan_in_a_backward_pass_that_is_not_due_is_named_and_the_job_notices_nothing():
    plain, seen = unwatched(train_lengths), []
    note = first_note(lambda: seen.append(train_lengths()))
    assert seen == [plain]
    assert "on call 6 of the backward graph of forward" in note and "fp64 makes it too" in note
    assert "aten.sqrt" in note or "aten.div" in note


def test_an_overflow_is_told_from_what_fp64_makes_too():
    compiled = torch.compile(lambda x: x.exp())
    note = first_note(lambda: [compiled(torch.full((70,), n * 20.0)) for n in range(1, 7)])
    assert "made an infinity from finite inputs, on call 5 " in note
    assert "fp64 does not make it, but eager does, so float32" in note


def test_an_earlier_infinity_hides_no_nan_and_a_mask_no_infinity():
    compiled = torch.compile(lambda x: (x.log(), x.masked_fill(x < 9, -torch.inf)))
    with pytest.warns(UserWarning, match="note: "), watch_compiled() as watched:
        [compiled(torch.full((70,), x)) for x in (1.0, 1.0, 1.0, 0.0, 0.0, -1.0)]
    infinity, nan = watched.notes
    assert "made an infinity from finite inputs, on call 4 " in infinity
    assert "made a NaN from finite inputs, on call 6 " in nan


def test_a_nan_in_an_update_is_named():
    weight, step = torch.ones(70), torch.compile(lambda w, g: w.add_(g / g.abs()) is None)
    note = first_note(lambda: [step(weight, torch.full((70,), 4.0 - n)) for n in range(1, 7)])
    assert "made a NaN from finite inputs, on call 4 " in note and "aten.div" in note


def test_a_nan_that_neither_eager_nor_fp64_makes_is_a_wrong_kernel():
    with (
        spoiling_a_kernel(factor=torch.nan, when=lambda call: call > 4),
        pytest.raises(AssertionError, match=r"disagrees on NaN .* on call 5 of forward"),
        watch_compiled(),
    ):
        train(steps=6)


def test_the_infinities_of_a_mask_and_a_nan_that_is_dropped_are_not_reported():
    def masked(x):
        safe = torch.where(x > 0, x.sqrt() @ torch.eye(8), 0).nan_to_num()
        return safe.masked_fill(x < 0, -torch.inf)

    compiled = torch.compile(masked)
    with watch_compiled() as watched:
        for _ in range(6):
            compiled(torch.randn(8, 8))
    assert watched.notes == []


def test_a_nan_that_comes_in_with_the_inputs_is_said_to():
    compiled = torch.compile(torch.tanh)
    note = first_note(lambda: [compiled(torch.full((5,), x)) for x in (1.0, 1.0, 1.0, torch.nan)])
    assert note.startswith("a NaN was among the inputs, on call 4 of ")


@pytest.mark.parametrize("on_a_card", [False, True])
def test_a_call_that_cannot_be_made_again_is_named_with_the_way_to_its_kernel(
    monkeypatch, on_a_card
):
    def function(x):
        return torch.log(x) * 2 if on_a_card else noisy_double(torch.log(x) * 2)

    calls.clear()
    with monkeypatch.context() if on_a_card else contextlib.nullcontext() as patch:
        if on_a_card:
            patch.setattr(unchecked_call, "_is_read_at_once", lambda tensor: False)
        note = first_note(logarithms(7, function))
    assert note.startswith("a NaN came out of call 7 of ") and note.endswith("`every` at 7")
    assert len(calls) == 8 * (not on_a_card)
    assert first_note(logarithms(7, function), every=7).startswith("kernel cpp_fused_log_mul_")
