"""Under "reduce-overhead", the calls before the recording are checked.

The kernels and wrappers are CUDA's, emulated. The recording is a stand-in, since it needs a GPU.
"""

import types
from unittest import mock

import pytest
import torch
from torch._inductor import compile_fx

from pytest_inductor_accuracy import watch_compiled
from pytest_inductor_accuracy.emulation.cuda import emulating_cuda
from pytest_inductor_accuracy.kernels.watching import memory
from tests.check.faults import wrong_lowering
from tests.emulation.cells import generated_code
from tests.watch.jobs import train


class Recorder:
    """As torch does, it runs a function once, records its second call, and then replays it."""

    def __init__(self):
        self.is_recording = False
        self.replays = 0

    def __call__(self, function, *_, **__):
        calls, plain = [], getattr(function, "__func__", function)
        replay = types.FunctionType(plain.__code__, plain.__globals__)
        owner = [function.__self__] if plain is not function else []

        def run(args):
            calls.append(None)
            if len(calls) > 2:
                self.replays += 1
                return replay(*owner, args)
            self.is_recording = len(calls) == 2
            try:
                outputs = function(args)
            finally:
                self.is_recording = False
            assert not any(map(memory.is_guarded, outputs))
            return outputs

        return run


@pytest.fixture
def recorder():
    recorder, item = Recorder(), torch.Tensor.item

    def waiting_for_the_gpu(tensor):
        assert not recorder.is_recording
        return item(tensor)

    with (
        emulating_cuda(),
        mock.patch.object(compile_fx, "cudagraphify", recorder),
        mock.patch.object(torch.cuda, "is_initialized", side_effect=lambda: recorder.is_recording),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
        mock.patch.object(torch.Tensor, "item", waiting_for_the_gpu),
    ):
        yield recorder


@pytest.mark.parametrize("partitioned", [True, False])
def test_the_call_before_the_recording_is_checked(recorder, partitioned):
    with (
        torch._inductor.config.patch(graph_partition=partitioned),
        generated_code() as sources,
        watch_compiled(every=4) as watched,
    ):
        train(steps=4, mode="reduce-overhead")
    assert ("def partition_0(" in sources[0]) == partitioned
    assert (watched.kernel_coverage, recorder.replays) == (1, 4)
    assert "forward (jobs.py:15): 1 of 4 calls, and its rewrites" in watched.summary
    assert ["only its calls before the recording" in note for note in watched.notes] == [True] * 2


def test_a_wrong_kernel_in_a_partition_is_named(recorder):
    with (
        pytest.raises(AssertionError, match=r"^fail_accuracy: kernel triton_\w*tanh"),
        wrong_lowering(torch.ops.aten.tanh.default),
        watch_compiled(),
    ):
        train(steps=1, mode="reduce-overhead")
