"""A watched job gives the same bits, has the same side effects, and outlives any error of ours."""

import contextlib
import gc
import logging
import random
import threading
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.utils.checkpoint import checkpoint

from pytest_inductor_accuracy import watch_compiled
from pytest_inductor_accuracy.kernels import room
from pytest_inductor_accuracy.kernels.watching.judging import Judge
from pytest_inductor_accuracy.watch import self_test
from tests.check.faults import wrong_lowering
from tests.watch.jobs import Net, train

OURS = "pytest_inductor_accuracy."
calls = []


@torch.library.custom_op("watched::noisy_double", mutates_args=())
def noisy_double(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.dtype)
    return 2 * x + torch.rand_like(x)


noisy_double.register_fake(torch.empty_like)
noisy_double.register_autograd(lambda context, gradient: noisy_double(gradient))


class WithCustomOperator(Net):
    def forward(self, x):
        return noisy_double(super().forward(x))


def unwatched(job):
    torch.compiler.reset()
    try:
        return job()
    finally:
        torch.compiler.reset()


def test_the_bits_the_random_state_and_the_calls_of_custom_operators_are_the_same():
    def job():
        calls.clear()
        random.seed(0)
        torch.manual_seed(0)
        return train(model=WithCustomOperator()), list(calls), random.random()

    plain = unwatched(job)
    with watch_compiled(every=1) as watched:
        assert job() == plain
    assert watched.kernel_coverage == 1 and "and its rewrites" in watched.summary


def test_the_caches_are_left_as_they_were_and_a_warm_one_hides_no_graph():
    def stored():
        graphs = (Path(cache_dir(), name) for name in ("fxgraph", "aotautograd"))
        return {path for folder in graphs for path in folder.glob("**/*") if path.is_file()}

    unwatched(train)
    compiled, x = torch.compile(lambda x: x.tanh()), torch.randn(5)
    compiled(x)
    before, patched = stored(), (GraphLowering.run, CompiledFxGraph.__call__)
    with watch_compiled() as watched:
        train()
    assert watched.kernel_coverage == 1
    assert not any(b"accuracy_plan" in path.read_bytes() for path in stored() - before)
    assert patched == (GraphLowering.run, CompiledFxGraph.__call__)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)


def in_a_checkpoint(compiled, x):
    for _ in range(2):
        checkpoint(compiled, x, use_reentrant=False).sum().backward()


def with_a_retained_graph(compiled, x):
    loss = compiled(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()


def in_inference_mode(compiled, x):
    with torch.inference_mode():
        compiled(x.clone())


def under_strict_modes(compiled, x):
    with torch.device("cpu"), torch.autograd.set_detect_anomaly(True):
        compiled(x).sum().backward()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            compiled(x).sum().backward()


def in_threads(compiled, x):
    def serve():
        with torch.no_grad():
            for _ in range(30):
                compiled(x)

    compiled.eval()
    serve()
    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize(
    "use",
    [in_a_checkpoint, with_a_retained_graph, in_inference_mode, under_strict_modes, in_threads],
)
def test_a_job_may_call_its_graphs_in_any_way(use, caplog):
    def job():
        torch.manual_seed(0)
        model = Net()
        use(torch.compile(model), torch.randn(12, 16))
        return [None if w.grad is None else w.grad.tolist() for w in model.parameters()]

    with torch._functorch.config.patch(enable_autograd_cache=False):  # It ignores retain_graph.
        plain = unwatched(job)
    with caplog.at_level(logging.INFO), watch_compiled(every=3) as watched:
        assert job() == plain
    assert (watched.kernel_coverage, watched.notes) == (1, [])
    assert "and its rewrites" in watched.summary
    assert not [record for record in caplog.records if record.name.startswith(OURS)]


def optimizer_with_a_closure():
    weight = torch.nn.Parameter(torch.ones(5))
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
    weight.grad = torch.ones(5)
    for _ in range(3):
        torch.compile(optimizer.step)(lambda: weight.sum())
    return weight.tolist()


def frozen_counter(mode):
    class Counting(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.calls.add_(1)

    with mode(), torch._inductor.config.patch(freezing=True):
        torch.manual_seed(0)
        model = Counting(5, 5).eval()
        model.register_buffer("calls", torch.zeros(5))
        return [torch.compile(model)(torch.ones(5)).tolist() for _ in range(3)]


@pytest.mark.parametrize(
    "job",
    [
        optimizer_with_a_closure,
        lambda: frozen_counter(torch.no_grad),
        lambda: frozen_counter(torch.inference_mode),
    ],
)
def test_tensors_that_are_built_into_a_graph_are_updated_only_by_the_job(job):
    plain = unwatched(job)
    with watch_compiled() as watched:
        assert job() == plain
    assert watched.kernel_coverage == 1


def test_weights_may_be_swapped_offloaded_and_freed_after_a_call():
    model = Net()
    with watch_compiled() as watched:
        with torch.no_grad():
            torch.compile(model)(torch.randn(12, 16))
        torch.utils.swap_tensors(model.last.bias, torch.nn.Parameter(torch.zeros(8)))
        output = torch.compile(model)(torch.randn(12, 16))
        model.first.weight.data = torch.empty(0)
        weight = weakref.ref(model.last.weight)
        del model, output
        torch.compile(torch.tanh)(torch.randn(5))
        gc.collect()
        assert weight() is None
    assert "its weights were moved or freed" in watched.notes[0]


def test_large_weights_are_not_kept_for_a_backward_pass_that_cannot_come(monkeypatch):
    monkeypatch.setattr(OURS + "kernels.live.source_graph._MOST_BYTES_HELD", 0)
    with watch_compiled() as watched:
        for _ in range(2):
            model = Net()
            torch.compile(model)(torch.randn(12, 16))
            weight = weakref.ref(model.last.weight)
            del model
            gc.collect()
            assert weight() is None
    assert "and its rewrites" in watched.summary


def test_inputs_live_no_longer_than_without_it():
    @torch.compile
    def update(state, weight):
        return state.add_(torch.stack([weight.tanh()] * 2).mm(torch.eye(8)).cos().sum(0)).sum()

    weight, states = torch.ones(8, requires_grad=True), []
    with watch_compiled():
        for _ in range(10):
            update(state := torch.ones(8), weight)
            states.append(weakref.ref(state))
        del state
        gc.collect()
        assert not any(each() is not None for each in states)


def test_a_warning_that_the_job_has_shown_is_not_shown_again():
    compiled, x = torch.compile(torch.tanh), torch.randn(5)
    with (
        watch_compiled(every=2),
        warnings.catch_warnings(record=True) as shown,
        torch.device("cpu"),
    ):
        compiled(x)
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        for _ in range(6):
            warnings.warn("the job's own", stacklevel=1)
            compiled(x)
        assert warnings.filters == filters
    assert sum("the job's own" in str(each.message) for each in shown) == 1


def test_no_backward_graph_is_compiled_for_our_sake():
    counters.clear()
    with watch_compiled() as watched:
        torch.compile(Net())(torch.randn(12, 16))
    looked_up = (counters["inductor"][f"fxgraph_cache_{each}"] for each in ("hit", "miss"))
    assert sum(looked_up) <= 1 and "and its rewrites" in watched.summary


@pytest.mark.parametrize(
    "target",
    [
        "kernels.planning.recording.Recording.__init__",
        "kernels.planning.recording.Recording.node_scheduled",
        "kernels.live.watcher.Watcher.graph_captured",
        "kernels.live.watcher.Watcher.graph_loaded",
        "kernels.live.call_counter.CallCounter.count",
        "kernels.wrapper.Observable.__init__",
        "kernels.watching.contents.Contents.__init__",
        "kernels.watching.contents.Contents.forget",
        "kernels.watching.tally.Tally.judge_call",
        "kernels.rewrites.Rewrites._run",
        "kernels.live.unchecked_call.repetition_of",
    ],
)
def test_an_error_of_ours_ends_in_our_verdict_and_not_in_the_job(target):
    plain, seen = unwatched(train), []
    with (
        mock.patch(OURS + target, side_effect=ZeroDivisionError("ours")),
        pytest.raises(RuntimeError, match=r"^infra_error: .*ZeroDivisionError: ours"),
        watch_compiled(),
    ):
        seen.append(train())
    assert seen == [plain]


def test_calls_that_pass_by_our_hook_are_no_pass_and_no_fault_of_the_compiler():
    bypassing = mock.patch.object(CompiledFxGraph, "__call__", CompiledFxGraph.__call__)
    with pytest.raises(RuntimeError, match="did not come through"), watch_compiled(), bypassing:
        train(steps=1)


def test_a_torch_that_does_not_fit_lets_the_block_run_and_then_says_so(monkeypatch):
    monkeypatch.delattr(CompiledFxGraph, "after_deserialization")
    ran = []
    with pytest.raises(RuntimeError, match="does not fit the installed torch"), watch_compiled():
        ran.append(True)
    assert ran


@pytest.mark.parametrize(
    ("answer", "is_wrong", "error", "status"),
    [
        ({"misfit": "no fit"}, False, RuntimeError, "infra_error"),
        ({"misfit": "no fit"}, True, RuntimeError, "infra_error"),
        ({"obstacle": "no compiler"}, False, AssertionError, "unchecked"),
        ({"obstacle": "no compiler"}, True, AssertionError, "fail_accuracy"),
    ],
)
def test_a_verdict_stands_only_on_the_self_test(monkeypatch, answer, is_wrong, error, status):
    monkeypatch.setattr(self_test, "_answer", lambda *_: answer)
    fault = wrong_lowering(torch.ops.aten.tanh.default) if is_wrong else contextlib.nullcontext()
    with pytest.raises(error, match=f"^{status}: "), fault, watch_compiled():
        train(steps=1)


def test_the_self_test_fails_for_a_check_that_cannot(monkeypatch):
    monkeypatch.setattr("pytest_inductor_accuracy.kernels.watching.memory.trespass", lambda _: None)
    assert "did not catch a stray write" in self_test._prove(torch.device("cpu"), False)["misfit"]


def test_a_reference_that_the_device_has_no_room_for_is_made_on_the_host(monkeypatch):
    judge, card = Judge.__call__, torch.device("cuda")

    def on_a_full_card(*args):
        if room.fp64_device(card) == card:
            raise torch.OutOfMemoryError
        return judge(*args)

    monkeypatch.setattr(room, "_has_fp64", lambda device: True)
    monkeypatch.setattr(Judge, "__call__", on_a_full_card)
    assert room.fp64_device(card) == card
    with watch_compiled() as watched:
        train(steps=1)
    assert watched.kernel_coverage == 1


def test_a_reference_that_would_fill_the_host_is_left_out_with_a_note(monkeypatch):
    def distances(x):
        return (x[:, None] - x[None]).abs().sum(-1)

    monkeypatch.setattr(room, "available_memory", lambda: 1 << 29)
    with (
        pytest.warns(UserWarning, match="more than half of the host's free memory"),
        watch_compiled() as watched,
    ):
        (
            torch.compile(distances)(torch.randn(512, 64)),
            torch.compile(torch.tanh)(torch.randn(5)),
        )
    assert watched.kernel_coverage == 0.5 and "but not its rewrites" in watched.summary
