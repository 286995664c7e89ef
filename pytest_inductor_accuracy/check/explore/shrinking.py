"""Shrinks a failing variation to the simplest one that fails in the same way."""

import dataclasses
from collections.abc import Iterable, Iterator

from ...core.signatures import fail_alike
from ...core.variation import RESIZED, Call, Change, Variation
from ..ranks.agreement import on_every_rank
from .changes import changeable_tensors
from .trials import Bench, Trial

# Each try costs a compilation.
_MOST_TRIES = 24


def shrink(failure: Trial, after_history: Variation, bench: Bench) -> Trial | None:
    """The simplest failure with a fresh compiler, or None if there it does not fail again.

    `after_history` is the failing variation, after the calls for which its graphs were compiled.
    """
    tried: set[Variation] = set()

    def first_failing(candidates: Iterable[Variation]) -> Trial | None:
        for candidate in candidates:
            if candidate not in tried and len(tried) < _MOST_TRIES:
                tried.add(candidate)
                trial = bench.try_alone(candidate)
                if on_every_rank("it fails alike", fail_alike(trial.result, failure.result)):
                    return trial
        return None

    simplest = None
    found = first_failing([failure.variation, after_history])
    while found:
        simplest, found = found, first_failing(_simpler(found.variation))
    resized = {c for c in simplest.variation.changes if c.how == RESIZED} if simplest else set()
    if simplest and len(resized) == 1:  # Bisect for the failing size that is nearest the given one.
        (change,), variation = resized, simplest.variation
        path, dim = change.places[0]
        good, bad = changeable_tensors(bench.given.calls[0])[path].shape[dim], change.size
        while abs(bad - good) > 1:
            middle = (good + bad) // 2
            if nearer := first_failing([_resized(variation, change, middle)]):
                simplest, bad = nearer, middle
            else:
                good = middle
    return simplest


def _resized(variation: Variation, old: Change, size: int) -> Variation:
    new = dataclasses.replace(old, size=size)
    calls = (
        dataclasses.replace(call, changes=tuple(new if c == old else c for c in call.changes))
        for call in variation.calls
    )
    return dataclasses.replace(variation, calls=tuple(calls))


def _simpler(variation: Variation) -> Iterator[Variation]:
    """The variations that have a part of this one removed. The simplest come first."""
    calls, symbolic = variation.calls, variation.symbolic

    def with_calls(*some: Call) -> Variation:
        return dataclasses.replace(variation, calls=some)

    def without(call: Call, *changes: object) -> Call:
        return dataclasses.replace(call, changes=tuple(c for c in call.changes if c not in changes))

    if len(calls) > 1:
        yield with_calls(calls[-1])
    if symbolic:
        yield Variation(calls)
    for count in range(1, len(calls)):
        yield with_calls(*calls[:count])
    changes = list(dict.fromkeys(variation.changes))
    for how in dict.fromkeys(change.how for change in changes):
        yield with_calls(*(without(call, *(c for c in changes if c.how == how)) for call in calls))
    for change in changes:
        yield with_calls(*(without(call, change) for call in calls))
    if len(calls) > 1:
        for index in range(len(calls) - 1):
            yield with_calls(*calls[:index], *calls[index + 1 :])
    if any(call.given for call in calls):
        yield with_calls(*(dataclasses.replace(call, given=0) for call in calls))
    resized = {place for change in changes if change.how == RESIZED for place in change.places}
    if needed := tuple(place for place in symbolic if place in resized):
        yield Variation(calls, needed)
