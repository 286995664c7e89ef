"""Measures the paired values of a run, and holds each to its limit."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from pytest_inductor_accuracy.check.compare.noise import Sample, integers_of, limit_of
from pytest_inductor_accuracy.check.compare.pairing import Target
from pytest_inductor_accuracy.check.runs.observation import LeafKind
from pytest_inductor_accuracy.core.result import CLOSE_MARGIN
from pytest_inductor_accuracy.numerics.rule import (
    Deviation,
    Flips,
    Limit,
    Yardstick,
    unexplained_integers,
)


@dataclass(frozen=True)
class Measurement:
    """A run's numbers for one target. A float has one of these for each of its bands."""

    target: Target
    numbers: torch.Tensor
    band: int = 0
    # None for integers and booleans.
    deviation: Deviation | None = None


@dataclass(frozen=True)
class FloatAssessment:
    target: Target
    numbers: torch.Tensor
    band: int
    deviation: Deviation
    limit: Limit

    @property
    def yardstick(self) -> Yardstick:
        return self.target.yardsticks[self.band]

    @property
    def margin(self) -> float:
        return self.limit.margin(self.deviation)

    @property
    def fails(self) -> bool:
        return self.margin > 1

    @property
    def is_settled(self) -> bool:
        """Whether more samples are pointless: it passes well, or has a NaN that none can excuse."""
        deviation = self.deviation
        return deviation.misplaced > deviation.misplaced_crossings or self.margin <= CLOSE_MARGIN


@dataclass(frozen=True)
class IntegerAssessment:
    target: Target
    numbers: torch.Tensor
    flips: Flips

    @property
    def fails(self) -> bool:
        return self.flips.fails

    @property
    def is_settled(self) -> bool:
        return not self.fails


Assessment = FloatAssessment | IntegerAssessment


def measure(pairs: Iterable[tuple[Target, torch.Tensor]]) -> Iterator[Measurement]:
    for target, numbers in pairs:
        if target.is_float:
            for band, stick in enumerate(target.yardsticks):
                yield Measurement(target, numbers, band, stick.measure(numbers))
        elif not numbers.equal(target.eager):
            yield Measurement(target, numbers)


def assess(measurement: Measurement, growing_samples: Iterable[Sequence[Sample]]) -> Assessment:
    """Tries ever more samples of noise, and takes no more than it needs to settle the matter."""
    for samples in growing_samples:
        assessment = _assess_against(measurement, samples)
        if assessment.is_settled:
            break
    return assessment


def summarise(figures: Iterable[tuple[Target, float]]) -> float | None:
    """One figure for a whole run: the worst output's, or the median gradient's if that is worse."""
    by_kind: dict[LeafKind, list[float]] = {kind: [] for kind in LeafKind}
    for target, figure in figures:
        by_kind[target.leaf.kind].append(figure)
    gradients = by_kind[LeafKind.GRADIENT]
    typical_gradient = [statistics.median(gradients)] if gradients else []
    return max([*by_kind[LeafKind.OUTPUT], *typical_gradient], default=None)


def _assess_against(measurement: Measurement, samples: Sequence[Sample]) -> Assessment:
    target, numbers, band = measurement.target, measurement.numbers, measurement.band
    if measurement.deviation is not None:
        limit = limit_of(target, band, samples)
        return FloatAssessment(target, numbers, band, limit.excusing(measurement.deviation), limit)
    seen = [target.eager, *integers_of(target, samples)]
    flips = unexplained_integers(numbers, target.reference, seen, target.multiplier)
    return IntegerAssessment(target, numbers, flips)
