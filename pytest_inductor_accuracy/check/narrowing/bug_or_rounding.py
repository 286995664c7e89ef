"""Settles why a model fails end to end though each of its kernels is within bounds."""

import dataclasses

from ...core.result import Result
from ...core.thresholds import MOST_SAMPLES, MOST_STEPS
from ..compare.assessment import FloatAssessment
from ..compare.comparison import Comparison
from ..compare.noise import Sample
from ..compare.verdict import with_operator
from ..phases import announce_nothing
from ..runs.eager import run_sampled
from ..strict import StrictCheck
from .allowance import Allowance, OutOfTrials
from .cures import find_cure
from .graph_capture import captured_snippets
from .search_for_snippet import Smallest, find_smallest
from .snippet import Snippet
from .symptoms import Examiner, Symptom

_FURTHER_SAMPLES = 16
_MOST_TRIALS = 40
# Eager counts as just as sensitive if the compiled error is within this many times its own.
_ABOUT_AS_FAR = 1.5


def settled(check: StrictCheck, failed: Result, comparison: Comparison, seconds: float) -> Result:
    """It stays a failure, whatever this finds. Each of its two searches has these `seconds`."""
    notes, cure, smallest = [], None, None
    try:
        cure = find_cure(check, Allowance(seconds=seconds))
        notes += [] if cure else ["none of the known settings of the compiler cures it"]
    except OutOfTrials:
        notes.append("there was no time to try the known settings; --diagnose does")
    if not cure and _is_eager_as_sensitive(check, comparison):
        notes.append(
            "eager is just as sensitive: with its own operations rounded in other ways, it has "
            "errors of this size too. So this is rounding that the model amplifies"
        )
    else:
        smallest, note = _first_less_accurate(check, failed, Allowance(_MOST_TRIALS, seconds))
        notes.append(note)
    failed = with_operator(failed, smallest.operator if smallest else None)
    return dataclasses.replace(failed, cure=cure, notes=[*failed.notes, *notes])


def _is_eager_as_sensitive(check: StrictCheck, comparison: Comparison) -> bool:
    """Whether further ways to round take each wrong value about as far from fp64 in eager."""
    unexplained = [each.assessment for each in comparison.mismatches if each.assessment]
    if len(unexplained) < len(comparison.mismatches):  # Integers are not measured in this way.
        return False
    for number in range(MOST_SAMPLES, MOST_SAMPLES + _FURTHER_SAMPLES):
        sample = check.noise.sample_of(
            run_sampled(check.subject, number, MOST_STEPS, announce_nothing)
        )
        unexplained = [each for each in unexplained if not _is_explained_by(sample, each)]
        if not unexplained:
            return True
    return False


def _is_explained_by(sample: Sample, wrong: FloatAssessment) -> bool:
    seen = sample.deviations.get(wrong.target.key, [])[wrong.band :][:1]
    limit = wrong.yardstick.limit(seen, _ABOUT_AS_FAR, wrong.target.compute, wrong.target.update)
    return limit.margin(wrong.deviation) <= 1


def _first_less_accurate(
    check: StrictCheck, failed: Result, allowance: Allowance
) -> tuple[Smallest | None, str]:
    examiner = Examiner(check.subject.options, failed)

    def examine(snippet: Snippet, before: Symptom | None) -> Symptom | None:
        allowance.spend()
        return examiner.examine(snippet, before)

    assert failed.failure
    unfinished = "the search for the operator ran out of time; --diagnose has more"
    try:
        found = find_smallest(captured_snippets(check, failed.failure.step), examine, False)
    except OutOfTrials:
        return None, unfinished
    if found is None:
        return None, "no captured graph is less accurate than eager by itself"
    if not found.is_final:
        return None, unfinished
    if not found.operator:
        calls = len(found.snippet.statements)
        return None, f"it takes {calls} calls together to be less accurate than eager"
    symptom = found.symptom
    note = f"the compiled run first becomes less accurate in {found.operator}"
    if symptom.compiled_error:
        note += (
            f": there alone, {'a gradient' if found.snippet.trains else 'a result'} is up to "
            f"{symptom.compiled_error:.2g} from fp64, and eager's {symptom.eager_error:.2g}"
        )
    return found, note
