"""Says whether a variation failed only because eager was lucky on an ill-conditioned value.

Among hundreds of variations, some have a value that nearly cancels or lies at a cut, and that eager
happens to get right. Such a variation is dropped, and never counted as a pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...core.result import Result
from ...core.variation import Variation
from ...kernels.report import KernelFault
from ...numerics.rule import MULTIPLIER, Yardstick
from ..compare.comparison import Comparison, Mismatch
from ..compare.evidence import structural_mismatches
from ..compare.verdict import may_be_rounding
from ..ranks.agreement import on_any_rank
from ..runs.eager import runs_on_scaled_inputs
from ..runs.observation import Observation, leaves_of
from ..strict import CompiledRun, StrictCheck
from . import conditioning
from .changes import REVERSED, VALUES, WITHOUT_SPREAD

# A normalisation divides the rounding error of equal values by the root of its eps, and eager's own
# way may be exact there. So on such inputs a float fails only beyond this share of its usual RMS,
# and beyond this many times its limit, which is about what the usual eps of 1e-5 does to an error.
# Normalisations work in float32, so half precision needs less room.
_ERROR_WITHOUT_SPREAD = 1e-3
_MARGIN_WITHOUT_SPREAD_IN_FLOAT32, _MARGIN_WITHOUT_SPREAD_IN_HALF = 300, 3
# A kernel's result counts as what is left of a zero if the true value is this much smaller.
_ZERO_BESIDE_RESIDUE = 1e-6
# In half precision, this share of a tensor may lie across a cut to infinity, or else two elements.
_FEW_CROSSINGS = 0.01


@dataclass(frozen=True)
class Usual:
    """What eager does on the given calls: the RMS of each float by name, and its operators."""

    sizes: dict[str, float]
    operators: int

    @classmethod
    def of(cls, run: Observation, operators: int) -> "Usual":
        sizes = {
            name: float(leaf.numbers.float().nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())
            for (_, name), leaf in leaves_of(run).items()
            if leaf.numbers is not None and leaf.numbers.numel()
        }
        return cls(sizes, operators)


def is_excused(
    check: StrictCheck,
    run: CompiledRun,
    failed: Comparison,
    variation: Variation,
    plain: Result,
    usual: Usual,
) -> bool:
    """Whether ill-conditioning explains all that is wrong. Each value needs its own excuse.

    All ranks call this if one of them has failed.
    """
    is_malformed = any(structural_mismatches(*check.beside_eager(run), ""))
    hows = {change.how for change in variation.changes}
    lacks_spread = not hows.isdisjoint(WITHOUT_SPREAD)
    compute = check.subject.precision.compute
    compiled, most = leaves_of(run.observation), conditioning.most_noise(check, plain)
    is_unsteady = conditioning.is_ill_conditioned(check, plain)
    finding = failed.kernels.finding
    has_wrong_kernel = finding and not (
        _is_at_a_cut(finding.values, compute)
        or (lacks_spread and _is_residue(finding))
        or (is_unsteady and _is_as_bad_in_eager(finding, most))
    )
    if on_any_rank("a fault without excuse", is_malformed or has_wrong_kernel):
        return False

    def is_at_a_cut(mismatch: Mismatch) -> bool:
        target = check.targets[mismatch.key]
        return _is_at_a_cut(
            (compiled[mismatch.key].numbers, target.eager, target.reference), compute
        )

    may_cancel = failed.mismatches and (
        lacks_spread or may_be_rounding(failed) or any(map(is_at_a_cut, failed.mismatches))
    )
    if on_any_rank("values that may cancel", may_cancel):
        # Scaling the inputs by a few rounding steps shows what cancels, and keeps ties and zeros.
        # Chosen values lie on boundaries on purpose, where any scaling would flip an integer.
        with_integers = hows.isdisjoint(VALUES.keys() - {REVERSED})
        for scaled in runs_on_scaled_inputs(check.subject):
            check.noise.add_other_inputs(scaled, with_integers)
        failed = check.compare(run)
    in_float32 = compute == torch.float32
    room = _MARGIN_WITHOUT_SPREAD_IN_FLOAT32 if in_float32 else _MARGIN_WITHOUT_SPREAD_IN_HALF

    has_unsteady_gradients = is_unsteady and conditioning.has_ill_conditioned_gradients(
        check, plain
    )

    def is_explained(mismatch: Mismatch) -> bool:
        target = check.targets[mismatch.key]
        if has_unsteady_gradients and target.follows_gradients:
            return True
        if not target.is_float:
            return False
        if conditioning.noise_of(target) > most or is_at_a_cut(mismatch):
            return True
        if not (mismatch.inexact and lacks_spread):
            return False
        stick, numbers = target.yardsticks[0], compiled[mismatch.key].numbers
        assert numbers is not None
        size = max(stick.rms, usual.sizes.get(mismatch.key[1], 0.0))
        is_small = stick.measure(numbers).rmse <= _ERROR_WITHOUT_SPREAD * size
        return is_small or (failed.margin or 0.0) <= room

    return all(map(is_explained, failed.mismatches))


def _is_at_a_cut(values: Sequence[Any], compute: torch.dtype) -> bool:
    """Whether a few elements have crossed a cut to infinity, and all the others are right.

    `values` are the run's, eager's and the reference's. Had eager made these crossings, the value
    would have counted as ill-conditioned.
    """
    if compute == torch.float32 or not values or not _has_few_crossings(values[0], values[-1]):
        return False
    run, eager, reference = (value.reshape(-1) for value in values)
    rest = torch.where(run.isinf() == reference.isinf(), run, eager)
    return all(
        stick.limit([], MULTIPLIER, compute, 0.0).margin(stick.measure(rest)) <= 1
        for stick in Yardstick.for_tensor(reference, eager)
    )


def _is_as_bad_in_eager(finding: KernelFault, most: float) -> bool:
    """Whether eager too is far off on the kernel's inputs."""
    if not finding.values or not finding.values[0].is_floating_point():
        return False
    _, eager, reference = (value.reshape(-1) for value in finding.values)
    stick = Yardstick.for_tensor(reference, eager)[0]
    return conditioning.overflows(eager, reference) or stick.relative(stick.eager_deviation) > most


def _has_few_crossings(run: torch.Tensor, reference: torch.Tensor) -> bool:
    """Only a reference with infinities of its own has a cut. Elsewhere one is an overflow."""
    if run.shape != reference.shape or run.isnan().any() or not reference.isinf().any():
        return False
    return 0 < int((run.isinf() != reference.isinf()).sum()) <= max(2, _FEW_CROSSINGS * run.numel())


def _is_residue(finding: KernelFault) -> bool:
    """Whether the true result is zero, like the variance of equal values. End to end decides."""
    if not finding.values or not finding.values[0].is_floating_point():
        return False
    kernel, _, reference = (value.double().abs().max() for value in finding.values)
    return bool(kernel.isfinite() and reference <= _ZERO_BESIDE_RESIDUE * kernel)
