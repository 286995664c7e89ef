"""Finds where a final graph departs from the graph that Dynamo captured.

The two have no names in common. But a value that is right has the same norm as some value of the
captured graph, however it is laid out, and one that depends on the fault does not.
"""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..tensors.eager_internals import TorchDispatchMode
from . import arithmetic
from .graph_plan import GraphPlan, Operation, Role, Step
from .rewrites import Rewrites

_SAME_NORM = 1e-9
# A softmax always has the same norm of order 1, and a normalised layer the same of order 2.
_ORDER = 3


class _Norms(TorchDispatchMode):
    """Notes the norm of all that operators take and give."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[float] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        values = result if isinstance(result, tuple | list) else [result]
        self.seen += filter(None, map(_norm, values))
        return result


def first_departure(
    rewrites: Rewrites, plans: Iterable[GraphPlan], backward: bool
) -> tuple[GraphPlan, Operation, Step | None] | None:
    """The first operation whose value, and all that follows from it, the captured graph lacks."""
    with _Norms() as captured:
        rewrites.run_captured()
    captured.seen.sort()
    norms: dict[int, float | None] = {}

    def noting(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value = arithmetic.in_float64(operation, args, kwargs)
        norms[id(operation)] = _norm(value)
        return value

    rewrites.run_final(noting)
    for plan in plans:
        ran = [each for each in plan.operations.values() if id(each) in norms]
        if plan.backward != backward or not ran:
            continue
        right = {each.name for each in ran if _is_in(norms[id(each)], captured.seen)}
        for operation in reversed(ran):
            right.update(operation.inputs if operation.name in right else ())
        wrong = [
            each
            for each in ran
            if each.name not in right and each.role is Role.ARITHMETIC and norms[id(each)]
        ]
        if culprit := _start_of_longest_chain(plan, ran, wrong):
            steps = (step for step in plan.steps if culprit.name in step.operations)
            return plan, culprit, next(steps, None)
    return None


def _start_of_longest_chain(
    plan: GraphPlan, ran: Sequence[Operation], wrong: Sequence[Operation]
) -> Operation | None:
    """A decomposition's inner values have no match either. But less follows from those."""
    bits = {operation.name: 1 << index for index, operation in enumerate(wrong)}
    reach = dict(bits)
    for operation in reversed(ran):
        for name in operation.inputs:
            reach[name] = reach.get(name, 0) | reach.get(operation.name, 0)
    fed = (each for each in wrong if each.inputs)
    return max(fed, key=lambda each: reach[each.name].bit_count(), default=None)


def _norm(value: Any) -> float | None:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.is_mkldnn:
        return None
    norm = float(torch.linalg.vector_norm(value.detach().double(), _ORDER))
    return norm if math.isfinite(norm) else None


def _is_in(norm: float | None, ordered: Sequence[float]) -> bool:
    if not norm:
        return False
    above = bisect.bisect_left(ordered, norm * (1 - _SAME_NORM))
    return above < len(ordered) and ordered[above] <= norm * (1 + _SAME_NORM)
