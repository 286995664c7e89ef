"""The check of each kernel and of the rewrites, on Inductor's real output."""

import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.select_algorithm import extern_kernels

from benchmarks import kernel_faults
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.kernels.planning.recording import Recording
from pytest_inductor_accuracy.kernels.watching import memory
from tests.check.faults import wrong_lowering
from tests.check.generated_code import after_the_tanh_kernel, editing_generated_code
from tests.check.idioms import IDIOMS
from tests.checking import check, compiling, randn

aten = torch.ops.aten
HALF = {"backend": "inductor", "dtype": "amp_bf16", "threads": 1}


class Damped(nn.Module):
    """Its branch hardly reaches the output, so a fault there passes end to end."""

    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)

    def forward(self, x):
        return x + 0.05 * self.down(self.act(self.up(x)))


def check_damped(**changes):
    return check(Damped(), randn(40, 32), **HALF | changes)


def wrong_tanh(factor=1.02):
    return wrong_lowering(aten.tanh.default, factor)


@pytest.mark.parametrize("idiom", IDIOMS)
def test_right_code_passes_with_every_kernel_and_rewrite_checked(idiom):
    result = check(*idiom(), **HALF, mode="training")
    assert (result.status, result.notes, result.kernel_coverage) == (Status.PASS, [], 1.0)


def test_a_pass_resolves_two_percent_at_both_sizes():
    result = check_damped(shape="dynamic")
    assert (result.status, result.kernel_coverage, result.kernel) == (Status.PASS, 1.0, None)
    assert 2**-8 < result.kernel_resolution < 0.02


def test_values_that_are_held_as_sums_are_checked_when_each_loop_is_a_kernel():
    """That is how a GPU's kernels are divided."""
    model = nn.Sequential(nn.LayerNorm(96), nn.RMSNorm(96), nn.Softmax(1))
    with mock.patch.object(CppScheduling, "ready_to_flush", return_value=True):
        result = check(model, randn(20, 96), **HALF, shape="dynamic")
    assert (result.status, result.kernel_coverage) == (Status.PASS, 1.0)


def test_fused_and_packed_operators_of_a_frozen_model_are_checked():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 9)
    result = check(nn.Sequential(*layers), randn(2, 3, 8, 8), backend="inductor", freezing=True)
    assert (result.status, result.notes, result.kernel_coverage) == (Status.PASS, [], 1.0)


def test_the_generated_code_is_the_same_without_the_check():
    sources = []
    for kernel_check in (True, False):
        with editing_generated_code(lambda source: sources.append(source) or source):
            result = check_damped(kernel_check=kernel_check)
        assert (result.kernel_coverage is not None) == kernel_check
    first, second = (source.partition("\n")[2] for source in sources)  # Line 1 counts graphs.
    assert first == second


def test_a_wrong_lowering_that_passes_end_to_end_is_named_with_its_place():
    with wrong_tanh():
        assert check_damped(kernel_check=False).status is Status.PASS
        result = check_damped()
    assert result.status is Status.FAIL_ACCURACY
    assert re.fullmatch(r"cpp_fused\w*_tanh_\w*", result.kernel)
    assert re.fullmatch(rf"kernel {result.kernel} leaves buf\d+ off by 0.02.*call 1", result.reason)
    assert "operators: aten.tanh" in result.detail
    assert re.search(r"from module act, at .*test_kernel_check.py:\d+: return x \+", result.detail)
    assert f"{result.kernel} = async_compile" in result.kernel_source


def test_a_float32_cell_keeps_its_tolerance_behind_a_layer_in_half_precision():
    layer = nn.Linear(32, 32)

    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = layer(x)
        return hidden.float().tanh()

    with wrong_tanh(1.002):
        result = check(model, randn(40, 32), backend="inductor")
    assert result.status is Status.FAIL_ACCURACY and "tanh" in result.kernel


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("out[7, 9] += 1", "element [7, 9]"),
        ("out[-1, -3:] = 0", "element [39, 6"),
        ("out.view(torch.int16)[0, :5] = 0x7FA5", "leaves 5 of the 2560 elements"),
        ("__import__('ctypes').memset(out.data_ptr() + out.nbytes, 0, 6)", "6 bytes past the end"),
        ("__import__('ctypes').memset(out.data_ptr() - 2, 0, 2)", "2 bytes before the start"),
    ],
)
def test_a_fault_in_what_a_kernel_leaves_is_described(statement, words):
    with after_the_tanh_kernel(statement):
        result = check_damped()
    assert result.status is Status.FAIL_ACCURACY
    assert "tanh" in result.kernel
    assert words in result.detail


def test_a_result_that_is_never_written_fails_although_the_memory_was_right_before():
    def skip_second_time(source):
        return source.replace(
            "del async_compile",
            "del async_compile\ncalls = []\n"
            "def cpp_fused_sin_0(*args, kernel=cpp_fused_sin_0):\n"
            "    calls or kernel(*args)\n    calls.append(1)",
        )

    with editing_generated_code(skip_second_time):
        result = check(torch.sin, randn(50), backend="inductor")
    assert "leaves 50 of the 50 elements of buf0 unwritten, on call 2" in result.detail


def test_a_buffer_that_is_overwritten_between_kernels_is_caught():
    def overwrite(source):
        return re.sub(r"( +cpp_\w*tanh\w*\((buf\d+).*)", r"\1\n        \2.mul_(1.02)", source)

    with editing_generated_code(overwrite):
        result = check_damped()
    assert "was overwritten before extern_kernels.addmm read it" in result.reason


@pytest.mark.parametrize("fault", ["out.mul_(1.02)", "out[5, 5] += 0.1", "out[0, 0] = torch.nan"])
def test_a_fault_in_a_later_repetition_of_a_large_kernel_is_caught(fault):
    calls = []

    def addmm(*args, out, **kwargs):
        calls.append(torch.addmm(*args, out=out, **kwargs))
        if len(calls) == 3:
            exec(fault)

    model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(3)))
    with mock.patch.object(extern_kernels, "addmm", addmm):
        result = check(model, randn(8, 768), **HALF)
    assert result.kernel == "extern_kernels.addmm"
    assert "from module 2" in result.detail


def test_a_wrong_external_kernel_of_the_backward_pass_is_named():
    def off(*args, out):
        return torch.mm(*args, out=out).mul_(1.02)

    with mock.patch.object(extern_kernels, "mm", off):
        result = check_damped(mode="training")
    assert (result.status, result.kernel) == (Status.FAIL_ACCURACY, "extern_kernels.mm")
    assert "in the backward pass of call 1" in result.detail


@pytest.mark.parametrize(
    ("mode", "graph"), [("inference", "graph"), ("training", "backward graph")]
)
def test_a_wrong_rewrite_is_caught_far_below_the_rounding(mode, graph):
    def scale(final):
        backward = any("tangents" in node.name for node in final.nodes)
        for node in final.find_nodes(op="call_function", target=aten.mul.Tensor):
            if node.args[1] == 0.05 and backward == (mode == "training"):
                node.update_arg(1, 0.05001)

    with config.patch(post_grad_custom_post_pass=scale):
        result = check(Damped(), 0.1 * randn(40, 32), **HALF, mode=mode)
    assert result.reason.startswith(f"a rewrite changed the values of the {graph}, ahead of kernel")
    assert "mul" in result.kernel
    assert "operators: aten.mul" in result.detail


def test_a_wrong_rewrite_that_reaches_only_a_buffer_is_caught():
    def scale(final):
        for node in final.find_nodes(op="call_function", target=aten.mul.Tensor):
            if node.args[1] == 0.9:
                node.update_arg(1, 0.9001)

    with config.patch(post_grad_custom_post_pass=scale):
        result = check(nn.BatchNorm1d(32), randn(40, 32), **HALF, mode="training")
    assert result.reason.startswith("a rewrite changed the values of the graph")


def test_the_benchmark_finds_every_kernel_call_and_its_wrong_rewrite_is_placed():
    wrappers = kernel_faults.Wrappers()
    with wrappers.collecting():
        assert check_damped().status is Status.PASS
    assert len(wrappers.sites) == len(re.findall(r"\n +(cpp_|extern_)", wrappers.sources[0])) == 5
    with wrappers.collecting(), kernel_faults.rewriting("seed"):
        result = check_damped()
    assert result.kernel in kernel_faults.rewritten_kernels(wrappers.sources)


def test_a_failure_with_sound_kernels_still_fails_and_says_so():
    def drifting(x):
        return x.sin() * (1.0001 if compiling() else 1)

    result = check(drifting, randn(50), backend="inductor")
    assert (result.status, result.kernel) == (Status.FAIL_ACCURACY, None)
    assert result.notes == ["every kernel and rewrite is within bounds"]


def test_a_result_that_is_overwritten_before_it_is_returned_is_caught():
    def spoil(source):
        return re.sub(r"(?m)^( +)return \((buf\d+), \)", r"\1\2[0] = 0\n\g<0>", source)

    with editing_generated_code(spoil):
        assert "overwritten before it was returned" in check_damped().detail


def test_a_graph_that_cannot_be_planned_runs_and_is_unchecked():
    with mock.patch.object(Recording, "wrapper_written", side_effect=KeyError):
        result = check_damped()
    assert (result.status, result.kernel_coverage) == (Status.UNCHECKED, 0.0)
    assert "the kernels of a graph were not checked" in result.notes[0]


def test_what_a_graph_returns_can_be_resized():
    def grow(x):
        doubled = x * 2
        torch._dynamo.graph_break()
        return doubled.resize_(100)[:50]

    assert check(grow, randn(50), backend="inductor").status is Status.PASS


@pytest.mark.parametrize("count", [1, 7, 5000])
def test_a_guard_zone_starts_right_behind_a_buffer_of_bytes(count):
    buffer = memory.guarded(torch.empty(count, dtype=torch.uint8)).zero_()
    assert memory.trespass(buffer) is None
    head, *_ = buffer.untyped_storage().accuracy_guards
    whole = torch.empty(0, dtype=torch.uint8).set_(head.untyped_storage())
    whole[head.nbytes + count] = 0
    assert "past the end" in memory.trespass(buffer)
