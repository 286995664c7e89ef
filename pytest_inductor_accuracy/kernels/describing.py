"""Words the evidence for a wrong kernel."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_inductor_accuracy.core.failure import FailureKind
from pytest_inductor_accuracy.kernels.graph_plan import GraphPlan, Origin, Role, Step
from pytest_inductor_accuracy.kernels.watching.judging import BufferAssessment
from pytest_inductor_accuracy.kernels.watching.memory import holds_poison
from pytest_inductor_accuracy.numerics.figures import describe_element, rmse_line
from pytest_inductor_accuracy.numerics.rule import ratio

_MOST_OPERATORS = 12
_MOST_PLACES = 4


@dataclass(frozen=True)
class Replay:
    """What it takes to run a wrong kernel again, alone."""

    step: Step
    # The wrapper's variables that the call names, as they were just before it.
    variables: dict[str, Any]
    # A Python expression for the wrong result, and its assessment. None for a stray write.
    result: str | None = None
    assessment: BufferAssessment | None = None


def describe_result(assessment: BufferAssessment, buffer: str) -> tuple[FailureKind, str, str]:
    """What is wrong with a result, words for it that follow the kernel's name, and the evidence."""
    numbers, count = assessment.numbers, len(assessment.numbers)
    if not numbers.is_floating_point():
        wrong = assessment.flips.unexplained
        summary = f"gets {int(wrong.sum())} of the {count} elements of {buffer} wrong"
        evidence = f"first: {_element(assessment, int(wrong.nonzero()[0]))}"
    else:
        stick, own, limit = assessment.worst_band
        rmse = math.nan if own.misplaced else own.rmse
        shape, dtype = tuple(assessment.observed.shape), assessment.observed.dtype
        evidence = rmse_line(rmse, limit.noise, shape, dtype, limit.multiplier, limit.tolerance)
        if own.misplaced:
            summary = f"disagrees on NaN or infinity in {own.misplaced} of the {count} elements"
            summary += f" of {buffer}"
            evidence += f"\nfirst: {_element(assessment, own.misplaced_index)}"
        else:
            evidence += f"\nworst: {_element(assessment, own.worst_index)}"
            summary = f"has an element of {buffer} at {limit.margin(own):.3g} times its limit"
            if rmse > limit.rmse:
                size = f"{rmse / stick.rms:.3g} of its RMS" if stick.rms else f"{rmse:.3g}"
                summary = f"leaves {buffer} off by {size}, {ratio(rmse, limit.rmse):.3g} times"
                summary += " its limit"
    if unwritten := holds_poison(assessment.observed):
        summary = f"leaves {unwritten} of the {count} elements of {buffer} unwritten"
    return (
        FailureKind.UNWRITTEN_BUFFER if unwritten else FailureKind.WRONG_KERNEL,
        summary,
        evidence,
    )


def origins_of(plan: GraphPlan, operations: Iterable[str]) -> list[Origin]:
    chosen = [plan.operations[name] for name in operations]
    # Views and sizes only stand around the work, and the last operation is nearest to the result.
    chosen = [each for each in chosen if each.role in (Role.ARITHMETIC, Role.IN_PLACE)] or chosen
    return [each.origin for each in chosen]


def describe_place(step: Step, origins: Sequence[Origin]) -> str:
    """The call, and where in the model its operations came from."""
    lines = [f"call: {statement}" for statement in step.statements if step.kernel in statement]
    return "\n".join([*lines, *describe_origins(origins)])


def describe_origins(origins: Sequence[Origin]) -> list[str]:
    operators = [name for name in dict.fromkeys(each.operator for each in origins) if name]
    places = [p for p in dict.fromkeys((o.module, o.line) for o in reversed(origins)) if any(p)]
    lines = [f"operators: {_some(operators, _MOST_OPERATORS)}"] if operators else []
    for module, line in reversed(places[:_MOST_PLACES]):
        lines.append("from " + ", at ".join(filter(None, (module and f"module {module}", line))))
    return lines


def _some(names: Sequence[str], most: int) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _element(assessment: BufferAssessment, index: int) -> str:
    runs = (assessment.numbers, assessment.eager, assessment.reference)
    return describe_element("kernel", runs, assessment.observed.shape, index)
