"""torch's operators for control flow, as Python's own. Autograd can follow these like any code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Function = Callable[..., Any]


def _cond(predicate: Any, if_true: Function, if_false: Function, operands: Any, **_: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _switch(index: Any, branches: Sequence[Function], operands: Any, **_: Any) -> Any:
    return branches[int(index)](*operands)


def _states(goes_on: Function, body: Function, carried: Any, constants: Any) -> Any:
    while _only(goes_on(*carried, *constants)):
        yield (carried := tuple(body(*carried, *constants)))


def _while_loop(goes_on: Function, body: Function, carried: Any, constants: Any, **_: Any) -> Any:
    last = tuple(carried)
    for last in _states(goes_on, body, carried, constants):  # noqa: B007
        pass
    return last


def while_loop_with_cut_gradients(
    goes_on: Function, body: Function, carried: Any, *rest: Any
) -> Any:
    """In torch 2.14, no gradient flows through a carried value that needed none at the start."""
    cut = [
        index
        for index, each in enumerate(carried)
        if torch.is_tensor(each) and not each.requires_grad
    ]

    def cut_body(*args: Any) -> Any:
        return body(*(each.detach() if index in cut else each for index, each in enumerate(args)))

    return _while_loop(goes_on, cut_body, carried, *rest)


def _while_loop_with_history(
    goes_on: Function, body: Function, carried: Any, constants: Any, **_: Any
) -> Any:
    return _stacked(list(_states(goes_on, body, carried, constants)) or [carried])


def _scan(step: Function, carried: Any, rows: Any, constants: Any, **_: Any) -> Any:
    count, outputs = len(carried), []
    for row in zip(*rows, strict=True):
        results = step(*carried, *row, *constants)
        carried = results[:count]
        outputs.append(results[count:])
    return (*carried, *_stacked(outputs))


def _map(function: Function, rows: Any, constants: Any, **_: Any) -> Any:
    return _scan(function, (), rows, constants)


def _associative_scan(combine: Function, rows: Any, constants: Any) -> Any:
    totals: list[Any] = []
    for row in zip(*rows, strict=True):
        totals.append(combine(*totals[-1], *row, *constants) if totals else row)
    return _stacked(totals)


def _region(function: Function, identifier: Any, *operands: Any) -> Any:
    return function(*operands)


def _call(function: Function, *operands: Any, **settings: Any) -> Any:
    return function(*operands)


def _stacked(rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    columns = zip(*rows, strict=True)
    return tuple(torch.stack(each) if torch.is_tensor(each[0]) else each[-1] for each in columns)


def _only(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


# Inductor gives each subgraph of these a function of its own in the wrapper.
WITH_OWN_FUNCTIONS: dict[str, Function] = {
    "cond": _cond,
    "switch": _switch,
    "while_loop": _while_loop,
    "while_loop_stack_output": _while_loop_with_history,
    "invoke_subgraph": _region,
}
DEFINITIONS: dict[str, Function] = {
    **WITH_OWN_FUNCTIONS,
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
    "tag_activation_checkpoint": _call,
    "invoke_quant": _call,
}
