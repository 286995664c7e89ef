"""Lengths of time, as people write and read them."""

import math
import re

from ..errors import InputError

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600}
_PART = re.compile(r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*(?:(s)(?:ec)?|(m)(?:in)?|(h))\s*")
# The durations, in seconds, from which a larger unit is printed.
_SHOW_MINUTES_FROM = 120
_SHOW_HOURS_FROM = 7200


def parse_duration(text: str) -> float:
    """The seconds in `90s`, `1.5h` or `1h30m`."""
    parts = _PART.findall(text.lower())
    seconds = sum(float(number) * _SECONDS_IN["".join(unit)] for number, *unit in parts)
    if _PART.sub("", text.lower()) or not 0 < seconds < math.inf:
        raise InputError(f"{text!r} is not a positive time with its unit, such as 90s, 30m or 2h")
    return seconds


def duration(seconds: float) -> str:
    if seconds < _SHOW_MINUTES_FROM:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < _SHOW_HOURS_FROM else f"{seconds / 3600:.1f} h"
