"""Explores after a pass on the given calls, and words the result."""

import dataclasses
import statistics
from collections.abc import Sequence

from ...core.notes import Caution, CautionKind, Note, is_caution
from ...core.result import Result
from ...core.variation import Call, Exploration, Variation
from ...kernels.report import KernelReport
from ..compare.comparison import Comparison
from ..phases import Announce, Evidence
from ..ranks.agreement import from_each_rank, on_any_rank
from ..runs.call_planning import forms_of
from ..subject import Subject
from ..twins import with_default_wrapper
from .shrinking import shrink
from .strategies import search_briefly, search_thoroughly
from .trials import Bench, Fate, NoteVariation, Trial

_FIGURES = ("margin", "worst_tensor", "error", "noise")


def explore(
    subject: Subject,
    plain: Result,
    announce: Announce,
    note_variation: NoteVariation,
    evidence: Evidence,
) -> Result:
    """`plain` is the pass on the given calls. A failure keeps its counts, which rows may store."""
    forms = list(map(forms_of, subject.calls))
    if len(set(from_each_rank("the inputs", repr(forms)))) > 1:
        text = "no variation was tried, because the ranks' inputs differ in size, dtype or layout"
        return dataclasses.replace(plain, notes=[*plain.notes, Caution(CautionKind.WEAK, text)])
    bench = Bench(subject, plain, announce, note_variation)
    has_twin = on_any_rank("a twin", evidence.kernels.is_a_twins)
    if trigger := subject.options.trigger:
        again = bench.try_alone(trigger, with_twin=has_twin)
        if again.fate is Fate.FAILED:
            note_variation(None)
            evidence.kernels = again.evidence.kernels
            return _with_failure(plain, again)
    record, failure, remarks = _search(bench)
    reports = bench.kernel_reports
    if failure is None and has_twin:
        failure, reports = _search_with_twin(bench)
    notes: list[Note] = [*record.notes, *remarks]
    result = plain
    if failure:
        evidence.error, evidence.values = failure.evidence.error, failure.evidence.values
        evidence.kernels = failure.evidence.kernels
        result = _with_failure(plain, failure)
    else:
        losses = dict.fromkeys(note for report in reports for note in report.notes)
        notes += [f"on a variation, {loss}" for loss in losses if loss not in plain.notes]
        evidence.kernels = _with_losses(evidence.kernels, reports)
    note_variation(None)
    return dataclasses.replace(result, notes=[*result.notes, *notes], exploration=record)


def _search(bench: Bench) -> tuple[Exploration, Trial | None, list[str]]:
    """What was tried, the simplest failure if there is one, and notes on that."""
    search = (search_thoroughly if bench.given.options.is_users_own else search_briefly)(bench)
    if not search.failure:
        return search.record, None, []
    found, after_history = search.failure
    if simplest := shrink(found, after_history, bench):
        return search.record, simplest, []
    note = "the failure did not recur with a fresh compiler, so its trigger was not simplified"
    return search.record, dataclasses.replace(found, variation=after_history), [note]


def _search_with_twin(bench: Bench) -> tuple[Trial | None, list[KernelReport]]:
    """The twin's failure holds for the cell only if both give the same bits on that variation."""
    twin = dataclasses.replace(bench, given=with_default_wrapper(bench.given), kernel_reports=[])
    _, failure, _ = _search(twin)
    if failure is None:
        return None, twin.kernel_reports
    if (shared := bench.try_alone(failure.variation, with_twin=True)).fate is Fate.FAILED:
        return shared, []
    return None, [KernelReport.of_nothing(f"only the default wrapper fails on {failure.variation}")]


def _with_losses(given: KernelReport, variations: Sequence[KernelReport]) -> KernelReport:
    """A pass needs enough to have been checked on the variations too."""
    shares = [each.generated_coverage for each in variations if each.generated_coverage is not None]
    if not shares:
        return given
    own = 1.0 if given.generated_coverage is None else given.generated_coverage
    return dataclasses.replace(
        given,
        generated_coverage=min(own, statistics.fmean(shares)),
        is_doubtful=any(each.is_doubtful for each in (given, *variations)),
    )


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
    names = ("status", "reason", "detail", "failure", "kernel", "kernel_source", *_FIGURES)
    notes = [n for n in (*plain.notes, *trial.result.notes) if not is_caution(n, CautionKind.WEAK)]
    fields = {name: getattr(trial.result, name) for name in names}
    failed = dataclasses.replace(plain, notes=list(dict.fromkeys(notes)), **fields)
    return failed.triggered_by(trial.variation)
