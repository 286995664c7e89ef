"""Turns the assessments of the strict protocol into sentences and figures."""

import dataclasses
from collections.abc import Iterator, Sequence

from ...core.failure import FailureKind
from ...core.plumbing.text import list_some
from ...numerics.figures import describe_element, float_evidence, off_by
from ..runs.observation import LeafKind, Observation, leaves_of
from .assessment import Assessment, FloatAssessment, summarise
from .comparison import Comparison, Mismatch

_WEIGHTS_NAMED = 6
_COMPILER_ERRORS = (
    *("BackendCompilerFailed", "InductorError", "InternalTorchDynamoError"),
    "FailOnRecompileLimitHit",
)


def word_comparison(
    eager: Observation,
    run: Observation,
    assessments: Sequence[Assessment],
    step_name: str,
    is_of_samples: bool,
) -> Comparison:
    """An operator's samples are empty, or have no finite result, by design. That needs no note."""
    floats = [each for each in assessments if isinstance(each, FloatAssessment)]
    # The second band, where there is one, is a mask's fill and says nothing of the signal.
    main_bands = [each for each in floats if each.band == 0]
    with_signal = [each for each in main_bands if not each.vanishes]

    mismatches = list(structural_mismatches(eager, run, "the compiled run"))
    mismatches += [_describe(each) for each in assessments if each.fails]
    mismatches = [dataclasses.replace(each, step_name=step_name) for each in mismatches]
    notes = [*_notes_on_forms(eager, run), *_notes_on_missing_gradients(eager, run)]
    if not is_of_samples:
        notes += _notes_on_empty_outputs(eager)
        notes += [note for each in main_bands if each.vanishes for note in _blind_spots(each)]
    worst = max(floats, key=lambda each: each.margin, default=None)
    key = worst.target.key if worst else None
    error, noise = _error_and_noise(worst, with_signal)
    return Comparison(
        sorted(mismatches, key=lambda mismatch: mismatch.key[0]),
        list(dict.fromkeys(notes)),
        resolution=summarise((a.target, a.limit.rmse / a.yardstick.rms) for a in with_signal),
        margin=worst.margin if worst else None,
        worst_tensor=f"{key[1]} on {step_name} {key[0] + 1}" if key else None,
        error=error,
        noise=noise,
    )


def structural_mismatches(eager: Observation, run: Observation, who: str) -> Iterator[Mismatch]:
    """Differences in type, dtype, shape or aliasing. `who` is what to call `run`."""
    for index, (plain, other) in enumerate(zip(eager, run, strict=False)):
        for name in {**plain.leaves, **other.leaves}:
            forms = [s.leaves[name].form if name in s.leaves else "absent" for s in (plain, other)]
            if forms[0] != forms[1]:
                errors = [s.leaves[name].error for s in (plain, other) if name in s.leaves]
                summary = f"is {forms[1]} in {who}, but {forms[0]} in eager,"
                evidence, facts = (
                    "\n".join(filter(None, errors)),
                    {"eager": forms[0], "found": forms[1]},
                )
                yield Mismatch((index, name), FailureKind.WRONG_FORM, summary, evidence, facts)
            elif _is_compilers_own(other.leaves[name].error, plain.leaves[name].error):
                summary = (
                    f"is an error of the compiler in {who}, and not the one that eager raises,"
                )
                evidence = str(other.leaves[name].error)
                yield Mismatch((index, name), FailureKind.WRONG_ERROR, summary, evidence)
        for name, shared in sorted(plain.aliases ^ other.aliases):
            is_extra = (name, shared) in other.aliases
            sides = (who, "eager") if is_extra else ("eager", who)
            summary = f"shares memory with {shared} in {sides[0]}, but not in {sides[1]},"
            kind = FailureKind.EXTRA_ALIAS if is_extra else FailureKind.LOST_ALIAS
            yield Mismatch((index, name), kind, summary, facts={"other": shared})
    if len(eager) != len(run):
        summary = f"is yielded {len(run)} times in {who}, but {len(eager)} in eager, starting"
        key = min(len(eager), len(run)), "output"
        yield Mismatch(key, FailureKind.WRONG_YIELD_COUNT, summary)


def _error_and_noise(
    worst: FloatAssessment | None, with_signal: Sequence[FloatAssessment]
) -> tuple[float | None, float | None]:
    """Those of the worst tensor if it fails, or else those of the run as a whole."""

    def error(each: FloatAssessment) -> float:
        return each.yardstick.relative(each.deviation)

    def noise(each: FloatAssessment) -> float:
        return each.yardstick.relative(each.yardstick.eager_deviation)

    if worst and worst.fails:
        return error(worst), noise(worst)
    return (
        summarise((each.target, error(each)) for each in with_signal),
        summarise((each.target, noise(each)) for each in with_signal),
    )


def _notes_on_empty_outputs(eager: Observation) -> Iterator[str]:
    for (_, name), leaf in leaves_of(eager).items():
        if leaf.kind is LeafKind.OUTPUT and leaf.numbers is not None and not len(leaf.numbers):
            yield f"{name} has no element, so only its shape was compared"


def _notes_on_forms(eager: Observation, run: Observation) -> Iterator[str]:
    compiled = leaves_of(run)
    for key, leaf in leaves_of(eager).items():
        name, other = key[1], compiled.get(key)
        if leaf.opaque and leaf.kind is LeafKind.OUTPUT:
            yield f"{name} was not compared: it is {leaf.form}"
        elif leaf.error and other and other.error and _type_of(other.error) != _type_of(leaf.error):
            yield f"{name} is {other.error}, where eager's is {leaf.error}"
        elif other is not None and other.form == leaf.form and other.stride != leaf.stride:
            yield f"{name} has stride {other.stride}, where eager's is {leaf.stride}"


def _is_compilers_own(error: str | None, eagers: str | None) -> bool:
    """The compiler may meet eager's error while it compiles, and then wraps that."""
    if error is None or eagers is None:
        return False
    return _type_of(error) in _COMPILER_ERRORS and _type_of(eagers) not in error


def _type_of(error: str) -> str:
    return error.partition(":")[0]


def _notes_on_missing_gradients(eager: Observation, run: Observation) -> Iterator[str]:
    """Zeros and None count as equal, but an optimizer passes over only a weight that has None."""
    plain, compiled = leaves_of(eager), leaves_of(run)
    for lacks, has, words in (
        (plain, compiled, "is None in eager, but not when compiled"),
        (compiled, plain, "is None when compiled, but not in eager"),
    ):
        keys = [key for key in lacks if lacks[key].missing and key in has and not has[key].missing]
        if names := list(dict.fromkeys(name.removesuffix(".grad") for _, name in keys)):
            yield (
                f"the gradient of {list_some(names, _WEIGHTS_NAMED)} {words}, "
                "so an optimizer with weight decay or momentum would treat it differently"
            )


def _blind_spots(assessment: FloatAssessment) -> Iterator[str]:
    """For a tensor that has no signal to measure an error against."""
    target, stick = assessment.target, assessment.yardstick
    if len(stick.eager) and not stick.count:
        yield f"{target.key[1]} has no finite element in eager, so its values were not compared"
    elif target.leaf.kind is LeafKind.OUTPUT and stick.eager_deviation.rmse:
        yield f"{target.key[1]} is zero apart from rounding, so only its magnitude was compared"


def _describe(assessment: Assessment) -> Mismatch:
    target, kind = assessment.target, FailureKind.WRONG_VALUES
    runs, shape = (assessment.numbers, target.eager, target.reference), target.leaf.shape
    if not isinstance(assessment, FloatAssessment):
        unexplained, allowed = assessment.flips
        first = describe_element("compiled", runs, shape, int(unexplained.nonzero()[0]))
        summary = f"differs in {int(unexplained.sum())} of {len(unexplained)} elements"
        evidence = f"rounding explains {allowed:.0f}; the first is {first}"
        return Mismatch(target.key, kind, summary, evidence, inexact=True)
    deviation, limit = assessment.deviation, assessment.limit
    evidence = float_evidence("compiled", runs, shape, deviation, limit)
    if deviation.misplaced:
        summary = (
            f"disagrees on NaN or infinity in {deviation.misplaced} of {len(runs[0])} elements"
        )
        return Mismatch(target.key, FailureKind.NAN_OR_INFINITY, summary, evidence)
    if deviation.rmse <= limit.rmse:
        summary = f"has an element at {assessment.margin:.3g} times its limit"
    elif target.update:
        summary = f"is {off_by(deviation.rmse, limit, target.update, 'update')},"
    else:
        summary = f"is {off_by(deviation.rmse, limit, assessment.yardstick.rms)},"
    # No rounding moves a weight that truly stays as it is.
    inexact = target.update != 0
    return Mismatch(target.key, kind, summary, evidence, inexact=inexact, assessment=assessment)
