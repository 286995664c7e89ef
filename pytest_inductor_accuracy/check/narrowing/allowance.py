"""How much a search may still try."""

import math
import time


class OutOfTrials(Exception):
    """A search has used up its allowance. What it has found so far holds."""


class Allowance:
    """The number of trials is the usual limit, so that a search ends alike on every machine."""

    def __init__(self, trials: float = math.inf, seconds: float = math.inf) -> None:
        self._trials = trials
        self._deadline = time.monotonic() + seconds

    def spend(self) -> None:
        """Call this before each trial."""
        if self._trials < 1 or time.monotonic() > self._deadline:
            raise OutOfTrials
        self._trials -= 1
