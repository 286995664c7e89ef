"""The steps that a strategy is made of, and the account of what they have tried and spent."""

import functools
import itertools
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...compiler.guards import sizes_at_bounds
from ...core.result import Status
from ...core.variation import Call, Change, Exploration, Place, Variation
from ..ranks.agreement import from_each_rank, on_every_rank
from .changes import DTYPE_ENDS, EXTREMES, changeable_tensors
from .sizes import Changes, Sizes, in_turn
from .trials import Bench, Fate, Session, Trial


@dataclass(frozen=True)
class Budget:
    """Counts alone, so that no verdict depends on the speed of the machine."""

    # The number of variations that may compile.
    compilations: int
    # For each graph.
    sizes: int
    values: int
    # How large the inputs may become, all together.
    elements: int


class Search:
    """Stops at a wrong value on ordinary inputs. Until then it keeps the most serious failure."""

    def __init__(self, bench: Bench, budget: Budget) -> None:
        self.bench = bench
        self.budget = budget
        # The number of weights goes into the seed, so that a suite's models get different draws.
        weights = count_weights(bench)
        self.draw = random.Random(f"{bench.given.options.seed} {weights}")
        self.tensors = changeable_tensors(bench.given.calls[0])
        self.accepts = functools.cache(lambda changes: bench.accepts(single(changes)))
        self.sizes = Sizes(self.tensors, self.accepts, budget.elements)
        self.record = Exploration()
        # The trial, and its variation after the calls that its graphs were compiled for.
        self.failure: tuple[Trial, Variation] | None = None
        # Sizes and values that took another way through the model than their graph's.
        self.beyond_guards: list[Variation] = []
        self._settled: set[Variation] = set()
        self._left_out: set[Variation] = set()

    @property
    def is_over(self) -> bool:
        return self.failure is not None and _gravity(self.failure[0]) == (True, True)

    @property
    def can_compile(self) -> bool:
        return not self.is_over and self.record.compilations < self.budget.compilations

    def leave_out(self, variations: Iterable[Variation]) -> None:
        self._left_out.update(variations)
        self.record.left_out = len(self._left_out - self._settled)

    def attempt(self, session: Session, variation: Variation, may_compile: bool = True) -> bool:
        """Whether it was tried now, and passed."""
        if variation in self._settled:
            return False
        if self.is_over or (may_compile and not self.can_compile):
            self.leave_out([variation])
            return False
        graphs = session.graphs
        trial = session.attempt(variation, may_compile)
        self.record.compilations += session.graphs > graphs
        if trial.fate is Fate.NEEDS_A_GRAPH:
            self.leave_out([variation])
        else:
            self._settle(variation, trial.fate)
        graver = not self.failure or _gravity(trial) > _gravity(self.failure[0])
        if trial.fate is Fate.FAILED and graver:
            self.failure = trial, session.after_history(variation)
        return trial.fate is Fate.PASSED

    def try_sizes(self, session: Session, opening: Variation, sizes: Sizes) -> list[Changes]:
        """On the symbolic graph that `opening` has compiled. Returns the calls that passed."""
        assert session.compiler
        base, passed, tries = opening.calls[0].changes, [], 0
        own = sizes_at_bounds(session.compiler.census.shape_environments)
        bounds: dict[int, set[int]] = defaultdict(set)
        for found in from_each_rank("bounds", [(size, sorted(own[size])) for size in own]):
            for size, beside in found:
                bounds[size].update(beside)
        wanted = in_turn(
            sizes.mixed(self.draw),
            sizes.at_bounds(base, bounds),
            [*sizes.neighbours(), *sizes.uniform()],
            sizes.singly(),
        )
        pending = deque(dict.fromkeys(sizes.affordable(_instead_of(base, w)) for w in wanted))
        while pending and tries < self.budget.sizes and not self.is_over:
            changes = self.fitted(pending.popleft())
            variation = single(
                _instead_of([c for c in base if not c.size], changes), opening.symbolic
            )
            if not changes or variation in self._settled:
                continue
            tries += 1
            if self.attempt(session, variation, may_compile=False):
                passed.append(variation.calls[0].changes)
            elif variation not in self._settled:
                self.beyond_guards.append(variation)
        self.leave_out(single(changes, opening.symbolic) for changes in pending)
        return passed

    def try_values(self, session: Session, opening: Variation, values: Sequence[Changes]) -> None:
        """On the graph that `opening` has compiled."""
        base = opening.calls[0].changes
        if base or opening.symbolic:
            values = [changes for changes in values if changes[0].how not in EXTREMES]
        wanted = (single((*base, *changes), opening.symbolic) for changes in self._safe(values))
        for variation in itertools.islice(wanted, self.budget.values):
            self.attempt(session, variation, may_compile=False)
            if not base and variation not in self._settled:
                self.beyond_guards.append(variation)
        self.leave_out(wanted)

    def fitted(self, changes: Changes) -> Changes:
        """Those of these sizes that are affordable, and that eager accepts."""
        wanted = self.sizes.affordable(changes)
        fitted = self.sizes.fitted(wanted)
        if wanted and not fitted and single(wanted) not in self._settled:
            self._settle(single(wanted), Fate.REFUSED)
        return fitted

    def _settle(self, variation: Variation, fate: Fate) -> None:
        record = self.record
        dropped = {Fate.REFUSED: record.refused, Fate.ILL_CONDITIONED: record.ill_conditioned}
        dropped.get(fate, record.tried).append(str(variation))
        self._settled.add(variation)
        self.leave_out(())

    def _safe(self, values: Iterable[Changes]) -> Iterable[Changes]:
        """Outside a graph, Python may loop or allocate by an integer, so none may be huge."""

        def is_huge(change: Change) -> bool:
            return change.how == DTYPE_ENDS and self.tensors[change.inputs[0]].element_size() > 1

        plain, program = self.bench.plain, self.bench.given.workload.program
        is_whole = plain.compiled_share == 1 and not (plain.graph_break_reasons or program)
        if on_every_rank("all is in one graph", is_whole):
            return values
        return filter(None, (tuple(itertools.filterfalse(is_huge, each)) for each in values))


def count_weights(bench: Bench) -> int:
    """On the rank that has the most."""
    own = sum(weight.numel() for weight in bench.given.model.parameters())
    return max(from_each_rank("the number of weights", own))


def single(changes: Changes, symbolic: tuple[Place, ...] = ()) -> Variation:
    return Variation((Call(changes),), symbolic)


def _gravity(trial: Trial) -> tuple[bool, bool]:
    """A wrong value is graver than an error, and ordinary inputs are graver than extreme ones."""
    is_ordinary = all(change.how not in EXTREMES for change in trial.variation.changes)
    return trial.result.status is Status.FAIL_ACCURACY, is_ordinary


def _instead_of(base: Sequence[Change], sizes: Changes) -> Changes:
    """The new sizes, and the rest of `base`."""
    replaced = {change.places for change in sizes}
    return (*sizes, *(change for change in base if change.places not in replaced))
