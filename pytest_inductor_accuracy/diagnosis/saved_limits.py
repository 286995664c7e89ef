"""Holds a script's values to the rule, at the limits that the cell had. Scripts carry this file."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import torch

from ..numerics.rule import EVERYTHING, Limit, Yardstick, comparable_numbers, unexplained_integers

# For a value that the cell had no limits for.
_ONLY_NAN_FAILS: Any = [(EVERYTHING, (0, 0, math.inf, math.inf))], [], 1


def saved_limits(
    bands: Iterable[tuple[Any, Limit]], integers: list[torch.Tensor], multiplier: float
) -> tuple[Any, ...]:
    """In types that torch.load can read without this package. `integers` are samples of noise."""
    return [(band, dataclasses.astuple(limit)) for band, limit in bands], integers, multiplier


def breach(saved: tuple[Any, ...] | None, *runs: torch.Tensor) -> str | None:
    """`runs` are the compiled, the eager and the reference value. Says how the first is wrong."""
    run, eager, reference = (comparable_numbers(each.cpu().reshape(-1)) for each in runs)
    bands, integers, multiplier = saved or _ONLY_NAN_FAILS
    if run.equal(eager):
        return None
    if not eager.is_floating_point():
        seen = [eager, *(sample.cpu() for sample in integers)]
        flips = unexplained_integers(run, reference, seen, multiplier)
        return f"{int(flips.unexplained.sum())} integers differ" if flips.fails else None
    for band, figures in bands:
        limit = Limit(*figures)
        deviation = limit.excusing(Yardstick(reference, eager, band).measure(run))
        if deviation.misplaced:
            return f"{deviation.misplaced} elements disagree on NaN or infinity"
        if (margin := limit.margin(deviation)) > 1:
            return f"the RMSE against fp64 is {deviation.rmse:.3e}, at {margin:.3g} times the limit"
    return None
