"""Samples of how far eager itself is from the reference. The limits follow from them."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ...numerics.rule import Deviation, Limit
from ..runs.observation import Key, Leaf, LeafKind, Observation, leaves_of, same_leaf
from .pairing import Target, Targets, numbers_like

MOST_JITTERED_RUNS = 8
# Rounding can put an activation on the other side of a ReLU's kink, or change which element is the
# maximum, and a gradient then jumps. In float32 that is rare, and moving the weights by one
# rounding step seldom makes it happen again. So for those gradients they move by this many steps.
_GRADIENT_JITTER_STEPS = 32
# Where a float32 model rounds on purpose, the nudged runs take every value that is near a tie the
# other way. That is a bound and no mere sample. So they, and the jittered runs, count for only this
# much, or a cast that was left out could pass.
_WEIGHT_BESIDE_CASTS = 0.5


@dataclass
class Sample:
    """One more eager run: the deviations of its floats, by band, and the values of its integers."""

    deviations: dict[Key, list[Deviation]] = field(default_factory=dict)
    integers: dict[Key, torch.Tensor] = field(default_factory=dict)


class Noise:
    """Eager's second run, and the jittered runs that have been made so far."""

    def __init__(
        self, targets: Targets, second_run: Observation, nudged: Sequence[Observation] = ()
    ) -> None:
        self._targets = targets
        differing = {
            key: leaf
            for key, leaf in leaves_of(second_run).items()
            if key in targets and not same_leaf(leaf, targets[key].leaf)
        }
        self._second_run = self._sample(differing)
        self._weight = _WEIGHT_BESIDE_CASTS if nudged else 1.0
        self._nudged = [self._sample(leaves_of(run), self._weight) for run in nudged]
        # By the number of rounding steps that the weights were moved.
        self._jittered: dict[int, list[Sample]] = defaultdict(list)
        self._other_inputs: list[Sample] = []

    @property
    def has_nudged_runs(self) -> bool:
        return bool(self._nudged)

    def samples(self, target: Target) -> list[Sample]:
        return [*self._fixed_samples, *self._jittered[jitter_steps(target)]]

    @property
    def _fixed_samples(self) -> list[Sample]:
        return [self._second_run, *self._nudged, *self._other_inputs]

    def growing_samples(self, target: Target) -> Iterator[list[Sample]]:
        """The second run alone, and then with one more jittered run at a time.

        A target uses only as many as it needs, so its limit does not depend on other targets.
        """
        jittered = self._jittered[jitter_steps(target)]
        # A gradient that may jump always gets one jittered run, or `resolution` would be too good.
        counts = range(1 if jitter_steps(target) > 1 else 0, len(jittered) + 1)
        return ([*self._fixed_samples, *jittered[:count]] for count in counts)

    def is_complete(self, target: Target) -> bool:
        return len(self._jittered[jitter_steps(target)]) >= MOST_JITTERED_RUNS

    def next_jitter(self, steps: int) -> int:
        """The number of the next run that moves weights by this many steps, from 1."""
        return len(self._jittered[steps]) + 1

    def add_jittered(self, steps: int, run: Observation) -> None:
        self._jittered[steps].append(self._sample(leaves_of(run), self._weight))

    def add_other_inputs(self, run: Observation, with_integers: bool) -> None:
        """A run on inputs that were moved by a rounding step or a few."""
        sample = self._sample(leaves_of(run), self._weight)
        self._other_inputs.append(sample if with_integers else Sample(sample.deviations))

    def _sample(self, leaves: Mapping[Key, Leaf], weight: float = 1.0) -> Sample:
        sample = Sample()
        for key, leaf in leaves.items():
            target = self._targets.get(key)
            if target is None or (numbers := numbers_like(target.leaf, leaf)) is None:
                continue
            # Jitter moves the weights themselves, which is no noise. That of their updates is.
            if target.leaf.is_updated_weight and target.is_float and leaf.start is not None:
                assert target.leaf.start is not None
                numbers = numbers.double() - leaf.start + target.leaf.start
            elif leaf.kind is LeafKind.STATE and target.eager.equal(target.reference):
                continue
            if target.is_float:
                sample.deviations[key] = [
                    _scaled(stick.measure(numbers), weight) for stick in target.yardsticks
                ]
            else:
                sample.integers[key] = numbers
        return sample


def limit_of(target: Target, band: int, samples: Sequence[Sample]) -> Limit:
    """For one band of a floating-point target."""
    seen = [s.deviations[target.key][band] for s in samples if target.key in s.deviations]
    stick = target.yardsticks[band]
    return stick.limit(seen, target.multiplier, target.compute, target.peers_rms, target.update)


def integers_of(target: Target, samples: Sequence[Sample]) -> list[torch.Tensor]:
    return [sample.integers[target.key] for sample in samples if target.key in sample.integers]


def _scaled(deviation: Deviation, weight: float) -> Deviation:
    return dataclasses.replace(
        deviation, rmse=weight * deviation.rmse, worst=weight * deviation.worst
    )


def jitter_steps(target: Target) -> int:
    """By how many rounding steps the weights move for this target's samples."""
    may_jump = target.follows_gradients and target.compute == torch.float32
    return _GRADIENT_JITTER_STEPS if may_jump else 1
