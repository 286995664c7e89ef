"""The strict rule for one tensor. docs/check.md gives it in words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

MULTIPLIER = 3.0
# In half precision Inductor rounds less often than eager, and many elements measure noise well.
LARGE_HALF_OUTPUT_MULTIPLIER = 2.0
LARGE_TENSOR = 1000
WORST_ELEMENT_FACTOR = 8 / 3
FLOORS = {torch.float32: 1e-5, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-8}
# Where the true value is zero, eager's result is rounding alone and varies more with its order.
VANISHING_FACTOR = 10.0

_CHUNK = 1 << 18
# Masks are filled with -1e4 or beyond. Beside them, any error in the other elements looks small.
_FILL_MAGNITUDE = 8192.0
_FILL_GAP = 100.0

Band = tuple[float, float]
_EVERYTHING: Band = (0.0, math.inf)


@dataclass(frozen=True)
class Error:
    """How far one run is from the reference."""

    rmse: float = 0.0
    # The largest |error| / (|reference| + its RMS), and where it is.
    worst: float = 0.0
    worst_index: int = 0
    # NaNs and infinities that neither eager nor the reference has there, and the reverse.
    misplaced: int = 0
    misplaced_index: int = 0


@dataclass(frozen=True)
class Limit:
    noise: float
    multiplier: float
    tolerance: float
    worst: float

    @property
    def rmse(self) -> float:
        return self.multiplier * self.noise + self.tolerance

    def margin(self, error: Error) -> float:
        """The share of the limit that an error uses. Above 1 it fails."""
        if error.misplaced or math.isnan(error.rmse):
            return math.inf
        return max(ratio(error.rmse, self.rmse), ratio(error.worst, self.worst))


class Yardstick:
    """Measures runs of one floating-point tensor, or of one band of its magnitudes."""

    def __init__(self, reference: torch.Tensor, eager: torch.Tensor, band: Band) -> None:
        self.reference = reference
        self.eager = eager
        self.band = band
        self.count, squares = 0, 0.0
        for _, target, _ in self._chunks():
            target = target[counted] if (counted := self._counted(target)) is not None else target
            self.count += len(target)
            squares += float(target.dot(target))
        self.rms = math.sqrt(squares / max(self.count, 1))
        self.eager_error = self.measure(eager)

    @classmethod
    def for_tensor(cls, reference: torch.Tensor, eager: torch.Tensor) -> list["Yardstick"]:
        whole = cls(reference, eager, _EVERYTHING)
        if whole.rms * math.sqrt(whole.count) < _FILL_MAGNITUDE:
            return [whole]
        small = cls(reference, eager, (0.0, _FILL_MAGNITUDE))
        large = cls(reference, eager, (_FILL_MAGNITUDE, math.inf))
        apart = large.count and small.rms > 0 and large.rms > _FILL_GAP * small.rms
        # Small values that are only what is left of cancelling large ones keep the common scale.
        return [small, large] if apart and small.eager_error.rmse < small.rms else [whole]

    def measure(self, run: torch.Tensor) -> Error:
        squares, worst, worst_index, misplaced, misplaced_index = 0.0, 0.0, 0, 0, 0
        for start, target, where in self._chunks():
            values = run[where].double()
            distance = (values - target).abs_()
            if not math.isfinite(float(distance.sum())):
                classes = _classes(values)
                strays = classes.ne(_classes(self.eager[where]))
                strays &= classes.ne(_classes(self.reference[where]))
                if not misplaced and strays.any():
                    misplaced_index = start + int(strays.nonzero()[0])
                misplaced += int(strays.sum())
                distance = torch.where(values.isfinite() & target.isfinite(), distance, 0.0)
            if (counted := self._counted(target)) is not None:
                distance = torch.where(counted, distance, 0.0)
            squares += float(distance.dot(distance))
            if self.rms:
                size, index = distance.div_(target.abs().add_(self.rms)).nan_to_num_(0.0).max(0)
                if float(size) > worst:
                    worst, worst_index = float(size), start + int(index)
        rmse = math.sqrt(squares / max(self.count, 1))
        return Error(rmse, worst, worst_index, misplaced, misplaced_index)

    def relative(self, error: Error) -> float:
        return math.inf if error.misplaced else ratio(error.rmse, self.rms)

    def vanishes(self, peers_rms: float) -> bool:
        """Whether the true value is zero, as the gradient of a bias ahead of BatchNorm is."""
        noise = self.eager_error.rmse
        return self.rms <= max(1e-3 * noise, min(2 * noise, 1e-9 * peers_rms))

    def limit(
        self, samples: Sequence[Error], multiplier: float, compute: torch.dtype, peers_rms: float
    ) -> Limit:
        """The bound that eager's error and further samples of it allow."""
        floor = max(FLOORS[compute], FLOORS.get(self.eager.dtype, 0.0))
        if len(self.eager) < LARGE_TENSOR:
            # Eager may round a few values exactly, run after run, where the next step is as right.
            floor = max(floor, torch.finfo(compute).eps, torch.finfo(self.eager.dtype).eps)
        noise = max(sample.rmse for sample in (self.eager_error, *samples))
        if self.vanishes(peers_rms):
            return Limit(noise, multiplier * VANISHING_FACTOR, floor * peers_rms, math.inf)
        worst = max(sample.worst for sample in (self.eager_error, *samples))
        worst_limit = WORST_ELEMENT_FACTOR * (multiplier * worst + floor)
        return Limit(noise, multiplier, floor * self.rms, worst_limit)

    def _chunks(self) -> Iterator[tuple[int, torch.Tensor, slice]]:
        """The value to aim at: the reference, within what eager's dtype can hold."""
        largest = torch.finfo(self.eager.dtype).max
        for start in range(0, len(self.eager), _CHUNK):
            where = slice(start, start + _CHUNK)
            target = self.reference[where].double()
            if not float(target.abs().max()) <= largest:
                target = torch.where(target.isfinite(), target, self.eager[where].double())
                # A fill with finfo(x.dtype).min is the same value in both, by intent.
                target = torch.where(target.isfinite(), target.clamp(-largest, largest), target)
            yield start, target, where

    def _counted(self, target: torch.Tensor) -> torch.Tensor | None:
        """Which elements belong to this yardstick; None if all do."""
        if self.band == _EVERYTHING and math.isfinite(float(target.sum())):
            return None
        magnitude = target.abs()
        return (magnitude >= self.band[0]) & (magnitude < self.band[1])


def unexplained_integers(
    run: torch.Tensor, reference: torch.Tensor, samples: Sequence[torch.Tensor], multiplier: float
) -> tuple[torch.Tensor, float]:
    """Where `run` has a value that no other run gave, and how many such elements are allowed.

    Rounding flips an argmax between near ties, so eager's own flips, their number and
    their size, are the noise.
    """
    unexplained = run != reference
    for sample in samples:
        unexplained &= run != sample
    aim = reference.double()
    farthest = max(float((sample.double() - aim).abs().max()) for sample in samples)
    beyond = unexplained & ((run.double() - aim).abs() > multiplier * farthest)
    if beyond.any():
        return beyond, 0
    flips = max(int((sample != reference).sum()) for sample in samples)
    return unexplained, min(multiplier * flips, len(run) / 2)


def ratio(amount: float, limit: float) -> float:
    if amount == 0:
        return 0.0
    return amount / limit if limit and math.isfinite(amount) else math.inf


def _classes(values: torch.Tensor) -> torch.Tensor:
    """0 for a finite element, and another number for each of NaN, +inf and -inf."""
    return values.isnan() + 2 * values.isposinf() + 3 * values.isneginf()
