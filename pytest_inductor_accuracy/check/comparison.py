"""Compares a whole run with eager and the reference."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from pytest_inductor_accuracy.check.bounds import (
    FLOORS,
    LARGE_HALF_OUTPUT_MULTIPLIER,
    LARGE_TENSOR,
    MULTIPLIER,
    Error,
    Limit,
    Yardstick,
    unexplained_integers,
)
from pytest_inductor_accuracy.check.observation import Call, Kind, Leaf, Observation, same_leaf
from pytest_inductor_accuracy.check.verdict import (
    NOTHING_TO_COMPARE,
    Key,
    Mismatch,
    Verdict,
    blind_spots,
    describe_element,
    describe_floats,
    notes_on,
    structural_mismatches,
)
from pytest_inductor_accuracy.result import CLOSE_MARGIN

JITTERED_RUNS = 8
# Rounding can put an activation on the other side of a ReLU's kink, or change which element is
# the maximum, and a gradient then jumps. In float32 that is rare, and one step seldom repeats it.
GRADIENT_JITTER_STEPS = 32

_FEW_ELEMENTS = 16
_ROUNDING_FLOORS = 10


@dataclass
class _Sample:
    """One more eager run: the errors of its floats, and the values of its integers."""

    errors: dict[Key, list[Error]] = field(default_factory=dict)
    integers: dict[Key, torch.Tensor] = field(default_factory=dict)


class Baseline:
    """What eager and the reference gave, and how much noise that allows."""

    def __init__(
        self,
        eager: Observation,
        reference: Observation | None,
        run_jittered: Callable[[int, int], Observation | None],
        compute: torch.dtype,
        multiplier: float | None,
    ) -> None:
        self._eager = eager
        self._run_jittered = run_jittered
        self._compute = compute
        self._given_multiplier = multiplier
        self._leaves = dict(_keyed(eager))
        self._references: dict[Key, torch.Tensor] = {}
        self._yardsticks: dict[Key, list[Yardstick]] = {}
        strayed = _strayed(eager, reference or [], compute)
        precise = {key: leaf for key, leaf in _keyed(reference or []) if key[1] not in strayed}
        for key, leaf in self._leaves.items():
            if leaf.numbers is not None:
                # A shape that depends on the data may differ in the reference.
                twin = _numbers_like(leaf, precise.get(key))
                self._references[key] = leaf.numbers if twin is None else twin
        self._second_run = _Sample()
        self._jittered: dict[int, list[_Sample]] = defaultdict(list)
        self._typical = {
            Kind.GRADIENT: self._median_size(Kind.GRADIENT),
            Kind.OUTPUT: min(1.0, self._median_size(Kind.INPUT)),
        }

    def add_second_run(self, second: Observation) -> str | None:
        """Count eager's second run as noise, or say why it is too far from the first."""
        for index, (call, again) in enumerate(zip(self._eager, second, strict=True)):
            for mismatch in structural_mismatches(index, call, again, "the second run"):
                return mismatch.headline
        leaves = dict(_keyed(second))
        changed = {k: leaf for k, leaf in leaves.items() if not same_leaf(leaf, self._leaves[k])}
        self._second_run = self._sample(changed)
        spreads: dict[Key, float] = {}
        for key, leaf in self._leaves.items():
            again_numbers = changed[key].numbers if key in changed else None
            if leaf.numbers is None or leaf.kind not in (Kind.OUTPUT, Kind.GRADIENT):
                continue
            if again_numbers is None:
                spreads[key] = 0.0
            elif not leaf.numbers.is_floating_point():
                spreads[key] = float(again_numbers.ne(leaf.numbers).double().mean()) / 10
            elif not self._sticks(key)[0].vanishes(self._peers(key)):
                first = Yardstick.for_tensor(leaf.numbers, leaf.numbers)[0]
                spreads[key] = first.relative(first.measure(again_numbers))
        spread = self._summarise(spreads)
        if spread is not None and spread > (0.01 if self._compute == torch.float32 else 0.1):
            index, name = max(spreads, key=spreads.__getitem__)
            return f"{name} differs between two eager runs on call {index + 1}, beyond rounding"
        return None

    def why_nothing_to_compare(self) -> str | None:
        outputs = [leaf for leaf in self._leaves.values() if leaf.kind is Kind.OUTPUT]
        floats = [n for leaf in outputs if (n := leaf.numbers) is not None and n.numel()]
        if floats and all(numbers.isnan().all() for numbers in floats):
            return "every output is NaN in eager, so there is nothing to compare"
        if not floats and (any(leaf.opaque for leaf in outputs) or not self._has_side_effects()):
            return NOTHING_TO_COMPARE
        return None

    def _has_side_effects(self) -> bool:
        """Whether a call changes state or an input, or gives a gradient other than zero."""
        return any(call.mutated for call in self._eager) or any(
            leaf.kind is Kind.GRADIENT and leaf.numbers is not None and leaf.numbers.any()
            for leaf in self._leaves.values()
        )

    def bounds(self) -> dict[Key, list[tuple[float, float, float, float]]]:
        """For each float and each band of its magnitudes: (from, below, RMSE, worst element).

        They allow for all the noise that has been sampled so far.
        """
        return {
            key: [
                (*stick.band, limit.rmse, limit.worst)
                for band, stick in enumerate(self._sticks(key))
                for limit in [self._limit(key, band, self._samples_so_far(key))]
            ]
            for kind in Kind
            for key in self._floats(kind)
        }

    def judge(self, run: Observation, state_visible: bool = True) -> Verdict:
        verdict = Verdict()
        for index, (call, compiled) in enumerate(zip(self._eager, run, strict=True)):
            if not state_visible:
                call, compiled = _without_state(call), _without_state(compiled)
            verdict.mismatches += structural_mismatches(index, call, compiled, "the compiled run")
            verdict.notes += notes_on(call, compiled)
        margins, resolutions, errors, noises = [], {}, {}, {}
        for key, leaf in _keyed(run):
            eager = self._leaves.get(key)
            if eager is None or eager.form != leaf.form or leaf.numbers is None:
                continue
            if leaf.kind is Kind.STATE and not state_visible:
                continue
            if leaf.kind in (Kind.STATE, Kind.INPUT) and same_leaf(leaf, eager):
                continue
            if not leaf.numbers.is_floating_point():
                verdict.mismatches += self._judge_integers(key, leaf.numbers)
                continue
            for band, stick in enumerate(self._sticks(key)):
                error = stick.measure(leaf.numbers)
                limit = self._sufficient_limit(key, band, error)
                margins.append(limit.margin(error))
                if margins[-1] > 1:
                    verdict.mismatches.append(describe_floats(key, leaf, stick, error, limit))
                    if margins[-1] >= max(margins):
                        verdict.error = stick.relative(error)
                        verdict.noise = stick.relative(stick.eager_error)
                if band == 0 and not stick.vanishes(self._peers(key)):
                    resolutions[key] = limit.rmse / stick.rms
                    errors[key], noises[key] = map(stick.relative, (error, stick.eager_error))
                elif band == 0:
                    verdict.notes += blind_spots(key[1], leaf, stick)
        verdict.mismatches.sort(key=lambda mismatch: mismatch.key[0])
        verdict.notes = list(dict.fromkeys(verdict.notes))
        verdict.margin = max(margins, default=None)
        verdict.resolution = self._summarise(resolutions)
        if verdict.error is None:
            verdict.error, verdict.noise = self._summarise(errors), self._summarise(noises)
        return verdict

    def _sufficient_limit(self, key: Key, band: int, error: Error) -> Limit:
        """The limit, widened by further samples of noise until `error` is well within it."""
        for samples in self._growing_samples(key):
            limit = self._limit(key, band, samples)
            if error.misplaced or limit.margin(error) <= CLOSE_MARGIN:
                break
        return limit

    def _limit(self, key: Key, band: int, samples: list[_Sample]) -> Limit:
        errors = [sample.errors[key][band] for sample in samples if key in sample.errors]
        return self._sticks(key)[band].limit(
            errors, self._multiplier(key), self._compute, self._peers(key)
        )

    def _judge_integers(self, key: Key, run: torch.Tensor) -> list[Mismatch]:
        leaf, reference = self._leaves[key], self._references[key]
        assert leaf.numbers is not None
        if run.equal(leaf.numbers):
            return []
        for samples in self._growing_samples(key):
            seen = [leaf.numbers, *(s.integers[key] for s in samples if key in s.integers)]
            wrong, allowed = unexplained_integers(
                run, reference, seen, self._given_multiplier or MULTIPLIER
            )
            if int(wrong.sum()) <= allowed:
                return []
        summary = f"differs in {int(wrong.sum())} of {len(run)} elements"
        first = describe_element(int(wrong.nonzero()[0]), leaf, run, leaf.numbers, reference)
        return [Mismatch(key, summary, f"rounding explains {allowed:.0f}; the first is {first}")]

    def _growing_samples(self, key: Key) -> Iterator[list[_Sample]]:
        """Eager's second run, and then one more jittered run at a time, each made only once."""
        steps = self._jitter_steps(key)
        kinked = steps > 1
        jittered = self._jittered[steps]
        # Without one such run, `resolution` would not know what the kinks allow.
        for count in range(1 if kinked else 0, JITTERED_RUNS + 1):
            if count > len(jittered):
                observation = self._run_jittered(count, steps)
                jittered.append(self._sample(dict(_keyed(observation or []))))
            yield [self._second_run, *jittered[:count]]

    def _samples_so_far(self, key: Key) -> list[_Sample]:
        return [self._second_run, *self._jittered[self._jitter_steps(key)]]

    def _jitter_steps(self, key: Key) -> int:
        kinked = self._leaves[key].kind is Kind.GRADIENT and self._compute == torch.float32
        return GRADIENT_JITTER_STEPS if kinked else 1

    def _sample(self, leaves: dict[Key, Leaf]) -> _Sample:
        sample = _Sample()
        for key, leaf in leaves.items():
            numbers = _numbers_like(self._leaves[key], leaf) if key in self._leaves else None
            # Jitter changes a weight itself, which says nothing of how that weight may change.
            if numbers is None or (leaf.kind is Kind.STATE and self._untouched(key)):
                continue
            if numbers.is_floating_point():
                sample.errors[key] = [stick.measure(numbers) for stick in self._sticks(key)]
            else:
                sample.integers[key] = numbers
        return sample

    def _untouched(self, key: Key) -> bool:
        numbers = self._leaves[key].numbers
        return numbers is not None and numbers.equal(self._references[key])

    def _sticks(self, key: Key) -> list[Yardstick]:
        if key not in self._yardsticks:
            numbers = self._leaves[key].numbers
            assert numbers is not None
            self._yardsticks[key] = Yardstick.for_tensor(self._references[key], numbers)
        return self._yardsticks[key]

    def _floats(self, kind: Kind) -> Iterator[Key]:
        for key, leaf in self._leaves.items():
            if leaf.kind is kind and leaf.numbers is not None and leaf.numbers.is_floating_point():
                yield key

    def _multiplier(self, key: Key) -> float:
        leaf = self._leaves[key]
        large = leaf.kind is Kind.OUTPUT and math.prod(leaf.shape) >= LARGE_TENSOR
        tight = large and self._compute != torch.float32
        return self._given_multiplier or (LARGE_HALF_OUTPUT_MULTIPLIER if tight else MULTIPLIER)

    def _peers(self, key: Key) -> float:
        """A scale for a tensor whose true value is zero, and whose noise may be zero by luck."""
        leaf = self._leaves[key]
        few = math.prod(leaf.shape) <= _FEW_ELEMENTS
        return self._typical.get(leaf.kind, 0.0) if few or leaf.kind is Kind.GRADIENT else 0.0

    def _median_size(self, kind: Kind) -> float:
        sizes = [rms for key in self._floats(kind) if (rms := self._sticks(key)[0].rms)]
        return statistics.median(sizes) if sizes else 0.0

    def _summarise(self, figures: dict[Key, float]) -> float | None:
        """The worst output's figure, or the median gradient's if that is worse."""
        outputs = [f for key, f in figures.items() if self._leaves[key].kind is Kind.OUTPUT]
        gradients = [f for key, f in figures.items() if self._leaves[key].kind is Kind.GRADIENT]
        if gradients:
            outputs.append(statistics.median(gradients))
        return max(outputs, default=None)


def _keyed(observation: Observation) -> Iterator[tuple[Key, Leaf]]:
    for index, call in enumerate(observation):
        for name, leaf in call.leaves.items():
            yield (index, name), leaf


def _strayed(eager: Observation, reference: Observation, compute: torch.dtype) -> set[str]:
    """What only one of the two changed, so that the reference says nothing of it.

    x.float() is x itself in float32 but a copy in fp64, so writing to it mutates only one. A warm
    cache that is filled again also changes in fp64 alone, but by no more than rounding.
    """
    strayed = set()
    for plain, precise in zip(eager, reference, strict=False):
        for name in (plain.mutated ^ precise.mutated) & plain.leaves.keys():
            leaf = plain.leaves[name]
            twin = _numbers_like(leaf, precise.leaves.get(name))
            if name in precise.mutated and twin is not None and twin.is_floating_point():
                assert leaf.numbers is not None
                stick = Yardstick.for_tensor(twin, leaf.numbers)[0]
                if stick.relative(stick.eager_error) <= _ROUNDING_FLOORS * FLOORS[compute]:
                    continue
            strayed.add(name)
    return strayed


def _numbers_like(leaf: Leaf, other: Leaf | None) -> torch.Tensor | None:
    """The numbers of `other`, if they pair up with those of `leaf`."""
    if other is None or other.numbers is None or leaf.numbers is None:
        return None
    same_kind = other.numbers.is_floating_point() == leaf.numbers.is_floating_point()
    fits = other.shape == leaf.shape and len(other.numbers) == len(leaf.numbers)
    return other.numbers if same_kind and fits else None


def _without_state(call: Call) -> Call:
    leaves = {name: leaf for name, leaf in call.leaves.items() if leaf.kind is not Kind.STATE}
    return Call(leaves, frozenset(pair for pair in call.aliases if pair[1] in leaves))
