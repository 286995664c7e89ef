"""Says whether eager is steady enough on a variation for a compiled run to be held to it."""

from collections.abc import Iterable

import torch

from ...core.result import Result
from ..compare.assessment import summarise
from ..compare.pairing import Target
from ..runs.observation import LeafKind
from ..strict import StrictCheck

# Eager is ill-conditioned if it is further from the reference than this share of the RMS, and also
# this many times as far as on the given calls.
_MOST_NOISE_IN_FLOAT32 = 1e-3
_MOST_NOISE_IN_HALF = 0.1
_MOST_GROWTH = 10


def is_ill_conditioned(check: StrictCheck, plain: Result) -> bool:
    """Whether any output is, or the median gradient."""
    results = (
        t for t in check.targets.values() if t.leaf.kind in (LeafKind.OUTPUT, LeafKind.GRADIENT)
    )
    return _are_noisy(results, check, plain)


def has_ill_conditioned_gradients(check: StrictCheck, plain: Result) -> bool:
    """Whether the median gradient is, or any output that gradients pass through."""
    results = (
        t
        for t in check.targets.values()
        if t.follows_gradients or (t.leaf.kind is LeafKind.OUTPUT and t.leaf.requires_grad)
    )
    return _are_noisy(results, check, plain)


def _are_noisy(results: Iterable[Target], check: StrictCheck, plain: Result) -> bool:
    noise = summarise((target, noise_of(target)) for target in results if target.is_float)
    return (noise or 0.0) > most_noise(check, plain)


def cannot_be_judged(check: StrictCheck, plain: Result) -> bool:
    """One sound output is reason enough to run a variation, whatever its other results are."""
    if check.reference == "eager" != plain.reference:
        return True
    outputs = (t for t in check.targets.values() if t.leaf.kind is LeafKind.OUTPUT and t.is_float)
    most = most_noise(check, plain)
    return is_ill_conditioned(check, plain) and all(noise_of(each) > most for each in outputs)


def most_noise(check: StrictCheck, plain: Result) -> float:
    in_float32 = check.subject.precision.compute == torch.float32
    usual = _MOST_NOISE_IN_FLOAT32 if in_float32 else _MOST_NOISE_IN_HALF
    return max(usual, _MOST_GROWTH * (plain.noise or 0.0))


def noise_of(target: Target) -> float:
    """Eager's relative error. It is infinite if eager overflows where the reference does not."""
    if overflows(target.eager, target.reference):
        return float("inf")
    stick = target.yardsticks[0]
    return 0.0 if target.vanishes else stick.relative(stick.eager_deviation)


def overflows(eager: torch.Tensor, reference: torch.Tensor) -> bool:
    return not eager.isfinite().equal(reference.to(eager.dtype).isfinite())
