"""Puts what a comparison found into a result."""

import dataclasses
import textwrap
from collections.abc import Sequence

from ...core.result import Result, Status
from ...kernels.report import KernelFault
from .comparison import Comparison, Mismatch

_MISMATCHES_SHOWN = 8


def with_comparison(result: Result, comparison: Comparison) -> Result:
    mismatches, kernels = comparison.mismatches, comparison.kernels
    result = dataclasses.replace(
        with_mismatches(result, mismatches) if mismatches else result,
        notes=[*result.notes, *comparison.notes, *kernels.notes, *_about_the_kernels(comparison)],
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


def _about_the_kernels(comparison: Comparison) -> list[str]:
    mismatches, kernels = comparison.mismatches, comparison.kernels
    if not mismatches or kernels.finding:
        return []
    if kernels.coverage is None:
        cast = (
            "the model casts to a dtype below float32, and Inductor may leave out such a rounding; "
            "try its setting emulate_precision_casts"
        )
        return [cast] * comparison.kept_casts
    if kernels.coverage < 1 or not kernels.rewrites_checked:
        return ["no wrong kernel or rewrite was found, but not all could be checked"]
    elsewhere = ", so look outside them: at Dynamo, at aliasing or for an overflow"
    sound = "every kernel and rewrite is within bounds"
    return [sound if comparison.may_be_rounding else sound + elsewhere]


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


def with_operator(failed: Result, operator: str | None) -> Result:
    failure = failed.failure and dataclasses.replace(failed.failure, operator=operator)
    return dataclasses.replace(failed, failure=failure)
