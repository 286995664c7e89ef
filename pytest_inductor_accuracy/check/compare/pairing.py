"""Pairs eager's leaves with the reference's, and then those pairs with another run's leaves."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from ...core.thresholds import LARGE_TENSOR, MULTIPLIER
from ...numerics.rule import Yardstick, most_noise, multiplier_for
from ..runs.observation import Key, Leaf, LeafKind, Observation, Snapshot, leaves_of, same_leaf


@dataclass
class Target:
    """One of eager's leaves that has numbers, with the reference's numbers for it."""

    key: Key
    leaf: Leaf
    eager: torch.Tensor
    # Eager's own numbers, where the reference has nothing to pair with them.
    reference: torch.Tensor
    # The dtype that the model computes in, and the multiplier that its owner asked for.
    compute: torch.dtype
    given_multiplier: float | None
    # Whether it is a gradient, or follows from one through an update of the weights.
    follows_gradients: bool = False

    @property
    def is_float(self) -> bool:
        return self.eager.is_floating_point()

    @functools.cached_property
    def yardsticks(self) -> list[Yardstick]:
        """Made on first use, since most weights never change and so are never measured."""
        return Yardstick.for_tensor(self.reference, self.eager)

    @functools.cached_property
    def update(self) -> float | None:
        """For a weight, the RMS of its true change since the run began."""
        if self.leaf.start is None or self.leaf.start.shape != self.reference.shape:
            return None
        change = (self.reference.double() - self.leaf.start.double()).nan_to_num(0.0, 0.0, 0.0)
        return float(change.norm()) / math.sqrt(max(len(change), 1))

    @property
    def vanishes(self) -> bool:
        """As far as eager's own error shows."""
        return self.yardsticks[0].vanishes(self.yardsticks[0].eager_deviation.rmse)

    @property
    def is_mostly_noise(self) -> bool:
        """Whether it is a float that eager cannot tell from zeros."""
        stick = self.yardsticks[0] if self.is_float else None
        return stick is not None and stick.rms <= MULTIPLIER * stick.eager_deviation.rmse

    @property
    def multiplier(self) -> float:
        large = self.leaf.kind is LeafKind.OUTPUT and math.prod(self.leaf.shape) >= LARGE_TENSOR
        return multiplier_for(self.given_multiplier, self.compute, large and self.is_float)


Targets = Mapping[Key, Target]


def pair_with_reference(
    eager: Observation, reference: Observation, compute: torch.dtype, multiplier: float | None
) -> Targets:
    unusable = _changed_in_only_one(eager, reference, compute)
    precise = {key: leaf for key, leaf in leaves_of(reference).items() if key[1] not in unusable}
    targets = {}
    for key, leaf in leaves_of(eager).items():
        if leaf.numbers is not None:
            # A shape that depends on the data may differ in the reference.
            twin = numbers_like(leaf, precise.get(key))
            aim = leaf.numbers if twin is None else twin
            targets[key] = Target(key, leaf, leaf.numbers, aim, compute, multiplier)
    updates = (key[0] for key, target in targets.items() if target.leaf.is_updated_weight)
    first_update = min(updates, default=len(eager))
    for (step, _), target in targets.items():
        target.follows_gradients = target.leaf.kind is LeafKind.GRADIENT or step >= first_update
    return targets


def pair_with_targets(targets: Targets, run: Observation) -> Iterator[tuple[Target, torch.Tensor]]:
    """The run's numbers that need measuring.

    A leaf of another form than eager's is left out, since it is a structural mismatch.
    So are state and inputs that equal eager's.
    """
    for key, leaf in leaves_of(run).items():
        target = targets.get(key)
        if target is None or target.leaf.form != leaf.form or leaf.numbers is None:
            continue
        if leaf.kind in (LeafKind.OUTPUT, LeafKind.GRADIENT) or not same_leaf(leaf, target.leaf):
            yield target, leaf.numbers


def numbers_like(leaf: Leaf, other: Leaf | None) -> torch.Tensor | None:
    """The numbers of `other`, if they pair up with those of `leaf`."""
    if other is None or other.numbers is None or leaf.numbers is None:
        return None
    same_kind = other.numbers.is_floating_point() == leaf.numbers.is_floating_point()
    fits = other.shape == leaf.shape and len(other.numbers) == len(leaf.numbers)
    return other.numbers if same_kind and fits else None


def without_state(observation: Observation) -> Observation:
    """The run as it would look if the model's own state could not be seen."""
    stateless = []
    for snapshot in observation:
        leaves = {n: leaf for n, leaf in snapshot.leaves.items() if leaf.kind is not LeafKind.STATE}
        aliases = frozenset(pair for pair in snapshot.aliases if pair[1] in leaves)
        stateless.append(Snapshot(leaves, aliases))
    return stateless


def _changed_in_only_one(
    eager: Observation, reference: Observation, compute: torch.dtype
) -> set[str]:
    """The values that only one of the two runs changed. The reference is no guide there.

    For example, x.float() is x itself in float32 but a copy in fp64, so writing to it changes x in
    eager alone. A cache that is filled again with the same values is the reverse: it changes in
    fp64 alone. That change is no more than rounding, so there the reference is still used.
    """
    names = set()
    for plain, precise in zip(eager, reference, strict=False):
        names |= {
            output for output, other in plain.aliases ^ precise.aliases if other in plain.mutated
        }
        for name in (plain.mutated ^ precise.mutated) & plain.leaves.keys():
            leaf = plain.leaves[name]
            twin = numbers_like(leaf, precise.leaves.get(name))
            if name in precise.mutated and twin is not None and twin.is_floating_point():
                assert leaf.numbers is not None
                stick = Yardstick.for_tensor(twin, leaf.numbers)[0]
                if stick.relative(stick.eager_deviation) <= most_noise(compute):
                    continue
            names.add(name)
    return names
