"""Gives a captured graph and its final graphs the same draws, and results of custom operators.

The final graphs run first, and get the outcomes of the real run. Each call of the captured graph
then gets that of the final call which is most like it. The arguments of the two must agree.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compiler import internals
from ..numerics.rule import comparable_numbers
from ..tensors.eager_internals import (
    Onlooker,
    named_arguments,
    operator_named,
    plain_eager,
    schema,
    traced_result,
    tree_leaves,
    tree_map_only,
    written_arguments,
)
from ..tensors.precision import ORDINARY_FLOATS
from . import operators
from .arithmetic import where_fp64_is
from .definitions import philox
from .evaluation import Arithmetic, mark_unwritten
from .graph_plan import Operation, Origin, Role
from .operators import SAVED_STATE, family_of, leaves_of_arguments, state_before
from .outcomes import Outcome, Outcomes

_DROPOUT, _BERNOULLI, _SEEDS = "aten.native_dropout", "aten.bernoulli", "prims.inductor_seeds"
# Two calls count as the same if their arguments are this close, even in a run in float32.
_SAME_CALL = 1e-4

Arguments = dict[str, torch.Tensor]


@dataclass(eq=False)
class FinalCall:
    operation: Operation
    family: str
    arguments: Arguments
    outcome: Outcome
    in_backward: bool
    # Only for a draw from Inductor's own generator.
    seed: int | None = None

    @property
    def drawn(self) -> torch.Tensor:
        """For a random operator."""
        tensors = tree_leaves((self.outcome.result, self.outcome.written))
        return [each for each in tensors if each is not None][self.family == _DROPOUT]  # type: ignore[no-any-return]


class FinalCalls:
    """An arithmetic that gives outcomes in place of calls, and leaves the rest to another one."""

    def __init__(self, outcomes: Outcomes, arithmetic: Arithmetic) -> None:
        self._outcomes, self._arithmetic = outcomes, arithmetic
        self.made: list[FinalCall] = []
        self.in_backward = False
        self._repetitions: Counter[int] = Counter()

    def __call__(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operation.target is state_before:
            return torch.tensor([len(self.made) - 1])
        if operation.role in (Role.RANDOM, Role.FOREIGN):
            return self._give(operation, args, kwargs)
        value = self._arithmetic(operation, args, kwargs)
        if operation.target in (philox.floats, philox.integers):
            seed = int(next(each for each in args if isinstance(each, torch.Tensor)))
            family = f"aten.{args[2] if operation.target is philox.floats else 'randint'}"
            draw = FinalCall(operation, family, {}, Outcome(value, {}), self.in_backward, seed)
            self.made.append(draw)
        return value

    def draws(self) -> list[FinalCall]:
        """In the model's order. Inductor moves its own draws about, but not their seeds."""
        draws = [each for each in self.made if each.operation.role is not Role.FOREIGN]
        seeds = (seed for each in draws if each.family == _SEEDS for seed in each.drawn.tolist())
        places = {seed: place for place, seed in enumerate(seeds)}
        draws = [each for each in draws if each.family != _SEEDS]
        own = [each for each in draws if each.seed is not None]
        own.sort(key=lambda each: (each.in_backward, places.get(each.seed or 0, 0)), reverse=True)
        return [each if each.seed is None else own.pop() for each in draws]

    def _give(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operator, state = operator_named(str(operation.target)), kwargs.pop(SAVED_STATE, None)
        named = named_arguments(operator, args, kwargs)
        if state is not None:
            return _delivered(self.made[int(state)].outcome, operator, named)
        family, arguments = family_of(operator), _comparable(operator, named)
        # The backward pass of a checkpoint calls a custom operator again.
        earlier = (each for each in self.made if self.in_backward and not each.in_backward)
        alike = (each for each in earlier if each.family == family and each.arguments and arguments)
        for call in alike if operation.role is Role.FOREIGN else ():
            if _distance(call.arguments, arguments) <= _SAME_CALL:
                return _delivered(call.outcome, operator, named)
        outcome = self._outcomes.find(operation, (args, kwargs), self._repetitions[id(operation)])
        self._repetitions[id(operation)] += 1
        outcome = outcome or _invented(operator, args, kwargs)
        self.made.append(FinalCall(operation, family, arguments, outcome, self.in_backward))
        return _delivered(outcome, operator, named)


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

    def answers(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if not hasattr(func, "overloadpacket"):
            return False
        is_called = any(each.family == family_of(func) for each in self._calls)
        return is_called or operators.is_foreign(func) or operators.is_random(func, args, kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each is not torch.Tensor for each in types):
            return NotImplemented  # A subclass such as DTensor comes back with plain tensors.
        if not self.answers(func, args, kwargs):
            result = func(*args, **kwargs)
            return mark_unwritten(result) if operators.is_empty(func) else result
        if operators.is_wait(func):
            return args[0]
        named = named_arguments(func, args, kwargs)
        is_draw = operators.is_random(func, args, kwargs)
        outcome = self._draw(func, args, kwargs) if is_draw else self._call(func, named)
        if outcome is None:
            with self:
                # Inductor may have taken the operator apart.
                for take_apart in filter(None, (internals.decomposition_of(func), func.decompose)):
                    if (result := take_apart(*args, **kwargs)) is not NotImplemented:
                        return result
            self.unanswered.append(family_of(func))
            outcome = _invented(func, args, kwargs, self._seed)
        result = _delivered(outcome, func, named, self._dtype)
        if family_of(func) != _DROPOUT:
            return result
        return operators.drop_out(result[1], *args), result[1]

    def _call(self, func: Any, named: dict[str, Any]) -> Outcome | None:
        arguments = _comparable(func, named)
        alike = (each for each in self._calls if each.family == family_of(func))
        distances = {each: _distance(each.arguments, arguments) for each in alike}
        # Inductor makes one call for two that are the same.
        free = (c for c, far in distances.items() if c not in self.arguments or far <= _SAME_CALL)
        call = min(
            free, key=lambda c: (max(distances[c], _SAME_CALL), c in self.arguments), default=None
        )
        if call is None:
            return None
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
        place = (self.origin.module, self.origin.line)

        def misfits(draw: FinalCall) -> tuple[bool, bool]:
            origin = draw.operation.origin
            is_elsewhere = bool(origin.line) and (origin.module, origin.line) != place
            return is_elsewhere, draw.family != family

        draw = min(fitting, key=misfits, default=None) if self._by_place else next(fitting, None)
        if draw is None:
            return None
        if draw.family == family and draw.seed is None:
            self.arguments[draw] = _comparable(func, named)
            return draw.outcome
        if draw.family == family:
            if "_like" in str(func) or draw.drawn.shape != shape:
                return None  # Inductor draws in the order of the memory, as its decomposition says.
            self.arguments[draw] = {}
            return draw.outcome
        if family != _BERNOULLI or draw.family not in (_DROPOUT, "aten.rand"):
            return None
        # Inductor makes a mask from `rand`, and on the CPU eager's dropout uses bernoulli_.
        chance = named.get("p", args[0])
        if draw.family == "aten.rand" and draw.operation.origin.operator == _DROPOUT:
            with self:
                return Outcome(torch.rand_like(args[0]) > 1 - chance, {})
        self.arguments[draw] = {}
        mask = draw.drawn.reshape(shape)
        return Outcome(mask if draw.family == _DROPOUT else (mask.double() < chance).double(), {})


def _delivered(
    outcome: Outcome, operator: Any, named: dict[str, Any], dtype: torch.dtype = torch.float64
) -> Any:
    """Writes to the arguments as the operator did, and returns a wide copy of its result.

    One graph may have the in-place form of an operator, and the other not.
    """

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        tensor = where_fp64_is(tensor)
        return tensor.to(dtype if tensor.dtype in ORDINARY_FLOATS else tensor.dtype, copy=True)

    targets = operators.written_tensors(operator, named)
    # A functional form returns last what the other one writes.
    fresh = dict(zip(reversed(targets), reversed(tree_leaves(outcome.result)), strict=False))
    for name, target in targets.items():
        if (content := (outcome.written or fresh).get(name)) is not None:
            target.copy_(content)
    returns = schema(operator).returns
    if not returns:
        return None
    if returns[0].alias_info and targets:
        return named[written_arguments(operator)[0]]
    result = outcome.result[0] if fresh and not outcome.written else outcome.result
    if result is None and outcome.written:
        changed = list(outcome.written.values())
        result = changed if str(returns[0].type).startswith("List") else changed[0]
    return tree_map_only(torch.Tensor, widen, result)


def _invented(operator: Any, args: Any, kwargs: dict[str, Any], seed: int = 0) -> Outcome:
    """For a call that the real run did not make. It is the same each time."""
    generator = torch.Generator().manual_seed(seed)

    def invent(traced: torch.Tensor) -> torch.Tensor:
        """Integers are 0 or 1, as they may be indices."""
        values = torch.rand(tuple(traced.shape), generator=generator, dtype=torch.float32)
        return (values if traced.is_floating_point() else values < 0.5).to(
            traced.device, traced.dtype
        )

    traced = (
        traced_result(operator, args, kwargs),
        operators.written_tensors(operator, named_arguments(operator, args, kwargs)),
    )
    with plain_eager():
        return Outcome(*tree_map_only(torch.Tensor, invent, traced))


def _comparable(operator: Any, named: dict[str, Any]) -> Arguments:
    """Flat copies of the tensors and the numbers on which the result depends."""
    if torch.Tag.nondeterministic_seeded in operator.tags and operator.namespace == "aten":
        # A mask does not depend on dropout's input, nor a fill on what it overwrites.
        ignored = ["input", "self"] if "_like" in str(operator) else ["input"]
        named = {
            n: v for n, v in named.items() if n not in (*ignored, *written_arguments(operator))
        }
    with plain_eager():
        return {
            name: comparable_numbers(leaf.detach().to_dense().reshape(-1)).clone()
            if isinstance(leaf, torch.Tensor)
            else torch.tensor([leaf], dtype=torch.float64)
            for name, leaf in leaves_of_arguments(named).items()
            if isinstance(leaf, torch.Tensor | int | float)
        }


def _distance(first: Arguments, second: Arguments) -> float:
    """The largest difference of an argument, as a share of its norm."""

    def apart(one: torch.Tensor, other: torch.Tensor) -> float:
        if one.shape != other.shape:
            return math.inf
        one, other = (each.cpu().double().nan_to_num(0.0, 0.0, 0.0) for each in (one, other))
        return float((one - other).norm()) / (float(one.norm()) or 1.0)

    with plain_eager():
        return max((apart(first[name], second[name]) for name in first.keys() & second), default=0)
