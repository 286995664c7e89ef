"""The kernel check on what only a GPU's kernels do: stages, workspaces, templates and rivals."""

import contextlib
import gc
import re
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

from pytest_inductor_accuracy.core.failure import FailureKind
from pytest_inductor_accuracy.kernels import rivals
from pytest_inductor_accuracy.kernels.watching import memory
from pytest_inductor_accuracy.kernels.wrapper import source_of, unplanned_steps
from tests.checking import randn
from tests.emulation.spoiling import compiled, editing, make_wrong, needs_emulation

pytestmark = needs_emulation

# With this, Inductor fuses reductions along both dimensions however small they are.
MIXED = {"triton.mix_order_reduction_non_strict_mode": True}
SPLIT = {
    "sums": (lambda x: (x.sum(), x.sin().mean(0), (x > 0).sum()), torch.float32, False),
    "extremes": (lambda x: (x.amax(), x.amin(0), (x > 9).any()), torch.float32, False),
    "variances": (lambda x: (*torch.var_mean(x + 3), x.std(0)), torch.float32, False),
    "softmax": (lambda x: x.view(1, -1).softmax(1), torch.float32, False),
    "half": (lambda x: (x.abs().mean(0), x.var(0)), torch.bfloat16, False),
    "dynamic": (lambda x: (x.mean(0), x.var(0)), torch.float32, True),
}


def first_stages(bench):
    return [step for step in bench.steps if any(each.fold for each in step.results)]


def later_stages(bench):
    return [step for step in bench.steps if any(each.fold for each in step.inputs)]


@pytest.mark.parametrize("name", SPLIT)
def test_each_stage_of_a_split_reduction_is_checked_and_named(name):
    function, dtype, dynamic = SPLIT[name]
    with compiled(function, randn(10007, 5).to(dtype), dynamic=dynamic) as bench:
        bench.assert_all_checked()
        bench.assert_each_is_named(first_stages(bench))
        bench.assert_each_is_named(later_stages(bench))


def test_a_middle_stage_is_checked_and_named():
    def in_blocks(device, dst, src, inner, ranges, reduced, reduction_type, reduction_numel, *_):
        return ir.ReductionHint.INNER, -(-int(reduction_numel) // 64)

    with (
        mock.patch.object(ir.Reduction, "num_splits", staticmethod(in_blocks)),
        compiled(lambda x: (x.mean(1), x.var(1)), randn(3, 5003)) as bench,
    ):
        bench.assert_all_checked()
        bench.assert_each_is_named([s for s in first_stages(bench) if s in later_stages(bench)])


def test_each_of_welfords_partial_buffers_is_checked():
    with compiled(lambda x: x.var(), torch.linspace(0, 1, 50000)) as bench:
        bench.assert_all_checked()
        (first,) = first_stages(bench)
        for part in range(3):
            report = bench.run_with(first, lambda buffers, part=part: buffers[part][:1].add_(50))
            assert report.finding.kernel == first.kernel

        def unwrite(buffers):
            buffers[1][:1].view(torch.int16).fill_(memory.POISON)

        finding = bench.run_with(first, unwrite).finding
        assert finding.failure.kind is FailureKind.UNWRITTEN_BUFFER
        assert re.search(r"leaves 1 of the \d+ elements of buf1 unwritten", finding.sentence)


def test_a_biased_convolution_and_a_batch_norm_are_checked_under_autocast():
    layers = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4))
    with compiled(torch.autocast("cpu")(lambda x: layers(x)), randn(8, 2, 40, 40)) as bench:
        bench.assert_all_checked()
        assert len(first_stages(bench)) > 1


@pytest.mark.parametrize("rows", [100, 1030], ids=["whole", "split"])
def test_a_mix_order_reduction_is_checked_through_its_workspace(rows):
    with compiled(nn.LayerNorm(32), randn(rows, 32).requires_grad_(), settings=MIXED) as bench:
        bench.assert_all_checked()
        (step,) = (each for each in bench.steps if each.finishing)
        finding = bench.run_with(step, lambda buffers: buffers[-1][-1:].add_(1)).finding
        assert finding.kernel == step.kernel


class Modulated(nn.Module):
    """The gradients of its two halves are slices of one concatenation."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(randn(2, 32, seed=1))

    def forward(self, x):
        gain, bias = self.table.chunk(2)
        return F.layer_norm(x, (32,)) * gain + bias


def test_a_slice_that_never_reaches_its_concatenation_names_the_unwritten_buffer():
    write = PythonWrapperCodegen.writeline

    def rebinding(wrapper, line):
        """Releases that have mended this fault get it back."""
        if isinstance(line, str):
            line = re.sub(r"^(\w+)\.copy_(\(workspace)", r"\1 = \2", line)
        write(wrapper, line)

    with (
        mock.patch.object(PythonWrapperCodegen, "writeline", rebinding),
        compiled(Modulated(), randn(1030, 32).requires_grad_(), settings=MIXED) as bench,
    ):
        finding = bench.run().finding
    failure = finding.failure
    assert failure.kind is FailureKind.UNWRITTEN_BUFFER
    assert f"{failure.tensor} = empty_strided_cuda((2, 32)" in finding.source
    assert f"nothing wrote 32 of the 64 elements of {failure.tensor} before it" in finding.sentence


@pytest.mark.parametrize(
    ("function", "use"),
    [(lambda x: x.sin(), "it was returned"), (lambda x: x.sin() @ x, "extern_kernels.mm read it")],
)
def test_a_buffer_whose_call_is_missing_is_named(function, use):
    with editing(r"triton_\w+\.run\(.*", "pass"), compiled(function, randn(8, 8)) as bench:
        finding = bench.run().finding
    assert (finding.failure.kind, finding.failure.tensor) == (FailureKind.UNWRITTEN_BUFFER, "buf0")
    assert finding.sentence.endswith(f"never ran, so nothing wrote buf0 before {use}")


def test_a_kernel_call_that_has_no_step_is_found():
    with compiled(torch.sin, randn(8)) as bench:
        bench.run()
        source = source_of(bench.check.graphs[0].module)
        assert [step.kernel for step in unplanned_steps(source)] == [bench.steps[0].kernel]


def test_concatenations_and_fresh_memory_raise_no_alarm():
    def function(x):
        joined = torch.cat([x @ x, x.softmax(1), torch.cat([x.t() @ x, x.cumsum(0)])], 0)
        return joined, joined @ x, torch.empty_like(x)

    with compiled(function, randn(8, 8)) as bench:
        bench.assert_all_checked()
        assert bench.check.graphs[0].plan.slices


def offering(change):
    """A launcher's part, for a configuration whose results differ by that change."""

    def offer(buffers):
        @contextlib.contextmanager
        def in_place():
            usual = [each.clone() for each in buffers]
            change(buffers[-1:])
            yield
            for buffer, kept in zip(buffers, usual, strict=True):
                buffer.copy_(kept)

        rivals.offer([rivals.Rival("XBLOCK=8, num_warps=4", in_place)])

    return offer


def test_each_rival_configuration_is_judged_and_named():
    with compiled(nn.LayerNorm(32), randn(100, 32).requires_grad_(), settings=MIXED) as bench:
        bench.assert_all_checked()
        assert any(step.finishing for step in bench.steps)
        for step in bench.steps:
            report = bench.run_with(step, offering(lambda buffers: buffers[0].mul_(1 + 2e-7)))
            assert (report.finding, report.coverage) == (None, 1)
            finding = bench.run_with(step, offering(make_wrong)).finding
            assert finding.kernel == step.kernel
            assert "when launched with XBLOCK=8, num_warps=4" in finding.sentence


def test_a_rival_that_cannot_be_put_in_place_lowers_the_coverage():
    with compiled(torch.sin, randn(8)) as bench:
        bench.assert_all_checked()
        report = bench.run_with(bench.steps[0], offering(lambda buffers: 1 / 0))
        assert (report.finding, report.coverage) == (None, 0)


def test_a_rival_that_nothing_watches_is_not_kept():
    rival = rivals.Rival("XBLOCK=8", contextlib.nullcontext)
    reference = weakref.ref(rival)
    rivals.offer([rival])
    del rival
    gc.collect()
    assert reference() is None


def test_a_template_is_checked_with_its_prologue_and_epilogue():
    settings = {
        "max_autotune": True,
        "max_autotune_gemm_backends": "TRITON",
        "benchmark_epilogue_fusion": False,
    }
    inputs = randn(64, 32).half(), randn(32, 48, seed=1)
    with compiled(lambda x, w: (x.float() * 2 @ w).relu(), *inputs, settings=settings) as bench:
        bench.assert_all_checked()
        (step,) = bench.steps
        assert step.kernel.startswith("triton_tem")
        bench.assert_each_is_named([step])
