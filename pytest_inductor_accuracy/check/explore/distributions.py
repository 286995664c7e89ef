"""Holds a sample of random numbers to the range, mean and shape of its distribution.

Chance alone fails one of these tests less than once in 10**9 times.
"""

import math
from dataclasses import dataclass

import torch

_CHANCE = 1e-12
_MOST_CORRELATION = 0.05
# With fewer draws than this that differ from the commonest, two may coincide by chance.
_FEWEST_EVENTS = 1000
# A draw may be this many rounding steps of its dtype away from the exact one.
_ROUNDING_STEPS = 2


@dataclass(frozen=True)
class Range:
    """From `low` up to but not including `high`. An infinite bound is included."""

    low: float = -math.inf
    high: float = math.inf

    def rounded_to(self, dtype: torch.dtype) -> "Range":
        """Outwards, where the dtype cannot hold a bound."""
        exact = torch.tensor([self.low, self.high], dtype=torch.float64)
        low, high = exact.to(dtype).tolist()
        return Range(min(low, self.low), max(high, self.high))

    def why_not_held(self, drawn: torch.Tensor) -> str | None:
        inside = (drawn >= self.low) & ((drawn < self.high) | (self.high == math.inf))
        if inside.all():
            return None
        strays = drawn[~inside]
        return (
            f"draws {len(strays)} of {len(drawn)} numbers outside [{self.low:g}, {self.high:g}), "
            f"such as {float(strays[0]):g}"
        )


def why_not_alike(drawn: torch.Tensor, exact: torch.Tensor, rounding: float) -> str | None:
    """A Kolmogorov-Smirnov test against an `exact` sample, with room for relative `rounding`."""
    ours, theirs = drawn.sort().values, exact.sort().values
    room = _ROUNDING_STEPS * rounding * (theirs.abs() + theirs.abs().median()).nan_to_num(0, 0)

    def share(sample: torch.Tensor, bounds: torch.Tensor, right: bool) -> torch.Tensor:
        return torch.searchsorted(sample, bounds, right=right) / len(sample)

    too_few = share(theirs, theirs, True) - share(ours, theirs + room, True)
    too_many = share(ours, theirs - room, False) - share(theirs, theirs, False)
    gap = float(torch.maximum(too_few, too_many).max())
    chance = math.sqrt(math.log(2 / _CHANCE) / 2 * (1 / len(ours) + 1 / len(theirs)))
    if gap <= chance + rounding / 2:
        return None
    return (
        f"has {gap:.1%} of its draws in the wrong place: their mean is {float(ours.mean()):.4g} "
        f"and their deviation {float(ours.std()):.4g}, against eager's {float(theirs.mean()):.4g} "
        f"and {float(theirs.std()):.4g}"
    )


def strongest_dependence(drawn: torch.Tensor) -> tuple[int, float] | None:
    """The distance at which the draws' ranks are most correlated, and how much, if too much."""
    ordered = drawn.sort().values
    if int((drawn != ordered[len(drawn) // 2]).sum()) < _FEWEST_EVENTS:
        return None
    ranks = torch.searchsorted(ordered, drawn).double()
    power = torch.fft.rfft(ranks - ranks.mean(), 2 * len(drawn)).abs().square()
    products = torch.fft.irfft(power)[: len(drawn)]
    strength, distance = (products[1:] / products[0]).abs().max(0)
    return (int(distance) + 1, float(strength)) if strength > _MOST_CORRELATION else None
