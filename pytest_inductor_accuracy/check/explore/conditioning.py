"""Says whether eager is steady enough on a variation for a compiled run to be held to it."""

from dataclasses import dataclass

import torch

from pytest_inductor_accuracy.check.compare.assessment import summarise
from pytest_inductor_accuracy.check.compare.comparison import Comparison, Mismatch
from pytest_inductor_accuracy.check.compare.pairing import Target
from pytest_inductor_accuracy.check.compare.verdict import may_be_rounding
from pytest_inductor_accuracy.check.explore.changes import REVERSED, VALUES, WITHOUT_SPREAD
from pytest_inductor_accuracy.check.runs.eager import run_once
from pytest_inductor_accuracy.check.runs.observation import Kind, Observation, leaves_of
from pytest_inductor_accuracy.check.strict import CompiledRun, StrictCheck
from pytest_inductor_accuracy.core.result import Result
from pytest_inductor_accuracy.core.variation import Variation
from pytest_inductor_accuracy.tensors.copies.copier import Copier, has_plain_storage
from pytest_inductor_accuracy.tensors.leaves import tensors_in

# Eager is ill-conditioned if it is further from the reference than this share of the RMS, and also
# this many times as far as on the given calls.
_MOST_NOISE_IN_FLOAT32 = 1e-3
_MOST_NOISE_IN_HALF = 0.1
_MOST_GROWTH = 10
# A normalisation divides the rounding error of equal values by the root of its eps, and eager's own
# way may be exact there. So on such inputs an error counts only beyond this share of the usual RMS.
_ERROR_WITHOUT_SPREAD = 1e-3
# By how many rounding steps the inputs are scaled, in each of the runs that sample their effect.
_STEPS_IN_FLOAT32 = (1, -2, 3, -5, 8, -13)
_STEPS_IN_HALF = (1, -1, 2, -2)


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


def is_ill_conditioned(check: StrictCheck, plain: Result) -> bool:
    if check.reference == "eager" != plain.reference:
        return True
    results = (t for t in check.targets.values() if t.leaf.kind in (Kind.OUTPUT, Kind.GRADIENT))
    noise = summarise((target, _noise(target)) for target in results if target.is_float)
    return (noise or 0.0) > _most_noise(check, plain)


def is_excused(
    check: StrictCheck,
    run: CompiledRun,
    failed: Comparison,
    variation: Variation,
    plain: Result,
    usual: Usual,
) -> bool:
    """Whether ill-conditioning explains all that is wrong end to end.

    Among hundreds of variations, some have a value that nearly cancels and that eager happens to
    get right. Scaling the inputs by a few rounding steps shows that, and keeps ties and zeros.
    """
    if failed.kernels.finding:
        return False
    hows = {change.how for change in variation.changes}
    if may_be_rounding(failed):
        # Chosen values lie on boundaries on purpose, where any scaling would flip an integer.
        with_integers = hows.isdisjoint(VALUES.keys() - {REVERSED})
        in_float32 = check.subject.precision.compute == torch.float32
        for steps in _STEPS_IN_FLOAT32 if in_float32 else _STEPS_IN_HALF:
            check.noise.add_other_inputs(_run_on_scaled_inputs(check, steps), with_integers)
        failed = check.compare(run)
    compiled, most = leaves_of(run.observation), _most_noise(check, plain)

    def is_explained(mismatch: Mismatch) -> bool:
        target = check.targets.get(mismatch.key)
        if target is None or not target.is_float:
            return False
        if _noise(target) > most:
            return True
        if not mismatch.inexact or hows.isdisjoint(WITHOUT_SPREAD):
            return False
        stick, numbers = target.yardsticks[0], compiled[mismatch.key].numbers
        assert numbers is not None
        size = max(stick.rms, usual.sizes.get(mismatch.key[1], 0.0))
        return stick.measure(numbers).rmse <= _ERROR_WITHOUT_SPREAD * size

    return all(map(is_explained, failed.mismatches))


def _most_noise(check: StrictCheck, plain: Result) -> float:
    in_float32 = check.subject.precision.compute == torch.float32
    usual = _MOST_NOISE_IN_FLOAT32 if in_float32 else _MOST_NOISE_IN_HALF
    return max(usual, _MOST_GROWTH * (plain.noise or 0.0))


def _noise(target: Target) -> float:
    """Eager's relative error. It is infinite if eager overflows where the reference does not."""
    if not target.eager.isfinite().equal(target.reference.to(target.eager.dtype).isfinite()):
        return float("inf")
    stick = target.yardsticks[0]
    return 0.0 if target.vanishes else stick.relative(stick.eager_deviation)


def _run_on_scaled_inputs(check: StrictCheck, steps: int) -> Observation:
    subject = check.subject
    calls = Copier().copy(subject.calls)
    floats = [t for _, t in tensors_in(calls) if t.is_floating_point() and has_plain_storage(t)]
    # Each storage is scaled once and as a whole, since inputs may overlap or be expanded.
    for tensor in {t.untyped_storage().data_ptr(): t for t in floats}.values():
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        step = max(torch.finfo(tensor.dtype).eps, torch.finfo(subject.precision.compute).eps)
        tensor.data.as_strided((length,), (1,), 0).mul_(1 + steps * step)
    return run_once(subject.with_calls(calls)) if floats else []
