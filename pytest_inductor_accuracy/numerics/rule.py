"""The rule for one tensor, which both checks and both scripts of a diagnosis hold values to.

A script carries this file, so it imports only torch and the thresholds.
The manual gives the rule in words.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..core.thresholds import (
    FILL_GAP,
    FILL_MAGNITUDE,
    FLOAT32_FLOOR,
    LARGE_HALF_MULTIPLIER,
    LARGE_TENSOR,
    MOST_CROSSINGS,
    MOST_FLIPS,
    MOST_NOISE_IN_FLOAT32,
    MOST_NOISE_IN_HALF,
    MULTIPLIER,
    WORST_ELEMENT_FACTOR,
    ZERO_BESIDE_NOISE,
)

# The relative error that is allowed even where eager has none. In half precision it is that of one
# rounding.
FLOORS = {
    torch.float32: FLOAT32_FLOOR,
    **{half: torch.finfo(half).eps / 2 for half in (torch.float16, torch.bfloat16)},
}
# Tensors are widened to float64 in chunks of this many elements, to save memory.
_CHUNK = 1 << 18

# A range of magnitudes, from the first up to but not including the second.
Band = tuple[float, float]
EVERYTHING: Band = (0.0, math.inf)


@dataclass(frozen=True)
class Deviation:
    """How far one run is from the reference."""

    rmse: float = 0.0
    # The largest |error| / (|reference| + its RMS), and where it is.
    worst: float = 0.0
    worst_index: int = 0
    # NaNs and infinities that neither eager nor the reference has there, and the reverse.
    misplaced: int = 0
    misplaced_index: int = 0
    # The elements that are infinite in just one of this run and the reference, and how many of the
    # misplaced ones are of that sort. Rounding does that at a cut, as when top-p fills with -inf.
    crossings: int = 0
    misplaced_crossings: int = 0


@dataclass(frozen=True)
class Limit:
    """How far from the reference a run may be."""

    noise: float
    multiplier: float
    tolerance: float
    worst: float
    crossings: float = 0.0

    @property
    def rmse(self) -> float:
        return self.multiplier * self.noise + self.tolerance

    def excusing(self, deviation: Deviation) -> Deviation:
        """Without its misplaced infinities, if eager too has about as many across the cut."""
        only_crossings = deviation.misplaced == deviation.misplaced_crossings
        excused = only_crossings and deviation.misplaced <= self.crossings
        return dataclasses.replace(deviation, misplaced=0) if excused else deviation

    def margin(self, deviation: Deviation) -> float:
        """The share of the limit that an error uses. Above 1 it fails."""
        if deviation.misplaced or math.isnan(deviation.rmse):
            return math.inf
        return max(ratio(deviation.rmse, self.rmse), ratio(deviation.worst, self.worst))


class Yardstick:
    """Measures how far runs of one floating-point tensor are from its reference.

    Get them from `for_tensor`, which gives one for the whole tensor, or two if it holds a mask's
    fill values: first for the ordinary elements, and then for the fill.
    """

    def __init__(self, reference: torch.Tensor, eager: torch.Tensor, band: Band) -> None:
        self.reference = reference
        self.eager = eager
        self.band = band
        self._has_infinities = not math.isfinite(float(reference.sum()))
        self.count, squares = 0, 0.0
        for _, aim, _ in self._chunks():
            aim = aim[counted] if (counted := self._counted(aim)) is not None else aim
            self.count += len(aim)
            squares += float(aim.dot(aim))
        self.rms = math.sqrt(squares / max(self.count, 1))
        self.eager_deviation = self.measure(eager)

    @classmethod
    def for_tensor(cls, reference: torch.Tensor, eager: torch.Tensor) -> list["Yardstick"]:
        whole = cls(reference, eager, EVERYTHING)
        if whole.rms * math.sqrt(whole.count) < FILL_MAGNITUDE:
            return [whole]
        small = cls(reference, eager, (0.0, FILL_MAGNITUDE))
        large = cls(reference, eager, (FILL_MAGNITUDE, math.inf))
        apart = large.count and small.rms > 0 and large.rms > FILL_GAP * small.rms
        # If eager's small values are mostly error, they are the remains of large ones that
        # cancelled. They are then measured together with those.
        return [small, large] if apart and small.eager_deviation.rmse < small.rms else [whole]

    def measure(self, run: torch.Tensor) -> Deviation:
        squares, worst, worst_index, misplaced, misplaced_index = 0.0, 0.0, 0, 0, 0
        crossings = misplaced_crossings = 0
        for start, aim, where in self._chunks():
            values = run[where].double()
            distance = (values - aim).abs_()
            if self._has_infinities or not math.isfinite(float(distance.sum())):
                classes, true = _classes(values), self.reference[where]
                strays = classes.ne(_classes(self.eager[where])) & classes.ne(_classes(true))
                crossed = (values.isinf() & true.isfinite()) | (values.isfinite() & true.isinf())
                # Where the true value is too large for the dtype, an infinity is no accident.
                crossed &= ~(true.isfinite() & true.to(self.eager.dtype).isinf())
                crossings += int(crossed.sum())
                misplaced_crossings += int((crossed & strays).sum())
                if not misplaced and strays.any():
                    misplaced_index = start + int(strays.nonzero()[0])
                misplaced += int(strays.sum())
                distance = torch.where(values.isfinite() & aim.isfinite(), distance, 0.0)
            if (counted := self._counted(aim)) is not None:
                distance = torch.where(counted, distance, 0.0)
            squares += float(distance.dot(distance))
            if self.rms:
                size, index = distance.div_(aim.abs().add_(self.rms)).nan_to_num_(0.0).max(0)
                if float(size) > worst:
                    worst, worst_index = float(size), start + int(index)
        rmse = math.sqrt(squares / max(self.count, 1))
        return Deviation(
            rmse, worst, worst_index, misplaced, misplaced_index, crossings, misplaced_crossings
        )

    def relative(self, deviation: Deviation) -> float:
        return math.inf if deviation.misplaced else ratio(deviation.rmse, self.rms)

    def vanishes(self, noise: float) -> bool:
        """Whether the true value is zero, as the gradient of a bias ahead of BatchNorm is."""
        return self.rms <= ZERO_BESIDE_NOISE * noise

    def limit(
        self,
        samples: Sequence[Deviation],
        multiplier: float,
        compute: torch.dtype,
        update: float | None = None,
    ) -> Limit:
        """The limit that follows from eager's deviation and any further `samples` of it.

        For a weight, `update` is the RMS of its change since the run began.
        """
        floor = max(FLOORS[compute], FLOORS.get(self.eager.dtype, 0.0))
        if len(self.eager) < LARGE_TENSOR:
            # With few values, eager may be exact in every sample by luck. One rounding step away
            # from it is just as right.
            floor = max(floor, torch.finfo(compute).eps, torch.finfo(self.eager.dtype).eps)
        if update is not None and self.rms:
            # An optimizer hardly moves a weight, so the floor is a share of the update.
            floor = min(floor, floor * update / self.rms + torch.finfo(self.eager.dtype).eps)
        noise = max(sample.rmse for sample in (self.eager_deviation, *samples))
        crossings = multiplier * max(each.crossings for each in (self.eager_deviation, *samples))
        crossings = min(crossings, MOST_CROSSINGS * len(self.eager))
        if self.vanishes(noise):
            return Limit(noise, multiplier, 0.0, math.inf, crossings)
        worst = max(sample.worst for sample in (self.eager_deviation, *samples))
        worst_limit = WORST_ELEMENT_FACTOR * (multiplier * worst + floor)
        return Limit(noise, multiplier, floor * self.rms, worst_limit, crossings)

    def _chunks(self) -> Iterator[tuple[int, torch.Tensor, slice]]:
        """Yields (start, aim, slice). The aim is the reference, clamped to eager's dtype."""
        largest = torch.finfo(self.eager.dtype).max
        for start in range(0, len(self.eager), _CHUNK):
            where = slice(start, start + _CHUNK)
            aim = self.reference[where].double()
            if not float(aim.abs().max()) <= largest:
                aim = torch.where(aim.isfinite(), aim, self.eager[where].double())
                # A model that fills with finfo(x.dtype).min means the same by it in each dtype.
                aim = torch.where(aim.isfinite(), aim.clamp(-largest, largest), aim)
            yield start, aim, where

    def _counted(self, aim: torch.Tensor) -> torch.Tensor | None:
        """Which elements belong to this yardstick; None if all do."""
        if self.band == EVERYTHING and math.isfinite(float(aim.sum())):
            return None
        magnitude = aim.abs()
        return (magnitude >= self.band[0]) & (magnitude < self.band[1])


class Flips(NamedTuple):
    """A mask of the integers that no other run gave, and how many of those are allowed."""

    unexplained: torch.Tensor
    allowed: float

    @property
    def fails(self) -> bool:
        return int(self.unexplained.sum()) > self.allowed


def unexplained_integers(
    run: torch.Tensor, reference: torch.Tensor, samples: Sequence[torch.Tensor], multiplier: float
) -> Flips:
    """The rule for integers and booleans. The first of the samples is eager's.

    Rounding can flip an argmax between near ties. So the number and the size of eager's own
    flips serve as the noise.
    """
    unexplained = run != reference
    for sample in samples:
        unexplained &= run != sample
    aim = reference.double()
    farthest = max(float((sample.double() - aim).abs().max()) for sample in samples)
    beyond = unexplained & ((run.double() - aim).abs() > multiplier * farthest)
    if beyond.any():
        return Flips(beyond, 0)
    flips = max(int((sample != reference).sum()) for sample in samples)
    return Flips(unexplained, min(multiplier * flips, MOST_FLIPS * len(run)))


def multiplier_for(given: float | None, compute: torch.dtype, is_large: bool) -> float:
    return given or (LARGE_HALF_MULTIPLIER if is_large and compute != torch.float32 else MULTIPLIER)


def most_noise(compute: torch.dtype) -> float:
    return MOST_NOISE_IN_FLOAT32 if compute == torch.float32 else MOST_NOISE_IN_HALF


def is_within_floor(observed: torch.Tensor, expected: torch.Tensor, floor: float) -> bool:
    """A shortcut that can only pass a tensor, and is stricter than the rule."""
    if observed.shape != expected.shape:
        return False
    if observed.equal(expected.to(observed.dtype)):
        return True
    if observed.dtype not in FLOORS or not (size := expected.float().abs()).max() < FILL_MAGNITUDE:
        return False
    error, scale = (observed.float() - expected).abs_(), float(size.norm())
    if not float(error.norm()) <= floor * scale:
        return False
    worst = error.div_(size.add_(scale / math.sqrt(size.numel()))).max()
    return float(worst) <= WORST_ELEMENT_FACTOR * floor


def ratio(amount: float, limit: float) -> float:
    if amount == 0:
        return 0.0
    return amount / limit if limit and math.isfinite(amount) else math.inf


def _classes(values: torch.Tensor) -> torch.Tensor:
    """0 for a finite element, and another number for each of NaN, +inf and -inf."""
    return values.isnan() + 2 * values.isposinf() + 3 * values.isneginf()


def comparable_numbers(flat: torch.Tensor) -> torch.Tensor:
    """The same elements as real numbers, in a dtype that torch can do arithmetic in."""
    if flat.is_complex():
        return torch.view_as_real(flat.resolve_conj()).reshape(-1)
    # torch has few operators for the 8-bit floats and the wide unsigned integers.
    if flat.is_floating_point():
        return flat.bfloat16() if flat.element_size() == 1 else flat
    return flat.long() if flat.dtype in (torch.uint16, torch.uint32, torch.uint64) else flat
