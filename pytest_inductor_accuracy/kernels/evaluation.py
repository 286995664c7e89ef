"""Evaluates the operations of a plan with torch's eager operators."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ..tensors.eager_internals import operator_named
from .graph_plan import Computation, Operation, Ref, Role
from .losses import Uncheckable
from .watching.memory import address_of

# Applies an operation to its arguments, in some precision.
Arithmetic = Callable[[Operation, Sequence[Any], dict[str, Any]], Any]


def evaluate(
    operations: Sequence[Operation],
    known: dict[str, Any],
    wanted: Collection[str],
    arithmetic: Arithmetic,
) -> Iterator[tuple[str, Any]]:
    """Yield each wanted value as soon as it is made. A value is dropped after its last use."""
    operations = needed_for(operations, wanted)
    last_use = {name: operation.name for operation in operations for name in operation.inputs}
    values = dict(known)
    for operation in operations:
        args, kwargs = fill_in((operation.args, operation.kwargs), values)
        value = arithmetic(operation, args, dict(kwargs))
        if isinstance(value, Computation):
            value = functools.partial(_call_subgraph, value, arithmetic)
        del args, kwargs
        for name in operation.inputs:
            if last_use[name] == operation.name:
                del values[name]
        if operation.name in last_use:
            values[operation.name] = value
        if operation.name in wanted:
            yield operation.name, value


def evaluate_graph(
    plan: Computation,
    inputs: list[Any],
    arithmetic: Arithmetic,
    keep: Callable[[str, Any], Any] = lambda name, value: value,
) -> Any:
    """Do what the graph's wrapper does: return the outputs, and update the inputs in place.

    Each of those values goes through `keep` as soon as it is made.
    """
    values = dict(zip(plan.inputs, inputs, strict=True))
    inputs.clear()
    rest = [each for each in plan.operations.values() if each.role is not Role.INPUT]
    wanted = {*references_in(plan.outputs), *plan.updates.values()}
    # These may be there only for their side effects, and the captured graph makes them too.
    calls = {each.name for each in rest if each.role.is_given}
    updated = {address_of(values[name]) for name in plan.updates}

    def apart_from_updates(operation: Operation, *arguments: Any) -> Any:
        """Between wide dtypes, a cast hands its argument on. A later write must not reach it."""
        value = arithmetic(operation, *arguments)
        is_shared = operation.role is Role.ARITHMETIC and value is next(iter(arguments[0]), None)
        return value.clone() if is_shared and address_of(value) in updated else value

    evaluated = evaluate(
        rest, values, wanted | calls, apart_from_updates if updated else arithmetic
    )
    values.update((name, keep(name, value)) for name, value in evaluated if name in wanted)
    for name, last in plan.updates.items():
        values[name].copy_(values[last])
    return fill_in(plan.outputs, values)


def _call_subgraph(subgraph: Computation, arithmetic: Arithmetic, *inputs: Any) -> Any:
    return evaluate_graph(subgraph, list(inputs), arithmetic)


def apply(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arithmetic of the graph's own dtypes."""
    if operation.role is Role.CONSTANT:
        return args[0]
    if operation.role is Role.UNKNOWN:
        raise Uncheckable(f"{operation.target} cannot be evaluated")
    target = operation.target
    value = (operator_named(target) if isinstance(target, str) else target)(*args, **kwargs)
    return mark_unwritten(value) if operation.role is Role.UNWRITTEN else value


def mark_unwritten(fresh: torch.Tensor) -> torch.Tensor:
    return fresh.fill_(torch.nan if fresh.is_floating_point() else 0)


def fill_in(value: Any, values: dict[str, Any]) -> Any:
    def value_of(part: Any) -> Any:
        return values[part.name] if type(part) is Ref else part

    return map_aggregate(value, value_of)


def references_in(value: Any) -> tuple[str, ...]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return tuple(dict.fromkeys(part.name for part in found if type(part) is Ref))


def needed_for(operations: Sequence[Operation], wanted: Collection[str]) -> list[Operation]:
    names, needed = set(wanted), []
    for operation in reversed(operations):
        if operation.name in names:
            names.update(operation.inputs)
            needed.append(operation)
    return needed[::-1]
