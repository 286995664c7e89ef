"""Says whether eager is steady enough on a variation for a compiled run to be held to it."""

import torch

from pytest_inductor_accuracy.check.compare.assessment import summarise
from pytest_inductor_accuracy.check.compare.comparison import Comparison
from pytest_inductor_accuracy.check.compare.pairing import Target
from pytest_inductor_accuracy.check.compare.verdict import may_be_rounding
from pytest_inductor_accuracy.check.runs.eager import run_once
from pytest_inductor_accuracy.check.runs.observation import Kind, Observation
from pytest_inductor_accuracy.check.strict import CompiledRun, StrictCheck
from pytest_inductor_accuracy.core.result import Result
from pytest_inductor_accuracy.tensors.copies.copier import Copier, has_plain_storage
from pytest_inductor_accuracy.tensors.leaves import tensors_in

# Eager is ill-conditioned if it is further from the reference than this share of the RMS, and also
# this many times as far as on the given calls.
_MOST_NOISE_IN_FLOAT32 = 1e-3
_MOST_NOISE_IN_HALF = 0.1
_MOST_GROWTH = 10
# By how many rounding steps the inputs are scaled, in each of the runs that sample their effect.
_INPUT_STEPS = (1, -1, 2, -2, 3, -3)


def is_ill_conditioned(check: StrictCheck, plain: Result) -> bool:
    if check.reference == "eager" != plain.reference:
        return True
    results = (t for t in check.targets.values() if t.leaf.kind in (Kind.OUTPUT, Kind.GRADIENT))
    noise = summarise((target, _noise(target)) for target in results if target.is_float)
    return (noise or 0.0) > _most_noise(check, plain)


def is_excused(check: StrictCheck, run: CompiledRun, failed: Comparison, plain: Result) -> bool:
    """Whether eager's own unsteadiness explains all that is wrong end to end.

    Among hundreds of variations, some have a value that nearly cancels and that eager happens to
    get right. Scaling the inputs by a rounding step shows that, and keeps their ties and zeros.
    """
    if failed.kernels.finding:
        return False
    if may_be_rounding(failed):
        for steps in _INPUT_STEPS:
            check.noise.add_other_inputs(_run_on_scaled_inputs(check, steps))
        failed = check.compare(run)
    targets = (check.targets.get(mismatch.key) for mismatch in failed.mismatches)
    most = _most_noise(check, plain)
    return all(target and target.is_float and _noise(target) > most for target in targets)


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
