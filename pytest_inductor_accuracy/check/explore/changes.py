"""Every change that can be made to a call, and how a variation becomes a subject's calls."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...core.variation import RESIZED, Call, Change, Variation
from ...core.workload import Inputs
from ...tensors import layouts
from ...tensors.copies.copier import Copier, dress_like
from ...tensors.leaves import tensors_in
from ...tensors.precision import ORDINARY_FLOATS
from ...tensors.subclasses import has_plain_storage
from ..runs.call_planning import dynamic_dimensions
from ..runs.program import Manner
from ..subject import Subject

Tensor = torch.Tensor

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_INTEGERS = (torch.uint8, *_SIGNED)
# No two multiples of this have the same fractional part.
_GOLDEN_RATIO = 0.6180339887

TRAIN_MODE, EVAL_MODE = "in train mode", "in eval mode"
WITH_GRADIENTS, WITHOUT_GRADIENTS = "with gradients", "without gradients"


@dataclass(frozen=True)
class Alteration:
    """Which tensors a change is for, and what it makes of them."""

    fits: Callable[..., bool]
    # From one tensor it makes one, and from a pair a pair.
    make: Callable[..., Any]


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in ORDINARY_FLOATS


def _is_scalable(tensor: Tensor) -> bool:
    return _is_float(tensor) or tensor.dtype in (torch.complex64, torch.complex128)


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype in _INTEGERS


def _is_plain(tensor: Tensor) -> bool:
    return _is_scalable(tensor) or _is_integer(tensor) or tensor.dtype == torch.bool


def _scaled(factor: float) -> Alteration:
    def fits(tensor: Tensor) -> bool:
        return _is_scalable(tensor) and max(factor, 1 / factor) < torch.finfo(tensor.dtype).max

    return Alteration(fits, lambda tensor: tensor * factor)


def _with_rows_of_zeros(tensor: Tensor) -> Tensor:
    """The last example of a batch, and one row of the first."""
    changed = tensor.clone()
    if len(tensor) > 1:
        changed[-1] = 0
    if tensor.ndim > 2:
        changed[(0,) * (tensor.ndim - 1)] = 0
    return changed


def _with_ties(tensor: Tensor) -> Tensor:
    """Rounded to a few exact values. For inputs of size 1 those are 0, 0.5, 1 and so on."""
    size = tensor.float().abs().nan_to_num(0.0, 0.0).median().clamp(min=1e-30)
    step = size.log2().floor().exp2()
    return torch.where(tensor.abs() < 1e3 * step, (tensor / step).round() * step, tensor)


def _at_ends(tensor: Tensor, lowest: Tensor | int, highest: Tensor | int) -> Tensor:
    """Of every three elements, one is the lowest, one the highest, and one stays."""
    turn = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape) % 3
    return tensor.masked_fill(turn == 0, highest).masked_fill(turn == 1, lowest)


def _have_same_form(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


REVERSED = "with its elements reversed"
DTYPE_ENDS = "at the ends of its dtype"
VALUES = {
    "with rows of zeros": Alteration(lambda t: _is_plain(t) and t.ndim > 0, _with_rows_of_zeros),
    "with ties": Alteration(_is_float, _with_ties),
    "times 100": _scaled(100),
    "times 1e-4": _scaled(1e-4),
    "at the ends of its given range": Alteration(
        _is_integer, lambda t: _at_ends(t, t.min(), t.max())
    ),
    DTYPE_ENDS: Alteration(
        _is_integer, lambda t: _at_ends(t, torch.iinfo(t.dtype).min, torch.iinfo(t.dtype).max)
    ),
    "all negative": Alteration(
        lambda t: _is_float(t) or t.dtype in _SIGNED, lambda t: -1 - t.abs()
    ),
    "all positive": Alteration(
        lambda t: _is_float(t) or _is_integer(t),
        lambda t: t.abs().clamp(min=0.5 if _is_float(t) else 1),
    ),
    "all zero": Alteration(_is_plain, torch.zeros_like),
    "all equal": Alteration(
        _is_plain, lambda t: t.flatten()[t.real.cpu().double().argmax()].expand(t.shape)
    ),
    "times 1e4": _scaled(1e4),
    "plus 1000": Alteration(_is_float, lambda t: t + 1000),
    "times 1e-9": _scaled(1e-9),
    "times 1e20": _scaled(1e20),
    "times 1e-25": _scaled(1e-25),
    REVERSED: Alteration(_is_plain, lambda t: t.flip(list(range(t.ndim)))),
}
EXPANDED = {"expanded along its first dimension": 0, "expanded along its last dimension": -1}
PERMUTED = ("transposed", "channels-last")
LAYOUTS = {
    "transposed": Alteration(lambda t: t.ndim > 1, layouts.transposed),
    "channels-last": Alteration(lambda t: t.ndim > 3, layouts.channels_last),
    "contiguous": Alteration(lambda t: True, Tensor.contiguous),
    "sliced with a step": Alteration(lambda t: t.ndim > 0, layouts.with_a_step),
    "sliced at an offset": Alteration(lambda t: True, layouts.at_an_offset),
    **{
        words: Alteration(lambda t: t.ndim > 0, functools.partial(layouts.expanded, dim=dim))
        for words, dim in EXPANDED.items()
    },
    "sliced from wider rows": Alteration(lambda t: t.ndim > 1, layouts.from_wider_rows),
    "column-major": Alteration(lambda t: t.ndim > 2, layouts.column_major),
}
# The squares of these are out of float32's range. Few real inputs are, so such a fault is lesser.
EXTREMES = {"times 1e20", "times 1e-25"}
# These are for two inputs.
SHARING = {
    "as the same tensor": Alteration(_have_same_form, lambda a, b: [a, a]),
    "overlapping in memory": Alteration(
        lambda a, b: (a.dtype, a.device) == (b.dtype, b.device) and a.numel() > 1,
        layouts.overlapping,
    ),
    "as two views of the same memory": Alteration(_have_same_form, lambda a, b: [a[...], a[...]]),
    "as transposes of each other": Alteration(
        lambda a, b: a.ndim > 1 and _have_same_form(a.mT, b), lambda a, b: [a, a.mT]
    ),
}


def changeable_tensors(inputs: Inputs) -> dict[str, Tensor]:
    """By path. A tensor that is given twice has only its first path."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, tensor in tensors_in(inputs):
        if has_plain_storage(tensor):
            found.setdefault(id(tensor), (path, tensor))
    return dict(found.values())


def varied(given: Subject, variation: Variation) -> Subject:
    dynamic = dynamic_dimensions(given.calls) if given.config.shape == "dynamic" else {}
    for path, dim in variation.symbolic:
        dynamic[path] = sorted({dim, *dynamic.get(path, ())})
    return dataclasses.replace(
        given,
        calls=[_inputs(given.calls[call.given], call) for call in variation.calls],
        manners=[_manner(call) for call in variation.calls],
        dynamic=dynamic,
    )


def _manner(call: Call) -> Manner:
    def choice(on: str, off: str) -> bool | None:
        return next((change.how == on for change in call.changes if change.how in (on, off)), None)

    return choice(TRAIN_MODE, EVAL_MODE), choice(WITH_GRADIENTS, WITHOUT_GRADIENTS)


def _inputs(given: Inputs, call: Call) -> Inputs:
    inputs = Copier().copy(given)
    originals = changeable_tensors(inputs)
    changed: dict[str, Tensor] = {}
    # Sharing comes last and sizes first, so that no change undoes another.
    for change in sorted(
        call.changes, key=lambda c: (c.how in SHARING, c.how in LAYOUTS, c.how in VALUES)
    ):
        for path in change.inputs:
            changed.setdefault(path, originals[path].detach())
        _make(change, changed)
    memo = {id(tensor): tensor for _, tensor in tensors_in(inputs)}
    dressed: dict[int, Tensor] = {}
    # If two inputs have become one tensor, it takes a gradient if either did.
    for path in sorted(changed, key=lambda path: not originals[path].requires_grad):
        original, tensor = originals[path], changed[path]
        if id(tensor) not in dressed:
            # Detaching keeps the memory, and lets a view have a gradient of its own.
            dressed[id(tensor)] = dress_like(
                original, tensor.detach() if original.requires_grad else tensor
            )
        memo[id(original)] = dressed[id(tensor)]
    return copy.deepcopy(inputs, memo)


def _make(change: Change, tensors: dict[str, Tensor]) -> None:
    """Replaces those of `tensors` that the change names."""
    if change.how == RESIZED:
        for path, dim in change.places:
            tensors[path] = _resized(tensors[path], dim, change.size)
    elif change.how in SHARING:
        pair, recipe = [tensors[path] for path in change.inputs], SHARING[change.how]
        if recipe.fits(*pair):
            tensors.update(zip(change.inputs, recipe.make(*pair), strict=True))
    elif change.how in LAYOUTS:
        tensors.update({path: LAYOUTS[change.how].make(tensors[path]) for path in change.inputs})
    else:
        for path in change.inputs:
            tensors[path] = _refilled(tensors[path], VALUES[change.how].make(tensors[path]))


def _refilled(tensor: Tensor, values: Tensor) -> Tensor:
    """With the same strides, so that the same graph takes it, unless its elements share memory."""
    if 0 in tensor.stride():
        return layouts.laid_out_like(tensor, values.to(tensor.dtype))
    return Copier().copy(tensor).copy_(values)


def _resized(tensor: Tensor, dim: int, size: int) -> Tensor:
    """It is cut short or repeated. Each repetition of floats is scaled, so that none ties."""
    positions = torch.arange(size, device=tensor.device)
    data = tensor.index_select(dim, positions % tensor.shape[dim])
    if _is_scalable(tensor):
        repetition = positions // tensor.shape[dim]
        scale = 1 - (repetition * _GOLDEN_RATIO * (dim + 1) ** 0.5).frac() / 4
        data = data * scale.to(data.dtype).view(-1, *[1] * (tensor.ndim - dim - 1))
    return layouts.laid_out_like(tensor, data)


def other_manners(subject: Subject) -> tuple[str, str]:
    """The changes to the mode that the model is not in, and to the other use of gradients."""
    mode = EVAL_MODE if any(part.training for part in subject.model.modules()) else TRAIN_MODE
    return mode, WITHOUT_GRADIENTS if subject.config.training else WITH_GRADIENTS
