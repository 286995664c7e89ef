"""Gives the final graphs the draws and the results of custom operators that the real run had."""

import dataclasses
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.thresholds import SAME_VALUE
from ..numerics import fused_attention
from ..numerics.rule import comparable_numbers
from ..tensors.eager_internals import (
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
from .definitions import philox
from .evaluation import Arithmetic
from .graph_plan import Operation, Role
from .operators import DROPOUT, SAVED_STATE, family_of, leaves_of_arguments, state_before
from .outcomes import Outcome, Outcomes
from .room import where_fp64_is

_SEEDS = "prims.inductor_seeds"

# Ends the name of a digest of what is no number in an argument, such as its text or its length.
FORM = " (its form)"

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
        return [each for each in tensors if each is not None][self.family == DROPOUT]  # type: ignore[no-any-return]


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
        if operation.role is Role.RANDOM and operation.target in fused_attention.DEFINITIONS:
            return self._attend(operation, args, kwargs)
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

    def _attend(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A fused kernel does not say what it dropped, so both graphs get a mask that is made up.

        It counts as a call of dropout, which is what the captured graph has in float64. The seed
        that goes to the backward pass is the place of that call.
        """
        plain = fused_attention.DEFINITIONS[str(operation.target)]
        named = named_arguments(operator_named(plain.operator), args, kwargs)
        if (saved := named.get("philox_seed", named.get(SAVED_STATE))) is not None:
            place = int(saved.reshape(-1)[0].item())
        else:
            place, mask = len(self.made), _invented_mask(named, len(self.made))
            outcome = Outcome((mask, mask), {})
            self.made.append(FinalCall(operation, DROPOUT, {}, outcome, self.in_backward))
        given = {fused_attention.KEPT: self.made[place].drawn, fused_attention.SEED: place}
        computed = dataclasses.replace(operation, role=Role.ARITHMETIC, target=plain)
        return self._arithmetic(computed, args, kwargs | given)

    def _give(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operator, state = operators.operator_of(operation), kwargs.pop(SAVED_STATE, None)
        named = named_arguments(operator, args, kwargs)
        if state is not None:
            return delivered(self.made[int(state)].outcome, operator, named)
        family, arguments = family_of(operator), comparable(operator, named)
        # The backward pass of a checkpoint calls a custom operator again.
        earlier = (each for each in self.made if self.in_backward and not each.in_backward)
        alike = (each for each in earlier if each.family == family and each.arguments and arguments)
        for call in alike if operation.role is Role.FOREIGN else ():
            if distance(call.arguments, arguments) <= SAME_VALUE:
                return delivered(call.outcome, operator, named)
        outcome = self._outcomes.find(operation, (args, kwargs), self._repetitions[id(operation)])
        self._repetitions[id(operation)] += 1
        if outcome is None:
            outcome = invented(operator, args, kwargs)
            if family == _SEEDS:  # Equal ones would pass for a fault of the compiler.
                outcome.result.copy_(torch.arange(len(outcome.result)) + (len(self.made) << 32))
        self.made.append(FinalCall(operation, family, arguments, outcome, self.in_backward))
        return delivered(outcome, operator, named)


def delivered(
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


def invented(operator: Any, args: Any, kwargs: dict[str, Any], seed: int = 0) -> Outcome:
    """For a call that the real run did not make. It is the same each time."""
    generator = torch.Generator().manual_seed(seed)

    def invent(traced: torch.Tensor) -> torch.Tensor:
        """Integers are 0 or 1, as they may be indices."""
        values = torch.rand(tuple(traced.shape), generator=generator, dtype=torch.float32)
        return (values if traced.is_floating_point() else values < 0.5).to(
            traced.device, traced.dtype
        )

    traced = (
        traced_result(operator, args, kwargs) if schema(operator).returns else None,
        operators.written_tensors(operator, named_arguments(operator, args, kwargs)),
    )
    with plain_eager():
        return Outcome(*tree_map_only(torch.Tensor, invent, traced))


def _invented_mask(named: dict[str, Any], seed: int) -> torch.Tensor:
    shape, device = fused_attention.shape_of_scores(named), where_fp64_is(named["query"].device)
    with plain_eager():
        mask = torch.empty(shape, dtype=torch.bool, device=device)
        generator = torch.Generator(device).manual_seed(seed)
        return mask.bernoulli_(1 - named["dropout_p"], generator=generator)


def comparable(operator: Any, named: dict[str, Any]) -> Arguments:
    """All on which the result depends, as flat tensors."""
    is_draw = torch.Tag.nondeterministic_seeded in operator.tags and operator.namespace == "aten"
    if is_draw:  # A mask does not depend on dropout's input, nor a fill on what it overwrites.
        ignored = ["input", *["self"] * ("_like" in str(operator)), *written_arguments(operator)]
        named = {name: value for name, value in named.items() if name not in ignored}
    leaves, found = leaves_of_arguments(named), {}
    with plain_eager():
        for name, leaf in leaves.items():
            if isinstance(leaf, torch.Tensor):
                found[name] = comparable_numbers(leaf.detach().to_dense().reshape(-1)).clone()
            elif isinstance(leaf, int | float):
                found[name] = torch.tensor([leaf], dtype=torch.float64)
        # Inductor spells out a random operator's defaults, such as its layout.
        for name, value in () if is_draw else (named | leaves).items():
            if form := _form_of(value):
                digest = zlib.crc32(form.encode()) / 2**32
                found[name + FORM] = torch.tensor([1 + digest], dtype=torch.float64)
    return found


def _form_of(value: Any) -> str | None:
    """What numbers cannot tell. None for a device or an object, which may rightly differ."""
    if isinstance(value, torch.Tensor | int | float) or any(value is d for d in ORDINARY_FLOATS):
        return "numbers"
    if isinstance(value, list | tuple):
        return f"{len(value)} values"
    return repr(value) if isinstance(value, str | torch.dtype | None) else None


def distance(first: Arguments, second: Arguments) -> float:
    """The largest difference of an argument, as a share of its norm."""

    def apart(one: torch.Tensor, other: torch.Tensor) -> float:
        if one.shape != other.shape:
            return math.inf
        one, other = (each.cpu().double().nan_to_num(0.0, 0.0, 0.0) for each in (one, other))
        return float((one - other).norm()) / (float(one.norm()) or 1.0)

    with plain_eager():
        return max((apart(first[name], second[name]) for name in first.keys() & second), default=0)
