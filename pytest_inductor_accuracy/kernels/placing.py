"""Words a wrong rewrite, and finds where the final graph departs from the captured one.

The two have no names in common. But a value that is right has the same norm as some value of the
captured graph, however it is laid out, and one that depends on the fault does not.
"""

import bisect
import dataclasses
import logging
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from ..core.failure import Failure, FailureKind
from ..numerics import fused_attention
from ..tensors.eager_internals import TorchDispatchMode, in_transform
from . import arithmetic
from .describing import describe_origins, describe_place
from .graph_plan import GraphPlan, Operation, Role, Step
from .operators import family_of
from .replaying import FORM
from .report import KernelFault
from .rewrites import Difference, Rewrites, SharedMemory, SharedSeed
from .wrapper import source_of

log = logging.getLogger(__name__)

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


def describe_rewrite(
    rewrites: Rewrites,
    fault: Difference | SharedMemory | SharedSeed,
    modules: Mapping[GraphPlan, ModuleType],
) -> KernelFault:
    """`modules` has the generated code of each plan."""
    if isinstance(fault, Difference):
        return _describe_difference(rewrites, fault, modules)
    operations = [fault.call] if isinstance(fault, SharedMemory) else list(fault.draws)
    plan = next(
        each for each in modules if each.operations.get(operations[0].name) is operations[0]
    )
    step = _step_of(plan, operations[0])
    kernel = step.kernel if step else None
    if isinstance(fault, SharedMemory):
        kind, family = FailureKind.WRONG_ARGUMENT, family_of(fault.call.target)
        failure = Failure(kind, fault.other, None, kernel, family, kernel_fault=kind)
        sentence = (
            f"{family} is given a wrong argument {fault.other}: it shares memory with "
            f"{fault.written}, which the operator writes to, but does not in the model"
        )
    else:
        kind = FailureKind.WRONG_DRAWS
        failure = Failure(kind, kernel=kernel, kernel_fault=kind)
        sentence = "two random draws are made from the same seed, and so are not independent"
    origins = [operation.origin for operation in operations]
    evidence = describe_place(step, origins) if step else "\n".join(describe_origins(origins))
    return KernelFault(failure, sentence, evidence, source_of(modules[plan]))


def _describe_difference(
    rewrites: Rewrites, difference: Difference, modules: Mapping[GraphPlan, ModuleType]
) -> KernelFault:
    value, kind = difference.value, FailureKind.WRONG_REWRITE
    failure = Failure(kind, str(value), kernel_fault=kind)
    changed = str(value).replace(FORM, "") if value.operator else "the values"
    sentence = f"a rewrite changed {changed} {'in' if value.operator else 'of'} the "
    sentence += "backward graph" if value.is_gradient else "graph"
    evidence = [
        f"in fp64, {value} of the final graph is {difference.error:.3g} of its RMS"
        f" away from that of the captured graph; the limit is {difference.limit:.3g}"
    ]
    if value.path.endswith(FORM):
        return KernelFault(failure, sentence, "it has another text, type or length", "")
    try:
        found = _first_departure(rewrites, modules, value.is_gradient)
    except Exception:
        log.info("cannot place a wrong rewrite", exc_info=True)
        found = None
    if found is None:
        return KernelFault(failure, sentence, evidence[0], "")
    plan, operation = found
    step = _step_of(plan, operation)
    evidence += [f"it seems to depart at {operation.name}"]
    evidence += describe_origins([operation.origin])
    sentence += f", ahead of kernel {step.kernel}" if step else ""
    kernel, named = step.kernel if step else None, operation.origin.operator or None
    failure = dataclasses.replace(failure, kernel=kernel, operator=named)
    return KernelFault(failure, sentence, "\n".join(evidence), source_of(modules[plan]))


def _step_of(plan: GraphPlan, operation: Operation) -> Step | None:
    steps = (step for step in plan.steps if operation.name in (*step.operations, step.given))
    return next(steps, None)


def _first_departure(
    rewrites: Rewrites, plans: Iterable[GraphPlan], backward: bool
) -> tuple[GraphPlan, Operation] | None:
    """The first operation whose value, and all that follows from it, the captured graph lacks."""
    with _Norms() as captured:
        rewrites.run_captured()
    captured.seen.sort()
    norms: dict[int, float | None] = {}

    def noting(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value = arithmetic.in_float64(operation, args, kwargs)
        norms.setdefault(id(operation), _norm(value))
        return value

    rewrites.run_final(noting)
    found = []
    for plan in plans:
        ran = [x for x in plan.operations.values() if id(x) in norms or _is_computed(x)]
        if plan.backward != backward or not ran:
            continue
        right = {each.name for each in ran if _is_in(norms.get(id(each)), captured.seen)}
        for operation in reversed(ran):
            # Both graphs are given the same results of a custom operator, whatever goes into it.
            near = (plan.operations[name] for name in (operation.name, *operation.inputs))
            is_evidence = operation.name in right and all(x.role is not Role.FOREIGN for x in near)
            right.update(operation.inputs if is_evidence else ())
        wrong = [
            each
            for each in ran
            if each.name not in right and norms.get(id(each)) and _is_computed(_maker(plan, each))
        ]
        if culprit := _start_of_longest_chain(plan, ran, wrong):
            found.append((plan, culprit))
    # What follows a wrong subgraph is wrong too, so the first to have been evaluated is the cause.
    order = {operation: position for position, operation in enumerate(norms)}
    first = min(found, key=lambda each: order[id(each[1])], default=None)
    return first and (first[0], _maker(*first))


def _is_computed(operation: Operation) -> bool:
    """Attention with dropout is, though its call counts as random."""
    return operation.role is Role.ARITHMETIC or operation.target in fused_attention.DEFINITIONS


def _maker(plan: GraphPlan, operation: Operation) -> Operation:
    """For one of several results, the operation that gives them all."""
    is_member = operation.target is operator.getitem
    return plan.operations[operation.inputs[0]] if is_member else operation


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
    if in_transform() or value.layout != torch.strided:
        return None
    norm = float(torch.linalg.vector_norm(value.detach().double(), _ORDER))
    return norm if math.isfinite(norm) else None


def _is_in(norm: float | None, ordered: Sequence[float]) -> bool:
    if not norm:
        return False
    above = bisect.bisect_left(ordered, norm * (1 - _SAME_NORM))
    return above < len(ordered) and ordered[above] <= norm * (1 + _SAME_NORM)
