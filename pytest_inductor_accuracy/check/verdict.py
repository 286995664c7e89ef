"""What a comparison found, in words."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from pytest_inductor_accuracy.check.bounds import Error, Limit, Yardstick, ratio
from pytest_inductor_accuracy.check.observation import Call, Kind, Leaf

# The index of a call, and a leaf's name.
Key = tuple[int, str]

NOTHING_TO_COMPARE = "the outputs hold no element or number that can be compared"


@dataclass(frozen=True)
class Mismatch:
    key: Key
    summary: str
    evidence: str = ""

    @property
    def headline(self) -> str:
        return f"{self.key[1]} {self.summary} on call {self.key[0] + 1}"


@dataclass
class Verdict:
    mismatches: list[Mismatch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resolution: float | None = None
    margin: float | None = None
    # RMSE of the compiled and the eager run, as shares of the reference's RMS.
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


def structural_mismatches(index: int, eager: Call, other: Call, who: str) -> Iterable[Mismatch]:
    for name in {**eager.leaves, **other.leaves}:
        forms = [
            call.leaves[name].form if name in call.leaves else "absent" for call in (eager, other)
        ]
        if forms[0] != forms[1]:
            yield Mismatch((index, name), f"is {forms[1]} in {who}, but {forms[0]} in eager,")
    for name, shared in sorted(eager.aliases ^ other.aliases):
        sides = (who, "eager") if (name, shared) in other.aliases else ("eager", who)
        summary = f"shares memory with {shared} in {sides[0]}, but not in {sides[1]},"
        yield Mismatch((index, name), summary)


def notes_on(eager: Call, compiled: Call) -> Iterator[str]:
    for name, leaf in eager.leaves.items():
        other = compiled.leaves.get(name)
        if leaf.opaque and leaf.kind is Kind.OUTPUT:
            yield f"{name} was not compared: it is {leaf.form}"
        elif leaf.kind is Kind.OUTPUT and leaf.numbers is not None and not len(leaf.numbers):
            yield f"{name} has no element, so only its shape was compared"
        elif other is not None and other.form == leaf.form and other.stride != leaf.stride:
            yield f"{name} has stride {other.stride}, where eager's is {leaf.stride}"


def blind_spots(name: str, leaf: Leaf, stick: Yardstick) -> Iterator[str]:
    """For a tensor that has no signal to measure an error against."""
    if len(stick.eager) and not stick.count:
        yield f"{name} has no finite element in eager, so its values were not compared"
    elif leaf.kind is Kind.OUTPUT and stick.eager_error.rmse:
        yield f"{name} is zero but for rounding, so only its magnitude was compared"


def describe_floats(key: Key, leaf: Leaf, stick: Yardstick, error: Error, limit: Limit) -> Mismatch:
    assert leaf.numbers is not None
    runs = (leaf.numbers, stick.eager, stick.reference)
    rmse = math.nan if error.misplaced else error.rmse
    line = rmse_line(
        rmse, limit.noise, leaf.shape, leaf.numbers.dtype, limit.multiplier, limit.tolerance
    )
    if error.misplaced:
        summary = (
            f"disagrees on NaN or infinity in {error.misplaced} of {len(leaf.numbers)} elements"
        )
        return Mismatch(
            key, summary, f"{line}\nfirst: {describe_element(error.misplaced_index, leaf, *runs)}"
        )
    evidence = f"{line}\nworst: {describe_element(error.worst_index, leaf, *runs)}"
    if error.rmse <= limit.rmse:
        return Mismatch(
            key, f"has an element at {limit.margin(error):.3g} times its limit", evidence
        )
    size = f"{error.rmse / stick.rms:.3g} of its RMS" if stick.rms else f"{error.rmse:.3g}"
    summary = f"is off by {size}, {ratio(error.rmse, limit.rmse):.3g} times its limit,"
    return Mismatch(key, summary, evidence)


def describe_element(index: int, leaf: Leaf, *runs: torch.Tensor) -> str:
    compiled, eager, reference = (f"{run[index].item():.8g}" for run in runs)
    parts = len(runs[0]) // math.prod(leaf.shape)  # Two for complex numbers.
    position = [int(step) for step in np.unravel_index(index // parts, leaf.shape)]
    return f"element {position}: compiled {compiled}, eager {eager}, reference {reference}"
