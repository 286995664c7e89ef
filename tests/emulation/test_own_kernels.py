"""A user's own Triton kernel is never launched again, and what goes into it is checked."""

from unittest import mock

import pytest
import torch
from torch._inductor import graph as inductor_graph
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch.library import triton_op, wrap_triton

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.core.failure import FailureKind
from pytest_inductor_accuracy.emulation.cuda import emulating_cuda
from tests.check.faults import kernel_report, rewriting, scaling_the_first, wrong_lowering
from tests.checking import randn
from tests.emulation.spoiling import needs_emulation

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

pytestmark = needs_emulation
aten = torch.ops.aten


@triton.jit
def scale(source, target, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count) * factor, mask=at < count)


@triton.jit
def largest_in_rows(source, values, places, step, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    numbers = tl.load(source + row * step + tl.arange(0, WIDTH))
    tl.store(values + row, tl.max(numbers, 0))
    tl.store(places + row, tl.argmax(numbers, 0))


tuned_scale = triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], ["count"])(scale)


def doubled(source, target, wrap=lambda kernel: kernel):
    count = source.numel()
    wrap(scale)[(triton.cdiv(count, 64),)](source, target, count, 2.0, BLOCK=64)
    return target


def into_fresh_memory(x):
    return doubled(x.tanh(), torch.empty_like(x)).sin()


def into_part_of_a_filled_buffer(x):
    return doubled(x.tanh()[:4], torch.ones_like(x)).sin()


def in_place(x):
    before = (y := x.tanh()).cos()
    return doubled(y, y).sin() + before


def into_a_view_of_the_input(x):
    doubled(x[:4].tanh(), x[4:])
    return x.sin()


def in_place_in_a_view(x):
    """Inductor hands over a copy of the view, and the next kernel copies it back."""
    rows = x.view(2, 4, 16).tanh().view(8, 16)
    return doubled(rows, rows).view(2, 4, 16).sin()


def with_several_outputs(x):
    values, places = x.new_empty(len(x)), x.new_empty(len(x), dtype=torch.int32)
    middle = x.tanh()[:, 4:12]
    largest_in_rows[(len(x),)](middle, values, places, middle.stride(0), WIDTH=8)
    return values.sin() + places


def tuned(x):
    count, target = x.numel(), torch.empty_like(x)
    tuned_scale[lambda chosen: (triton.cdiv(count, chosen["BLOCK"]),)](x.tanh(), target, count, 2.0)
    return target.sin()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return doubled(x, torch.empty_like(x))

    @staticmethod
    def backward(context, gradient):
        return doubled(gradient, torch.empty_like(gradient))


@triton_op("own_kernel_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return doubled(x.float(), torch.empty_like(x), wrap_triton)


twice.register_autograd(lambda context, gradient: twice(gradient))


def in_a_function(x):
    return Doubling.apply(x.tanh()).sin()


def in_an_operator(x):
    return twice(x.tanh()).sin()


def report_on(model, dynamic=False):
    training = model in (in_a_function, in_an_operator)

    def run(x):
        return torch.compile(model, dynamic=dynamic, fullgraph=True)(x)

    with emulating_cuda():
        x = randn(8, 16).requires_grad_(training)
        return kernel_report(run, x, training=training, compiled=False)


@pytest.mark.parametrize(
    ("model", "dynamic"),
    [
        (into_fresh_memory, False),
        (into_part_of_a_filled_buffer, False),
        (in_place, False),
        (in_place_in_a_view, False),
        (into_a_view_of_the_input, True),
        (with_several_outputs, True),
        (tuned, True),
        (in_a_function, False),
        (in_an_operator, True),
    ],
)
def test_a_right_graph_is_checked_wholly_and_raises_no_alarm(model, dynamic):
    report = report_on(model, dynamic)
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)


@pytest.mark.parametrize("model", [into_fresh_memory, in_place_in_a_view])
def test_the_next_kernel_is_held_to_what_was_written(model):
    with wrong_lowering(aten.sin.default):
        finding = report_on(model).finding
    assert finding.failure.kind == FailureKind.WRONG_KERNEL and "sin" in finding.kernel


@pytest.mark.parametrize(
    ("position", "change", "name"),
    [(0, " * 1.001", "source"), (3, " + 1", "factor"), (4, " - 1", "launch grid[0]")],
)
def test_a_wrong_argument_in_the_wrapper_is_blamed_on_the_launch(position, change, name):
    right = PythonWrapperCodegen.generate_kernel_call

    def wrong(wrapper, kernel_name, call_args, **keywords):
        if kernel_name == "scale_0":
            call_args[position] = f"{call_args[position]}{change}"
        return right(wrapper, kernel_name, call_args, **keywords)

    with mock.patch.object(PythonWrapperCodegen, "generate_kernel_call", wrong):
        failure = report_on(into_fresh_memory).finding.failure
    assert (failure.kind, failure.tensor) == (FailureKind.WRONG_ARGUMENT, name)
    assert failure.kernel == "scale_0"


def test_the_right_values_in_another_layout_are_a_wrong_argument():
    def transposing(x):
        return doubled(x.t().tanh().contiguous(), x.new_empty(16, 8)).sin()

    def other_layout(args, kwargs, *traced, **more):
        source = inductor_graph.ir.ExternKernel.require_exact_strides(
            kwargs["kwargs"]["source"], (1, 16)
        )
        return args, {**kwargs, "kwargs": {**kwargs["kwargs"], "source": source}}

    with mock.patch.object(inductor_graph, "constrain_to_fake_tensors", other_layout):
        failure = report_on(transposing).finding.failure
    assert (failure.kind, failure.tensor) == (FailureKind.WRONG_ARGUMENT, "source.stride(0)")


@pytest.mark.parametrize(
    ("model", "operator", "sentence"),
    [
        (in_a_function, aten.tanh, "a rewrite changed argument source of scale in the graph"),
        (in_an_operator, aten.cos, "a rewrite changed argument source of scale in the backward"),
        (into_fresh_memory, aten.sin, "a rewrite changed the values of the graph"),
    ],
)
def test_a_wrong_rewrite_beside_a_kernel_is_caught(model, operator, sentence):
    with scaling_the_first(operator.default):
        assert report_on(model).finding.sentence.startswith(sentence)


@triton_op("own_kernel_tests::times_its_width", mutates_args=())
def times_its_width(x: torch.Tensor) -> torch.Tensor:
    wrap_triton(scale)[(1,)](x, target := torch.empty_like(x), 128, x.element_size(), BLOCK=128)
    return target


def test_an_operator_that_chooses_by_dtype_raises_no_alarm():
    report = report_on(lambda x: times_its_width(x.tanh()))
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, False)
    assert report.notes[0].endswith("in fp64, a triton_op gives scale another factor")


def test_a_launch_that_a_pass_drops_leaves_the_rewrites_unchecked():
    def drop(graph):
        for node in [each for each in graph.nodes if "triton_kernel" in str(each.target)]:
            (result,) = node.users
            result.replace_all_uses_with(node.kwargs["kwargs"]["target"])
            graph.erase_node(result)
            graph.erase_node(node)

    with rewriting(drop):
        report = report_on(into_part_of_a_filled_buffer)
    assert not report.rewrites_checked
    assert report.notes[0].endswith("only one of its two forms calls scale")


@triton.jit
def only_single(source, target):
    tl.static_assert(source.dtype.element_ty == tl.float32)
    tl.store(target + tl.arange(0, 128), tl.load(source + tl.arange(0, 128)))


def test_a_kernel_that_refuses_float64_costs_only_the_reference():
    def model(x):
        only_single[(1,)](x.tanh(), target := torch.empty_like(x))
        return target.sin()

    passed = assert_compiles_accurately(model, (randn(8, 16),), emulate="cuda")
    assert passed.kernel_coverage == 1
    assert any(note.startswith("the model cannot run wholly in fp64") for note in passed.notes)
