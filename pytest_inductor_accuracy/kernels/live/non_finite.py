"""Follows NaNs and infinities through one call of a graph, back to the kernel that made them."""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...numerics.rule import comparable_numbers
from ...tensors.eager_internals import tree_leaves
from ...tensors.subclasses import has_plain_storage
from ..arithmetic import in_float64
from ..describing import describe_origins, origins_of
from ..evaluation import apply, needed_for
from ..graph_plan import GraphPlan, Holder, Operation, Role, Step
from ..watching.kernel_call import KernelCall


class Worst(enum.IntEnum):
    """The worst that a tensor holds."""

    FINITE = 0
    INFINITY = 1
    NAN = 2

    def __str__(self) -> str:
        return ("finite values", "an infinity", "a NaN")[self]


def worst_in(values: Iterable[Any]) -> Worst:
    worst = Worst.FINITE
    for value in values:
        if not (isinstance(value, torch.Tensor) and has_plain_storage(value)):
            continue
        if value.is_complex() or (value.is_floating_point() and value.element_size() == 1):
            value = comparable_numbers(value.reshape(-1))
        if value.is_floating_point() and not math.isfinite(value.sum().item()):
            worst = max(worst, Worst(2 if value.isnan().any() else int(value.isinf().any())))
    return worst


@dataclass(frozen=True)
class Birth:
    """Words for where a NaN or an infinity began. The call's number goes between the two."""

    subject: str
    sequel: str


class Trail:
    """The contents of one function's buffers that are not finite, each with where that began."""

    def __init__(self, plan: GraphPlan) -> None:
        self._plan = plan
        self.births: dict[str, Birth] = {}
        self._judged: set[str] = set()

    def pass_through(self, step: Step) -> None:
        """For a step whose results have no reference."""
        birth = next((self.births[each] for each in step.reads if each in self.births), None)
        unjudged = (content for content in step.writes if content not in self._judged)
        self.births |= dict.fromkeys(unjudged, birth) if birth else {}

    def follow(self, call: KernelCall) -> None:
        for holder, result in () if call.has_gaps or call.step.given else call.results.items():
            self._judged.update(holder.contents)
            if (made := worst_in([result])) and (birth := self._birth(call, holder, made)):
                self.births |= dict.fromkeys(holder.contents, birth)

    def _birth(self, call: KernelCall, holder: Holder, made: Worst) -> Birth | None:
        """None if it came in with the graph's inputs, or if it is an infinity that is meant."""
        operations = needed_for(call.operations, [holder.value])
        if made is Worst.INFINITY and any(map(_names_infinity, operations)):
            return None
        used = {holder.value, *(name for operation in operations for name in operation.inputs)}
        given = Worst.FINITE
        for source in (*call.step.inputs, *call.step.carried):
            if source.value in used and (worst := worst_in([call.known.get(source.value)])):
                given = max(given, worst)
                if birth := self.births.get(source.content) or self._given_birth(source, worst):
                    return birth
        if given >= made:
            return None
        culprit = _first_to_make_it(call, operations)
        wide = next(call.evaluate([holder.value], in_float64))[1]
        cause = "fp64 makes it too, so it is the model's own"
        if worst_in([wide]) < made:
            dtype = str(call.precision_of(holder.value)).removeprefix("torch.")
            cause = f"fp64 does not make it, but eager does, so {dtype} is too narrow here"
        places = describe_origins(origins_of(self._plan, culprit or [x.name for x in operations]))
        inputs = "inputs that held an infinity" if given else "finite inputs"
        subject = f"kernel {call.step.kernel} made {made} from {inputs}"
        return Birth(subject, "; ".join([cause, *places]))

    def _given_birth(self, source: Holder, worst: Worst) -> Birth | None:
        steps = (each for each in self._plan.steps if source.content in each.writes)
        step = next(steps, None)
        if step is None or source.content in self._judged or not step.given:
            return None
        places = describe_origins([self._plan.operations[step.given].origin])
        cause = "its results are taken as given, so there is no fp64 to compare with"
        return Birth(f"{worst} came out of {step.kernel}", "; ".join([cause, *places]))


def _first_to_make_it(call: KernelCall, operations: Sequence[Operation]) -> list[str]:
    """The name of the first operation that gives such a value in eager, if any does."""
    found: list[str] = []

    def looking(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value = apply(operation, args, kwargs)
        if not found and worst_in(tree_leaves(value)) > worst_in(tree_leaves(args)):
            found.append(operation.name)
        return value

    list(call.evaluate([operations[-1].name] if operations else [], looking))
    return found


def _names_infinity(operation: Operation) -> bool:
    leaves = tree_leaves((operation.args, operation.kwargs))
    if operation.role is Role.CONSTANT:
        return worst_in(leaves) is Worst.INFINITY
    return any(isinstance(leaf, float) and math.isinf(leaf) for leaf in leaves)
