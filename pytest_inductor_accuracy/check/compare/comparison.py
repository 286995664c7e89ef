"""What the comparison of a compiled run found, under either protocol."""

from dataclasses import dataclass, field

import torch

from pytest_inductor_accuracy.check.runs.observation import Key


@dataclass(frozen=True)
class Mismatch:
    key: Key
    # What is wrong with the value, worded to follow its name.
    summary: str
    evidence: str = ""

    @property
    def sentence(self) -> str:
        return f"{self.key[1]} {self.summary} on call {self.key[0] + 1}"


@dataclass(frozen=True)
class Comparison:
    """The run passes if it has no mismatch. The other fields are those of `Result`."""

    mismatches: list[Mismatch]
    notes: list[str] = field(default_factory=list)
    resolution: float | None = None
    margin: float | None = None
    error: float | None = None
    noise: float | None = None


def rmse_line(
    error: float, noise: float, shape: tuple[int, ...], dtype: object, multiplier: float, tol: float
) -> str:
    """The upstream harness's line, which people search their logs for."""
    return (
        f"RMSE (res-fp64): {error:.5e}, (ref-fp64): {noise:.5e} and shape={torch.Size(shape)}. "
        f"res.dtype: {dtype}, multiplier: {multiplier:g}, tol: {tol:.3e}"
    )
