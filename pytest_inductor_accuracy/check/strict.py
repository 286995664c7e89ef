"""The strict protocol: two eager runs and a reference, and then a comparison of every value."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_inductor_accuracy.check.compare.assessment import (
    assess,
    measure,
)
from pytest_inductor_accuracy.check.compare.comparison import Comparison, KernelReport, with_finding
from pytest_inductor_accuracy.check.compare.evidence import word_comparison
from pytest_inductor_accuracy.check.compare.noise import Noise, Sample
from pytest_inductor_accuracy.check.compare.pairing import (
    Target,
    Targets,
    pair_with_reference,
    pair_with_targets,
    without_state,
)
from pytest_inductor_accuracy.check.compare.preconditions import (
    why_eager_is_unsteady,
    why_nothing_to_compare,
)
from pytest_inductor_accuracy.check.kernels.audit import Audit
from pytest_inductor_accuracy.check.kernels.judging import Judge
from pytest_inductor_accuracy.check.options import CheckOptions
from pytest_inductor_accuracy.check.phases import (
    Announce,
    CheckEnded,
    announce_nothing,
    blaming,
    phase,
)
from pytest_inductor_accuracy.check.runs.compiler import Compiler
from pytest_inductor_accuracy.check.runs.eager import run_eager_twice, run_jittered, uncompiled
from pytest_inductor_accuracy.check.runs.observation import Kind, Observation
from pytest_inductor_accuracy.check.runs.plan import dynamic_dimensions
from pytest_inductor_accuracy.check.runs.recorder import observe
from pytest_inductor_accuracy.check.runs.reference import run_reference
from pytest_inductor_accuracy.check.runs.sharing import SharedRuns
from pytest_inductor_accuracy.check.subject import Subject
from pytest_inductor_accuracy.core.result import Result, Status


@dataclass(frozen=True)
class CompiledRun:
    observation: Observation
    kernels: KernelReport


@dataclass(frozen=True)
class StrictCheck:
    """What `prepare_strict` found. `pipeline.PreparedCheck` says how it is used."""

    subject: Subject
    shared: SharedRuns
    reference: str
    notes: Sequence[str]
    eager: Observation
    targets: Targets
    # It grows when a comparison needs more samples, and later comparisons use those too.
    noise: Noise
    announce: Announce

    def compiler(
        self, options: CheckOptions | None = None, replayed: str | None = None
    ) -> Compiler:
        subject = self.subject
        options = options or subject.options
        dynamic = self.subject.config.shape == "dynamic"
        dimensions = dynamic_dimensions(self.subject.calls) if dynamic else {}
        judge = Judge(subject.precision.compute, subject.loaded.multiplier)
        audit = Audit(judge, subject.loaded.read_only_weights, replayed)
        return Compiler(options, dimensions, audit=audit if options.kernel_check else None)

    def run_compiled(self, compiler: Compiler) -> CompiledRun:
        instance = self.subject.instance()
        compiled, started = compiler.compile(instance.model, instance.calls), 0
        if audit := compiler.audit:
            audit.start_run()

        def counted(*args: Any, **kwargs: Any) -> Any:
            nonlocal started
            started += 1
            if audit:
                audit.start_call()
            return compiled(*args, **kwargs)

        try:
            with blaming(Status.FAIL_TO_RUN):
                observation = observe(self.subject, instance, counted)
        except CheckEnded as ended:
            notes = [f"the first call ran; it was call {started} that raised"] * (started > 1)
            result = dataclasses.replace(ended.result, notes=notes)
            if audit and audit.finding:
                result = with_finding(result, audit.finding)
            raise CheckEnded(result) from None
        if audit is None:
            return CompiledRun(observation, self._twins_report(compiler, observation))
        self.announce("checking the rewrites")
        outputs = [t for t in self.targets.values() if t.leaf.kind is Kind.OUTPUT]
        report = audit.finish_run([each.reference for each in outputs])
        if report.coverage is not None and not report.finding:
            self.shared.keep_for_twins(self.subject, observation, report)
        return CompiledRun(observation, report)

    def _twins_report(self, compiler: Compiler, observation: Observation) -> KernelReport:
        """Kernels that are called from C++ or replayed cannot be watched, but a twin's can."""
        if not self.subject.options.kernel_check or compiler.calls_kernels_from_python:
            return KernelReport()
        if report := self.shared.from_twin(self.subject, observation):
            note = "the kernel figures are those of the default wrapper, which gave the same bits"
            return dataclasses.replace(report, notes=[*report.notes, note])
        note = "no kernel was checked, and no checked cell of the default wrapper has these bits"
        return KernelReport(notes=[note])

    def compare(self, compiled: CompiledRun) -> Comparison:
        eager, run = self.eager, compiled.observation
        if self.subject.config.wrapper == "aoti":
            # An AOTInductor package keeps its buffers to itself. They show only in later outputs.
            eager, run = without_state(eager), without_state(run)
        measurements = measure(pair_with_targets(self.targets, run))
        assessments = [assess(each, self._growing_samples(each.target)) for each in measurements]
        return dataclasses.replace(
            word_comparison(eager, run, assessments), kernels=compiled.kernels
        )

    def _growing_samples(self, target: Target) -> Iterator[list[Sample]]:
        """The samples at hand, and then on each request one more run with jittered weights."""
        yield from self.noise.growing_samples(target)
        while not self.noise.is_complete(target):
            number, steps = self.noise.next_jitter(target)
            self.noise.add_jittered(steps, run_jittered(self.subject, number, steps, self.announce))
            yield self.noise.samples(target)


def prepare_strict(
    given: Subject, shared: SharedRuns, announce: Announce = announce_nothing
) -> StrictCheck:
    announce("eager run")
    runs = shared.eager(given, lambda: run_eager_twice(given, announce))
    subject, eager = given.with_calls(runs.calls), runs.first

    with phase(announce, "fp64 run", Status.EAGER_1ST_RUN_FAIL), uncompiled():
        reference = shared.reference(
            subject,
            eager,
            runs.random_dtypes,
            lambda: run_reference(subject, runs.random_dtypes),
            worth_keeping=lambda made: made.note is None,
        )

    targets = pair_with_reference(
        eager, reference.observation or [], subject.precision.compute, subject.loaded.multiplier
    )
    if reason := why_nothing_to_compare(eager):
        raise CheckEnded(Result(Status.EAGER_1ST_RUN_FAIL, reason))
    if reason := why_eager_is_unsteady(eager, runs.second, targets, subject.precision.compute):
        raise CheckEnded(Result(Status.EAGER_TWO_RUNS_DIFFER, reason))

    notes = list(runs.notes)
    if reference.note:
        notes.append(f"the reference is {reference.name}: {reference.note}")
    if subject.config.training and not _has_gradients(eager):
        notes.append("no gradient was compared: nothing requires one")
    noise = Noise(targets, runs.second)
    return StrictCheck(subject, shared, reference.name, notes, eager, targets, noise, announce)


def _has_gradients(observation: Observation) -> bool:
    return any(leaf.kind is Kind.GRADIENT for leaf in observation[0].leaves.values())
