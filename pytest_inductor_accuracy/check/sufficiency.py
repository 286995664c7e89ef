"""Decides whether enough was checked for a pass to mean something."""

import torch

from ..core.failure import Failure, FailureKind
from ..core.result import Result, Status, as_percent
from ..core.thresholds import LEAST_COVERAGE, MOST_NOISE_IN_FLOAT32
from ..kernels.report import KernelReport
from ..tensors.leaves import tensors_in
from .subject import Subject

# An output of zeros is off by all of its RMS.
_ERROR_OF_ZEROS = 1.0


def unchecked_if_too_little(
    result: Result, subject: Subject, kernels: KernelReport, prebuilt: bool = False
) -> Result:
    if result.status is not Status.PASS:
        return result
    resolution, coverage = result.resolution, kernels.generated_coverage
    if resolution is not None and resolution >= _ERROR_OF_ZEROS and not _would_see_zeros(kernels):
        reason = (
            f"an output of zeros would have passed, as the tolerance is {resolution:.0%} of the "
            "output's size, and the kernel check could not rule that out. Try float32"
        )
        return result.failing(Status.UNCHECKED, Failure(FailureKind.ZEROS_WOULD_PASS), reason)
    if coverage is None or coverage >= LEAST_COVERAGE or _resolves_finely(resolution, subject):
        return result
    if prebuilt:
        reason = (
            "a package's kernels cannot be checked, and the comparison of outputs is too coarse to "
            "catch a wrong one. Try float32 or the aoti wrapper, or switch the kernel check off"
        )
        return result.failing(Status.UNCHECKED, Failure(FailureKind.LOW_COVERAGE), reason)
    reason = (
        f"only {as_percent(coverage)} of the calls of generated kernels were checked, "
        "and the comparison of outputs is too coarse to catch a wrong one. Try float32"
    )
    return result.failing(Status.UNCHECKED, Failure(FailureKind.LOW_COVERAGE), reason)


def _would_see_zeros(kernels: KernelReport) -> bool:
    """A rewrite can make zeros as well as a kernel can."""
    covered = (kernels.coverage or 0.0) >= LEAST_COVERAGE and kernels.rewrites_checked
    return covered and kernels.resolution is not None and kernels.resolution < _ERROR_OF_ZEROS


def _resolves_finely(resolution: float | None, subject: Subject) -> bool:
    if subject.precision.compute != torch.float32:
        return False
    if resolution is None:  # No float was compared. That loses nothing if there are none.
        return not any(t.is_floating_point() for _, t in tensors_in([subject.model, subject.calls]))
    return resolution <= MOST_NOISE_IN_FLOAT32
