"""Explores after a pass on the given calls, and words the result."""

import dataclasses

from pytest_inductor_accuracy.check.compare.comparison import Comparison
from pytest_inductor_accuracy.check.explore.plans import search_briefly, search_thoroughly
from pytest_inductor_accuracy.check.explore.shrinking import shrink
from pytest_inductor_accuracy.check.explore.trials import Bench, NoteVariation, Trial
from pytest_inductor_accuracy.check.phases import Announce, Evidence
from pytest_inductor_accuracy.check.subject import Subject
from pytest_inductor_accuracy.core.result import WEAK, Result
from pytest_inductor_accuracy.core.variation import Call, Variation

_FIGURES = ("margin", "worst_tensor", "error", "noise")


def explore(
    subject: Subject,
    plain: Result,
    announce: Announce,
    note_variation: NoteVariation,
    evidence: Evidence,
) -> Result:
    """`plain` is the pass on the given calls. A failure keeps its counts, which rows may store."""
    bench = Bench(subject, plain, announce, note_variation)
    search = search_thoroughly(bench) if subject.options.is_users_own else search_briefly(bench)
    notes, result = [str(search.record)], plain
    if not search.record.tried:
        notes.append(f"{WEAK}no variation of the calls could be tried")
    if search.failure:
        found, after_history = search.failure
        if (simplest := shrink(found, after_history, bench)) is None:
            simplest = dataclasses.replace(found, variation=after_history)
            notes.append("the trigger did not fail again with a fresh compiler, and was not shrunk")
        evidence.error, evidence.values = simplest.evidence.error, simplest.evidence.values
        result = _with_failure(plain, simplest)
    note_variation(None)
    return dataclasses.replace(result, notes=[*result.notes, *notes], exploration=search.record)


def name_added_calls(subject: Subject, result: Result, comparison: Comparison) -> Result:
    """A plain check repeats the given calls by itself. If only a repetition fails, that is why."""
    workload, given = subject.workload, 1 + len(subject.workload.more_inputs)
    adds_other_calls = subject.config.shape == "dynamic" or subject.config.cudagraphs
    if workload.program or adds_other_calls or not comparison.mismatches:
        return result
    count = comparison.mismatches[0].key[0] + 1
    calls = tuple(Call(given=number % given) for number in range(count))
    return result.triggered_by(Variation(calls)) if count > given else result


def _with_failure(plain: Result, trial: Trial) -> Result:
    names = ("status", "reason", "detail", "kernel", "kernel_source", *_FIGURES)
    notes = [note for note in (*plain.notes, *trial.result.notes) if not note.startswith(WEAK)]
    fields = {name: getattr(trial.result, name) for name in names}
    failed = dataclasses.replace(plain, notes=list(dict.fromkeys(notes)), **fields)
    return failed.triggered_by(trial.variation)
