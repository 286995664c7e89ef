"""Custom operators and collectives are never called again, and what goes into them is checked."""

from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch._inductor import ir
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.utils.checkpoint import checkpoint

from pytest_inductor_accuracy.core.failure import FailureKind
from pytest_inductor_accuracy.kernels.planning.recording import Recording
from tests.check.faults import kernel_report, rewriting, scaling_the_first
from tests.checking import Stateful, randn

aten = torch.ops.aten
CALLS = []


@torch.library.custom_op("given_tests::scaled", mutates_args=())
def scaled(values: torch.Tensor, factor: float) -> torch.Tensor:
    CALLS.append(factor)
    return values * factor


scaled.register_fake(lambda values, factor: torch.empty_like(values))
scaled.register_autograd(lambda context, gradient: (scaled(gradient, 2.0), None))


@torch.library.custom_op("given_tests::roll_rows", mutates_args=("into",))
def roll_rows(source: torch.Tensor, into: torch.Tensor) -> None:
    CALLS.append("roll")
    for row in range(len(source)):
        into[(row + 1) % len(source)] = source[row]


def around_scaled(x):
    return scaled(x.tanh(), 2.0).sin()


def test_a_custom_operator_is_called_no_more_often_than_without_the_check():
    def model(x):
        slots = torch.zeros(2, *x.shape)
        roll_rows(x.detach().cos(), slots[1])
        scaled(x, 3.0)  # Inductor leaves this out.
        return checkpoint(around_scaled, x, use_reentrant=False) * slots.sum(0)

    x = randn(8, 16).requires_grad_()
    CALLS.clear()
    torch.compile(model)(x).sum().backward()
    usual = CALLS.copy()
    CALLS.clear()
    report = kernel_report(model, x, training=True)
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)
    assert usual == CALLS


@pytest.mark.parametrize(("position", "name"), [(0, "values"), (1, "factor")])
def test_a_wrong_argument_in_the_wrapper_is_blamed_on_the_call(position, name):
    right = ir.FallbackKernel.codegen_args

    def wrong(kernel):
        args = right(kernel)
        args[position] = f"{args[position]} * 1.001"
        return args

    with mock.patch.object(ir.FallbackKernel, "codegen_args", wrong):
        failure = kernel_report(around_scaled, randn(8, 16)).finding.failure
    assert (failure.kind, failure.tensor) == (FailureKind.WRONG_ARGUMENT, name)
    assert failure.kernel == "torch.ops.given_tests.scaled.default"


def test_a_wrong_rewrite_ahead_of_a_custom_operator_shows_in_its_argument():
    with scaling_the_first(aten.tanh.default):
        finding = kernel_report(around_scaled, randn(8, 16)).finding
    assert finding.sentence.startswith("a rewrite changed argument values of given_tests.scaled")
    assert "tanh" in finding.kernel


@torch.library.custom_op("given_tests::wave", mutates_args=())
def wave(values: torch.Tensor, kind: str, gain: torch.Tensor | None) -> torch.Tensor:
    return getattr(values, kind)() * (1 if gain is None else gain)


wave.register_fake(lambda values, kind, gain: torch.empty_like(values))


def waves(x):
    sine, cosine, scaled_sine = wave(x, "sin", None), wave(x, "cos", None), wave(x, "sin", x)
    return scaled_sine * x + cosine * x.flip(0) + sine


@pytest.mark.parametrize(("position", "wrong"), [(1, "tan"), (2, None)], ids=["text", "none"])
def test_arguments_that_are_no_numbers_count_too(position, wrong):
    report = kernel_report(waves, randn(8, 16))
    assert (report.finding, report.rewrites_checked) == (None, True)

    def change(graph):
        for node in graph.find_nodes(op="call_function", target=wave._opoverload):
            node.update_arg(position, wrong)

    with rewriting(change):
        sentence = kernel_report(waves, randn(8, 16)).finding.sentence
    assert sentence.startswith("a rewrite changed argument") and "given_tests.wave" in sentence


def test_a_dropped_clone_is_blamed_on_the_call_and_not_on_the_next_kernel():
    """torch 2.14 does this unaided: https://github.com/pytorch/pytorch/issues/198031"""

    def ring(x, slots):
        roll_rows(slots.clone(), slots)
        return x @ slots.T

    def drop_the_clone(graph):
        for node in graph.find_nodes(op="call_function", target=aten.clone.default):
            node.replace_all_uses_with(node.args[0])

    with rewriting(drop_the_clone):
        finding = kernel_report(ring, randn(4, 16), randn(6, 16)).finding
    assert finding.sentence.startswith("given_tests.roll_rows is given a wrong argument source")
    slots = randn(6, 16)
    assert kernel_report(lambda slots: roll_rows(slots, slots), slots).finding is None


def test_a_custom_operator_that_a_pass_replaces_leaves_the_rewrites_unchecked():
    def replace(graph):
        for node in graph.find_nodes(op="call_function", target=scaled._opoverload):
            node.target = aten.mul.Tensor

    CALLS.clear()
    with rewriting(replace):
        report = kernel_report(around_scaled, randn(8, 16))
    assert (report.finding, report.rewrites_checked, CALLS) == (None, False, [])
    assert report.notes[0].endswith("only one of its two forms calls given_tests.scaled")


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield init_device_mesh("cpu", (1,))
    finally:
        distributed.destroy_process_group()


def test_a_collective_is_made_once_and_costs_its_neighbours_nothing(mesh):
    def model(x):
        total = collectives.all_reduce(x.tanh(), "sum", mesh).relu()
        kept = collectives.all_reduce(total, "max", mesh) + total
        total = sum(collectives.all_reduce_coalesced([kept.cos(), kept.exp()], "sum", mesh))
        return DTensor.from_local(total, mesh, [Partial()]).full_tensor().sin()

    def collectives_made(run):
        before = mesh.get_group()._get_sequence_number_for_group()
        return run(), mesh.get_group()._get_sequence_number_for_group() - before

    _, usual = collectives_made(lambda: torch.compile(model)(randn(8, 16)))
    report, made = collectives_made(lambda: kernel_report(model, randn(8, 16)))
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)
    assert made == usual > 0
    with scaling_the_first(aten.tanh.default):
        assert "all_reduce" in kernel_report(model, randn(8, 16)).finding.sentence


def test_the_rewrites_are_checked_after_fsdp_has_freed_the_weights(mesh):
    def forward(self, x):
        return self.linear(x).tanh()

    layers = nn.Sequential(*(Stateful(forward, linear=nn.Linear(16, 16)) for _ in range(2)))
    for layer in layers:
        layer.compile()
        fully_shard(layer, mesh=mesh)
    fully_shard(layers, mesh=mesh)
    report = kernel_report(layers, randn(8, 16), training=True, compiled=False)
    assert (report.finding, report.coverage, report.rewrites_checked) == (None, 1, True)


def test_a_buffer_that_no_known_call_wrote_counts_against_the_coverage():
    """As when the wrapper itself sums a kernel's partial results."""
    right = Recording.node_scheduled

    def missing_generated_kernels(recording, node):
        if not isinstance(node.node, ir.ComputedBuffer):
            right(recording, node)

    def run(x):
        with mock.patch.object(Recording, "node_scheduled", missing_generated_kernels):
            return torch.compile(lambda x: x.sin() @ x)(x)

    report = kernel_report(run, randn(16, 16), compiled=False)
    assert (report.finding, report.coverage, report.generated_coverage) == (None, 0.5, 0)
