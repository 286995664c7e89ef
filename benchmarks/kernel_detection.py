"""What the kernel check catches of faults in Inductor's real output, and what end to end does."""

import functools
import itertools
import random
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from benchmarks import kernel_faults
from benchmarks.constructs.construct import Construct
from benchmarks.kernel_faults import (
    BACKWARD,
    OFF,
    REWRITE,
    WRONG_ARGUMENT,
    WRONG_ELEMENT,
    WRONG_TAIL,
    Wrappers,
)
from benchmarks.kernel_sites import count_custom_calls
from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy.check.compare.bits import first_different_bits
from pytest_inductor_accuracy.check.compare.comparison import Comparison
from pytest_inductor_accuracy.check.phases import CheckEnded
from pytest_inductor_accuracy.check.runs.compilation import Compiler
from pytest_inductor_accuracy.check.runs.sharing import SharedRuns
from pytest_inductor_accuracy.check.strict import CompiledRun, StrictCheck, prepare_strict
from pytest_inductor_accuracy.check.subject import Subject
from pytest_inductor_accuracy.child.cells import open_cell
from pytest_inductor_accuracy.compiler.fast_build import use_fast_build
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.errors import describe_error
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Status

# How many kernel calls of each model get each fault. Each cell also gets one wrong rewrite.
_FAULTS = {
    "inference": {OFF: 3, WRONG_ELEMENT: 3, WRONG_TAIL: 3},
    "training": {OFF: 1, WRONG_ELEMENT: 1, WRONG_TAIL: 1, BACKWARD: 3},
}
# For a cell that calls custom operators.
_WRONG_ARGUMENTS = 2
# How many compilations a cell may spend on one kind of fault, if some of them change nothing.
_ATTEMPTS = 4
_DROPOUT = 0.1


@dataclass(frozen=True)
class Trial:
    kind: str
    caught: bool
    named: bool
    # None if the cell has no comparison end to end, or fails that without a fault.
    caught_end_to_end: bool | None


@dataclass(frozen=True)
class Outcome:
    """Of one cell. The figures are from its run without a fault."""

    cell: Cell
    false_alarm: bool
    coverage: float
    resolution: float
    rewrites_checked: bool
    kernel_calls: int
    trials: list[Trial]


@dataclass(frozen=True)
class Unfinished:
    """A cell that raised, or whose process died."""

    cell: Cell
    why: str


def measure(job: Job, construct: Construct | None = None) -> Outcome | Unfinished:
    """Without a construct, the job names a built-in model."""
    use_fast_build(lambda: None)
    try:
        if construct:
            with open_cell(job, lambda job: construct.load()) as subject:
                return _inject_faults(job.cell, subject)
        with open_cell(job) as subject:
            if job.cell.config.training:
                _let_dropout_drop(subject.model)
            return _inject_faults(job.cell, subject)
    except CheckEnded as ended:
        return Unfinished(job.cell, f"{ended.result.status}: {ended.result.reason}")
    except Exception as error:
        traceback.print_exc()
        return Unfinished(job.cell, describe_error(error))


def _let_dropout_drop(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d) and module.p:
            module.p = _DROPOUT


def _inject_faults(cell: Cell, subject: Subject) -> Outcome:
    check = prepare_strict(subject, SharedRuns())
    wrappers, compiler = Wrappers(), check.compiler()
    with wrappers.collecting(), compiler.active():
        injector = _Injector(cell, check, check.run_compiled(compiler))
        clean = injector.without_fault
        trials = [
            trial
            for kind, count in _FAULTS[cell.config.mode].items()
            for trial in itertools.islice(injector.damaged(kind, wrappers, compiler), count)
        ]
    trials += itertools.islice(injector.rewritten(), 1)
    custom_calls = sum(map(count_custom_calls, wrappers.sources))
    trials += itertools.islice(injector.miswritten(custom_calls), _WRONG_ARGUMENTS)
    report = clean.kernels
    coverage, resolution = report.coverage or 0.0, report.resolution or 0.0
    figures = f"coverage {coverage:.3f}, resolution {resolution:.2%}"
    alarms = [each.sentence for each in (report.finding, *clean.mismatches[:1]) if each]
    caught = f"{sum(trial.caught for trial in trials)} of {len(trials)}"
    print(f"{cell.id}: {caught}; {figures}", *report.notes, *alarms, sep="\n  ", file=sys.stderr)
    return Outcome(
        cell,
        clean.fails,
        coverage,
        resolution,
        report.rewrites_checked,
        len(wrappers.sites),
        trials,
    )


@dataclass(frozen=True)
class _Injector:
    """Each of its generators plants one fault after another, and yields those that took effect."""

    cell: Cell
    check: StrictCheck
    clean: CompiledRun

    @property
    def draws_as_eager(self) -> bool:
        return bool(self.check.subject.options.inductor_config.get("fallback_random", True))

    @functools.cached_property
    def without_fault(self) -> Comparison:
        return self.judge(self.clean)

    def judge(self, run: CompiledRun) -> Comparison:
        return (
            self.check.compare(run) if self.draws_as_eager else Comparison([], kernels=run.kernels)
        )

    def damaged(self, kind: str, wrappers: Wrappers, compiler: Compiler) -> Iterator[Trial]:
        # Under emulation, the external kernels are the CPU's, and have a table of their own.
        sites = [site for site in wrappers.sites if site.is_tritons or not self.cell.config.emulate]
        for damage in kernel_faults.damages(sites, kind, f"{self.cell.id} {kind}"):
            wrappers.damage, site, known = damage, damage.site, len(set(wrappers.sources))
            try:
                run = self.check.run_compiled(compiler)
            except CheckEnded as ended:
                # A wrong index can make a later kernel raise, which fails the cell too.
                if not damage.done or ended.result.status is not Status.FAIL_TO_RUN:
                    raise
                named = ended.result.kernel == site.kernel
                yield Trial(kind, True, named, True if self.draws_as_eager else None)
                continue
            if damage.done:
                where = f"{damage.kind} at {site.file}:{site.line}"
                yield self._trial(kind, where, run, {site.kernel})
            elif len(set(wrappers.sources)) > known:
                raise RuntimeError("each run compiles another wrapper, so no fault can be planted")

    def rewritten(self) -> Iterator[Trial]:
        for attempt in range(_ATTEMPTS):
            wrappers, compiler = Wrappers(), self.check.compiler()
            fault = kernel_faults.rewriting(self.cell.id, attempt)
            with wrappers.collecting(), compiler.active(), fault:
                run = self.check.run_compiled(compiler)
            if self._is_changed(run):
                kernels = kernel_faults.rewritten_kernels(wrappers.sources)
                yield self._trial(REWRITE, REWRITE, run, kernels)

    def miswritten(self, calls: int) -> Iterator[Trial]:
        first = random.Random(self.cell.id).getrandbits(16)
        for number in range(first, first + _ATTEMPTS) if calls else ():
            compiler = self.check.compiler()
            with compiler.active(), kernel_faults.miswriting(number % calls, number) as kernels:
                run = self.check.run_compiled(compiler)
            if kernels and self._is_changed(run):
                yield self._trial(WRONG_ARGUMENT, WRONG_ARGUMENT, run, kernels)

    def _is_changed(self, run: CompiledRun) -> bool:
        """A fault in a branch that is not taken, for one, leaves every bit as it was."""
        found = first_different_bits(self.clean.observation, run.observation, "rerun", "")
        return found is not None

    def _trial(self, kind: str, where: str, run: CompiledRun, kernels: set[str]) -> Trial:
        found = self.judge(run)
        finding = found.kernels.finding
        named = finding is not None and finding.kernel in kernels
        if not named:
            said = finding.sentence if finding else "nothing"
            print(f"  {self.cell.id}: for {where}, in {kernels}, it found {said}", file=sys.stderr)
        # What fails without the fault too has not caught it.
        clean = self.without_fault
        end_to_end = (
            bool(found.mismatches) if self.draws_as_eager and not clean.mismatches else None
        )
        alarm = clean.kernels.finding
        is_new = finding is not None and (alarm is None or finding.sentence != alarm.sentence)
        return Trial(kind, is_new or bool(end_to_end), named and is_new, end_to_end)


def print_table(cells: Sequence[Outcome | Unfinished]) -> None:
    outcomes = [each for each in cells if isinstance(each, Outcome)]
    groups: dict[str, list[Trial]] = {}
    for name_of in (lambda o, t: t.kind, lambda o, t: o.cell.config.mode, lambda o, t: "all"):
        for outcome in outcomes:
            for trial in outcome.trials:
                groups.setdefault(name_of(outcome, trial), []).append(trial)
    print_header("fault", "injected", "caught", "right kernel named", "caught end to end")
    for name, trials in groups.items():
        columns = zip(*((t.caught, t.named, t.caught_end_to_end) for t in trials), strict=True)
        print_row(name, len(trials), *map(_share, columns))
    if outcomes:
        print(
            f"\nWithout a fault: {sum(o.false_alarm for o in outcomes)} of {len(outcomes)} cells"
            f" fail. The lowest coverage is {min(o.coverage for o in outcomes):.3f},"
            f" and the worst resolution {max(o.resolution for o in outcomes):.2%}."
            f" All rewrites were checked in {sum(o.rewrites_checked for o in outcomes)}."
        )
    for each in cells:
        if isinstance(each, Unfinished):
            print(f"FAILED, and not counted above: {each.cell.id}: {each.why}")


def print_cells(cells: Sequence[Outcome | Unfinished]) -> None:
    figures = "kernel calls", "coverage", "rewrites checked", "false alarm", "caught", "named"
    print_header("model", "configuration", *figures)
    for each in cells:
        names = each.cell.model, each.cell.config.name
        if isinstance(each, Unfinished):
            print_row(*names, *["failed"] * len(figures))
            continue
        answers = ("yes" if it else "no" for it in (each.rewrites_checked, each.false_alarm))
        scores = [t.caught for t in each.trials], [t.named for t in each.trials]
        counts = (f"{sum(score)} of {len(score)}" for score in scores)
        print_row(*names, each.kernel_calls, f"{each.coverage:.3f}", *answers, *counts)


def _share(answers: Sequence[bool | None]) -> str:
    known = [answer for answer in answers if answer is not None]
    count = f"{sum(known)}" if len(known) == len(answers) else f"{sum(known)} of {len(known)}"
    return f"{count} ({sum(known) / len(known):.0%})" if known else "not compared"
