"""Words the evidence for a wrong kernel."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..core.failure import FailureKind
from ..core.plumbing.text import list_some
from ..numerics.figures import describe_element, float_evidence, off_by
from .graph_plan import GraphPlan, Operation, Origin, Role, Step
from .watching.judging import BufferAssessment
from .watching.memory import holds_poison

# The forward and the backward graph number the same branch differently.
_NUMBERS = re.compile(r"_\d+")
_MOST_OPERATORS = 12
_MOST_PLACES = 4
_MOST_BYTES_KEPT = 1 << 30


@dataclass(frozen=True)
class Replay:
    """What it takes to run a wrong kernel again, alone."""

    step: Step
    # The wrapper's variables that the call names, as they were just before it.
    variables: dict[str, Any]
    # A Python expression for the wrong result, and its assessment. None for a stray write.
    result: str | None = None
    assessment: BufferAssessment | None = None


@dataclass(frozen=True)
class KernelWork:
    """The operations behind a wrong result, and what they started from."""

    operations: Sequence[Operation]
    # Copies on the host, each with its own device.
    known: Mapping[str, tuple[Any, torch.device | None]]
    # As the check was given them.
    multiplier: float | None
    precision: torch.dtype | None

    @classmethod
    def kept(
        cls,
        operations: Sequence[Operation],
        known: Mapping[str, Any],
        multiplier: float | None,
        precision: torch.dtype | None,
    ) -> "KernelWork | None":
        """None if its inputs are too large to keep."""
        used = {name: known[name] for x in operations for name in x.inputs if name in known}
        tensors = {name: each for name, each in used.items() if isinstance(each, torch.Tensor)}
        if sum(each.numel() * each.element_size() for each in tensors.values()) > _MOST_BYTES_KEPT:
            return None
        copies = {name: (each, None) for name, each in used.items()} | {
            name: (each.detach().to("cpu", copy=True), each.device)
            for name, each in tensors.items()
        }
        return cls(operations, copies, multiplier, precision)

    def inputs(self) -> dict[str, Any]:
        return {name: each.to(on) if on else each for name, (each, on) in self.known.items()}


def describe_result(
    assessment: BufferAssessment, buffer: str, parts: Mapping[str, torch.Tensor] | None = None
) -> tuple[FailureKind, str, str]:
    """What is wrong with a result, words for it that follow the kernel's name, and the evidence.

    `parts` has the partial results that it was folded from, if any, by their variables.
    """
    if parts:
        buffer = f"the total of {', '.join(parts)}"
    runs = assessment.numbers, assessment.eager, assessment.reference
    shape, elements = tuple(assessment.observed.shape), f"the {len(runs[0])} elements of {buffer}"
    if not runs[0].is_floating_point():
        wrong = assessment.flips.unexplained
        summary = f"gets {int(wrong.sum())} of {elements} wrong"
        evidence = f"first: {describe_element('kernel', runs, shape, int(wrong.nonzero()[0]))}"
    else:
        stick, own, limit = assessment.worst_band
        evidence = float_evidence("kernel", runs, shape, own, limit)
        if own.misplaced:
            summary = f"disagrees on NaN or infinity in {own.misplaced} of {elements}"
        elif own.rmse > limit.rmse:
            summary = f"leaves {buffer} {off_by(own.rmse, limit, stick.rms)}"
        else:
            summary = f"has an element of {buffer} at {limit.margin(own):.3g} times its limit"
    for name, part in (parts or {}).items():
        if poisoned := holds_poison(part):
            summary = f"leaves {poisoned} of the {part.numel()} elements of {name} unwritten"
            return FailureKind.UNWRITTEN_BUFFER, summary, evidence
    if poisoned := holds_poison(assessment.observed[~_is_gap(assessment)]):
        return FailureKind.UNWRITTEN_BUFFER, f"leaves {poisoned} of {elements} unwritten", evidence
    return FailureKind.WRONG_KERNEL, summary, evidence


def _is_gap(assessment: BufferAssessment) -> torch.Tensor:
    """Where the kernel was not meant to write, as in the rows that a loop has yet to reach."""
    reference, observed = assessment.reference, assessment.observed
    if len(reference) != observed.numel():
        return torch.zeros_like(observed, dtype=torch.bool)
    return reference.isnan().view(observed.shape)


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
    lines = [f"operators: {list_some(operators, _MOST_OPERATORS)}"] if operators else []
    for module, line in reversed(places[:_MOST_PLACES]):
        lines.append("from " + ", at ".join(filter(None, (module and f"module {module}", line))))
    return lines


def describe_untaken(run: Collection[GraphPlan]) -> list[str]:
    """A note for each branch or loop body that these graphs have, and that never ran."""
    notes = (
        f"the branch {_NUMBERS.sub('', subgraph.function)} was never taken, so it was not checked"
        + (f", at {caller.origin.line}" if caller.origin.line else "")
        for plan in run
        for subgraph, caller in plan.subgraphs()
        if subgraph not in run
    )
    return list(dict.fromkeys(notes))
