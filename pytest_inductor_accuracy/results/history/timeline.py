"""One cell over all the nights: its flips, the trend of its error, and its episodes."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...core.result import Status, as_percent
from ..baseline import FELL, Growth, has_fallen, has_grown
from .nights import Night, Sighting, Trouble

# A cell flickers if it goes back to an earlier state within this many nights.
_LONGEST_FLICKER = 2
# A cell that has flickered is broken all the same if it fails on this many nights in a row, and for
# over twice as long as it ever did otherwise.
_SHORTEST_LASTING = 3
_STEADY_ERROR_FACTOR = 2
_NOT_RUN = Trouble("not in the run", "not in the run")

# The nights on which a cell failed for one cause, by the index of their streak.
_Spells = Mapping[int, list[int]]


class EpisodeKind(enum.Enum):
    FAILURE = enum.auto()
    FLAKY = enum.auto()
    GROWTH = enum.auto()
    LOST_COVERAGE = enum.auto()
    NO_VERDICT = enum.auto()


@dataclass(frozen=True)
class Episode:
    """Something that happened to one cell. Nights are counted from 0."""

    timeline: "Timeline"
    kind: EpisodeKind
    trouble: Trouble
    # The last night with a verdict before it, if there is one.
    before: int | None
    first: int
    last: int
    # The first night with a verdict after it. None if it has not ended.
    after: int | None = None
    # The factor by which the error grew. Other kinds of episode leave it at 1.
    growth: float = 1

    @property
    def subject(self) -> tuple[EpisodeKind, str, str, bool]:
        """Episodes that have one subject, and begin on one night, are a single entry."""
        trouble = self.trouble
        what = (trouble.culprit, "") if trouble.culprit else (trouble.cause, trouble.stage)
        return self.kind, *what, self.before is None


class Timeline:
    """A night without a verdict is ignored: it neither begins nor ends a failure."""

    def __init__(self, cell_id: str, nights: Sequence[Night]) -> None:
        self.cell_id = cell_id
        self.sightings = [night.cells.get(cell_id) for night in nights]
        self._is_left_out = cell_id in nights[-1].left_out and not self.sightings[-1]
        self.verdicts = {
            night: seen
            for night, seen in enumerate(self.sightings)
            if seen and seen.status.recordable
        }
        # The runs of consecutive verdicts that all pass, or all fail.
        self._streaks = [list(each) for _, each in itertools.groupby(self.verdicts, self._fails_on)]

    @property
    def flips(self) -> int:
        """How often it went from passing to failing, or back."""
        return max(0, len(self._streaks) - 1)

    @property
    def trend(self) -> str:
        errors = [seen.error for seen in self.verdicts.values() if seen.error is not None]
        if not errors:
            return "no error measured"
        is_current = self.verdicts[max(self.verdicts)].error is not None
        return f"error {_describe_trend(errors)}{'' if is_current else ', when last measured'}"

    def last_breakage(self, night: int) -> tuple[int, int] | None:
        """The last pass before a night on which it fails, and the failure that followed it."""
        earlier = [each for each in self.verdicts if each <= night]
        turns = (pair for pair in itertools.pairwise(earlier) if not self._fails_on(pair[0]))
        return max(turns, default=None)

    def episodes(self) -> list[Episode]:
        return [
            *self._failures(),
            *self._growth(),
            *self._lost_coverage(),
            *self._lack_of_verdict(),
        ]

    def _fails_on(self, night: int) -> bool:
        return self.verdicts[night].trouble is not None

    def _failures(self) -> Iterator[Episode]:
        """Only a pass ends a failure for good. It may come back after a timeout, for example."""
        by_cause: dict[str, dict[int, list[int]]] = defaultdict(dict)
        named = [each for each in self._troubles(list(self.verdicts)) if each.culprit]
        # A night that names no culprit is taken to have the latest one of that signature.
        culprits = {each.cause: each.culprit for each in reversed(named)}
        for index, streak in enumerate(self._streaks):
            for night in streak:
                if trouble := self.verdicts[night].trouble:
                    culprits |= {trouble.cause: trouble.culprit} if trouble.culprit else {}
                    cause = culprits.get(trouble.cause, trouble.cause)
                    by_cause[cause].setdefault(index, []).append(night)
        for spells in by_cause.values():
            brief = {i: nights for i, nights in spells.items() if not self._lasts(i, spells)}
            flaky = brief if self._is_flaky(brief) else {}
            yield from (
                self._episode(EpisodeKind.FAILURE, spells[i]) for i in spells if i not in flaky
            )
            if flaky:
                yield self._episode(EpisodeKind.FLAKY, list(itertools.chain(*flaky.values())))

    def _lasts(self, index: int, spells: _Spells) -> bool:
        nights = spells[index]
        if len(nights) < _SHORTEST_LASTING or self._passed_a_rerun(nights[-_SHORTEST_LASTING:]):
            return False
        return all(len(nights) > 2 * len(other) for other in spells.values() if other is not nights)

    def _is_flaky(self, spells: _Spells) -> bool:
        if any(map(self._passed_a_rerun, spells.values())):
            return True
        streaks = self._streaks
        between_passes = [index for index in spells if 0 < index < len(streaks) - 1]
        between_failures = [index + 1 for index in spells if index + 2 in spells]
        candidates = (*between_passes, *between_failures)
        flickers = [index for index in candidates if len(streaks[index]) <= _LONGEST_FLICKER]
        # A single flicker may be a commit that was reverted, unless nothing changed.
        return len(flickers) > 1 or any(
            _alike(self.verdicts[earlier[-1]], self.verdicts[later[0]])
            for index in flickers
            for earlier, later in itertools.pairwise(streaks[index - 1 : index + 2])
        )

    def _passed_a_rerun(self, nights: Sequence[int]) -> bool:
        return any(trouble.passed_a_rerun for trouble in self._troubles(nights))

    def _troubles(self, nights: Sequence[int]) -> list[Trouble]:
        return [trouble for night in nights if (trouble := self.verdicts[night].trouble)]

    def _episode(self, kind: EpisodeKind, nights: Sequence[int]) -> Episode:
        troubles = self._troubles(nights)
        # The first night with a culprit or a diagnosis, if any, says the most.
        shown = max(troubles, key=lambda trouble: (bool(trouble.culprit), bool(trouble.stage)))
        return Episode(
            self,
            kind,
            shown._replace(is_expected=troubles[-1].is_expected),
            before=max((night for night in self.verdicts if night < nights[0]), default=None),
            first=nights[0],
            last=nights[-1],
            after=min((night for night in self.verdicts if night > nights[-1]), default=None),
        )

    def _growth(self) -> Iterator[Episode]:
        """Errors are compared with the lowest level so far, which also shows a slow drift."""
        errors = {
            night: seen.error
            for night, seen in self.verdicts.items()
            if seen.status is Status.PASS and seen.error is not None
        }
        if not errors or self._fails_on(max(self.verdicts)):
            return
        # A low error sets the level only if it lasts two nights, or is from the first night.
        levels = (max(pair, key=errors.__getitem__) for pair in itertools.pairwise(errors))
        best = min([min(errors), *levels], key=errors.__getitem__)
        lowest, noise = errors[best], self.verdicts[best].noise
        low = [night for night, error in errors.items() if not has_grown(lowest, error, noise)]
        if high := [night for night in errors if night > low[-1]]:
            now = errors[high[-1]]
            trouble = Trouble("", f"passes, but its error grew from {lowest:.2g} to {now:.2g}")
            factor = Growth(self.cell_id, lowest, now).factor
            yield Episode(
                self, EpisodeKind.GROWTH, trouble, low[-1], high[0], high[-1], growth=factor
            )

    def _lost_coverage(self) -> Iterator[Episode]:
        """Compare with the highest coverage so far. An `unchecked` cell is a failure instead."""
        shares = {
            n: seen.coverage for n, seen in self.verdicts.items() if seen.coverage is not None
        }
        if not shares or self._fails_on(max(self.verdicts)):
            return
        highest = max(shares.values())
        last_high = max(night for night, share in shares.items() if not has_fallen(highest, share))
        if low := [night for night in shares if night > last_high]:
            fall = f"from {as_percent(highest)} to {as_percent(shares[low[-1]])}"
            trouble = Trouble(FELL, f"passes, but its kernel coverage fell {fall}")
            yield Episode(self, EpisodeKind.LOST_COVERAGE, trouble, last_high, low[0], low[-1])

    def _lack_of_verdict(self) -> Iterator[Episode]:
        latest, before = len(self.sightings) - 1, max(self.verdicts, default=None)
        if before == latest or self._is_left_out:
            return
        troubles = [seen.trouble if seen else _NOT_RUN for seen in self.sightings]
        seen, trouble = self.sightings[latest], troubles[latest] or _NOT_RUN
        others = (n for n, each in enumerate(troubles) if not each or each.cause != trouble.cause)
        first = max(others, default=-1) + 1
        if seen is None:
            # Some jobs take turns, or run once a week. Such a cell is not yet overdue.
            ran = [night for night, each in enumerate(self.sightings) if each]
            usual_gap = max((b - a for a, b in itertools.pairwise(ran)), default=1)
            is_news = before is not None and latest - ran[-1] >= usual_gap
        else:
            is_news = before is not None or seen.status is Status.INFRA_ERROR
        if is_news:
            yield Episode(self, EpisodeKind.NO_VERDICT, trouble, before, first, latest)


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
