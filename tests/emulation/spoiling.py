"""Runs the kernel check on emulated Triton kernels, and spoils what they leave."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from torch._inductor import codecache, config

from pytest_inductor_accuracy.emulation.cuda import emulating_cuda, why_no_emulation
from pytest_inductor_accuracy.kernels.standalone import check_kernels
from tests.checking import randn

needs_emulation = pytest.mark.skipif(
    bool(why_no_emulation()) or torch.__version__ < "2.14", reason="CUDA cannot be emulated"
)


class Bench:
    """One compiled function, which can be run again with a fault in any of its kernels."""

    def __init__(self, check, function, inputs):
        self.check, self._function, self._inputs = check, function, inputs

    def run(self):
        self.check.start_run()
        output = self._function(*self._inputs)
        if torch.is_tensor(output) and output.requires_grad:
            output.backward(randn(*output.shape, seed=99).to(output.dtype))
        return self.check.finish_run()

    @property
    def steps(self):
        return [step for graph in self.check.graphs for step in graph.plan.steps if step.generated]

    def run_with(self, step, spoil):
        """After the step's kernel has run, `spoil` gets the buffers that it writes."""
        module = next(graph.module for graph in self.check.graphs if step in graph.plan.steps)
        kernel = getattr(module, step.kernel)

        def run(*args, **kwargs):
            kernel.run(*args, **kwargs)
            named = zip(kernel.fn.arg_names, args, strict=False)
            spoil([arg for name, arg in named if "out_ptr" in name or name.startswith("ws_ptr")])

        with mock.patch.object(module, step.kernel, mock.Mock(run=run)):
            return self.run()

    def assert_all_checked(self):
        report = self.run()
        assert not report.finding, report.finding.sentence
        assert report.coverage == 1, report.notes

    def assert_each_is_named(self, steps):
        assert steps
        for step in steps:
            finding = self.run_with(step, make_wrong).finding
            assert finding and finding.kernel == step.kernel, step.kernel


@contextlib.contextmanager
def compiled(function, *inputs, settings=None, dynamic=False):
    with emulating_cuda(), check_kernels() as check, config.patch(settings or {}):
        yield Bench(check, torch.compile(function, dynamic=dynamic), inputs)


def editing(pattern, replacement):
    """Changes each generated module as it is written, after its plan has been made."""
    write = codecache.PyCodeCache.write

    def edited(source, *rest):
        return write(re.sub(pattern, replacement, source), *rest)

    return mock.patch.object(codecache.PyCodeCache, "write", edited)


def make_wrong(buffers):
    for buffer in buffers:
        if buffer.is_floating_point():
            buffer.mul_(1.1)
        else:
            buffer.copy_(~buffer)
