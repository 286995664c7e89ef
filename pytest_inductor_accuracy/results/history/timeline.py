"""One cell over all the nights: its flips, the trend of its error, and its episodes."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.results.baseline import has_grown
from pytest_inductor_accuracy.results.history.nights import Night, Sighting, Trouble

# A cell flickers if it goes back to an earlier state within this many nights.
_LONGEST_FLICKER = 2
# A flaky cell has broken for good if it fails on this many nights in a row, and for over twice as
# long as it ever did otherwise.
_SHORTEST_LASTING = 5
_STEADY_ERROR_FACTOR = 2
_NOT_RUN = Trouble("not in the run", "not in the run")


class Kind(enum.Enum):
    FAILURE = enum.auto()
    FLAKY = enum.auto()
    GROWTH = enum.auto()
    NO_VERDICT = enum.auto()


@dataclass(frozen=True)
class Episode:
    """Something that happened to one cell. Nights are counted from 0."""

    timeline: "Timeline"
    kind: Kind
    trouble: Trouble
    # The last night with a verdict before it, if there is one.
    before: int | None
    first: int
    last: int
    # The first night with a verdict after it. None if it has not ended.
    after: int | None = None

    @property
    def subject(self) -> tuple[str, str, str, bool]:
        """Episodes that have one subject, and begin on one night, are a single entry."""
        return self.kind.name, self.trouble.cause, self.trouble.stage, self.before is None


@dataclass(frozen=True)
class _Streak:
    """Verdicts in a row that have one cause, which is empty for passes."""

    cause: str
    nights: list[int]


class Timeline:
    """A night without a verdict is passed over: it neither begins nor ends a failure."""

    def __init__(self, cell_id: str, nights: Sequence[Night]) -> None:
        self.cell_id = cell_id
        self.sightings = [night.cells.get(cell_id) for night in nights]
        self.verdicts = {
            night: seen
            for night, seen in enumerate(self.sightings)
            if seen and seen.status.recordable
        }
        self._streaks = [
            _Streak(cause, list(members))
            for cause, members in itertools.groupby(self.verdicts, self._cause_on)
        ]

    @property
    def flips(self) -> int:
        """How often it went from passing to failing, or back."""
        return sum(not (a.cause and b.cause) for a, b in itertools.pairwise(self._streaks))

    @property
    def trend(self) -> str:
        errors = [seen.error for seen in self.verdicts.values() if seen.error is not None]
        if not errors:
            return "no error measured"
        is_current = self.verdicts[max(self.verdicts)].error is not None
        return f"error {_describe_trend(errors)}{'' if is_current else ', while it had one'}"

    def last_breakage(self, night: int) -> tuple[int, int] | None:
        """The last pass before a night on which it fails, and the failure that followed it."""
        earlier = [each for each in self.verdicts if each <= night]
        turns = (pair for pair in itertools.pairwise(earlier) if not self._cause_on(pair[0]))
        return max(turns, default=None)

    def episodes(self) -> list[Episode]:
        return [*self._failures(), *self._growth(), *self._lack_of_verdict()]

    def _cause_on(self, night: int) -> str:
        trouble = self.verdicts[night].trouble
        return trouble.cause if trouble else ""

    def _failures(self) -> Iterator[Episode]:
        by_cause: dict[str, list[int]] = defaultdict(list)
        for index, streak in enumerate(self._streaks):
            if streak.cause:
                by_cause[streak.cause].append(index)
        for cause, indices in by_cause.items():
            is_flaky = self._is_flaky(cause, indices)
            flaky = [i for i in indices if is_flaky and not self._is_lasting(i, indices)]
            yield from (self._episode(Kind.FAILURE, [i]) for i in indices if i not in flaky)
            if flaky:
                yield self._episode(Kind.FLAKY, flaky)

    def _is_flaky(self, cause: str, indices: Sequence[int]) -> bool:
        if any(trouble.passed_a_rerun for i in indices for trouble in self._troubles(i)):
            return True
        streaks = self._streaks
        flickers = [
            (before, brief, after)
            for before, brief, after in zip(streaks, streaks[1:], streaks[2:], strict=False)
            if len(brief.nights) <= _LONGEST_FLICKER
            and before.cause == after.cause
            and cause in (before.cause, brief.cause)
        ]
        # A single flicker may be a commit that was reverted, unless nothing changed.
        return len(flickers) > 1 or any(
            _alike(self.verdicts[earlier.nights[-1]], self.verdicts[later.nights[0]])
            for flicker in flickers
            for earlier, later in itertools.pairwise(flicker)
        )

    def _is_lasting(self, index: int, indices: Sequence[int]) -> bool:
        length = len(self._streaks[index].nights)
        if length < _SHORTEST_LASTING or any(t.passed_a_rerun for t in self._troubles(index)):
            return False
        return all(length > 2 * len(self._streaks[i].nights) for i in indices if i != index)

    def _troubles(self, index: int) -> list[Trouble]:
        return [t for night in self._streaks[index].nights if (t := self.verdicts[night].trouble)]

    def _episode(self, kind: Kind, indices: Sequence[int]) -> Episode:
        streaks, start, end = self._streaks, indices[0], indices[-1]
        troubles = [trouble for index in indices for trouble in self._troubles(index)]
        # The first night that was diagnosed, if any, says the most.
        shown = max(troubles, key=lambda trouble: bool(trouble.stage))
        return Episode(
            self,
            kind,
            shown._replace(is_expected=troubles[-1].is_expected),
            before=streaks[start - 1].nights[-1] if start else None,
            first=streaks[start].nights[0],
            last=streaks[end].nights[-1],
            after=streaks[end + 1].nights[0] if end + 1 < len(streaks) else None,
        )

    def _growth(self) -> Iterator[Episode]:
        """Errors are held against the smallest so far, which also shows a slow drift."""
        if not self._streaks or self._streaks[-1].cause:
            return
        errors = {
            night: seen.error
            for night, seen in self.verdicts.items()
            if seen.status is Status.PASS and seen.error is not None
        }
        if not errors:
            return
        best = min(errors, key=errors.__getitem__)
        lowest, noise = errors[best], self.verdicts[best].noise
        low = [night for night, error in errors.items() if not has_grown(lowest, error, noise)]
        if low and (high := [night for night in errors if night > low[-1]]):
            words = f"passes, but its error grew from {lowest:.2g} to {errors[high[-1]]:.2g}"
            yield Episode(self, Kind.GROWTH, Trouble("", words), low[-1], high[0], high[-1])

    def _lack_of_verdict(self) -> Iterator[Episode]:
        """A cell that never had a verdict counts only for a fault of the environment."""
        latest, before = len(self.sightings) - 1, max(self.verdicts, default=None)
        seen = self.sightings[latest]
        trouble = seen.trouble if seen and seen.trouble else _NOT_RUN
        if before is not None and before < latest:
            yield Episode(self, Kind.NO_VERDICT, trouble, before, before + 1, latest)
        elif seen and seen.status is Status.INFRA_ERROR:
            first = next(night for night, each in enumerate(self.sightings) if each)
            yield Episode(self, Kind.NO_VERDICT, trouble, None, first, latest)


def _describe_trend(errors: Sequence[float]) -> str:
    first, last = errors[0], errors[-1]
    if max(errors) <= _STEADY_ERROR_FACTOR * min(errors):
        return f"steady at {last:.2g}"
    if max(first, last) <= _STEADY_ERROR_FACTOR * min(first, last):
        return f"varies from {min(errors):.2g} to {max(errors):.2g}"
    return f"{'rose' if last > first else 'fell'} from {first:.2g} to {last:.2g}"


def _alike(one: Sighting, other: Sighting) -> bool:
    return one.conditions == other.conditions and not changed_sources(one, other)


def changed_sources(before: Sighting, after: Sighting) -> dict[str, tuple[str, str]]:
    """Only those that both nights list: a cell that fails early has not imported the rest."""
    old = dict(before.sources)
    return {name: (old[name], new) for name, new in after.sources if old.get(name, new) != new}
