"""Makes a call of a graph again, where that can have no side effect and needs little memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...tensors.subclasses import has_plain_storage
from ..graph_plan import Role
from ..watching.memory import address_of
from .live_graph import LiveGraph

Call = Callable[[list[Any]], Any]

# For the sake of a repetition, this many bytes may be copied or kept in any case.
_FEW_BYTES = 1 << 20
# Beyond those, inputs are kept for a backward pass up to this share of what that keeps anyway.
_SHARE_KEPT = 0.1
_NOT_REPEATABLE = {Role.FOREIGN, Role.UNKNOWN}
# On a storage that a forward graph keeps for its backward graph: a `_Maker`.
_MADE_BY = "accuracy_made_by"


@dataclass(frozen=True)
class _Maker:
    """A backward graph frees and overwrites what its forward graph kept. This makes it again."""

    forward: "Repetition"
    # The positions of those outputs. The first carries this.
    private: list[int]


@dataclass(frozen=True)
class Repetition:
    call: Call
    args: list[Any]
    random_state: torch.Tensor | None
    # For a backward graph: where the first such tensor goes among its arguments, and their maker.
    kept: tuple[int, _Maker] | None = None

    def make(self, through: Callable[[Call, list[Any]], Any] = lambda f, args: f(args)) -> Any:
        args = list(self.args)
        if self.kept:
            # The backward graph takes them in the order in which the forward graph gives them.
            start, maker = self.kept
            outputs = maker.forward.make()
            for position in maker.private:
                args[start + position - maker.private[0]] = outputs[position]
        if self.random_state is None:
            return through(self.call, args)
        now = torch.get_rng_state()
        torch.set_rng_state(self.random_state)
        try:
            return through(self.call, args)
        finally:
            torch.set_rng_state(now)


def repetition_of(graph: LiveGraph, call: Call, args: list[Any]) -> Repetition | None:
    """Call this before the call."""
    if not graph.is_on_the_host or graph.roles & _NOT_REPEATABLE:
        return None
    again, kept = list(args), None
    if graph.plan.backward and (graph.source is None or graph.source.keeps_tensors is not False):
        if (kept := _find_maker(args)) is None:
            return None
        start, maker = kept
        for position in maker.private:
            again[start + position - maker.private[0]] = None
    if graph.updated and not is_small(args[at] for at in graph.updated):
        return None
    for at in graph.updated:
        again[at] = args[at].detach().clone()
        if again[at].stride() != args[at].stride():
            return None
    state = torch.get_rng_state() if Role.RANDOM in graph.roles else None
    return Repetition(call, again, state, kept)


def leave_for_backward(graph: LiveGraph, forward: Repetition, outputs: Any) -> None:
    """It then lives as long as the backward pass may come, and no longer."""
    if graph.plan.backward or not graph.plan.visible:
        return
    if graph.private_outputs is None:
        graph.private_outputs = _private_outputs(graph, forward.args, outputs)
    if private := graph.private_outputs:
        # An input may come to have a gradient function that leads here, which would make a cycle.
        forward.args[:] = [x.detach() if type(x) is torch.Tensor else x for x in forward.args]
        setattr(outputs[private[0]].untyped_storage(), _MADE_BY, _Maker(forward, private))


def _private_outputs(graph: LiveGraph, args: list[Any], outputs: Any) -> list[int]:
    """Those whose memory only the backward graph sees. None, if remaking them keeps too much."""
    shared = set(map(address_of, (*args, *graph.visible(outputs))))
    after_visible = range(max(graph.plan.visible or ()) + 1, len(outputs))
    tensors = (at for at in after_visible if _bytes([outputs[at]]))
    private = [at for at in tensors if address_of(outputs[at]) not in shared]
    if source := graph.source:
        source.keeps_tensors = source.keeps_tensors or bool(private)
    kept_anyway = set(map(address_of, outputs))
    extra = (
        x for x in args if not isinstance(x, nn.Parameter) and address_of(x) not in kept_anyway
    )
    allowed = _FEW_BYTES + _SHARE_KEPT * _bytes(outputs[at] for at in private)
    return private if _bytes(extra) <= allowed else []


def _find_maker(args: list[Any]) -> tuple[int, _Maker] | None:
    for position, arg in enumerate(args):
        is_plain = type(arg) is torch.Tensor and arg.layout is torch.strided
        if is_plain and (maker := vars(arg.untyped_storage()).pop(_MADE_BY, None)):
            return position, maker
    return None


def is_small(values: Iterable[Any]) -> bool:
    return _bytes(values) <= _FEW_BYTES


def _bytes(values: Iterable[Any]) -> int:
    tensors = (each for each in values if torch.is_tensor(each) and has_plain_storage(each))
    return sum(each.untyped_storage().nbytes() for each in tensors)
