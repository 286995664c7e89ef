"""Measures the values of a final graph against those of the captured one."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..core.thresholds import AGREEMENT, REWRITE_MULTIPLIER
from ..numerics.rule import Deviation, Yardstick


class Slot(NamedTuple):
    """An output of a graph, an input that it changes, the gradient of one, or an argument."""

    is_output: bool
    position: int
    is_gradient: bool = False
    # Of a plain tensor within a subclass, or the name of an argument.
    path: str = ""
    # For an argument, the operator whose results are given.
    operator: str = ""

    def __str__(self) -> str:
        if self.operator:
            return f"argument {self.path} of {self.operator}"
        name = f"{'output' if self.is_output else 'input'} {self.position}{self.path}"
        return "the gradient of " * self.is_gradient + name


Values = dict[Slot, torch.Tensor]


class Doubt:
    """How far the two graphs are apart on one value, as a share of its RMS."""

    def __init__(self, final: torch.Tensor, captured: torch.Tensor) -> None:
        self._final = final
        self._stick = Yardstick.for_tensor(captured, captured)[0]
        self.error = self._relative(self._stick.measure(final))
        self.limit = AGREEMENT

    @property
    def remains(self) -> bool:
        return self.error > self.limit

    def add_noise(self, sample: torch.Tensor, is_final: bool) -> None:
        """A sample of the final graph shares its fault, and so is measured from that graph."""
        if sample.shape != self._final.shape:  # Rounding has changed a size that depends on data.
            return
        stick = Yardstick(self._final, self._final, self._stick.band) if is_final else self._stick
        noise = self._relative(stick.measure(sample))
        self.limit = max(self.limit, AGREEMENT + REWRITE_MULTIPLIER * noise)

    def _relative(self, deviation: Deviation) -> float:
        return math.inf if deviation.misplaced else deviation.rmse / (self._stick.rms or 1.0)


def doubts_between(final: Values, captured: Values) -> dict[Slot, Doubt]:
    doubts = {}
    for name in filter(final.__contains__, captured):
        if final[name].shape == captured[name].shape and not final[name].equal(captured[name]):
            doubt = Doubt(final[name].double(), captured[name].double())
            if doubt.remains:
                doubts[name] = doubt
    return doubts


def gravity(doubts: Mapping[Slot, Doubt]) -> float:
    return sum(min(doubt.error, 1.0) for doubt in doubts.values())


def is_among(numbers: torch.Tensor, references: Sequence[torch.Tensor]) -> bool:
    alike = (each.to(numbers.device) for each in references if each.shape == numbers.shape)
    return any(not Doubt(numbers.double(), each.double()).remains for each in alike)
