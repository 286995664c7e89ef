"""Tries variations: prepares each as a check of its own, and runs it through a compiler."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from ...compiler import dynamo
from ...core.failure import FailureKind, Phase
from ...core.result import Result, Status
from ...core.variation import RESIZED, Variation
from ...kernels.report import KernelReport
from ...tensors.leaves import tensors_in
from ..compare.verdict import with_comparison
from ..phases import Announce, CheckEnded, Evidence, phase
from ..ranks.agreement import first_failure, from_each_rank, on_any_rank, on_every_rank
from ..runs.compilation import Compiler
from ..runs.eager import run_once
from ..runs.sharing import SharedRuns
from ..strict import StrictCheck, prepare_strict
from ..subject import Subject
from ..twins import with_twins_report
from .changes import EXPANDED, REVERSED, SHARING, VALUES, varied
from .conditioning import cannot_be_judged, explains, is_ill_conditioned
from .screening import Screen

# Eager may run this many times the operators of the given calls on a variation, and some more.
_MOST_WORK = 100
_SPARE_OPERATORS = 10_000

# Told each variation before it is tried, and None at the end, so that a crash can be blamed on it.
NoteVariation = Callable[[Variation | None], None]


class Fate(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    REFUSED = enum.auto()
    ILL_CONDITIONED = enum.auto()
    NEEDS_A_GRAPH = enum.auto()


@dataclass(frozen=True)
class Trial:
    variation: Variation
    fate: Fate
    # These are for one that failed.
    result: Result = field(default_factory=lambda: Result(Status.PASS))
    evidence: Evidence = field(default_factory=Evidence)


@dataclass(frozen=True)
class Bench:
    """What all trials of one exploration share. `plain` is the result for the given calls."""

    given: Subject
    plain: Result
    announce: Announce
    note_variation: NoteVariation
    # What the kernel check made of each variation that passed.
    kernel_reports: list[KernelReport] = field(default_factory=list)

    @functools.cached_property
    def usual_operators(self) -> int | None:
        """How many eager runs on the given calls. None if the model does not run under a screen."""
        screen = Screen()
        return screen.count if run_once(self.given, watch=screen) else None

    def accepts(self, variation: Variation) -> bool:
        """Whether eager runs it. On an accelerator, an index out of range would end the process."""
        self.note_variation(variation)
        self.announce(Phase.EAGER)
        host = torch.device("cpu") if self.given.device.type.is_accelerator else None
        has_indices = any(not t.is_floating_point() for _, t in tensors_in(self.given.calls))
        screen = None
        if (usual := self.usual_operators) is not None:
            screen = Screen(_SPARE_OPERATORS + _MOST_WORK * usual * len(variation.calls))
        ran = run_once(varied(self.given, variation), host if has_indices else None, screen)
        return on_every_rank("eager accepts it", ran and not (screen and screen.has_refused))

    @contextlib.contextmanager
    def session(self) -> Iterator["Session"]:
        with contextlib.ExitStack() as active:
            yield Session(self, active)

    def try_alone(self, variation: Variation, with_twin: bool = False) -> Trial:
        with self.session() as session:
            return session.attempt(variation, with_twin=with_twin)

    def prepare(self, variation: Variation) -> StrictCheck | Fate:
        # On an accelerator, sizes are screened too, as an index may then be out of range.
        risky = {RESIZED} if self.given.device.type.is_accelerator else set()
        risky |= (VALUES.keys() - {REVERSED}) | SHARING.keys() | EXPANDED.keys()
        if any(change.how in risky for change in variation.changes) and not self.accepts(variation):
            return Fate.REFUSED
        try:
            check = prepare_strict(varied(self.given, variation), SharedRuns(), self.announce)
        except CheckEnded as ended:
            if ended.result.status is Status.INFRA_ERROR:
                raise
            unsteady = on_any_rank("unsteady", ended.result.status is Status.EAGER_TWO_RUNS_DIFFER)
            return Fate.ILL_CONDITIONED if unsteady else Fate.REFUSED
        check.noise.gives_resolution = False
        is_hopeless = on_any_rank("it cannot be judged", cannot_be_judged(check, self.plain))
        return Fate.ILL_CONDITIONED if is_hopeless else check


class Session:
    """One fresh compiler, whose graphs serve several variations. Each has a fresh model."""

    def __init__(self, bench: Bench, active: contextlib.ExitStack) -> None:
        self._bench = bench
        self._active = active
        self.compiler: Compiler | None = None
        # The calls that made its graphs. A later variation may fail only after those.
        self.history: list[Variation] = []

    @property
    def graphs(self) -> int:
        """Of all ranks together."""
        return sum(from_each_rank("graphs", self.compiler.census.graphs)) if self.compiler else 0

    def attempt(
        self, variation: Variation, may_compile: bool = True, with_twin: bool = False
    ) -> Trial:
        """A twin needs a compiler of its own, and so ends the session."""
        bench = self._bench
        bench.note_variation(variation)
        check = bench.prepare(variation)
        if isinstance(check, Fate):
            return Trial(variation, check)
        if self.compiler is None:
            self.compiler = check.compiler()
            self._active.enter_context(self.compiler.active())
        bench.note_variation(self.after_history(variation))
        graphs = self.graphs
        limit: contextlib.AbstractContextManager[list[BaseException]] = (
            contextlib.nullcontext([]) if may_compile else dynamo.without_new_graphs()
        )
        try:
            with limit as missed, phase(bench.announce, Phase.COMPILED, Status.FAIL_TO_RUN):
                run = check.run_compiled(self.compiler)
        except CheckEnded as ended:
            failure = ended.result.failure
            at_limit = failure and failure.kind is FailureKind.RECOMPILE_LIMIT
            if on_any_rank("a missing graph", missed or at_limit):
                return Trial(variation, Fate.NEEDS_A_GRAPH)
            # The user's own mark_dynamic may forbid the variation.
            if on_any_rank("a constraint", "ConstraintViolationError" in ended.result.error_text):
                return Trial(variation, Fate.REFUSED)
            if not ended.result.status.recordable:
                raise
            first = first_failure("what a variation raised", ended.result) or ended.result
            return Trial(variation, Fate.FAILED, first, Evidence(ended.error))
        if on_any_rank("a missing graph", missed):
            return Trial(variation, Fate.NEEDS_A_GRAPH)
        if with_twin:
            self._active.close()
            run = with_twins_report(check, run)
        bench.announce(Phase.COMPARING)
        comparison = check.compare(run)
        fails, wrong = on_any_rank("a variation fails", comparison.fails), None
        if fails and not explains(check, run, comparison, bench.plain):
            wrong = with_comparison(Result(Status.PASS), comparison) if comparison.fails else None
        if result := first_failure("a variation", wrong):
            evidence = Evidence(None, comparison.first_wrong_values, comparison.kernels)
            return Trial(variation, Fate.FAILED, result, evidence)
        if self.graphs > graphs:
            self.history.append(variation)
        if fails or on_any_rank("ill-conditioned", is_ill_conditioned(check, bench.plain)):
            return Trial(variation, Fate.ILL_CONDITIONED)
        bench.kernel_reports.append(run.kernels)
        return Trial(variation, Fate.PASSED)

    def after_history(self, variation: Variation) -> Variation:
        calls = tuple(call for each in (*self.history, variation) for call in each.calls)
        return dataclasses.replace(variation, calls=calls)
