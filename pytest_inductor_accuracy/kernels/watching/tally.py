"""Judges the kernel calls of one run with no more work than they need, and keeps the score."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...numerics.rule import FLOORS
from ..definitions import WITH_GAPS
from ..evaluation import Arithmetic, evaluate, needed_for
from ..graph_plan import GraphPlan, Holder, Operation, Role, Step
from ..report import KernelFault
from .judging import BufferAssessment, Judge

# A call whose inputs have this many elements is worth trying in float32 first.
_LARGE_CALL = 1 << 19


@dataclass(frozen=True)
class KernelCall:
    """A step that has just run."""

    step: Step
    operations: Sequence[Operation]
    # The values that the operations start from.
    known: dict[str, Any]
    results: Mapping[Holder, torch.Tensor]
    # Of all that it read and wrote. One is None if a tensor has no checksum.
    checksums: tuple[Any, ...]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [value for value in self.known.values() if isinstance(value, torch.Tensor)]

    @property
    def kind(self) -> tuple[Any, ...]:
        """The same for the calls that each repetition of a layer makes."""
        return self.step.kernel, len(self.results), *((t.shape, t.dtype) for t in self.inputs)

    @property
    def has_gaps(self) -> bool:
        return any(x.role is Role.UNWRITTEN or x.target in WITH_GAPS for x in self.operations)

    def precision_of(self, result: str) -> torch.dtype:
        """The coarsest float dtype that the graph has on this call's way to that result."""
        needed = needed_for(self.operations, [result])
        names = {result, *(name for operation in needed for name in operation.inputs)}
        dtypes = [getattr(self.known.get(name), "dtype", None) for name in names]
        dtypes += [operation.dtype for operation in needed]
        return max(FLOORS.keys() & dtypes, key=FLOORS.__getitem__, default=torch.float32)

    def evaluate(
        self, wanted: Collection[str], arithmetic: Arithmetic
    ) -> Iterator[tuple[str, torch.Tensor]]:
        yield from ((name, self.known[name]) for name in wanted if name in self.known)
        yield from evaluate(self.operations, self.known, wanted, arithmetic)

    def rounds(self) -> Iterator[tuple[dict[str, Holder], dict[str, torch.Tensor]]]:
        """The results by value. Two copies of one value, in two layouts, go in separate rounds."""
        rounds: list[dict[str, Holder]] = []
        for holder in self.results:
            if not rounds or holder.value in rounds[-1]:
                rounds.append({})
            rounds[-1][holder.value] = holder
        for holders in rounds:
            yield holders, {name: self.results[holder] for name, holder in holders.items()}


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
    # Of the graphs and the subgraphs that have run.
    plans_run: dict[GraphPlan, None] = field(default_factory=dict)
    # The resolutions of the calls that have passed, by their bits and by their kind.
    _by_bits: dict[Any, list[float]] = field(default_factory=dict)
    _by_kind: dict[Any, list[float]] = field(default_factory=dict)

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

    def judge_call(
        self, call: KernelCall, is_rival: bool = False
    ) -> tuple[Holder, BufferAssessment] | None:
        """Return its first wrong result, if any. Raises if a result cannot be evaluated.

        A call counts once towards the resolution, however many configurations it has.
        """
        judge, bits = self.judge_of(call), (id(call.step), *call.checksums)
        resolutions = None if None in bits else self._by_bits.get(bits)
        if resolutions is None and self._passes_like_its_kind(call, judge):
            resolutions = self._by_kind[call.kind]
        if resolutions is None:
            resolutions = []
            for holders, results in call.rounds():
                assessed = judge(results, call.evaluate, call.step.generated, call.has_gaps)
                if assessed.wrong:
                    return holders[assessed.wrong.value], assessed.wrong
                resolutions += assessed.resolutions
        self._by_bits[bits] = self._by_kind[call.kind] = resolutions
        self.resolutions += [] if is_rival else resolutions
        return None

    def _passes_like_its_kind(self, call: KernelCall, judge: Judge) -> bool:
        if call.kind not in self._by_kind or sum(map(torch.numel, call.inputs)) < _LARGE_CALL:
            return False
        return all(judge.passes_in_float32(each, call.evaluate) for _, each in call.rounds())
