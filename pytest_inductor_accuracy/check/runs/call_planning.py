"""Plans the calls of a run: how many, at which sizes, and which dimensions are symbolic."""

from collections import defaultdict

import torch

from ...core.workload import Inputs
from ...tensors.copies.copier import Copier
from ...tensors.layouts import laid_out_like
from ...tensors.leaves import tensors_in
from ...tensors.subclasses import has_plain_storage
from ..subject import Calls, Dimensions

# Dynamo specialises on state in the first call, and generalises in the second. So a stale value
# first shows in the third, and a fourth reuses whatever the third has compiled.
CALLS_WITH_STATE = 4

_BATCHES_AFTER_ONE = [3, 5]
# Each row that is added to a batch is scaled down by this much more than the row before.
_SHRINK_PER_ROW = 1 / 16
# At each size, a CUDA graph's first call warms up and its second records. The third replays.
_CALLS_BEFORE_REPLAY = 2
_SCALE_IN_REPLAY = 15 / 16


def at_least(count: int, calls: Calls) -> Calls:
    """Some faults show only on a later call, such as lost state or reused memory."""
    return [*calls, *(Copier().copy(calls[n % len(calls)]) for n in range(len(calls), count))]


def forms_of(inputs: Inputs) -> list[tuple[object, ...]]:
    """What a kernel takes for granted about each tensor."""
    return [
        (path, t.dtype, t.device.type, (t.shape, t.stride()) if has_plain_storage(t) else t.numel())
        for path, t in tensors_in(inputs)
    ]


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
    return [with_batch(largest, size) for size in sizes]


def with_replays(calls: Calls) -> Calls:
    """With further calls, so that each size's CUDA graphs are replayed on values they never saw."""
    by_shapes: dict[tuple[torch.Size, ...], Calls] = defaultdict(list)
    for inputs in calls:
        by_shapes[tuple(tensor.shape for _, tensor in tensors_in(inputs))].append(inputs)
    added: Calls = []
    for alike in by_shapes.values():
        added += [*at_least(_CALLS_BEFORE_REPLAY, alike)[len(alike) :], _with_new_values(alike[0])]
    return [*calls, *added]


def _with_new_values(inputs: Inputs) -> Inputs:
    """Lists of integers are left alone. They may be offsets, and a wrong one spoils the card."""
    changed = Copier().copy(inputs)
    tensors = {t for _, t in tensors_in(changed) if has_plain_storage(t) and 0 not in t.stride()}
    is_new = False
    for values in (tensor.data for tensor in tensors):
        if values.is_floating_point() or values.is_complex():
            new = values * _SCALE_IN_REPLAY
        else:
            new = values.roll(1, -1) if values.ndim > 1 else values
        is_new |= not new.equal(values)
        values.copy_(new)
    if not is_new:
        raise ValueError("no input has values that can be changed")
    return changed


def with_batch(inputs: Inputs, size: int) -> Inputs:
    """The first rows of the batch, followed if need be by scaled copies of them."""
    grown, batch = Copier().copy(inputs), batch_size(inputs)
    if not batch:
        raise ValueError("no input has a batch dimension")
    rows = torch.arange(size) % batch
    for tensor in {t for _, t in tensors_in(grown) if t.ndim and len(t) == batch}:
        data = tensor.data[rows.to(tensor.device)]
        if data.is_floating_point():  # Equal rows would tie, and rounding breaks ties at random.
            shrink = 1 - (torch.arange(len(rows)) - batch + 1).clamp(min=0) * _SHRINK_PER_ROW
            data = data * shrink.to(data).view(-1, *[1] * (data.ndim - 1))
        tensor.data = laid_out_like(tensor, data)
    return grown
