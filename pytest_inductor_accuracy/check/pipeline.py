"""The check from start to finish.

1. `open_subject` sets torch up, and builds the model.
2. `prepare` plans the calls, and makes the eager and reference runs.
3. `compile_and_compare` makes the compiled run, compares it, and words the result.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from pytest_inductor_accuracy.check.compare.comparison import Comparison, Mismatch, with_finding
from pytest_inductor_accuracy.check.options import CheckOptions
from pytest_inductor_accuracy.check.phases import Announce, CheckEnded, announce_nothing, phase
from pytest_inductor_accuracy.check.runs.compiler import Compiler
from pytest_inductor_accuracy.check.runs.plan import batch_size
from pytest_inductor_accuracy.check.runs.sharing import SharedRuns
from pytest_inductor_accuracy.check.strict import prepare_strict
from pytest_inductor_accuracy.check.subject import Load, Subject, build_subject, copy_what_can_be
from pytest_inductor_accuracy.check.upstream import prepare_upstream
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.workload import Loaded, Workload
from pytest_inductor_accuracy.tensors import internals
from pytest_inductor_accuracy.tensors.calls import as_module
from pytest_inductor_accuracy.tensors.copying import Copier
from pytest_inductor_accuracy.tensors.devices import open_device
from pytest_inductor_accuracy.tensors.seeding import borrowed_generators

_MISMATCHES_SHOWN = 8
# Eager's noise is amplified too, so rounding does not take a value this many times past its limit.
_FARTHEST_ROUNDING = 100


class PreparedCheck(Protocol):
    """A protocol, strict or upstream, that has made every run but the compiled one.

    Call `run_compiled` inside `compiler().active()`, and give what it returns to `compare`. That
    may be repeated, as a diagnosis does with other compilers.
    """

    @property
    def subject(self) -> Subject:
        """With the calls that were planned."""

    @property
    def shared(self) -> SharedRuns: ...

    @property
    def reference(self) -> str:
        """What served as the reference, normally "fp64"."""

    @property
    def notes(self) -> Sequence[str]: ...

    def compiler(self) -> Compiler: ...

    def run_compiled(self, compiler: Compiler) -> Any: ...

    def compare(self, run: Any) -> Comparison: ...


def check_workload(
    workload: Workload, options: CheckOptions, multiplier: float | None = None
) -> Result:
    """Check a copy of the workload. The caller's model, inputs and settings stay as they are."""

    def load_copy() -> Loaded:
        model = copy_what_can_be(as_module(workload.model), Copier())
        return Loaded(dataclasses.replace(workload, model=model), multiplier=multiplier)

    return check_loaded(load_copy, options, SharedRuns())


def check_loaded(
    load: Load, options: CheckOptions, shared: SharedRuns, announce: Announce = announce_nothing
) -> Result:
    """Check the workload that `load` builds. It is changed in place, which spares a copy."""
    try:
        with open_subject(load, options, announce) as subject:
            return compile_and_compare(prepare(subject, shared, announce), announce)
    except CheckEnded as ended:
        return ended.result


@contextlib.contextmanager
def open_subject(
    load: Load, options: CheckOptions, announce: Announce = announce_nothing
) -> Iterator[Subject]:
    """Make all runs of the subject inside this. On exit, torch's global state is restored."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(options.threads)
        with phase(announce, "starting the device", Status.INFRA_ERROR):
            undo.enter_context(open_device(options.config.device, options.card).activated())
            undo.enter_context(borrowed_generators())
        undo.enter_context(internals.borrowed_compiler())
        with phase(announce, "building the model", Status.MODEL_FAIL_TO_LOAD):
            subject = build_subject(load, options)
        yield subject


def prepare(
    subject: Subject, shared: SharedRuns, announce: Announce = announce_nothing
) -> PreparedCheck:
    """Raises CheckEnded if eager fails, or gives nothing that a compiled run could be held to."""
    if rules := subject.options.upstream_rules:
        return prepare_upstream(subject, rules, shared, announce)
    return prepare_strict(subject, shared, announce)


def compile_and_compare(check: PreparedCheck, announce: Announce = announce_nothing) -> Result:
    subject, compiler = check.subject, check.compiler()
    subject.device.release_memory()
    try:
        with phase(announce, "compiled run", Status.FAIL_TO_RUN), compiler.active():
            run = check.run_compiled(compiler)
    except CheckEnded as ended:
        return _with_preparation(ended.result, check)
    subject.device.release_memory()
    result = _what_was_compiled(compiler, subject.config)
    if result.status is Status.PASS:
        announce("comparing")
        result = _with_comparison(result, check.compare(run))
    return _with_preparation(result, check)


def _what_was_compiled(compiler: Compiler, config: Configuration) -> Result:
    counters = compiler.counters()
    if not counters["unique_graphs"]:
        reason = "torch.compile captured no graph, so the compiler was not tested"
        return Result(Status.NOT_COMPILED, reason, counters=counters)
    symbolic = compiler.symbolic() if config.shape == "dynamic" else None
    notes = []
    if symbolic is False:
        notes.append("no size stayed symbolic, so this cell ran static code")
    if config.cudagraphs and counters["cudagraph_skips"]:
        notes.append("Inductor ran some graphs without cudagraphs")
    return Result(Status.PASS, notes=notes, counters=counters, symbolic=symbolic)


def _with_comparison(result: Result, comparison: Comparison) -> Result:
    mismatches, kernels = comparison.mismatches, comparison.kernels
    result = dataclasses.replace(
        result,
        status=Status.FAIL_ACCURACY if mismatches else Status.PASS,
        reason=mismatches[0].sentence if mismatches else "",
        detail=_list_mismatches(mismatches),
        notes=[*result.notes, *comparison.notes, *kernels.notes, *_noise_or_bug(comparison)],
        resolution=comparison.resolution,
        margin=comparison.margin,
        error=comparison.error,
        noise=comparison.noise,
        kernel_resolution=kernels.resolution,
        kernel_coverage=kernels.coverage,
    )
    return with_finding(result, kernels.finding) if kernels.finding else result


def _noise_or_bug(comparison: Comparison) -> list[str]:
    mismatches, kernels = comparison.mismatches, comparison.kernels
    if not mismatches or kernels.finding or kernels.coverage is None:
        return []
    if kernels.coverage < 1 or not kernels.rewrites_checked:
        return ["no wrong kernel or rewrite was found, but not all could be checked"]
    sound = "every kernel and rewrite is within bounds"
    near = (comparison.margin or 0) <= _FARTHEST_ROUNDING
    if near and all(mismatch.inexact for mismatch in mismatches):
        return [f"{sound}, which is the mark of amplified rounding"]
    return [f"{sound}, so look outside them: at Dynamo, at aliasing or for an overflow"]


def _with_preparation(result: Result, check: PreparedCheck) -> Result:
    subject = check.subject
    return dataclasses.replace(
        result,
        notes=[*subject.notes, *check.notes, *result.notes],
        reference=check.reference,
        reused=list(check.shared.reused),
        source=subject.loaded.source,
        batch_size=batch_size(subject.calls[0]),
    )


def _list_mismatches(mismatches: Sequence[Mismatch]) -> str:
    lines = []
    for mismatch in mismatches[:_MISMATCHES_SHOWN]:
        lines += [mismatch.sentence, *(f"    {line}" for line in mismatch.evidence.splitlines())]
    if len(mismatches) > _MISMATCHES_SHOWN:
        lines.append(f"and {len(mismatches) - _MISMATCHES_SHOWN} more")
    return "\n".join(lines)
