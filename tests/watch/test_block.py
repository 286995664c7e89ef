"""`watch_compiled`: what it finds, what it says, and which calls it checks."""

import contextlib
import gc
import subprocess
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch

from pytest_inductor_accuracy import assert_compiles_accurately, watch_compiled
from pytest_inductor_accuracy.core.sampling import Sampling
from pytest_inductor_accuracy.kernels.live.call_counter import MOST_SHAPES, CallCounter
from pytest_inductor_accuracy.kernels.rewrites import Rewrites
from tests.check.faults import scaling_the_first, wrong_lowering
from tests.watch.jobs import Net, records, train
from tests.watch.spoiling import spoiling_a_kernel

aten = torch.ops.aten


def test_a_pass_names_its_graphs_and_says_how_much_was_checked():
    with watch_compiled(first=1, every=3) as watched:
        train(steps=7)
    assert (watched.kernel_coverage, watched.notes) == (1, [])
    assert 1e-5 <= watched.kernel_resolution < 2e-5
    assert "no result is off by more than 1." in watched.summary
    assert "forward (jobs.py:15): 3 of 7 calls, and its rewrites" in watched.summary
    assert "the backward graph of forward (jobs.py:15): 3 of 7 calls" in watched.summary
    assert list(Path().iterdir()) == []


def test_a_wrong_kernel_is_named_with_its_line_and_a_script_that_shows_it():
    def job():
        train(steps=1)
        stored.extend(records())  # It is on the disk before the block ends.

    stored = []
    with (
        pytest.raises(AssertionError) as raised,
        wrong_lowering(aten.tanh.default),
        watch_compiled() as watched,
    ):
        job()
    (record,) = stored
    assert watched.summary == str(raised.value)
    assert watched.summary.startswith(f"fail_accuracy: kernel {record['kernel']} leaves buf")
    assert "tanh" in record["kernel"] and "operators: aten.tanh" in watched.summary
    assert "jobs.py:16" in watched.summary and "on call 1 of forward" in watched.summary
    (script,) = Path().glob("accuracy-results/*/diagnoses/**/kernel.py")
    assert str(script) in watched.summary and list(Path().glob("accuracy-results/*/report.html"))
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.split(":")[0]) == (1, "REPRODUCED")


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_a_kernel_that_goes_wrong_later_is_found_on_the_next_call_that_is_due(kind):
    spoilt = []
    with (
        spoiling_a_kernel(kind, when=lambda call: call > 3, tell=spoilt.append),
        pytest.raises(AssertionError) as raised,
        watch_compiled(first=2, every=5),
    ):
        train(steps=6)
    (record,) = records()
    assert (record["kernel"], record["failure"]["step"]) == (spoilt[0].split()[1], 5)
    assert ("in the backward pass" in str(raised.value)) == (kind == "backward")


@pytest.mark.parametrize("calls_backward", [True, False])
def test_a_wrong_rewrite_is_found_whether_or_not_a_backward_pass_comes(calls_backward):
    def job():
        output = torch.compile(Net())(torch.randn(12, 16))
        if calls_backward:
            output.sum().backward()
            stored.extend(records())

    stored, wrong = [], pytest.raises(AssertionError, match="a rewrite changed the values of the g")
    with wrong, scaling_the_first(aten.tanh.default), watch_compiled():
        job()
    assert [each["failure"]["kind"] for each in stored] == ["wrong_rewrite"] * calls_backward


def test_a_wrong_rewrite_of_the_backward_graph_is_found():
    with (
        pytest.raises(AssertionError, match="a rewrite changed the values of the backward graph"),
        scaling_the_first(aten.mm.default),
        watch_compiled(),
    ):
        train(steps=1)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_large_activations_are_kept_in_float32_unless_the_graphs_then_differ(is_wrong):
    exact = mock.patch.object(
        Rewrites, "first_difference", autospec=True, side_effect=Rewrites.first_difference
    )
    fault = scaling_the_first(aten.mm.default) if is_wrong else contextlib.nullcontext()
    with exact as runs, fault, contextlib.suppress(AssertionError), watch_compiled() as watched:
        torch.compile(Net())(torch.randn(256, 16)).sum().backward()
    assert runs.call_count == is_wrong
    assert watched.summary.startswith("fail_accuracy: a rewrite" if is_wrong else "pass")


def test_each_new_shape_is_checked():
    compiled = torch.compile(torch.tanh, dynamic=True)
    with watch_compiled(first=1) as watched:
        for size in (5, 5, 6, 5, 7, 6):
            compiled(torch.randn(size))
    assert watched.summary.startswith("pass: 3 of 6 calls of 1 graph were checked")


def test_a_million_calls_at_ever_new_shapes_take_few_checks_and_no_more_memory():
    counter = CallCounter(Sampling(first=1, every=100_000), [1])
    due = [size for size in range(1, 10**6 + 1) if counter.count([size], may_check=True)]
    late = {*(2**power for power in range(7, 20)), *range(100_000, 10**6 + 1, 100_000)}
    assert set(due) == {*range(1, MOST_SHAPES + 2), *late}
    assert sum(map(sys.getsizeof, vars(counter).values())) < 10_000


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it takes a thousand calls to settle there")
def test_checked_calls_leave_nothing_behind():
    compiled = torch.compile(Net())

    def held_after(steps):
        for _ in range(steps):
            compiled(torch.randn(12, 16)).sum().backward()
        gc.collect()
        getattr(sys, "_clear_internal_caches", sys.__dict__.get("_clear_type_cache"))()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return tensors, tracemalloc.get_traced_memory()[0]

    with watch_compiled(every=5):
        held_after(10)
        tracemalloc.start()
        try:
            (tensors, memory), (more_tensors, more_memory) = held_after(10), held_after(100)
        finally:
            tracemalloc.stop()
    assert more_tensors <= tensors and more_memory - memory < 5_000


def test_a_block_that_compiles_nothing_does_not_pass():
    with pytest.raises(AssertionError, match="nothing was checked"), watch_compiled() as watched:
        train(backend="eager")
    assert watched.kernel_coverage is None


def test_a_graph_from_before_is_said_not_to_be_watched_but_one_from_an_earlier_block_is():
    early, x = torch.compile(lambda x: x.tanh()), torch.randn(5)
    late = torch.compile(lambda x: x.tanh())
    early(x)
    with (
        pytest.raises(AssertionError, match=r"(?s)^unchecked: .*before the watching began"),
        watch_compiled(),
    ):
        early(x)
    with pytest.warns(UserWarning, match="was not watched"), watch_compiled() as watched:
        early(x), late(x)
    assert watched.kernel_coverage == 0.5
    with watch_compiled() as watched:
        late(x)
    assert watched.kernel_coverage == 1


def test_a_cpp_wrapper_is_said_not_to_be_watched():
    with (
        pytest.raises(AssertionError, match=r"(?s)^unchecked: .*has a C\+\+ wrapper"),
        watch_compiled(),
    ):
        torch.compile(torch.tanh, options={"cpp_wrapper": True})(torch.randn(5))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="an error has no notes")
def test_the_blocks_own_error_comes_through_with_the_finding_as_a_note():
    def diverge():
        train(steps=1)
        raise KeyError("diverged")

    with pytest.raises(KeyError) as raised, wrong_lowering(aten.tanh.default), watch_compiled():
        diverge()
    assert "fail_accuracy: kernel " in raised.value.__notes__[0]


def test_blocks_nest_and_the_one_call_is_left_to_itself():
    with watch_compiled() as outer:
        with watch_compiled() as inner:
            train(steps=1)
        with pytest.raises(AssertionError), wrong_lowering(aten.tanh.default):
            assert_compiles_accurately(torch.tanh, (torch.randn(5),))
        torch.compile(torch.tanh)(torch.randn(5))
    assert "of 2 graphs" in inner.summary and "3 of 3 calls of 3 graphs" in outer.summary


@pytest.mark.parametrize(
    ("keywords", "error"),
    [({"first": 0}, ValueError), ({"every": -1}, ValueError), ({"every": 2.5}, TypeError)],
)
def test_a_wrong_argument_is_refused_at_once(keywords, error):
    with pytest.raises(error, match=f"^{next(iter(keywords))} must be"):
        watch_compiled(**keywords)
