"""The check from start to finish.

1. `open_subject` sets torch up, and builds the model.
2. `prepare` plans the calls, and makes the eager and reference runs.
3. `compile_and_compare` makes the compiled run, compares it, and words the result. A wrong
   result is then narrowed down.
4. If that passes, `compare_bits`, `check_own_generator` and `explore` may compile it again.
5. A pass becomes `unchecked` if too little could have been found.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..compiler import compiler_state, internals
from ..compiler.draws import draws_by_position
from ..compiler.internals import deterministic_algorithms
from ..compiler.seeding import borrowed_generators
from ..compiler.signs import fixed_signs
from ..core.configuration import AS_GIVEN
from ..core.failure import Phase
from ..core.notes import CautionKind, is_caution
from ..core.result import Result, Status
from ..core.workload import Loaded, Workload
from ..emulation.cuda import cudas_operators
from ..tensors.calls import as_module
from ..tensors.copies.borrowing import SavedState
from ..tensors.copies.copier import Copier
from ..tensors.devices import open_device
from .bitwise import compare_bits
from .blame import as_emulated
from .capture import what_was_compiled
from .check_options import CheckOptions
from .compare.verdict import with_comparison
from .explore.generator import check_own_generator
from .explore.outcome import explore, name_added_calls
from .explore.trials import NoteVariation
from .narrowing.explaining import explained, with_named_operator
from .phases import Announce, CheckEnded, Evidence, announce_nothing, blaming, phase
from .runs.call_planning import batch_size
from .runs.sharing import SharedRuns
from .strict import StrictCheck, prepare_strict
from .subject import Load, Subject, build_subject, try_to_copy
from .sufficiency import unchecked_if_too_little
from .twins import with_twins_report
from .upstream import UpstreamCheck, prepare_upstream

# A protocol that has made every run but the compiled one. Call its `run_compiled` inside
# `compiler().active()`, and give what that returns to `compare`. This may be repeated.
PreparedCheck = StrictCheck | UpstreamCheck
# Gets a failure before it is narrowed down, in case that kills the process, and None afterwards.
NoteVerdict = Callable[[Result | None], None]

_ONLY_FOR_A_PASS = (CautionKind.WEAK, CautionKind.UNPROVEN)


def check_workload(
    workload: Workload,
    options: CheckOptions,
    multiplier: float | None = None,
    evidence: Evidence | None = None,
) -> Result:
    """Check a copy of the workload. The caller's model, inputs and settings stay as they are."""
    with internals.restoring_compiler_settings(), contextlib.ExitStack() as undo:

        def load_copy() -> Loaded:
            if (copied := _copy_of(workload)) is None:
                undo.callback(SavedState(as_module(workload.model)).give_back)
            return Loaded(copied or workload, is_lent=copied is None, multiplier=multiplier)

        return check_loaded(load_copy, options, SharedRuns(), evidence=evidence)


def _copy_of(workload: Workload) -> Workload | None:
    model = as_module(workload.model)
    for in_part in (False, True):
        copier = Copier()
        if in_part:
            copier.keep_uncopyable(model)
        if (copied := try_to_copy(model, copier)) is not None:
            return dataclasses.replace(workload, model=copied, loss=copier.rebound(workload.loss))
    return None


def check_loaded(
    load: Load,
    options: CheckOptions,
    shared: SharedRuns,
    announce: Announce = announce_nothing,
    evidence: Evidence | None = None,
    note_variation: NoteVariation = lambda variation: None,
    note_verdict: NoteVerdict = lambda result: None,
) -> Result:
    """Check the workload that `load` builds. It is changed in place, which spares a copy."""
    evidence = evidence or Evidence()
    try:
        with blaming(Status.INFRA_ERROR), open_subject(load, options, announce) as subject:
            check = prepare(subject, shared, announce)
            result = compile_and_compare(check, announce, evidence, note_verdict)
            explores = options.config.explore and not evidence.kernels_were_prebuilt
            if options.config.bitwise and result.status is Status.PASS:
                assert isinstance(check, StrictCheck)
                result = compare_bits(check, result)
            if explores and result.status is Status.PASS:
                assert isinstance(check, StrictCheck)
                result = check_own_generator(check, result)
            del check
            if explores and result.status is Status.PASS:
                result = explore(subject, result, announce, note_variation, evidence)
                if (finding := evidence.kernels.finding) and options.narrows:
                    with _narrowing(result, announce, note_verdict):
                        result = with_named_operator(subject, result, finding)
            result = unchecked_if_too_little(
                result, subject, evidence.kernels, evidence.kernels_were_prebuilt
            )
    except CheckEnded as ended:
        evidence.error, result = ended.error, ended.result
    return as_emulated(result) if options.config.emulate else result


@contextlib.contextmanager
def open_subject(
    load: Load, options: CheckOptions, announce: Announce = announce_nothing
) -> Iterator[Subject]:
    """Make all runs of the subject inside this. On exit, torch's global state is restored."""
    kind = options.config.device
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(options.threads)
        with phase(announce, Phase.DEVICE, Status.INFRA_ERROR):
            undo.enter_context(open_device(kind, options.card).activated())
            undo.enter_context(borrowed_generators())
            if options.upstream_rules is None:
                undo.enter_context(draws_by_position(kind))
                undo.enter_context(fixed_signs(kind))
            if options.config.emulate:
                undo.enter_context(cudas_operators())
            if options.is_deterministic:
                # Only the upstream protocol ends a cell whose eager runs differ in the last bit.
                warn_only = options.upstream_rules is None
                undo.enter_context(deterministic_algorithms(True, warn_only))
        undo.enter_context(compiler_state.borrowed_compiler())
        undo.enter_context(internals.patched_settings(options.torch_config))
        # The caller's own regions must not reach the reference run, or a backward pass.
        if torch.is_autocast_enabled(kind):
            options = dataclasses.replace(options, outer_autocast=torch.get_autocast_dtype(kind))
            undo.enter_context(torch.autocast(kind, enabled=False))
        if torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(False))
        with phase(announce, Phase.BUILDING, Status.MODEL_FAIL_TO_LOAD):
            subject = build_subject(load, options)
        undo.callback(subject.outsiders.give_back)
        yield subject


def prepare(
    subject: Subject, shared: SharedRuns, announce: Announce = announce_nothing
) -> PreparedCheck:
    """Raises CheckEnded if eager fails, or gives nothing that a compiled run could be held to."""
    if rules := subject.options.upstream_rules:
        return prepare_upstream(subject, rules, shared, announce)
    return prepare_strict(subject, shared, announce)


def compile_and_compare(
    check: PreparedCheck, announce: Announce, evidence: Evidence, note_verdict: NoteVerdict
) -> Result:
    subject, compiler = check.subject, check.compiler()
    subject.device.release_memory()
    try:
        with phase(announce, Phase.COMPILED, Status.FAIL_TO_RUN), compiler.active():
            run: Any = check.run_compiled(compiler)
    except CheckEnded as ended:
        evidence.error = ended.error
        breaks = compiler.census.graph_breaks
        return _with_preparation(
            dataclasses.replace(ended.result, graph_break_reasons=breaks), check
        )
    subject.device.release_memory()
    evidence.kernels_were_prebuilt = compiler.prebuilt.ran
    result = what_was_compiled(compiler, subject)
    if result.status is Status.PASS:
        if isinstance(check, StrictCheck):
            run = with_twins_report(check, run)
        announce(Phase.COMPARING)
        comparison = check.compare(run)
        evidence.kernels = comparison.kernels
        result = with_comparison(result, comparison)
        if subject.config.explore:
            result = name_added_calls(subject, result, comparison)
        evidence.values = comparison.first_wrong_values
        is_wrong = result.status is Status.FAIL_ACCURACY
        if is_wrong and subject.options.narrows and isinstance(check, StrictCheck):
            result = _with_preparation(result, check)
            with _narrowing(result, announce, note_verdict):
                return explained(check, result, comparison)
    return _with_preparation(result, check)


@contextlib.contextmanager
def _narrowing(failed: Result, announce: Announce, note_verdict: NoteVerdict) -> Iterator[None]:
    note_verdict(failed)
    announce(Phase.NARROWING)
    yield
    note_verdict(None)


def _with_preparation(result: Result, check: PreparedCheck) -> Result:
    subject = check.subject
    notes, passed = [*subject.notes, *check.notes, *result.notes], result.status is Status.PASS
    compute = str(subject.precision.compute).removeprefix("torch.")
    return dataclasses.replace(
        result,
        notes=[note for note in notes if passed or not is_caution(note, *_ONLY_FOR_A_PASS)],
        reference=check.reference,
        reused=list(check.shared.reused),
        source=subject.loaded.source,
        samples=subject.loaded.samples,
        batch_size=batch_size(subject.calls[0]),
        compute_dtype=compute if subject.config.dtype == AS_GIVEN else None,
    )
