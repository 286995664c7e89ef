"""Tells a rounding that was left out from a few values that were rounded the other way.

Where a float32 model casts to a narrower float, each sample of noise takes some values across a
tie. In RMSE, a few whole steps can weigh as much as leaving out the rounding of every value.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from ...core.thresholds import LARGE_KERNEL_RESULT, MULTIPLIER
from ..ranks.agreement import on_any_rank
from ..runs.observation import Key
from .assessment import Assessment, FloatAssessment
from .noise import limit_of
from .pairing import Targets


class OmittedCasts:
    """`run_without_casts` makes a second reference, which does not round. Few checks need it."""

    def __init__(self, run_without_casts: Callable[[], Targets]) -> None:
        self._without_casts = functools.cache(run_without_casts)
        # The values whose limit has come from eager alone.
        self.found: set[Key] = set()

    def reassess(self, assessments: Sequence[Assessment]) -> list[Assessment]:
        """The samples excuse no value that is much nearer to the second reference."""
        doubted = {
            index: alone
            for index, each in enumerate(assessments)
            if (alone := _failing_without_samples(each))
        }
        reassessed = list(assessments)
        if on_any_rank("casts in doubt", doubted):
            without_casts = self._without_casts()
            for index, alone in doubted.items():
                stick = without_casts[alone.target.key].yardsticks[0]
                # A value that is rounded the other way at a tie is only twice as near.
                if MULTIPLIER * stick.measure(alone.numbers).rmse < alone.deviation.rmse:
                    self.found.add(alone.target.key)
                    reassessed[index] = alone
        return reassessed


def _failing_without_samples(given: Assessment) -> FloatAssessment | None:
    if not isinstance(given, FloatAssessment) or given.fails or given.band:
        return None
    alone = dataclasses.replace(given, limit=limit_of(given.target, given.band, ()))
    # A few values may lie near the second reference by chance.
    is_large = given.yardstick.count >= LARGE_KERNEL_RESULT
    return alone if is_large and alone.deviation.rmse > alone.limit.rmse else None
