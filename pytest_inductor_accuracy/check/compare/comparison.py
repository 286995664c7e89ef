"""What the comparison of a compiled run found, under either protocol."""

import math
from dataclasses import dataclass, field
from typing import Any

from ...core.failure import Failure, FailureKind
from ...kernels.report import KernelReport
from ..runs.observation import Key, Observation
from .assessment import FloatAssessment

# Eager's noise is amplified too, so rounding does not take a value this many times past its limit.
# This only chooses how a failure is explained.
_FARTHEST_ROUNDING = 100


@dataclass(frozen=True)
class Mismatch:
    key: Key
    kind: FailureKind
    # What is wrong with the value, worded to follow its name.
    summary: str
    evidence: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    # Whether its numbers are merely too far off, as amplified rounding could make them.
    inexact: bool = False
    # What the first part of the key counts.
    step_name: str = "call"
    # For floats, under the strict protocol.
    assessment: FloatAssessment | None = None

    @property
    def margin(self) -> float:
        return self.assessment.margin if self.assessment else math.inf

    @property
    def sentence(self) -> str:
        return f"{self.key[1]} {self.summary} on {self.step_name} {self.key[0] + 1}"

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, self.key[1], self.key[0] + 1, facts=self.facts)


@dataclass(frozen=True)
class Comparison:
    """The run passes if it has no mismatch, and its kernels no finding."""

    mismatches: list[Mismatch]
    notes: list[str] = field(default_factory=list)
    resolution: float | None = None
    margin: float | None = None
    worst_tensor: str | None = None
    error: float | None = None
    noise: float | None = None
    kernels: KernelReport = field(default_factory=KernelReport)
    # The first mismatch's value in the compiled run, in eager and in the reference.
    values: tuple[Any, ...] = ()
    # Whether the reference made roundings that the model asks for.
    kept_casts: bool = False
    # The compiled run, if it has a mismatch.
    run: Observation = field(default_factory=list)

    @property
    def may_be_rounding(self) -> bool:
        """Whether its values are merely too far off, though no kernel was found wrong."""
        if self.kernels.finding or not self.mismatches:
            return False
        near = self.kept_casts or (self.margin or 0) <= _FARTHEST_ROUNDING
        return near and all(mismatch.inexact for mismatch in self.mismatches)

    @property
    def fails(self) -> bool:
        return bool(self.mismatches or self.kernels.finding)

    @property
    def first_wrong_values(self) -> tuple[Any, ...]:
        finding = self.kernels.finding
        return self.values or (finding.values if finding else ())
