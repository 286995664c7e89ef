"""Captured graphs as lines of Python, and how they are cut down. Nothing here builds a kernel."""

import dataclasses

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pytest_inductor_accuracy.check.narrowing.arguments import SAVED, Argument
from pytest_inductor_accuracy.check.narrowing.cutting import Cutter
from pytest_inductor_accuracy.check.narrowing.graph_reading import snippet_of
from tests.checking import randn


def captured(function, *inputs, dynamic=False):
    found = []

    def backend(graph, examples):
        def run(*args):
            found.append(snippet_of(graph, [list(map(Argument.copy_of, args))]))
            return graph(*args)

        return run

    torch.compiler.reset()
    torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*inputs)
    return found[0].without_unused_inputs()


def in_regions(x):
    with torch.autocast("cpu", torch.bfloat16):
        product = x @ x.T
        with torch.no_grad():
            product = product @ x
    return product.float() @ x.T


def writes(x):
    before = x.sin()
    x += 1
    x[1:, ..., ::2] = -torch.inf
    return x.clamp(min=-3) - before


FUNCTIONS = {
    "regions": in_regions,
    "writes": writes,
    "tuples": lambda x: x.sort(-1).values + x.split(2)[1].sum() + x.max(0)[1],
    "sizes": lambda x: x.view(x.shape[0] * 2, -1) / x.shape[1],
    "constants": lambda x: x + torch.tensor([1.0] * 6) + torch.ones(6, device=x.device),
    "branches": lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y + x, (x,)),
    "checkpoint": lambda x: checkpoint(functional.gelu, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_snippet_computes_what_its_graph_did(name):
    snippet = captured(FUNCTIONS[name], randn(4, 6), dynamic=name == "sizes")
    function = torch.compile(snippet.function(), backend="eager", fullgraph=True)
    assert function(*snippet.arguments()[0]).equal(FUNCTIONS[name](randn(4, 6))), snippet.source()


@pytest.mark.parametrize(
    "tensor",
    [
        randn(3, 4),
        randn(9, 9),
        randn(2, 3, 4).permute(2, 0, 1).bfloat16(),
        randn(4, 6)[1:, ::2].half(),
        randn(1, 3).expand(4, 3),
        torch.tensor([float("nan"), -float("inf"), -0.0, 1e-42]),
        torch.tensor([0.0, -0.0]),
        torch.tensor(3, dtype=torch.int8),
        torch.full((2, 2), 2.0, dtype=torch.float64),
        randn(5) > 0,
        torch.empty(0, 3),
        randn(3).cfloat(),
    ],
)
def test_an_expression_gives_its_tensor_back_with_its_layout(tensor):
    saved = {}
    again = eval(Argument.copy_of(tensor).expression(saved, False), {"torch": torch, SAVED: saved})
    torch.testing.assert_close(again, tensor, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert tensor.is_complex() or again.signbit().equal(tensor.signbit())


def test_a_long_graph_is_cut_to_the_two_operators_and_the_element_that_matter():
    def long(x):
        for _ in range(20):
            x = x.abs() + 0
        x = x.sqrt().neg().neg().erf()
        for _ in range(20):
            x = x.sin()
        return x

    def fails(snippet):
        trials.append(snippet)
        has_both = {"aten.sqrt", "aten.erf"} <= set(snippet.operators) and len(snippet.outputs) == 1
        return has_both and any(each.isinf().any() for each in snippet.arguments()[0])

    x, trials = randn(64, 48), []
    x[41, 7] = torch.inf
    cutter = Cutter(dataclasses.replace(captured(long, x), settings={"a": 1, "b": 2}), fails)
    cutter.cut_operators()
    cutter.cut_the_rest()
    assert cutter.best.source() == "def f(x0):\n    return x0.sqrt().erf()"
    assert cutter.best.arguments()[0][0].shape == (2, 2) and not cutter.best.settings
    assert len(trials) < 80
