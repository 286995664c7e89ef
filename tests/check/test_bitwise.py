"""--bitwise, with real Inductor. Each planted fault is far too small for the usual check."""

import contextlib
import itertools
import math
import re
from unittest import mock

import pytest
import torch
from torch._inductor.output_code import CompiledFxGraph

from pytest_inductor_accuracy.check.compare.bits import rounding_steps
from pytest_inductor_accuracy.child.cells import check_cell
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import BITWISE_KINDS, Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Status
from tests.checking import check, randn


def exact(x):
    return (x * 2).relu() + 1


@contextlib.contextmanager
def two_steps_off(when):
    """Moves the second element of a graph's output, if `when(graph, output)` says so."""
    call = CompiledFxGraph.__call__

    def faulty(graph, inputs):
        outputs = call(graph, inputs)
        if when(graph, outputs[0]):
            outputs[0].view(-1).view(torch.int32)[1] += 2
        return outputs

    with mock.patch.object(CompiledFxGraph, "__call__", faulty):
        yield


def in_every_other_compilation():
    numbers = itertools.count()
    return two_steps_off(lambda graph, _: vars(graph).setdefault("odd", next(numbers) // 2 % 2))


@contextlib.contextmanager
def when_loaded_from_the_cache():
    load = CompiledFxGraph.after_deserialization

    def marking(graph, *args, **kwargs):
        graph.is_loaded = True
        return load(graph, *args, **kwargs)

    with (
        mock.patch.object(CompiledFxGraph, "after_deserialization", marking),
        two_steps_off(lambda graph, _: hasattr(graph, "is_loaded")),
    ):
        yield


FAULTS = {
    "rerun": (in_every_other_compilation, "when compiled again"),
    "warm": (when_loaded_from_the_cache, "from a warm cache"),
    "batch": (
        lambda: two_steps_off(lambda _, out: len(out) == 1),
        "in a batch of 1 than in one of 4",
    ),
    "eager": (lambda: two_steps_off(lambda *_: True), "than in eager"),
}


def test_exact_arithmetic_passes_every_kind():
    result = check(exact, randn(2, 8), backend="inductor", bitwise=BITWISE_KINDS)
    assert (result.status, result.notes) == (Status.PASS, [])


@pytest.mark.parametrize("kind", BITWISE_KINDS)
def test_a_planted_fault_fails_with_its_tensor_and_distance(kind):
    fault, where = FAULTS[kind]
    with fault():
        result = check(exact, randn(2, 8), backend="inductor", bitwise=(kind,))
    assert result.status is Status.FAIL_ACCURACY
    assert (
        result.reason == f"output has different bits {where}, by up to 2 rounding steps, on call 1"
    )
    assert re.search(r"1 of \d+ elements differ\n +worst: element \[0, 1\]", result.detail)


def test_a_kind_that_could_not_be_tried_says_so():
    notes = check(torch.sum, randn(4, 8), bitwise=("warm", "batch")).notes
    assert list(map(str, notes)) == [
        "unproven: the warm run found no graph in Inductor's cache",
        "unproven: no output has a row for each sample at two batch sizes",
    ]


def test_a_model_that_mixes_its_rows_is_told_from_the_compiler():
    result = check(lambda x: x - x.mean(0), randn(8, 3), bitwise=("batch",))
    assert "in a batch of 4 than in one of 8" in result.reason
    assert result.notes == ["eager's bits also depend on the size of the batch"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_rounding_steps_count_the_floats_between(dtype):
    start = torch.tensor([1.0, -3.0, 0.0, -0.0, math.nan, math.nan], dtype=dtype)
    end, up = start.clone(), torch.full_like(start, math.inf)
    for _ in range(3):
        end = end.nextafter(up)
    start[2], end[5] = -end[2], 1
    assert rounding_steps(start, end).tolist() == [3, 3, 6, 3, 0, math.inf]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model", "freezing", "settings"),
    [
        ("rerun", "squeezenet1_1", False, {}),
        ("warm", "squeezenet1_1", False, {}),
        # ATen chooses a convolution's kernel by the batch. A frozen graph has chosen once.
        ("batch", "squeezenet1_1", True, {}),
        ("eager", "alexnet", False, {"layout_optimization": False}),
    ],
)
def test_each_kind_holds_for_a_real_model(kind, model, freezing, settings):
    config = Configuration(scale="small", freezing=freezing, bitwise=(kind,))
    cell = Cell("torchbench", model, config)
    result = check_cell(Job(cell, inductor_config=settings, threads=2))
    assert (result.status, result.cautions) == (Status.PASS, []), result.detail
