"""What the comparison of a compiled run found, under either protocol."""

from dataclasses import dataclass, field
from typing import Any

from ...core.failure import Failure, FailureKind
from ...kernels.report import KernelReport
from ..runs.observation import Key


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

    @property
    def fails(self) -> bool:
        return bool(self.mismatches or self.kernels.finding)

    @property
    def first_wrong_values(self) -> tuple[Any, ...]:
        finding = self.kernels.finding
        return self.values or (finding.values if finding else ())
