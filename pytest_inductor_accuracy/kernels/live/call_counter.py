"""Counts the calls of one graph, and says which are to be checked."""

from collections.abc import Sequence
from typing import Any

from ...core.sampling import Sampling

# Beyond this many shapes, one counts as new only if a size of it has another power of two.
MOST_SHAPES = 64


class CallCounter:
    """Its memory does not grow with the number of calls or of shapes."""

    def __init__(self, sampling: Sampling, args: Sequence[Any]) -> None:
        self.calls = self.checked = 0
        self.has_lumped_shapes = False
        # Set this to have the next call checked in any case.
        self.is_wanted = False
        self._sampling = sampling
        self._positions = positions_of_sizes(args)
        self._by_shape: dict[tuple[int, ...], int] = {}
        self._by_magnitude: dict[tuple[int, ...], int] = {}

    @property
    def is_symbolic(self) -> bool:
        return bool(self._positions)

    def count(self, args: Sequence[Any], may_check: bool) -> bool:
        """Whether to check this call. Unless it `may_check`, a call that is due is put off."""
        self.calls += 1
        counts, shape = self._by_shape, tuple([args[at] for at in self._positions])
        if shape not in counts and len(counts) >= MOST_SHAPES:
            self.has_lumped_shapes = True
            counts, shape = self._by_magnitude, tuple([int(n).bit_length() for n in shape])
        so_far = counts.get(shape, 0 if len(counts) < MOST_SHAPES else self._sampling.first)
        is_early = so_far < self._sampling.first
        self.is_wanted |= not self.calls % self._sampling.every
        if not (may_check and (is_early or self.is_wanted)):
            return False
        if is_early:
            counts[shape] = so_far + 1
        self.is_wanted = False
        return True


def positions_of_sizes(args: Sequence[Any]) -> list[int]:
    """A graph gets each size that may vary as an argument of its own."""
    return [position for position, arg in enumerate(args) if type(arg) is int]
