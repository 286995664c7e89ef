"""Answers the captured graph's draws and custom operators with the outcomes of the final graphs'.

Each call gets that of the final call which is most like it. The arguments of the two must agree.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from ..compiler import internals, triton_launches
from ..core.thresholds import SAME_VALUE
from ..numerics import fused_attention
from ..tensors.eager_internals import (
    Onlooker,
    is_faking,
    named_arguments,
    traced_result,
    tree_leaves,
    tree_map_only,
)
from . import operators, own_kernels
from .evaluation import mark_unwritten
from .graph_plan import Origin, Role
from .losses import Uncheckable
from .operators import BERNOULLI, DROPOUT, family_of
from .outcomes import Outcome
from .replaying import (
    FORM,
    Arguments,
    FinalCall,
    FinalCalls,
    comparable,
    delivered,
    distance,
    invented,
)

# In eager mode, this makes a collective's result wait for it when it is first used.
_WRAP_FOR_WAITING = "_c10d_functional._wrap_tensor_autograd"


class CapturedCalls(Onlooker):
    """While the captured graph runs, answers its calls with the outcomes of the final ones."""

    def __init__(self, final: FinalCalls, dtype: torch.dtype, seed: int, by_place: bool) -> None:
        """`seed` is for the results of calls that the final graphs do not make.

        Draws are paired in their order, or if `by_place` first by their line in the model.
        """
        super().__init__()
        self._dtype, self._seed, self._by_place = dtype, seed, by_place
        self._calls = [each for each in final.made if each.operation.role is Role.FOREIGN]
        self._draws = final.draws()
        self.in_backward = False
        # Of the node that is being run.
        self.origin = Origin()
        # What the captured graph passes in the place of each final call's arguments.
        self.arguments: dict[FinalCall, Arguments] = {}
        # Arguments that share memory only in the real run.
        self.extra_overlaps: list[tuple[FinalCall, str, str]] = []
        # The operators that only the captured graph calls.
        self.unanswered: list[str] = []
        # What each call of fused attention has kept, by the seed that it returned.
        self._masks: list[torch.Tensor] = []
        self._is_in_triton_op = False

    @property
    def unused(self) -> list[FinalCall]:
        """The calls that only the final graphs make."""
        drawn = [each.drawn for each in self._draws if each in self.arguments]

        def is_repetition(call: FinalCall) -> bool:
            if not call.in_backward or call.operation.role is Role.FOREIGN:
                return False
            return call.seed is not None or any(map(call.drawn.equal, drawn))

        spare = (each for each in (*self._calls, *self._draws) if each not in self.arguments)
        unused = (each for each in spare if not is_repetition(each))
        return sorted(unused, key=lambda each: each.in_backward)

    def is_called(self, func: Any) -> bool:
        """Whether the final graphs take the results of this operator as given."""
        return any(each.family == family_of(func) for each in self._calls)

    @contextlib.contextmanager
    def in_triton_op(self) -> Iterator[None]:
        was_in, self._is_in_triton_op = self._is_in_triton_op, True
        try:
            yield
        finally:
            self._is_in_triton_op = was_in

    def answers(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if not hasattr(func, "overloadpacket"):
            return triton_launches.is_launch(func)
        return (
            self.is_called(func)
            or operators.is_foreign(func)
            or operators.is_random(func, args, kwargs)
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if triton_launches.is_launch(func):
            return self._launch(kwargs)
        if is_faking():  # DTensor finds the shapes of its results so.
            return func(*args, **kwargs)
        if any(each is not torch.Tensor for each in types):
            return NotImplemented  # A subclass such as DTensor comes back with plain tensors.
        if not self.answers(func, args, kwargs):
            result = func(*args, **kwargs)
            return mark_unwritten(result) if operators.is_empty(func) else result
        if operators.is_wait(func) or family_of(func) == _WRAP_FOR_WAITING:
            return tree_map_only(torch.Tensor, torch.clone, args[0])
        named = named_arguments(func, args, kwargs)
        if plain := fused_attention.DEFINITIONS.get(str(func)):
            return plain(*args, **kwargs, **self._attentions_dropout(named))
        is_draw = operators.is_random(func, args, kwargs) and not operators.is_foreign(func)
        outcome = self._draw(func, args, kwargs) if is_draw else self._call(func, named)
        if outcome is None:
            with self:
                # Inductor may have taken the operator apart.
                for take_apart in filter(None, (internals.decomposition_of(func), func.decompose)):
                    if (result := take_apart(*args, **kwargs)) is not NotImplemented:
                        return result
            self.unanswered.append(family_of(func))
            outcome = invented(func, args, kwargs, self._seed)
        result = delivered(outcome, func, named, self._dtype)
        if family_of(func) != DROPOUT:
            return result
        mask = result[1].reshape(args[0].shape)  # Fused attention may have more dimensions.
        return operators.drop_out(mask, *args), mask

    def _attentions_dropout(self, named: dict[str, Any]) -> dict[str, Any]:
        if (saved := named.get("philox_seed")) is not None:
            return {fused_attention.KEPT: self._masks[saved.reshape(-1)[0].item()]}
        scores = named["query"].new_ones(()).expand(fused_attention.shape_of_scores(named))
        with self:
            self._masks.append(torch.native_dropout(scores, named["dropout_p"], True)[1])
        return {fused_attention.KEPT: self._masks[-1], fused_attention.SEED: len(self._masks) - 1}

    def _launch(self, launch: dict[str, Any]) -> None:
        kernel, named = own_kernels.read_launch(launch)
        # Autograd does not see what a kernel writes.
        named = tree_map_only(torch.Tensor, lambda tensor: tensor.data, named)
        arguments = comparable(kernel, named)
        if (call := self._nearest(kernel, arguments)) is None:
            self.unanswered.append(kernel.name)
            kernel = own_kernels.with_writes(kernel, launch, launch["kwargs"])
            delivered(invented(kernel, (), named, self._seed), kernel, named)
            return
        if self._is_in_triton_op:
            _require_same_numbers(call, arguments, named)
        kernel = operators.operator_of(call.operation)
        delivered(self._pair(call, kernel, named, arguments), kernel, named)

    def _call(self, func: Any, named: dict[str, Any]) -> Outcome | None:
        arguments = comparable(func, named)
        call = self._nearest(func, arguments)
        return None if call is None else self._pair(call, func, named, arguments)

    def _nearest(self, func: Any, arguments: Arguments) -> FinalCall | None:
        alike = (each for each in self._calls if each.family == family_of(func))
        distances = {each: distance(each.arguments, arguments) for each in alike}
        # Inductor makes one call for two that are the same.
        free = (c for c, far in distances.items() if c not in self.arguments or far <= SAME_VALUE)
        call = min(
            free, key=lambda c: (max(distances[c], SAME_VALUE), c in self.arguments), default=None
        )
        # With tensors of other sizes it is another call, as when collectives are merged.
        return None if call is None or distances[call] == math.inf else call

    def _pair(
        self, call: FinalCall, func: Any, named: dict[str, Any], arguments: Arguments
    ) -> Outcome:
        self.arguments[call] = arguments
        ours = {frozenset(pair) for pair in operators.overlaps(func, named)}
        extra = (pair for pair in sorted(call.outcome.overlaps) if frozenset(pair) not in ours)
        self.extra_overlaps += [(call, *pair) for pair in extra]
        return call.outcome

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Outcome | None:
        family, named = family_of(func), named_arguments(func, args, kwargs)
        shape = tree_leaves(traced_result(func, args, kwargs))[0].shape
        free = (each for each in self._draws if each not in self.arguments)
        fitting = (
            each
            for each in free
            if each.in_backward == self.in_backward and each.drawn.numel() == shape.numel()
        )
        if self._by_place:
            # The backward pass has no node of the captured graph.
            here = (each for each in fitting if self.in_backward or _may_be_from(each, self.origin))
            draw = min(here, key=lambda each: each.family != family, default=None)
        else:
            draw = next(fitting, None)
        if draw is None:
            return None
        if draw.family == family and draw.seed is None:
            self.arguments[draw] = comparable(func, named)
            return draw.outcome
        if draw.family == family:
            if "_like" in str(func) or draw.drawn.shape != shape:
                return None  # Inductor draws in the order of the memory, as its decomposition says.
            self.arguments[draw] = {}
            return draw.outcome
        if family != BERNOULLI or draw.family not in (DROPOUT, "aten.rand"):
            return None
        # Inductor makes a mask from `rand`, and on the CPU eager's dropout uses bernoulli_.
        chance = named.get("p", args[0])
        if draw.family == "aten.rand" and draw.operation.origin.operator == DROPOUT:
            with self:
                return Outcome(torch.rand_like(args[0]) > 1 - chance, {})
        self.arguments[draw] = {}
        mask = draw.drawn.reshape(shape)
        return Outcome(mask if draw.family == DROPOUT else (mask.double() < chance).double(), {})


def _require_same_numbers(call: FinalCall, arguments: Arguments, named: dict[str, Any]) -> None:
    """The body of a triton_op is run on wide tensors, and may choose its numbers by their dtype."""
    for name, value in operators.leaves_of_arguments(named).items():
        own = {key: arguments[key] for key in (name, name + FORM) if key in arguments}
        if not torch.is_tensor(value) and distance(call.arguments, own):
            raise Uncheckable(f"in fp64, a triton_op gives {call.family} another {name}")


def _may_be_from(call: FinalCall, origin: Origin) -> bool:
    own = call.operation.origin
    return not own.line or (own.module, own.line) == (origin.module, origin.line)
