"""What the kernel check catches of faults in Inductor's real output, and what end to end does."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks import kernel_faults
from benchmarks.kernel_faults import BACKWARD, OFF, REWRITE, WRONG_ELEMENT, WRONG_TAIL, Wrappers
from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy.check.compare.comparison import Comparison
from pytest_inductor_accuracy.check.runs.sharing import SharedRuns
from pytest_inductor_accuracy.check.strict import StrictCheck, prepare_strict
from pytest_inductor_accuracy.child.cells import open_cell
from pytest_inductor_accuracy.compiler.fast_build import use_fast_build
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.job import Job

# How many kernel calls of each model get each fault. Each cell also gets one wrong rewrite.
_FAULTS = {
    "inference": {OFF: 3, WRONG_ELEMENT: 3, WRONG_TAIL: 3},
    "training": {OFF: 1, WRONG_ELEMENT: 1, WRONG_TAIL: 1, BACKWARD: 3},
}


@dataclass(frozen=True)
class Trial:
    kind: str
    caught: bool
    named: bool
    caught_end_to_end: bool


@dataclass(frozen=True)
class Outcome:
    """Of one cell. The figures are from its run without a fault."""

    cell: Cell
    false_alarm: bool
    coverage: float
    resolution: float
    trials: list[Trial]


def inject_faults(cell: Cell) -> Outcome:
    use_fast_build(lambda: None)
    with open_cell(Job(cell)) as subject:
        check = prepare_strict(subject, SharedRuns())
        wrappers, compiler = Wrappers(), check.compiler()
        with wrappers.collecting(), compiler.active():
            clean = check.compare(check.run_compiled(compiler))

            def damaged(kind: str) -> Iterator[Trial]:
                for damage in kernel_faults.damages(wrappers.sites, kind, f"{cell.id} {kind}"):
                    wrappers.damage = damage
                    found = check.compare(check.run_compiled(compiler))
                    if damage.done:
                        where = f"{damage.kind} at {damage.site.file}:{damage.site.line}"
                        yield _trial(cell, kind, where, found, {damage.site.kernel})

            counts = _FAULTS[cell.config.mode].items()
            trials = [t for kind, count in counts for t in itertools.islice(damaged(kind), count)]
        trials.append(_rewritten(cell, check))
    report = clean.kernels
    outcome = Outcome(cell, clean.fails, report.coverage or 0.0, report.resolution or 0.0, trials)
    figures = f"coverage {outcome.coverage:.3f}, resolution {outcome.resolution:.2%}"
    remarks = [*report.notes, *([report.finding.sentence] if report.finding else [])]
    caught = f"{sum(trial.caught for trial in trials)} of {len(trials)}"
    print(f"{cell.id}: {caught}; {figures}", *remarks, sep="\n  ", file=sys.stderr)
    return outcome


def print_table(outcomes: Sequence[Outcome]) -> None:
    groups: dict[str, list[Trial]] = {}
    for name_of in (lambda o, t: t.kind, lambda o, t: o.cell.config.mode, lambda o, t: "all"):
        for outcome in outcomes:
            for trial in outcome.trials:
                groups.setdefault(name_of(outcome, trial), []).append(trial)
    print_header("fault", "injected", "caught", "right kernel named", "caught end to end")
    for name, trials in groups.items():
        columns = zip(*((t.caught, t.named, t.caught_end_to_end) for t in trials), strict=True)
        print_row(name, len(trials), *(f"{sum(c)} ({sum(c) / len(c):.0%})" for c in columns))
    print(
        f"\nWithout a fault: {sum(o.false_alarm for o in outcomes)} of {len(outcomes)} cells fail."
        f" The lowest coverage is {min(o.coverage for o in outcomes):.3f},"
        f" and the worst resolution {max(o.resolution for o in outcomes):.2%}."
    )


def _rewritten(cell: Cell, check: StrictCheck) -> Trial:
    wrappers, compiler = Wrappers(), check.compiler()
    with wrappers.collecting(), compiler.active(), kernel_faults.rewriting(cell.id):
        found = check.compare(check.run_compiled(compiler))
    kernels = kernel_faults.rewritten_kernels(wrappers.sources)
    return _trial(cell, REWRITE, REWRITE, found, kernels)


def _trial(cell: Cell, kind: str, where: str, found: Comparison, kernels: set[str]) -> Trial:
    finding = found.kernels.finding
    named = finding is not None and finding.kernel in kernels
    if not named:
        said = finding.sentence if finding else "nothing"
        print(f"  {cell.id}: for {where}, in {kernels}, it found {said}", file=sys.stderr)
    return Trial(kind, found.fails, named, bool(found.mismatches))
