"""Measures the paired values of a run, and holds each to its limit."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ...core.thresholds import CLOSE_MARGIN
from ...numerics.rule import Deviation, Flips, Limit, Yardstick, unexplained_integers
from ..runs.observation import LeafKind
from .noise import Sample, integers_of, limit_of
from .pairing import Target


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
    def vanishes(self) -> bool:
        return self.yardstick.vanishes(self.limit.noise)

    @property
    def is_settled(self) -> bool:
        """Whether more samples are pointless: it passes well, or has a NaN that none can excuse."""
        if self.deviation.misplaced > self.deviation.misplaced_crossings:
            return True
        # Where every run gives zeros, only more samples can show that the true value is zero too.
        are_zeros = not self.vanishes and math.isclose(self.limit.noise, self.yardstick.rms)
        return self.margin <= CLOSE_MARGIN and not are_zeros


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


def assess(
    target: Target,
    numbers: torch.Tensor,
    growing_samples: Callable[[Target], Iterable[Sequence[Sample]]],
) -> Iterator[Assessment]:
    """One for each band of a float. Each takes only as many samples of noise as settle it."""
    for band, stick in enumerate(target.yardsticks if target.is_float else ()):
        deviation = stick.measure(numbers)
        limits = (limit_of(target, band, samples) for samples in growing_samples(target))
        yield _settled(
            FloatAssessment(target, numbers, band, limit.excusing(deviation), limit)
            for limit in limits
        )
    if not target.is_float and not numbers.equal(target.eager):
        runs = ([target.eager, *integers_of(target, each)] for each in growing_samples(target))
        flips = (
            unexplained_integers(numbers, target.reference, r, target.multiplier) for r in runs
        )
        yield _settled(IntegerAssessment(target, numbers, each) for each in flips)


def _settled(assessments: Iterable[Assessment]) -> Assessment:
    for assessment in assessments:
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
