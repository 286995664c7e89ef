"""Puts what a comparison found into a result."""

import dataclasses
import textwrap
from collections.abc import Sequence

from ...core.result import Result, Status
from ...kernels.report import KernelFault
from .comparison import Comparison, Mismatch

_MISMATCHES_SHOWN = 8
# Eager's noise is amplified too, so rounding does not take a value this many times past its limit.
# This only chooses the note that goes with a failure.
_FARTHEST_ROUNDING = 100


def with_comparison(result: Result, comparison: Comparison) -> Result:
    mismatches, kernels = comparison.mismatches, comparison.kernels
    result = dataclasses.replace(
        with_mismatches(result, mismatches) if mismatches else result,
        notes=[*result.notes, *comparison.notes, *kernels.notes, *_noise_or_bug(comparison)],
        resolution=comparison.resolution,
        margin=comparison.margin,
        worst_tensor=comparison.worst_tensor,
        error=comparison.error,
        noise=comparison.noise,
        kernel_resolution=kernels.resolution,
        kernel_coverage=kernels.coverage,
    )
    return with_finding(result, kernels.finding) if kernels.finding else result


def with_other_ties(usual: Comparison, other: Comparison | None) -> Comparison:
    """`other` is with an eager run that ordered equal keys as Inductor's kernels do, if any."""
    note = "the compiled model sorts equal keys into another order than eager, which is allowed"
    if other is None or other.mismatches:
        note += " and may explain the difference; sort with stable=True to rule that out"
        return dataclasses.replace(usual, notes=[*usual.notes, note])
    note += "; it was compared with an eager run in that order"
    return dataclasses.replace(other, notes=[*other.notes, note])


def _may_be_rounding(comparison: Comparison) -> bool:
    near = (comparison.margin or 0) <= _FARTHEST_ROUNDING
    return near and all(mismatch.inexact for mismatch in comparison.mismatches)


def _noise_or_bug(comparison: Comparison) -> list[str]:
    mismatches, kernels = comparison.mismatches, comparison.kernels
    if mismatches and comparison.kept_casts and not kernels.finding:
        return [
            "the model casts to a dtype below float32, and Inductor may leave out such a rounding; "
            "try its setting emulate_precision_casts"
        ]
    if not mismatches or kernels.finding or kernels.coverage is None:
        return []
    if kernels.coverage < 1 or not kernels.rewrites_checked:
        return ["no wrong kernel or rewrite was found, but not all could be checked"]
    sound = "every kernel and rewrite is within bounds"
    if _may_be_rounding(comparison):
        return [f"{sound}, so the model may be amplifying rounding errors"]
    return [f"{sound}, so look outside them: at Dynamo, at aliasing or for an overflow"]


def with_mismatches(result: Result, mismatches: Sequence[Mismatch]) -> Result:
    lines = []
    for mismatch in mismatches[:_MISMATCHES_SHOWN]:
        lines += [mismatch.sentence, *(f"    {line}" for line in mismatch.evidence.splitlines())]
    if len(mismatches) > _MISMATCHES_SHOWN:
        lines.append(f"and {len(mismatches) - _MISMATCHES_SHOWN} more")
    failed = result.failing(Status.FAIL_ACCURACY, mismatches[0].failure, mismatches[0].sentence)
    return dataclasses.replace(failed, detail="\n".join(lines))


def with_finding(result: Result, finding: KernelFault) -> Result:
    """A pass becomes a failure. One that failed anyway keeps its kind, which rows may store."""
    found = finding.failure
    if result.status is Status.PASS:
        result = result.failing(Status.FAIL_ACCURACY, found, finding.sentence)
    evidence = textwrap.indent(finding.evidence, "    ")
    return dataclasses.replace(
        result,
        failure=result.failure and result.failure.with_place_of(found),
        detail="\n".join([finding.sentence, evidence, result.detail]).strip(),
        kernel=finding.kernel,
        kernel_source=finding.source,
    )
