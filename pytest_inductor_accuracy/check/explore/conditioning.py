"""Says whether eager is steady enough on a variation for a compiled run to be held to it.

Among hundreds of variations, some have a value that nearly cancels or lies at a cut. A failure that
this explains drops its variation, which then never counts as a pass.
"""

from collections.abc import Iterable

import torch

from ...core.failure import FailureKind
from ...core.result import Result
from ...core.thresholds import MULTIPLIER
from ...kernels.report import KernelFault
from ...numerics import rule
from ..compare.assessment import summarise
from ..compare.comparison import Comparison, Mismatch
from ..compare.evidence import structural_mismatches
from ..compare.pairing import Target
from ..ranks.agreement import on_any_rank
from ..runs.observation import LeafKind
from ..strict import CompiledRun, StrictCheck


def explains(check: StrictCheck, run: CompiledRun, failed: Comparison, plain: Result) -> bool:
    """Whether each wrong value is ill-conditioned. All ranks call this if one has failed."""
    is_malformed = any(structural_mismatches(*check.beside_eager(run), ""))
    most, is_unsteady = _most_noise(check, plain), is_ill_conditioned(check, plain)
    finding = failed.kernels.finding
    has_wrong_kernel = finding and not (is_unsteady and _is_as_bad_in_eager(finding, most))
    if on_any_rank("a fault that no rounding explains", is_malformed or has_wrong_kernel):
        return False
    check.noise.is_at_edges = True
    has_unsteady_gradients = is_unsteady and _has_ill_conditioned_gradients(check, plain)
    mismatches = check.compare(run).mismatches
    at_poles = check.not_finite_in_samples(
        each.key for each in mismatches if each.kind is FailureKind.NAN_OR_INFINITY
    )

    def is_explained(mismatch: Mismatch) -> bool:
        target = check.targets[mismatch.key]
        if has_unsteady_gradients and target.follows_gradients:
            return True
        return mismatch.key in at_poles or (target.is_float and _noise_of(target) > most)

    return all(map(is_explained, mismatches))


def is_ill_conditioned(check: StrictCheck, plain: Result) -> bool:
    """Whether any output is, or the median gradient."""
    results = (
        t for t in check.targets.values() if t.leaf.kind in (LeafKind.OUTPUT, LeafKind.GRADIENT)
    )
    return _are_noisy(results, check, plain)


def _has_ill_conditioned_gradients(check: StrictCheck, plain: Result) -> bool:
    """Whether the median gradient is, or any output that gradients pass through."""
    results = (
        t
        for t in check.targets.values()
        if t.follows_gradients or (t.leaf.kind is LeafKind.OUTPUT and t.leaf.requires_grad)
    )
    return _are_noisy(results, check, plain)


def _are_noisy(results: Iterable[Target], check: StrictCheck, plain: Result) -> bool:
    noise = summarise((target, _noise_of(target)) for target in results if target.is_float)
    return (noise or 0.0) > _most_noise(check, plain)


def cannot_be_judged(check: StrictCheck, plain: Result) -> bool:
    """One sound output is reason enough to run a variation, whatever its other results are."""
    if check.reference == "eager" != plain.reference:
        return True
    outputs = (t for t in check.targets.values() if t.leaf.kind is LeafKind.OUTPUT and t.is_float)
    most = _most_noise(check, plain)
    return is_ill_conditioned(check, plain) and all(_noise_of(each) > most for each in outputs)


def _most_noise(check: StrictCheck, plain: Result) -> float:
    """A model that is noisy on its given calls may be so on a variation too."""
    usual = rule.most_noise(check.subject.precision.compute)
    return max(usual, MULTIPLIER * (plain.noise or 0.0))


def _is_as_bad_in_eager(finding: KernelFault, most: float) -> bool:
    """Whether eager too is far off on the kernel's inputs."""
    if not finding.values or not finding.values[0].is_floating_point():
        return False
    _, eager, reference = (value.reshape(-1) for value in finding.values)
    stick = rule.Yardstick.for_tensor(reference, eager)[0]
    return _overflows(eager, reference) or stick.relative(stick.eager_deviation) > most


def _noise_of(target: Target) -> float:
    """Eager's relative error. It is infinite if eager overflows where the reference does not."""
    if _overflows(target.eager, target.reference):
        return float("inf")
    stick = target.yardsticks[0]
    return 0.0 if target.vanishes else stick.relative(stick.eager_deviation)


def _overflows(eager: torch.Tensor, reference: torch.Tensor) -> bool:
    return not eager.isfinite().equal(reference.to(eager.dtype).isfinite())
