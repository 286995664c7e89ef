"""Words what a stretch of watching has found, as a result like that of a cell."""

import dataclasses
from collections.abc import Iterator

import torch

from ..check.compare.verdict import with_finding
from ..core.configuration import AS_GIVEN, Configuration
from ..core.device_types import HOST
from ..core.failure import Failure, FailureKind
from ..core.result import Result, Status, as_percent
from ..kernels.describing import describe_untaken
from ..kernels.live.call_counter import MOST_SHAPES
from ..kernels.live.score import Score
from ..kernels.report import RESOLVED_SHARE
from ..numerics.rule import FLOORS
from ..results.findings import plural
from .closing import CHECKED_CALLS, MISSED_CALLS

_MOST_GRAPHS = 20
_MOST_NON_FINITE = 3


def configuration_of(score: Score) -> Configuration:
    return Configuration(
        mode="training" if any(name.is_backward for name in score.counters) else "inference",
        dtype=AS_GIVEN,
        shape="dynamic" if any(each.is_symbolic for each in score.counters.values()) else "static",
        device=device_of(score).type,
    )


def device_of(score: Score) -> torch.device:
    cards = (each for each in score.devices if each.type not in (HOST.name, "meta"))
    return min(cards, key=str, default=torch.device(HOST.name))


def result_of(score: Score, rank: int | None) -> Result:
    coarsest = max(FLOORS.keys() & score.dtypes, key=FLOORS.__getitem__, default=torch.float32)
    result = Result(
        Status.PASS,
        notes=list(_notes(score)),
        kernel_resolution=score.resolution,
        kernel_coverage=score.coverage,
        counters={
            "unique_graphs": sum(not name.is_backward for name in score.counters),
            CHECKED_CALLS: score.checked_kernels,
            MISSED_CALLS: score.missed_kernels,
        },
        compute_dtype=str(coarsest).removeprefix("torch."),
    )
    if finding := score.finding:
        where = "" if rank is None else f", on rank {rank}"
        return with_finding(result, dataclasses.replace(finding, sentence=finding.sentence + where))
    if error := score.own_error:
        reason = f"the watching failed, which says nothing of the job: {error.sentence}"
        return dataclasses.replace(
            result, status=Status.INFRA_ERROR, reason=reason, detail=error.traceback
        )
    if not score.checked_kernels:
        reason = "nothing was checked, as none of the kernel calls could be watched"
        return result.failing(Status.UNCHECKED, Failure(FailureKind.LOW_COVERAGE), reason)
    return dataclasses.replace(result, detail="\n".join(_account(score)))


def _account(score: Score) -> Iterator[str]:
    counters = score.counters
    calls, checked = (sum(getattr(c, n) for c in counters.values()) for n in ("calls", "checked"))
    kernels = score.checked_kernels + score.missed_kernels
    yield (
        f"{checked:,} of {calls:,} calls of {plural(len(counters), 'graph')} were checked, "
        f"and in those {as_percent(score.coverage or 0)} of {kernels:,} kernel calls"
    )
    if score.resolutions:
        yield (
            f"no result is off by more than {max(score.resolutions):.3g} of its RMS, "
            f"and {RESOLVED_SHARE:.0%} of them by no more than {score.resolution:.3g}"
        )
    for name, counter in sorted(counters.items(), key=lambda each: each[0].number)[:_MOST_GRAPHS]:
        rewrites = "and" if name.source in score.rewritten else "but not"
        yield f"{name}: {counter.checked:,} of {counter.calls:,} calls" + (
            "" if name.is_backward else f", {rewrites} its rewrites"
        )
    if len(counters) > _MOST_GRAPHS:
        yield f"and {len(counters) - _MOST_GRAPHS} more graphs"


def _notes(score: Score) -> Iterator[str]:
    yield from list(dict.fromkeys(score.non_finite.values()))[:_MOST_NON_FINITE]
    yield from score.notes
    if score.finding:
        return
    yield from describe_untaken(score.plans_run)
    for name, counter in score.counters.items():
        if counter.has_lumped_shapes and not name.is_backward:
            yield (
                f"{name} was called at over {MOST_SHAPES} shapes, so a further one counted as new "
                "only if a size of it had another power of two"
            )
