"""Checks the kernels of a run that calls them from C++, or replays them from a CUDA graph.

Those cannot be watched. So the model is also compiled with the default wrapper, as its twin. If the
two give the same bits, the twin's verdict on the kernels holds for both.
"""

import dataclasses

from ..core.failure import Phase
from ..core.result import Status
from ..kernels.report import KernelReport
from .compare.pairing import without_state
from .phases import CheckEnded, phase
from .ranks.agreement import on_any_rank
from .runs.observation import Observation, leaves_of, same_leaf
from .strict import CompiledRun, StrictCheck
from .subject import Subject

_SHARED = "the kernels were checked under the default wrapper, which gave the same bits"


def with_twins_report(check: StrictCheck, run: CompiledRun) -> CompiledRun:
    """Call this after the run's own compiler has been left."""
    if not on_any_rank("a twin", run.kernels.needs_twin):
        return run
    report = _twins_report(check, run)
    # It may have been only another rank that needed the twin.
    return dataclasses.replace(run, kernels=report) if run.kernels.needs_twin else run


def _twins_report(check: StrictCheck, run: CompiledRun) -> KernelReport:
    twin, ours = twin_of(check), run.observation
    if check.usual_calls < len(check.subject.calls):  # The others only make CUDA graphs replay.
        ours = ours[: check.usual_calls]
    if report := check.shared.from_twin(check.subject.with_calls(twin.subject.calls), ours):
        return _sharing(report)
    compiler = twin.compiler()
    twin.subject.device.release_memory()
    try:
        with phase(check.announce, Phase.TWIN, Status.FAIL_TO_RUN), compiler.active():
            theirs = twin.run_compiled(compiler)
    except CheckEnded as ended:
        if ended.result.status is Status.INFRA_ERROR:
            raise
        return KernelReport.of_nothing(
            f"the model fails under the default wrapper with {ended.result.reason}"
        )
    if theirs.kernels.needs_twin:
        return KernelReport.of_nothing("the backend never calls them from Python")
    # An AOTInductor package does not show the model's state.
    visible = without_state if run.hides_state else list
    if not _have_equal_bits(visible(ours), visible(theirs.observation)):
        return KernelReport.of_nothing(
            "this wrapper's results differ from those of the default wrapper"
        )
    return _sharing(theirs.kernels)


def twin_of(check: StrictCheck) -> StrictCheck:
    subject = check.subject
    # Export takes a model whole, and so must its twin.
    twin = dataclasses.replace(
        with_default_wrapper(subject),
        calls=subject.calls[: check.usual_calls],
        calls_compiled_parts=subject.arrives_compiled,
    )
    return dataclasses.replace(check, subject=twin)


def with_default_wrapper(subject: Subject) -> Subject:
    config = dataclasses.replace(subject.config, wrapper="default", cudagraphs=False)
    options = dataclasses.replace(subject.options, config=config, is_twin=True)
    return dataclasses.replace(subject, options=options)


def _have_equal_bits(first: Observation, second: Observation) -> bool:
    ours, theirs = leaves_of(first), leaves_of(second)
    return ours.keys() == theirs.keys() and all(same_leaf(ours[key], theirs[key]) for key in ours)


def _sharing(report: KernelReport) -> KernelReport:
    return dataclasses.replace(report, is_a_twins=True, notes=[*report.notes, _SHARED])
