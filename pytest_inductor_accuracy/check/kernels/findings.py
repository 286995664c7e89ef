"""What the check of the kernels found, and the words for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytest_inductor_accuracy.check.compare.bounds import ratio
from pytest_inductor_accuracy.check.compare.comparison import rmse_line
from pytest_inductor_accuracy.check.compare.evidence import describe_element
from pytest_inductor_accuracy.check.kernels.judging import Verdict
from pytest_inductor_accuracy.check.kernels.memory import holds_poison
from pytest_inductor_accuracy.tensors.graphs.plan import Origin, Plan, Role, Step

_MOST_OPERATORS = 12
_MOST_PLACES = 4


@dataclass(frozen=True)
class Replay:
    """What it takes to run a wrong kernel again, alone."""

    step: Step
    # The wrapper's variables that the call names, as they were just before it.
    variables: dict[str, Any]
    # A Python expression for the wrong result, and the verdict on it. None for a stray write.
    result: str | None = None
    verdict: Verdict | None = None


def describe_verdict(verdict: Verdict, buffer: str) -> tuple[str, str]:
    """What is wrong with a result, worded to follow the kernel's name, and the evidence."""
    numbers, count = verdict.numbers, len(verdict.numbers)
    if not numbers.is_floating_point():
        wrong = verdict.unexplained
        summary = f"gets {int(wrong.sum())} of the {count} elements of {buffer} wrong"
        evidence = f"first: {_element(verdict, int(wrong.nonzero()[0]))}"
    else:
        stick, own, limit = verdict.worst_band
        rmse = math.nan if own.misplaced else own.rmse
        shape, dtype = tuple(verdict.observed.shape), verdict.observed.dtype
        evidence = rmse_line(rmse, limit.noise, shape, dtype, limit.multiplier, limit.tolerance)
        if own.misplaced:
            summary = f"disagrees on NaN or infinity in {own.misplaced} of the {count} elements"
            summary += f" of {buffer}"
            evidence += f"\nfirst: {_element(verdict, own.misplaced_index)}"
        else:
            evidence += f"\nworst: {_element(verdict, own.worst_index)}"
            summary = f"has an element of {buffer} at {limit.margin(own):.3g} times its limit"
            if rmse > limit.rmse:
                size = f"{rmse / stick.rms:.3g} of its RMS" if stick.rms else f"{rmse:.3g}"
                summary = f"leaves {buffer} off by {size}, {ratio(rmse, limit.rmse):.3g} times"
                summary += " its limit"
    if unwritten := holds_poison(verdict.observed):
        summary = f"leaves {unwritten} of the {count} elements of {buffer} unwritten"
    return summary, evidence


def describe_place(plan: Plan, step: Step, operations: Sequence[str]) -> str:
    """The call, and where in the model these operations of it came from."""
    chosen = [plan.operations[name] for name in operations]
    # Views and sizes only stand around the work, and the last operation is nearest to the result.
    chosen = [each for each in chosen if each.role in (Role.ARITHMETIC, Role.IN_PLACE)] or chosen
    origins = [each.origin for each in chosen]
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


def _element(verdict: Verdict, index: int) -> str:
    runs = (verdict.numbers, verdict.eager, verdict.reference)
    return describe_element("kernel", runs, verdict.observed.shape, index)
