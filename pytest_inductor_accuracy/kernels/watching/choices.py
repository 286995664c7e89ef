"""What a kernel may rightly do in another way than the plain evaluation of its operations."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping

import torch

from ...core.thresholds import AGREEMENT, MOST_STEPS
from ...numerics import tie_orders
from ...numerics.tie_orders import Order, Reordered
from ...tensors.eager_internals import operator_named
from ..arithmetic import in_float64
from ..definitions import philox
from ..graph_plan import Operation
from ..losses import Uncheckable
from .kernel_call import KernelCall

_SHUFFLES = 8
_SAME_IN_FLOAT32 = MOST_STEPS * torch.finfo(torch.float32).eps
_ONLINE_SOFTMAX = "prims.prepare_softmax_online.default"
HIDDEN_TIES = "a result depends on how its kernel ordered equal keys, and the indices were not kept"


def has_open_ties(call: KernelCall) -> bool:
    return any(map(_is_open, call.operations))


def alternatives(call: KernelCall) -> Iterator[KernelCall]:
    """The call is right if it agrees with any of these."""
    if has_open_ties(call):
        yield (call := _reordered(call, None))
    for other_form in (_drawn_singly, _counting_masked_rows, _equal_but_for_rounding):
        others = {each.name: other for each in call.operations if (other := other_form(each))}
        if others:
            operations = [others.get(each.name, each) for each in call.operations]
            yield dataclasses.replace(call, operations=operations)


def _drawn_singly(operation: Operation) -> Operation | None:
    """A block of fewer than four elements draws one number from each position."""
    if not operation.kwargs.get(philox.IN_FOURS):
        return None
    return dataclasses.replace(operation, kwargs={**operation.kwargs, philox.IN_FOURS: False})


def _counting_masked_rows(operation: Operation) -> Operation | None:
    """For a row that is all minus infinity, a loop gives its length as the sum, and not NaN.

    The softmax of that row is NaN either way.
    """

    def peaks_and_sums(values: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        peaks, sums = operator_named(_ONLINE_SOFTMAX)(values, dim)
        return peaks, sums.masked_fill(peaks.isneginf(), values.shape[dim])

    is_softmax = operation.target == _ONLINE_SOFTMAX
    return dataclasses.replace(operation, target=peaks_and_sums) if is_softmax else None


def _equal_but_for_rounding(operation: Operation) -> Operation | None:
    """A backward kernel may work a value out again, to find the maximum that was saved of it.

    It gets the bits that the forward kernel got. Our evaluations do not, and would find none.
    """

    def nearly_equal(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        if not (first.is_floating_point() and second.is_floating_point()):
            return first == second
        return first.double().isclose(second.double(), _SAME_IN_FLOAT32, 0)

    is_equality = operation.target == "aten.eq.Tensor"
    return dataclasses.replace(operation, target=nearly_equal) if is_equality else None


def without_hidden_ties(call: KernelCall) -> KernelCall | None:
    """If the kernel used indices that it did not store, we cannot tell which it chose.

    In the call that this returns, each element that depends on them has a right value.
    """
    kept = _kept_indices(call)
    if all(each.name in kept for each in filter(_is_open, call.operations)):
        return None
    usual, wanted = _reordered(call, None), {holder.value for holder in call.results}
    right = dict(usual.evaluate(wanted, in_float64))
    fixed = {name: torch.ones_like(value, dtype=torch.bool) for name, value in right.items()}
    for order in _all_orders():
        for name, value in _reordered(call, order).evaluate(wanted, in_float64):
            closeness = AGREEMENT * value.is_floating_point()
            fixed[name] &= value.isclose(right[name], closeness, 0, equal_nan=True)
    results = {
        holder: result.where(fixed[holder.value].to(result.device), right[holder.value].to(result))
        for holder, result in call.results.items()
    }
    return dataclasses.replace(usual, results=results)


def _all_orders() -> Iterator[Order]:
    rotations, shift = tie_orders.Rotations(), 0
    while shift < rotations.longest_run:
        if rotations.longest_run > tie_orders.LONGEST_SORT:
            raise Uncheckable(HIDDEN_TIES)
        yield rotations.by(shift)
        shift += 1
    yield from map(tie_orders.shuffled, range(_SHUFFLES if shift > 1 else 0))


def _reordered(call: KernelCall, order: Order | None) -> KernelCall:
    kept = _kept_indices(call)
    operations = [
        dataclasses.replace(each, target=Reordered(str(each.target), order, kept.get(each.name)))
        if _is_open(each)
        else each
        for each in call.operations
    ]
    return dataclasses.replace(call, operations=operations)


def _kept_indices(call: KernelCall) -> Mapping[str, torch.Tensor]:
    """The results that are the second member of a tuple, by the operation that gives the tuple."""
    results = {holder.value: result for holder, result in call.results.items()}
    return {
        each.inputs[0]: results[each.name]
        for each in call.operations
        if each.target is operator.getitem and each.args[1] == 1 and each.name in results
    }


def _is_open(operation: Operation) -> bool:
    return tie_orders.is_open(operation.target, operation.kwargs)
