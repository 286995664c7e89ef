"""The strict protocol: two eager runs and a reference, and then a comparison of every value."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compiler import dynamo
from ..core.boundary import raising_own_errors
from ..core.errors import FaultyLaunch
from ..core.failure import Phase
from ..core.notes import Note
from ..core.result import Result, Status
from ..kernels.kernel_check import KernelCheck
from ..kernels.report import KernelReport
from ..numerics.tie_orders import InductorsTies
from .check_options import CheckOptions
from .compare import preconditions
from .compare.assessment import assess
from .compare.comparison import Comparison
from .compare.evidence import word_comparison
from .compare.noise import Noise, Sample
from .compare.omitted_casts import OmittedCasts
from .compare.pairing import Target, Targets, pair_with_reference, pair_with_targets, without_state
from .compare.verdict import with_finding, with_other_ties
from .phases import Announce, CheckEnded, announce_nothing, blaming, phase
from .ranks.agreement import first_failure, from_each_rank, on_any_rank, one_run
from .runs.call_planning import dynamic_dimensions
from .runs.compilation import Compiler
from .runs.eager import run_eager_twice, run_once, run_sampled
from .runs.gradients import ScaledGradients
from .runs.observation import Key, LeafKind, Observation, leaves_of
from .runs.prebuilt import with_unchecked_package
from .runs.recorder import observe
from .runs.reference import run_reference
from .runs.sharing import SharedRuns
from .subject import Subject


@dataclass(frozen=True)
class CompiledRun:
    observation: Observation
    kernels: KernelReport
    # An exported model or a package keeps its state to itself. It shows only in later outputs.
    hides_state: bool = False


@dataclass(frozen=True)
class StrictCheck:
    """What `prepare_strict` found. `pipeline.PreparedCheck` says how it is used."""

    subject: Subject
    shared: SharedRuns
    reference: str
    notes: Sequence[Note]
    eager: Observation
    targets: Targets
    # It grows when a comparison needs more samples, and later comparisons use those too.
    noise: Noise
    omitted_casts: OmittedCasts
    announce: Announce
    # How many of the calls a cell without cudagraphs would make.
    usual_calls: int

    def compiler(
        self, options: CheckOptions | None = None, replayed: str | None = None
    ) -> Compiler:
        subject = self.subject
        options = options or subject.options
        dimensions = subject.dynamic
        if dimensions is None:
            dimensions = (
                dynamic_dimensions(subject.calls) if subject.config.shape == "dynamic" else {}
            )
        loaded, compute = subject.loaded, subject.precision.compute
        kernel_check = KernelCheck(loaded.multiplier, compute, loaded.read_only_weights, replayed)
        watcher = kernel_check if options.kernel_check else None
        return Compiler(options, dimensions, kernel_check=watcher)

    def run_compiled(self, compiler: Compiler) -> CompiledRun:
        with one_run("a compiled run"):
            observation = self._observe_compiled(compiler)
        report = self._report(compiler)
        if compiler.prebuilt.ran:
            return CompiledRun(observation, with_unchecked_package(report, self.subject), True)
        if report.coverage is not None and not (report.finding or report.is_doubtful):
            self.shared.keep_for_twins(self.subject, observation, report)
        return CompiledRun(observation, report, self.subject.config.is_exported)

    def _observe_compiled(self, compiler: Compiler) -> Observation:
        subject, kernel_check = self.subject, compiler.kernel_check
        instance, started = subject.instance(), 0

        def start_step() -> None:
            nonlocal started
            started += 1
            compiler.census.start_step()
            if kernel_check:
                kernel_check.start_step(started, subject.step_name)

        # A model that has compiled parts already is run as it is.
        own = (lambda model: None) if subject.arrives_compiled else subject.workload.compile
        compiled = compiler.compile(instance.model, instance.calls, own)
        if kernel_check:
            kernel_check.start_run()
        start_step()
        try:
            with (
                blaming(Status.FAIL_TO_RUN),
                raising_own_errors(),
                dynamo.compiling_backward(compiler.backend),
                compiler.prebuilt.watching(subject),
            ):
                return observe(subject, instance, compiled, after_step=start_step)
        except CheckEnded as ended:
            note = f"the first call ran; it was call {started} that raised"
            if subject.workload.program:
                note = f"it raised after yield {started - 1}"
            if ended.result.status is Status.INFRA_ERROR:
                # A card reports a kernel's fault to whoever uses it next, which may have been us.
                with blaming(Status.FAIL_TO_RUN):
                    subject.device.synchronize()
            result = dataclasses.replace(ended.result, notes=[note] * (started > 1))
            if kernel_check and isinstance(ended.error, FaultyLaunch):
                kernel_check.launch_raised(ended.error)
            if kernel_check and kernel_check.finding:
                result = with_finding(result, kernel_check.finding)
            raise CheckEnded(result, ended.error) from None

    def _report(self, compiler: Compiler) -> KernelReport:
        subject = self.subject
        if compiler.kernel_check is None:
            return KernelReport(
                needs_twin=subject.options.kernel_check and subject.config.uses_inductor
            )
        self.announce(Phase.REWRITES)
        outputs = [t for t in self.targets.values() if t.leaf.kind is LeafKind.OUTPUT]
        return compiler.kernel_check.finish_run([each.reference for each in outputs])

    def beside_eager(self, run: CompiledRun) -> tuple[Observation, Observation]:
        """Eager's run and this compiled one, as far as they can be compared."""
        if run.hides_state:
            return without_state(self.eager), without_state(run.observation)
        return self.eager, run.observation

    def compare(self, compiled: CompiledRun) -> Comparison:
        comparison = self._compare(compiled)
        is_wrong = on_any_rank("a mismatch", comparison.mismatches)
        if not (is_wrong and self._may_have_reordered_ties(compiled.kernels)):
            return comparison
        # Eager could have ordered its ties as the kernels did, so such a run is as good.
        same_calls = dataclasses.replace(self.subject, dynamic=self.subject.dynamic or {})
        other: Comparison | None
        try:
            with InductorsTies():
                other = prepare_strict(same_calls, SharedRuns(), self.announce)._compare(compiled)
        except CheckEnded as ended:
            if ended.result.status is Status.INFRA_ERROR:
                raise
            other = None
        # All ranks are held to the same eager run.
        if on_any_rank("a mismatch with other ties", other is None or other.mismatches):
            other = None
        return with_other_ties(comparison, other)

    def _may_have_reordered_ties(self, kernels: KernelReport) -> bool:
        config = self.subject.config
        has_triton_kernels = config.uses_inductor and config.compiles_for_accelerator
        if not on_any_rank("unwatched sorts", kernels.coverage is None and has_triton_kernels):
            return on_any_rank("reordered ties", kernels.reordered_ties)
        ties = InductorsTies()
        with ties:  # No kernel was watched, so any short sort may have.
            run_once(self.subject)
        return on_any_rank("short sorts", ties.has_sorted)

    def _compare(self, compiled: CompiledRun) -> Comparison:
        eager, run = self.beside_eager(compiled)
        pairs = pair_with_targets(self.targets, run)
        assessments = [each for pair in pairs for each in assess(*pair, self._growing_samples)]
        while self._add_sampled_run(None):  # Other ranks may need more of them.
            pass
        if self.noise.has_casts:
            assessments = self.omitted_casts.reassess(assessments)
        has_samples = self.subject.loaded.samples is not None
        comparison = word_comparison(eager, run, assessments, self.subject.step_name, has_samples)
        values = self._values(run, comparison.mismatches[0].key) if comparison.mismatches else ()
        return dataclasses.replace(
            comparison,
            kernels=compiled.kernels,
            values=values,
            kept_casts=self.noise.has_casts,
            run=run if comparison.mismatches else [],
        )

    def not_finite_in_samples(self, keys: Iterable[Key]) -> set[Key]:
        """Those of the values in which rounding alone can make a NaN or an infinity."""
        found = {
            key
            for key in keys
            for samples in self._growing_samples(self.targets[key])
            if any(band.misplaced for band in samples[-1].deviations.get(key, ()))
        }
        while self._add_sampled_run(None):
            pass
        return found

    def _values(self, run: Observation, key: Key) -> tuple[Any, ...]:
        compiled, eager = (leaves_of(each).get(key) for each in (run, self.eager))
        target = self.targets.get(key)
        reference = target and dataclasses.replace(target.leaf, numbers=target.reference)
        return tuple(leaf and leaf.value for leaf in (compiled, eager, reference))

    def _growing_samples(self, target: Target) -> Iterator[list[Sample]]:
        """The samples at hand, and then on each request one more run of the sampler."""
        yield from self.noise.growing_samples(target)
        while not self.noise.is_complete(target):
            self._add_sampled_run(self.noise.steps(target))
            yield self.noise.samples(target)

    def _add_sampled_run(self, wanted_steps: int | None) -> bool:
        """Makes the run that the first rank asks for. False if none asks for one."""
        steps = next(filter(None, from_each_rank("more noise", wanted_steps)), None)
        if steps is not None:
            number = self.noise.count(steps)
            self.noise.add(steps, run_sampled(self.subject, number, steps, self.announce))
        return steps is not None


def prepare_strict(
    given: Subject, shared: SharedRuns, announce: Announce = announce_nothing
) -> StrictCheck:
    announce(Phase.EAGER)
    runs = shared.eager(given, lambda: run_eager_twice(given, announce))
    subject = dataclasses.replace(
        given,
        calls=runs.calls,
        calls_compiled_parts=runs.called_compiled_code,
        calls_a_package=runs.called_a_package,
    )
    eager = runs.first

    @functools.cache
    def draws_matter() -> bool:
        reseeded = run_once(subject, other_seed=True)
        moved = preconditions.is_moved(eager, runs.second, reseeded, subject.precision.compute)
        return on_any_rank("draws that matter", moved)

    with phase(announce, Phase.REFERENCE, Status.EAGER_1ST_RUN_FAIL), dynamo.uncompiled():
        reference = shared.reference(
            subject,
            eager,
            runs.draws,
            lambda: run_reference(subject, runs.draws, draws_matter),
            worth_keeping=lambda made: made.note is None and not made.has_casts,
        )

    targets = pair_with_reference(
        eager, reference.observation or [], subject.precision.compute, subject.loaded.multiplier
    )
    _end_if_any("nothing to compare", preconditions.why_nothing_to_compare(eager))
    has_program = subject.workload.program is not None
    compute = subject.precision.compute
    untrained = (
        preconditions.why_nothing_is_trained(eager, has_program)
        if subject.config.training
        else None
    )
    if on_any_rank("no gradients", untrained):
        # The gradients may be among the outputs.
        rescaled = run_once(subject, watch=ScaledGradients())
        are_outputs = rescaled and preconditions.is_moved(eager, runs.second, rescaled, compute)
        _end_if_any("nothing is trained", None if are_outputs else untrained)
        for target in targets.values() if untrained else ():
            target.follows_gradients = True
    unsteady = preconditions.why_eager_is_unsteady(
        eager, runs.second, targets, compute, subject.step_name
    )
    _end_if_any("unsteady eager runs", unsteady)

    notes = list(runs.notes)
    if reference.note:
        notes.append(f"{reference.note}, so the reference is {reference.name}")
    if subject.loaded.samples is None:  # Many an operator has only integers to give.
        notes += filter(None, [preconditions.weakness(eager)])
    noise = Noise(targets, runs.second, reference.has_casts and compute == torch.float32)

    def run_without_casts() -> Targets:
        with phase(announce, Phase.REFERENCE, Status.INFRA_ERROR), dynamo.uncompiled():
            other = run_reference(subject, runs.draws, draws_matter, with_casts=False)
            # A lesser reference does not see the casts, and so cannot have left them out.
            if other.observation is None or not other.has_casts:
                raise RuntimeError(f"cannot tell whether a cast was left out: {other.note}")
        return pair_with_reference(eager, other.observation, compute, subject.loaded.multiplier)

    return StrictCheck(
        subject,
        shared,
        reference.name,
        notes,
        eager,
        targets,
        noise,
        OmittedCasts(run_without_casts),
        announce,
        runs.usual_calls,
    )


def _end_if_any(topic: str, ending: Result | None) -> None:
    if first := first_failure(topic, ending):
        raise CheckEnded(first)
