"""The model of an operator's cell, which calls the operator on each of several samples.

All calls are in one graph, and so share one compilation. A diagnosis copies this file into its
script, so it imports only what is copied with it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...compiler.op_database import operator_infos
from ...core.boundary import hands_over

AFTER_A_VIEW = "after a view"
BEFORE_A_REDUCTION = "before a reduction"
BEFORE_A_WRITE = "before a write to its input"
USED_TWICE = "used twice"
NEIGHBOURS = (AFTER_A_VIEW, BEFORE_A_REDUCTION, BEFORE_A_WRITE, USED_TWICE)
IN_PLACE = "in place"
# These need a sample with a tensor.
ON_THE_INPUT = (AFTER_A_VIEW, BEFORE_A_WRITE, IN_PLACE)


@dataclass(frozen=True)
class TensorPlace:
    """Stands among a call's arguments for one of its tensors."""

    index: int


@dataclass(frozen=True)
class OperatorCall:
    """One call of the operator. Its tensors are among the model's inputs."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    neighbour: str | None = None
    # Whether the last tensor is a weight that the results are multiplied with. That gives a
    # backward pass to an operator that has no gradient.
    is_weighted: bool = False
    # Whether the results are uninitialised memory, which is filled before it is compared.
    is_filled: bool = False
    # Whether the database says that the input may be broadcast.
    broadcasts_input: bool = False


class OperatorModel(torch.nn.Module):
    """Takes a list of tensors for each call, by the call's name, and returns the results so."""

    def __init__(self, name: str, calls: Mapping[str, OperatorCall]) -> None:
        super().__init__()
        self.operator_name, self.calls = name, calls
        self.in_place = operator_infos()[name].inplace_variant
        self.operator = operator_infos()[name].get_op() or self.in_place

    def __reduce__(self) -> tuple[Any, ...]:
        """Many operators are lambdas, which pickle refuses."""
        return type(self), (self.operator_name, self.calls)

    @hands_over
    def forward(self, tensors: Mapping[str, Sequence[torch.Tensor]]) -> dict[str, Any]:
        return {name: _make(self, self.calls[name], tensors[name]) for name in tensors}


@hands_over
def _make(model: OperatorModel, call: OperatorCall, given: Sequence[torch.Tensor]) -> Any:
    tensors = list(given[:-1] if call.is_weighted else given)
    if call.neighbour == AFTER_A_VIEW:
        tensors = [_viewed(negated(tensor)) for tensor in tensors]
    if call.neighbour in (BEFORE_A_WRITE, IN_PLACE) and tensors[0].requires_grad:
        tensors = [tensor.clone() for tensor in tensors]  # A leaf may not be written to.
    args, kwargs = with_tensors(call.args, tensors), with_tensors(call.kwargs, tensors)
    results = (model.in_place if call.neighbour == IN_PLACE else model.operator)(*args, **kwargs)
    if call.is_filled:
        results = results.fill_(1)
    if call.neighbour == BEFORE_A_REDUCTION:
        results = _for_each(results, lambda result: result.sum(-1))
    if call.neighbour == USED_TWICE:
        results = _for_each(results, lambda result: (result * result.flip(-1), result.sum(0)))
    if call.neighbour == BEFORE_A_WRITE:
        results = results, tensors[0].copy_(negated(tensors[0]))
    if call.is_weighted:
        results = results, _for_each(results, lambda result: result * -given[-1])
    return results


@hands_over
def negated(tensor: torch.Tensor) -> torch.Tensor:
    """An exact computation that undoes itself."""
    return -tensor if tensor.is_floating_point() or tensor.is_complex() else ~tensor


def behind_a_view(tensor: torch.Tensor) -> torch.Tensor:
    """What to give a call that comes after a view, so that the operator gets this tensor."""
    if not tensor.ndim:
        return negated(tensor)
    wider = torch.cat([tensor[..., -1:], tensor], -1)
    return negated(wider).transpose(0, -1).contiguous()


@hands_over
def _viewed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, -1)[..., 1:] if tensor.ndim else tensor


@hands_over
def with_tensors(value: Any, tensors: Sequence[Any]) -> Any:
    if isinstance(value, TensorPlace):
        return tensors[value.index]
    if isinstance(value, dict):
        return {key: with_tensors(part, tensors) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)([with_tensors(part, tensors) for part in value])
    return value


@hands_over
def _for_each(results: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(results, list | tuple):
        return [_for_each(result, function) for result in results]
    return results if results is None else function(results)
