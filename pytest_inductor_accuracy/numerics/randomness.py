"""Records the random draws of a run, to tell whether the reference drew what eager drew."""

import hashlib
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from ..tensors.calls import invoke_with
from ..tensors.devices import Device
from ..tensors.eager_internals import Onlooker
from ..tensors.leaves import tensors_in
from . import fused_attention
from .fused_dropout import FusedDropout

aten = torch.ops.aten
RANDOM_FILLS = {
    *(aten.bernoulli_, aten.uniform_, aten.normal_, aten.exponential_),
    *(aten.cauchy_, aten.log_normal_, aten.geometric_, aten.random_),
}
# One seed gives other numbers in another dtype. The reference makes these draws in eager's.
DRAWN_IN_EAGERS_DTYPE = RANDOM_FILLS | {
    *(aten.rand, aten.randn, aten.rand_like, aten.randn_like),
    *(aten.bernoulli, aten.normal, aten.poisson, aten.native_dropout),
}
# On the CPU, these choose alike in every dtype.
_INDIFFERENT_TO_DTYPE = {aten.multinomial, aten.bernoulli_, aten.native_dropout}


@dataclass(frozen=True)
class Draw:
    """An operator that moved a generator on. Two equal draws gave the same numbers."""

    operator: str
    # The dtypes in which it may have drawn.
    dtypes: tuple[torch.dtype, ...]
    # A digest of the generators' states after it.
    state: bytes


@dataclass(frozen=True)
class Draws:
    made: list[Draw] = field(default_factory=list)
    # Of each call to an operator in `DRAWN_IN_EAGERS_DTYPE`. Fused attention with dropout has a
    # place among them, since in fp64 it comes to such a call.
    dtypes: list[torch.dtype | FusedDropout] = field(default_factory=list)

    def first_other_than(self, other: "Draws") -> str | None:
        """The name of the operator from which on two runs drew other numbers, if they did."""
        pairs = itertools.zip_longest(self.made, other.made)
        return next(((ours or theirs).operator for ours, theirs in pairs if ours != theirs), None)


class DrawRecorder(Onlooker):
    """Entered before `Float64`, it sees each operator as that mode really runs it."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self.draws = Draws()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._device.random_state() if _may_draw(func) else None
        result = invoke_with(func, args, kwargs or {})
        if before is None:
            return result
        operator = func.overloadpacket
        tensors = [tensor for _, tensor in tensors_in([result, args])]
        if operator in DRAWN_IN_EAGERS_DTYPE:
            self.draws.dtypes.append(tensors[0].dtype)
            tensors = tensors[:1]
        is_fused = fused_attention.drops_out(func, args, kwargs or {})
        if is_fused and not fused_attention.DEFINITIONS[str(func)].is_backward:
            self.draws.dtypes.append(FusedDropout.of_call(func, args, kwargs or {}))
        if operator in _INDIFFERENT_TO_DTYPE and tensors[0].is_cpu:
            tensors = []
        if (after := self._device.random_state()) != before:
            dtypes = tuple(tensor.dtype for tensor in tensors)
            self.draws.made.append(Draw(str(operator), dtypes, hashlib.sha256(after).digest()))
        return result


def _may_draw(func: Any) -> bool:
    """ATen marks its random operators. A custom operator may draw without saying so."""
    if not hasattr(func, "overloadpacket"):
        return False
    return func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags
