"""What the comparison of a compiled run found, under either protocol."""

import dataclasses
import textwrap
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_inductor_accuracy.check.runs.observation import Key
from pytest_inductor_accuracy.core.result import Result, Status


@dataclass(frozen=True)
class Mismatch:
    key: Key
    # What is wrong with the value, worded to follow its name.
    summary: str
    evidence: str = ""
    # Whether its numbers are merely too far off, as amplified rounding could make them.
    inexact: bool = False
    # What the first part of the key counts.
    step_name: str = "call"

    @property
    def sentence(self) -> str:
        return f"{self.key[1]} {self.summary} on {self.step_name} {self.key[0] + 1}"


@dataclass(frozen=True)
class Finding:
    """The first thing that went wrong."""

    # None if a wrong rewrite could not be placed.
    kernel: str | None
    sentence: str
    evidence: str
    # The generated module, which has the kernel's source and its call.
    source: str
    # A `Replay`, from an audit that was asked to keep it.
    replay: Any = None
    # For a wrong result: the kernel's, eager's and the reference's.
    values: tuple[torch.Tensor, ...] = ()


@dataclass(frozen=True)
class KernelReport:
    """The first fields are those of `Result`. A figure is None if nothing was to be checked."""

    finding: Finding | None = None
    resolution: float | None = None
    coverage: float | None = None
    # The same share among only the kernels that Inductor generated.
    generated_coverage: float | None = None
    # Whether every graph was compared with what Dynamo captured.
    rewrites_checked: bool = False
    # Whether something was left out for a reason that might be a fault of the check itself.
    is_doubtful: bool = False
    # Whether the kernels are not called from Python, so that only `twins.py` can check them.
    needs_twin: bool = False
    is_a_twins: bool = False
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_nothing(cls, why: str) -> "KernelReport":
        """For a run whose kernels should have been checked, and were not."""
        return cls(None, None, 0.0, 0.0, notes=[f"no kernel was checked, since {why}"])


@dataclass(frozen=True)
class Comparison:
    """The run passes if it has no mismatch, and its kernels no finding.

    The other fields are those of `Result`."""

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


def with_finding(result: Result, finding: Finding) -> Result:
    """A pass becomes a failure. One that failed anyway keeps the reason that rows may store."""
    passed = result.status is Status.PASS
    evidence = textwrap.indent(finding.evidence, "    ")
    return dataclasses.replace(
        result,
        status=Status.FAIL_ACCURACY if passed else result.status,
        reason=finding.sentence if passed else result.reason,
        detail="\n".join([finding.sentence, evidence, result.detail]).strip(),
        kernel=finding.kernel,
        kernel_source=finding.source,
    )


def rmse_line(
    error: float, noise: float, shape: tuple[int, ...], dtype: object, multiplier: float, tol: float
) -> str:
    """The upstream harness's line, which people search their logs for."""
    return (
        f"RMSE (res-fp64): {error:.5e}, (ref-fp64): {noise:.5e} and shape={torch.Size(shape)}. "
        f"res.dtype: {dtype}, multiplier: {multiplier:g}, tol: {tol:.3e}"
    )
