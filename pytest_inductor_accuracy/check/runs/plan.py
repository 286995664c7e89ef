"""Plans the calls of a run: how many, at which sizes, and which dimensions are symbolic."""

from collections import defaultdict

import torch

from pytest_inductor_accuracy.check.subject import Calls, Dimensions
from pytest_inductor_accuracy.core.workload import Inputs
from pytest_inductor_accuracy.tensors.copies.copier import Copier
from pytest_inductor_accuracy.tensors.layouts import laid_out_like
from pytest_inductor_accuracy.tensors.leaves import tensors_in

# Dynamo specialises on state in the first call, and generalises in the second. So a stale value
# first shows in the third, and a fourth reuses whatever the third has compiled.
CALLS_WITH_STATE = 4

_BATCHES_AFTER_ONE = [3, 5]
# Each row that is added to a batch is scaled down by this much more than the row before.
_SHRINK_PER_ROW = 1 / 16


def at_least(count: int, calls: Calls) -> Calls:
    """Some faults show only on a later call, such as lost state or reused memory."""
    return [*calls, *(Copier().copy(calls[n % len(calls)]) for n in range(len(calls), count))]


def varying_dimensions(calls: Calls) -> Dimensions:
    """For each input's path, the dimensions that differ between calls."""
    shapes: dict[str, list[torch.Size]] = defaultdict(list)
    for inputs in calls:
        for path, tensor in tensors_in(inputs):
            shapes[path].append(tensor.shape)
    varying = {
        path: [dim for dim, sizes in enumerate(zip(*seen, strict=True)) if len(set(sizes)) > 1]
        for path, seen in shapes.items()
        if len({len(shape) for shape in seen}) == 1
    }
    return {path: dims for path, dims in varying.items() if dims}


def batch_size(inputs: Inputs) -> int | None:
    return next((len(tensor) for _, tensor in tensors_in(inputs) if tensor.ndim), None)


def batch_dimensions(inputs: Inputs) -> Dimensions:
    batch = batch_size(inputs)
    return {path: [0] for path, t in tensors_in(inputs) if t.ndim and len(t) == batch}


def dynamic_dimensions(calls: Calls) -> Dimensions:
    return varying_dimensions(calls) or batch_dimensions(calls[0])


def further_calls(calls: Calls) -> Calls:
    """The calls to add so that a dynamic cell sees two sizes above 1. It may have them already.

    A size of 1 does not count, because torch always compiles it as a constant. The new batches are
    odd, so that no vector width divides them and each kernel's tail is used.
    """
    batches = sorted({batch_size(inputs) or 0 for inputs in calls})
    if varying_dimensions(calls) and (len(batches) != 2 or batches[0] != 1):
        return []
    if not batches[-1]:
        raise ValueError("no input has a batch dimension")
    largest = max(calls, key=lambda inputs: batch_size(inputs) or 0)
    sizes = _BATCHES_AFTER_ONE if batches == [1] else [(batches[-1] + 1) | 1]
    return [_grown(largest, batches[-1], size) for size in sizes]


def _grown(inputs: Inputs, batch: int, size: int) -> Inputs:
    """The same inputs in a larger batch, whose new rows are scaled copies of the given ones."""
    grown = Copier().copy(inputs)
    rows = torch.arange(size) % batch
    for tensor in {t for _, t in tensors_in(grown) if t.ndim and len(t) == batch}:
        data = tensor.data[rows.to(tensor.device)]
        if data.is_floating_point():  # Equal rows would tie, and rounding breaks ties at random.
            shrink = 1 - (torch.arange(len(rows)) - batch + 1).clamp(min=0) * _SHRINK_PER_ROW
            data = data * shrink.to(data).view(-1, *[1] * (data.ndim - 1))
        tensor.data = laid_out_like(tensor, data)
    return grown
