"""Samples of how far a correct run may be from the reference. The limits follow from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ...core.thresholds import MOST_SAMPLES, MOST_STEPS
from ...numerics.rule import Deviation, Limit
from ..runs.observation import Key, Observation, leaves_of, same_leaf
from .pairing import Target, Targets, numbers_like


@dataclass
class Sample:
    """One more eager run: the deviations of its floats, by band, and the values of its integers."""

    deviations: dict[Key, list[Deviation]] = field(default_factory=dict)
    integers: dict[Key, torch.Tensor] = field(default_factory=dict)


class Noise:
    """Eager's second run, and the sampler's runs that have been made so far.

    `has_casts` says that a float32 model rounds to a narrower float on purpose.
    """

    def __init__(self, targets: Targets, second_run: Observation, has_casts: bool = False) -> None:
        self._targets = targets
        self._second_run = self.sample_of(second_run)
        self.has_casts = has_casts
        # Set where the inputs were chosen to lie on ties and edges.
        self.is_at_edges = False
        # Cleared for a variation, whose resolution is not reported.
        self.gives_resolution = True
        # By the number of rounding steps that each operation may lose.
        self._sampled: dict[int, list[Sample]] = defaultdict(list)

    def steps(self, target: Target) -> int:
        """How many rounding steps of float32 each operation may lose in this target's samples.

        One shows the noise of a smooth value, and more would hide faults. But rounding seldom takes
        a value across a kink or a tie, and it takes more steps to make that happen again.
        """
        is_smooth = not (self._may_jump(target) or self.is_at_edges or target.is_mostly_noise)
        return 1 if is_smooth and target.compute == torch.float32 else MOST_STEPS

    def _may_jump(self, target: Target) -> bool:
        return self.has_casts or (target.follows_gradients and target.compute == torch.float32)

    def samples(self, target: Target) -> list[Sample]:
        return [self._second_run, *self._sampled[self.steps(target)]]

    def growing_samples(self, target: Target) -> Iterator[list[Sample]]:
        """The second run alone, and then with one more of the sampler's at a time.

        A target uses only as many as it needs, so its limit does not depend on other targets.
        """
        sampled = self._sampled[self.steps(target)]
        # A value that may jump always gets one, or `resolution` would be too good.
        counts = range(self.gives_resolution and self._may_jump(target), len(sampled) + 1)
        return ([self._second_run, *sampled[:count]] for count in counts)

    def is_complete(self, target: Target) -> bool:
        return self.count(self.steps(target)) >= MOST_SAMPLES

    def count(self, steps: int) -> int:
        return len(self._sampled[steps])

    def add(self, steps: int, run: Observation) -> None:
        self._sampled[steps].append(self.sample_of(run))

    def sample_of(self, run: Observation) -> Sample:
        sample = Sample()
        for key, leaf in leaves_of(run).items():
            target = self._targets.get(key)
            if target is None or same_leaf(leaf, target.leaf):
                continue
            if (numbers := numbers_like(target.leaf, leaf)) is None:
                continue
            if target.is_float:
                sample.deviations[key] = [stick.measure(numbers) for stick in target.yardsticks]
            else:
                sample.integers[key] = numbers
        return sample


def limit_of(target: Target, band: int, samples: Sequence[Sample]) -> Limit:
    """For one band of a floating-point target."""
    seen = [s.deviations[target.key][band] for s in samples if target.key in s.deviations]
    return target.yardsticks[band].limit(seen, target.multiplier, target.compute, target.update)


def integers_of(target: Target, samples: Sequence[Sample]) -> list[torch.Tensor]:
    return [sample.integers[target.key] for sample in samples if target.key in sample.integers]
