"""Judges the kernel calls of one run with no more work than they need, and keeps the score."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.errors import FaultyLaunch
from ..graph_plan import GraphPlan, Holder, Step
from ..losses import Uncheckable
from ..report import KernelFault
from . import choices
from .judging import BufferAssessment, Judge
from .kernel_call import KernelCall

_Wrong = tuple[Holder, BufferAssessment]

# A call whose inputs have this many elements is worth trying in float32 first.
_LARGE_CALL = 1 << 19


@dataclass
class Tally:
    """What the watches of one run have found between them."""

    given_multiplier: float | None
    given_precision: torch.dtype | None
    # The name of the kernel whose inputs are to be kept if it is wrong.
    replayed: str | None
    # The call or yield that is under way, from 1, if the caller counts them.
    step: int | None = None
    step_name: str = "call"
    # The calls, by whether their kernel was generated and whether it was checked.
    calls: Counter[tuple[bool, bool]] = field(default_factory=Counter)
    resolutions: list[float] = field(default_factory=list)
    finding: KernelFault | None = None
    # Whether a kernel has rightly ordered equal keys in another way than eager does.
    reordered_ties: bool = False
    # While a kernel's call is under way, this makes a finding of what its launch raises.
    report_launch: Callable[[FaultyLaunch], None] | None = None
    # Of the graphs and the subgraphs that have run.
    plans_run: dict[GraphPlan, None] = field(default_factory=dict)
    # The resolutions of the calls that have passed, by their bits and by their kind.
    _by_bits: dict[Any, list[float]] = field(default_factory=dict)
    by_kind: dict[Any, list[float]] = field(default_factory=dict)

    def count(self, step: Step, checked: bool) -> None:
        self.calls[step.generated, checked] += 1

    def coverage(self, only_generated: bool = False) -> float | None:
        kinds = [True] if only_generated else [True, False]
        checked, missed = (sum(self.calls[kind, was] for kind in kinds) for was in (True, False))
        return checked / (checked + missed) if checked + missed else None

    def judge_of(self, call: KernelCall) -> Judge:
        return Judge(
            lambda name: self.given_precision or call.precision_of(name), self.given_multiplier
        )

    def judge_call(self, call: KernelCall, is_rival: bool = False) -> _Wrong | None:
        """Return its first wrong result, if any. Raises if a result cannot be evaluated.

        A call counts once towards the resolution, however many configurations it has.
        """
        judge, bits = self.judge_of(call), (id(call.step), *call.checksums)
        resolutions = None if None in bits else self._by_bits.get(bits)
        if resolutions is None and self._passes_like_its_kind(call, judge):
            resolutions = self.by_kind[call.kind]
        if resolutions is None:
            wrong, resolutions = self._assess_with_choices(call, judge)
            if wrong:
                return wrong
        self._by_bits[bits] = self.by_kind[call.kind] = resolutions
        self.resolutions += [] if is_rival else resolutions
        return None

    def _assess_with_choices(
        self, call: KernelCall, judge: Judge
    ) -> tuple[_Wrong | None, list[float]]:
        wrong, resolutions = _assess(call, judge)
        for other in choices.alternatives(call) if wrong else ():
            if (assessed := _assess(other, judge))[0] is None:
                self.reordered_ties |= choices.has_open_ties(call)
                return assessed
            if choices.has_open_ties(call):  # Its evidence shows no element that is merely a tie.
                wrong = assessed[0]
        settled = wrong and choices.without_hidden_ties(call)
        if settled and (wrong := _assess(settled, judge)[0]) is None:
            raise Uncheckable(choices.HIDDEN_TIES)
        return wrong, resolutions

    def _passes_like_its_kind(self, call: KernelCall, judge: Judge) -> bool:
        if call.kind not in self.by_kind or sum(map(torch.numel, call.inputs)) < _LARGE_CALL:
            return False
        return all(judge.passes_in_float32(each, call.evaluate) for _, each in call.rounds())


def _assess(call: KernelCall, judge: Judge) -> tuple[_Wrong | None, list[float]]:
    resolutions: list[float] = []
    for holders, results in call.rounds():
        assessed = judge(results, call.evaluate, call.step.generated, call.has_gaps)
        if assessed.wrong:
            return (holders[assessed.wrong.value], assessed.wrong), resolutions
        resolutions += assessed.resolutions
    return None, resolutions
