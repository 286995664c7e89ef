"""Checks an operator's samples together, and then apart where that tells more."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from ..core.failure import Failure
from ..core.job import Job
from ..core.plumbing.text import clip
from ..core.result import LINE_LIMIT, Result, Status
from ..core.variation import Exploration

Check = Callable[[Job], Result]

_SAMPLES_EXPLORED = 3
_FAULTS = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN)


def check_samples(job: Job, check: Check) -> Result:
    """A failure is narrowed to one sample. After a pass, `--explore` varies some one by one.

    A variation of all at once would be dropped as soon as eager refused it for one.
    """
    config = dataclasses.replace(job.cell.config, explore=False)
    plain = dataclasses.replace(job, cell=dataclasses.replace(job.cell, config=config))
    result = check(plain)
    if result.samples is None:
        return result
    names = list(job.samples or result.samples.tried)
    if result.status in _FAULTS:
        return _named(*_narrowed(plain, check, names, result))
    if result.status is Status.PASS and job.cell.config.explore:
        return _explored(job, check, names, result)
    return result


def _narrowed(
    job: Job, check: Check, names: Sequence[str], failure: Result
) -> tuple[Result, Sequence[str]]:
    """The search goes on past an error, which would hide a wrong value in another sample."""
    found = []
    for half in (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ():
        result = check(dataclasses.replace(job, samples=list(half)))
        if result.status in _FAULTS:
            found.append(_narrowed(job, check, half, result))
            if found[-1][0].status is Status.FAIL_ACCURACY:
                return found[-1]
    return found[0] if found and failure.status is not Status.FAIL_ACCURACY else (failure, names)


def _explored(job: Job, check: Check, names: Sequence[str], passed: Result) -> Result:
    record = Exploration()
    for name in names[:: -(-len(names) // _SAMPLES_EXPLORED)]:
        result = check(dataclasses.replace(job, samples=[name]))
        if result.status in _FAULTS:
            return _named(result, [name])
        if result.status in (Status.INFRA_ERROR, Status.UNCHECKED, Status.OOM):
            return result
        record.add(result.exploration or Exploration())
    return dataclasses.replace(passed, notes=[*passed.notes, *record.notes], exploration=record)


def _named(failure: Result, names: Sequence[str]) -> Result:
    assert failure.samples
    calls = [f"{name}: {failure.samples.tried[name]}" for name in names]
    where = calls[0] if len(calls) == 1 else f"{len(calls)} samples in one graph"
    return dataclasses.replace(
        failure,
        reason=f"{clip(failure.reason, LINE_LIMIT // 2)}; in {clip(where, LINE_LIMIT // 3)}",
        detail="\n".join([*calls, failure.detail]).strip(),
        samples=dataclasses.replace(failure.samples, failing=list(names)),
        failure=failure.failure and _within_the_sample(failure.failure, names),
    )


def _within_the_sample(failure: Failure, names: Sequence[str]) -> Failure:
    """Its paths lose the sample's name, so that a row's cause holds whichever sample shows it."""

    def shortened(path: str) -> str:
        return functools.reduce(lambda text, name: text.replace(f"[{name!r}]", ""), names, path)

    facts = {name: shortened(fact) for name, fact in failure.facts.items()}
    tensor = failure.tensor and shortened(failure.tensor)
    return dataclasses.replace(failure, tensor=tensor, facts=facts)
