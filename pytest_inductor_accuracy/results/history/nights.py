"""Reads runs one at a time, and keeps of each result only what a history needs."""

import contextlib
import gc
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...core.notes import CautionKind, is_caution
from ...core.particulars import without_particulars
from ...core.plumbing.text import clip
from ...core.record import Record
from ...core.result import Status
from ..baseline import conditions_of, coverage_of
from ..causes import culprit_of, failure_title, lasting_cause, stage_at_fault
from ..findings import LOST, moment, plural
from ..folder import moved_aside
from ..saved import read_saved
from .runs import Run, by_name, find_runs

_WORDS_LIMIT = 300
_CONDITION_FIELDS = operator.attrgetter(
    *("platform", "seed", "inductor_config", "torch_config", "environment"),
    *("kernel_check", "stock_build", "own_options"),
)

Pairs = tuple[tuple[str, str], ...]
_Value = TypeVar("_Value", bound=Hashable)


class Trouble(NamedTuple):
    """Why a cell did not simply pass."""

    # The same on every night, and for every cell, that has this failure.
    cause: str
    words: str
    # The stage that a diagnosis found. Only some nights are diagnosed, so it is not in `cause`.
    stage: str = ""
    is_expected: bool = False
    passed_a_rerun: bool = False
    # The wrong operator, if that night's result names one.
    culprit: str = ""


class Sighting(NamedTuple):
    """One cell on one night. A lost cell has the status `infra_error`."""

    status: Status
    trouble: Trouble | None
    error: float | None = None
    noise: float | None = None
    conditions: Pairs = ()
    sources: Pairs = ()
    repro: str = ""
    coverage: float | None = None


@dataclass(frozen=True)
class Night:
    """One run, with its cells by their ids."""

    path: Path
    name: str
    started: datetime | None
    cells: dict[str, Sighting]
    outcomes: Counter[str]
    # Warnings that the run's results are incomplete or inconsistent.
    doubts: list[str]
    # The cells that --changed or --budget left out.
    left_out: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"{self.name} ({moment(self.started)})" if self.started else self.name


def read_nights(given: Sequence[Path]) -> list[Night]:
    """The oldest comes first. Results without a time are from older releases, and so go first."""
    runs, reader = find_runs(given), _Reader()
    uses = Counter(run.path.name for run in runs)
    with _without_garbage_collection():
        nights = [reader.read(r, r.path.name if uses[r.path.name] == 1 else "") for r in runs]
    if len(runs) == 1 and any(map(moved_aside, runs[0].folders)):
        nights[0].doubts.append("its shards hold earlier runs; pass one shard's folder to see them")
    return sorted(nights, key=lambda n: (bool(n.started), n.started or 0, by_name(n.path)))


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Results hold no reference cycles, and looking for cycles takes a sixth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class _Reader:
    """Stores equal values once, since nearly all of a night repeats the night before."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}
        self._last_conditions: tuple[object, Pairs] = None, ()

    def read(self, run: Run, name: str) -> Night:
        saved = read_saved(run.folders)
        # `folders` has the ids in the order of the records, which saves making each again.
        cells = {
            self._once(cell_id): self._sighting(record)
            for cell_id, record in zip(saved.folders, saved.records, strict=True)
        }
        lost = Sighting(Status.INFRA_ERROR, Trouble(LOST, LOST))
        cells |= {self._once(each): lost for each in saved.lost if "::" in each}
        doubts = [f"no result for {each}" for each in saved.lost if "::" not in each]
        if not saved.records:
            doubts.append("it has no result at all")
        if saved.conflicts:
            count = plural(len(saved.conflicts), "cell")
            doubts.append(f"its folders disagree on {count}, so the worst result is used")
        outcomes = Counter[str](record.outcome for record in saved.records)
        left_out = frozenset(self._once(c) for choice in saved.choices for c in choice.left_out)
        name = name or str(run.path)
        return Night(run.path, name, saved.started, cells, outcomes, doubts, left_out)

    def _sighting(self, record: Record) -> Sighting:
        result = record.result
        return Sighting(
            result.status,
            self._once(_trouble_of(record)),
            math.inf if math.isnan(result.error or 0) else result.error,
            result.noise,
            self._conditions(record),
            self._pairs(result.sources),
            self._once(record.repro),
            self._once(coverage_of(result)),
        )

    def _conditions(self, record: Record) -> Pairs:
        """Reuse the previous cell's conditions if they are equal, since formatting is slow."""
        if not record.platform:  # The cell never started.
            return ()
        fields = _CONDITION_FIELDS(record)
        if fields != self._last_conditions[0]:
            named = conditions_of(record)
            named["kernel_check"] = str(record.kernel_check)
            named["stock_build"] = str(record.stock_build)
            if record.own_options:
                named["own_options"] = " ".join(record.own_options)
            self._last_conditions = fields, self._pairs(named)
        return self._last_conditions[1]

    def _pairs(self, named: dict[str, str]) -> Pairs:
        known: Pairs | None = self._known.get(tuple(named.items()))
        return self._once(tuple(map(self._once, named.items()))) if known is None else known

    def _once(self, value: _Value) -> _Value:
        known: _Value = self._known.setdefault(value, value)
        return known


def _trouble_of(record: Record) -> Trouble | None:
    result = record.result
    # A pass counts as a failure if a count, such as its graph breaks, changed.
    if result.status is Status.PASS and not record.fails_by_counts:
        return None
    words = failure_title(record)
    passed = Status.PASS in result.reruns or any(
        is_caution(n, CautionKind.FLAKY) for n in result.notes
    )
    return Trouble(
        words if result.status is Status.PASS else lasting_cause(record),
        clip(words, _WORDS_LIMIT),
        without_particulars(stage_at_fault(result)),
        record.outcome == "xfailed",
        passed and result.status is not Status.PASS,
        culprit_of(result),
    )
