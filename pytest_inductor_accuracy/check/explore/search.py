"""Chooses the variations to try within a budget, and reports the first fault that they show.

Compiling is what costs. So the variations go in rounds. Each starts a fresh compiler on one call,
and then tries others that the graph for that call accepts as it is.
"""

import dataclasses
import functools
import itertools
import random
from collections import deque
from collections.abc import Iterable, Sequence

from pytest_inductor_accuracy.check.compare.comparison import Comparison
from pytest_inductor_accuracy.check.explore import candidates
from pytest_inductor_accuracy.check.explore.changes import DTYPE_ENDS, changeable_tensors
from pytest_inductor_accuracy.check.explore.shrinking import shrink
from pytest_inductor_accuracy.check.explore.sizes import Changes, Sizes, in_turn
from pytest_inductor_accuracy.check.explore.trials import Bench, Fate, NoteVariation, Session, Trial
from pytest_inductor_accuracy.check.phases import Announce, Evidence
from pytest_inductor_accuracy.check.subject import Subject
from pytest_inductor_accuracy.core.result import WEAK, Result, Status
from pytest_inductor_accuracy.core.variation import Call, Exploration, Place, Variation
from pytest_inductor_accuracy.tensors.guards import sizes_at_bounds

# What one share of the budget buys. The last two are for each round.
_COMPILATIONS = 3
_SIZES = 5
_VALUES = 2
# A built-in model has one share, since a suite has many models. A user's own has as many as its
# operators go into this number, so that a small one is explored thoroughly.
_OPERATORS_TO_SHARE = 600
_MOST_SHARES = 12
# With fewer shares, one round must serve for both the symbolic sizes and the order of calls.
_SHARES_FOR_A_STATIC_ROUND = 3
# The inputs may grow by this factor, or for a model with few weights to this many elements.
_MOST_GROWTH = 3
_FEW_WEIGHTS = 1 << 20
_MOST_ELEMENTS_IF_SMALL = 1 << 17


def explore(
    subject: Subject,
    plain: Result,
    announce: Announce,
    note_variation: NoteVariation,
    evidence: Evidence,
) -> Result:
    """`plain` is the pass on the given calls. A failure keeps its counts, which rows may store."""
    bench = Bench(subject, plain, announce, note_variation)
    search = _Search(bench)
    search.run()
    notes, result = [str(search.record)], plain
    if not search.record.tried:
        notes.append(f"{WEAK}no variation of the calls could be tried")
    if search.failure:
        found, after_history = search.failure
        if (simplest := shrink(found, after_history, bench.try_alone)) is None:
            simplest = dataclasses.replace(found, variation=after_history)
            notes.append("the trigger did not fail again with a fresh compiler, and was not shrunk")
        evidence.error, evidence.values = simplest.evidence.error, simplest.evidence.values
        result = _with_failure(plain, simplest)
    note_variation(None)
    return dataclasses.replace(result, notes=[*result.notes, *notes], exploration=search.record)


def name_added_calls(subject: Subject, result: Result, comparison: Comparison) -> Result:
    """A plain check repeats the given calls by itself. If only a repetition fails, that is why."""
    workload, given = subject.workload, 1 + len(subject.workload.more_inputs)
    if workload.program or subject.config.shape == "dynamic" or not comparison.mismatches:
        return result
    count = comparison.mismatches[0].key[0] + 1
    calls = tuple(Call(given=number % given) for number in range(count))
    return result.triggered_by(Variation(calls)) if count > given else result


def _with_failure(plain: Result, trial: Trial) -> Result:
    names = ("status", "reason", "detail", "margin", "error", "noise", "kernel", "kernel_source")
    notes = [note for note in (*plain.notes, *trial.result.notes) if not note.startswith(WEAK)]
    fields = {name: getattr(trial.result, name) for name in names}
    failed = dataclasses.replace(plain, notes=list(dict.fromkeys(notes)), **fields)
    return failed.triggered_by(trial.variation)


class _Search:
    """`run` fills in `record` and `failure`. Only a wrong value ends it early."""

    def __init__(self, bench: Bench) -> None:
        subject = self._subject = bench.given
        self._bench = bench
        self._draw = random.Random(subject.options.seed)
        self._tensors = changeable_tensors(subject.calls[0])
        self._shares = _shares(subject, bench.plain)
        accepts = functools.cache(lambda changes: bench.accepts(Variation((Call(changes),))))
        self._sizes = Sizes(self._tensors, accepts, self._most_elements())
        self._values = itertools.cycle(
            self._drawn(self._safe(candidates.values_of_all(self._tensors))) or [()]
        )
        self._value_count = min(
            _VALUES * self._shares, len(candidates.values_of_all(self._tensors))
        )
        # Sizes that the symbolic graphs so far have not accepted, each with its marks.
        self._beyond_guards: deque[Variation] = deque()
        self._seen: set[Variation] = set()
        self.record = Exploration()
        # The trial, and its variation after the calls that its graphs were compiled for.
        self.failure: tuple[Trial, Variation] | None = None

    def run(self) -> None:
        has_static_round = self._shares >= _SHARES_FOR_A_STATIC_ROUND or not self._sizes.axes
        if has_static_round:
            self._static_round()
        if self._sizes.axes:
            self._symbolic_round(with_order=not has_static_round)
        static_sizes = [
            *in_turn(self._sizes.ones(), self._sizes.uniform(), self._sizes.neighbours())
        ]
        later = in_turn(
            [_single(changes) for changes in self._layouts],
            [_single(changes) for changes in map(self._sizes.affordable, static_sizes) if changes],
            self._beyond_guards,
        )
        for variation in dict.fromkeys(later):
            self._short_round(variation)

    @property
    def _is_over(self) -> bool:
        return self.failure is not None and self.failure[0].result.status is Status.FAIL_ACCURACY

    @property
    def _may_compile(self) -> bool:
        return self.record.compilations < _COMPILATIONS * self._shares

    def _static_round(self) -> None:
        with self._bench.session() as session:
            if not self._try(
                session, Variation(candidates.repeated(self._subject, self._tensors, ()))
            ):
                return
            self._try_values(session, _single(()))
            singly = self._safe(candidates.values_of_one(self._tensors))
            # A graph must not accept a layout that it cannot handle.
            for changes in (
                *singly[: _SIZES * self._shares],
                *self._layouts[: _SIZES * self._shares],
            ):
                self._try(session, _single(changes), may_compile=False, retried=True)
            for calls in candidates.switches(self._subject, ()):
                self._try(session, Variation(calls))
            if others := list(filter(None, map(self._fitted, self._sizes.neighbours()))):
                self._try(session, Variation(candidates.back_and_forth((), others[:2])))

    def _symbolic_round(self, with_order: bool) -> None:
        sizes, base = self._sizes, self._sizes.above_one()
        marks = tuple(place for axis in sizes.axes for place in axis.places)
        with self._bench.session() as session:
            if not self._try(session, _single(base, marks)):
                return
            assert session.compiler
            bounds = sizes_at_bounds(session.compiler.census.shape_environments)
            wanted = in_turn(
                sizes.at_bounds(base, bounds),
                sizes.mixed(self._draw),
                [*sizes.neighbours(), *sizes.uniform()],
                sizes.singly(),
            )
            passed = self._try_sizes(session, base, marks, wanted)
            self._try_values(session, _single(passed[-1] if passed else base, marks))
            order = (
                candidates.back_and_forth(base, passed[:2])
                if passed
                else candidates.repeated(self._subject, self._tensors, base)
            )
            self._try(session, Variation(order, marks))
            if with_order:
                calls = self._draw.choice(list(candidates.switches(self._subject, base)))
                self._try(session, Variation(calls, marks))

    def _try_sizes(
        self, session: Session, base: Changes, marks: tuple[Place, ...], wanted: Iterable[Changes]
    ) -> list[Changes]:
        """Returns those that passed. An axis that they leave alone keeps its size from `base`."""
        passed: list[Changes] = []
        completed = (
            self._sizes.affordable(
                (*(b for b in base if all(b.places != c.places for c in changes)), *changes)
            )
            for changes in wanted
        )
        pending = deque(dict.fromkeys(filter(None, completed)))
        tries = 0
        while pending and tries < _SIZES * self._shares and not self._is_over:
            variation = _single(self._fitted(pending.popleft()), marks)
            if not variation.changes or variation in self._seen:
                continue
            tries += 1
            if self._try(session, variation, may_compile=False, retried=True):
                passed.append(variation.calls[0].changes)
            elif variation not in self._seen:
                self._beyond_guards.append(variation)
        self.record.left_out += len(pending)
        return passed

    def _short_round(self, variation: Variation) -> None:
        if self._is_over or not self._may_compile:
            self.record.left_out += 1
            return
        changes = variation.calls[0].changes
        if changes[0].size and not (changes := self._fitted(changes)):
            return
        opening = _single(changes, variation.symbolic)
        with self._bench.session() as session:
            if self._try(session, opening):
                self._try_values(session, opening)
                if self._shares > 1:  # The graph for this call must not be wrong for the given one.
                    back = Variation((*opening.calls, Call()), opening.symbolic)
                    self._try(session, back, may_compile=False, retried=True)

    def _try_values(self, session: Session, opening: Variation) -> None:
        for changes in itertools.islice(self._values, self._value_count):
            variation = _single((*opening.calls[0].changes, *changes), opening.symbolic)
            self._try(session, variation, may_compile=False)

    def _try(
        self,
        session: Session,
        variation: Variation,
        may_compile: bool = True,
        retried: bool = False,
    ) -> bool:
        """Whether it passed. With `retried`, it is not left out for good if it needs a graph."""
        if variation in self._seen:
            return False
        if self._is_over or (may_compile and not self._may_compile):
            self.record.left_out += 1
            return False
        graphs = session.graphs
        trial = session.attempt(variation, may_compile)
        self.record.compilations += session.graphs > graphs
        if trial.fate is Fate.NEEDS_A_GRAPH:
            self.record.left_out += not retried
            return False
        self._seen.add(variation)
        lists = {
            Fate.REFUSED: self.record.refused,
            Fate.ILL_CONDITIONED: self.record.ill_conditioned,
        }
        lists.get(trial.fate, self.record.tried).append(str(variation))
        wrong = trial.result.status is Status.FAIL_ACCURACY
        if trial.fate is Fate.FAILED and (wrong or not self.failure):
            self.failure = trial, session.after_history(variation)
        return trial.fate is Fate.PASSED

    def _fitted(self, changes: Changes) -> Changes:
        wanted = self._sizes.affordable(changes)
        fitted = self._sizes.fitted(wanted)
        if wanted and not fitted:
            self.record.refused.append(str(_single(wanted)))
        return fitted

    @functools.cached_property
    def _layouts(self) -> list[Changes]:
        together, sharing = (
            candidates.layouts_of_all(self._tensors),
            candidates.sharing(self._tensors),
        )
        if self._shares == 1:
            return self._drawn([*together, *sharing])
        singly = candidates.layouts_of_one(self._tensors)
        return list(dict.fromkeys([*in_turn(singly[::2], sharing, singly[1::2]), *together]))

    def _drawn(self, wanted: Sequence[Changes]) -> list[Changes]:
        """In a seeded order, if the budget is too small for all. Each seed then tries others."""
        return self._draw.sample(wanted, len(wanted)) if self._shares == 1 else list(wanted)

    def _safe(self, values: Iterable[Changes]) -> list[Changes]:
        """Where a graph breaks, Python may loop or allocate by an integer, so none may be huge."""
        if not self._bench.plain.graph_break_reasons:
            return list(values)
        kept = (
            tuple(
                c
                for c in changes
                if c.how != DTYPE_ENDS or self._tensors[c.inputs[0]].element_size() == 1
            )
            for changes in values
        )
        return list(filter(None, kept))

    def _most_elements(self) -> int:
        given = sum(tensor.numel() for tensor in self._tensors.values())
        is_small = sum(weight.numel() for weight in self._subject.model.parameters()) < _FEW_WEIGHTS
        return max(_MOST_GROWTH * given, _MOST_ELEMENTS_IF_SMALL * (is_small and self._shares > 1))


def _shares(subject: Subject, plain: Result) -> int:
    if not subject.options.is_users_own:
        return 1
    return max(
        1, min(_MOST_SHARES, _OPERATORS_TO_SHARE // max(1, plain.counters["calls_captured"]))
    )


def _single(changes: Changes, symbolic: tuple[Place, ...] = ()) -> Variation:
    return Variation((Call(changes),), symbolic)
