"""Groups the episodes of all cells into entries, and words each for the terminal and the page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...core.plumbing.grouping import group_by
from ...core.result import Status
from ..causes import AND_THE_LIKE
from ..findings import plural
from . import commits
from .nights import Night, Sighting
from .timeline import Episode, EpisodeKind, Timeline

_BROKE, _ENDED, _ALWAYS = "broke, and still failing", "past failures", "failing since first checked"
_SECTION_OF = {
    EpisodeKind.FLAKY: "flaky",
    EpisodeKind.GROWTH: "error grew",
    EpisodeKind.LOST_COVERAGE: "kernel coverage fell",
    EpisodeKind.NO_VERDICT: "without a verdict",
}
SECTIONS = (_BROKE, *_SECTION_OF.values(), _ENDED, _ALWAYS)
_MOST_CHANGES = 20
_MOST_ENDINGS = 5


class Entry:
    """The cells that began to have the same problem on the same night."""

    def __init__(self, episodes: Sequence[Episode], nights: Sequence[Night]) -> None:
        self._nights = nights
        # The cell with the fewest nights between its last pass and its first failure. Of several,
        # the one whose error grew most.
        self._example = min(episodes, key=lambda e: (e.first, -(e.before or 0), -e.growth))
        self.first = self._example.first
        # The commands are those of the first: one that still fails, and is the best to bisect.
        self.episodes = sorted(
            episodes,
            key=lambda e: (
                e.after is not None,
                -e.growth,
                e.first,
                -(e.before or 0),
                e.timeline.cell_id,
            ),
        )
        # No two entries of one night have the same.
        self.identity = self._example.trouble.cause, self._example.timeline.cell_id
        self.is_expected = all(episode.trouble.is_expected for episode in episodes)

    @property
    def section(self) -> str:
        if section := _SECTION_OF.get(self._example.kind):
            return section
        if all(episode.after is not None for episode in self.episodes):
            return _ENDED
        return _ALWAYS if self._example.before is None else _BROKE

    @property
    def title(self) -> str:
        differ = len({episode.trouble.words for episode in self.episodes}) > 1
        return self._example.trouble.words + AND_THE_LIKE * differ

    def facts(self) -> list[tuple[str, str]]:
        example, nights = self._example, self._nights
        if example.before is None:
            facts = [("began", f"by {nights[example.first]}, with no earlier verdict")]
        else:
            facts = [("began", str(nights[example.first]))]
            states = self._states_on(example.before)
            facts.append(("before that", f"on {nights[example.before]}, {states}"))
        if sides := _sides(example):
            facts += [("torch", _torch_between(*sides)), ("also changed", self._other_changes())]
        if (breakage := _breakage(example)) and breakage[1] != example.first:
            good, bad = (example.timeline.verdicts[night] for night in breakage)
            words = f"{nights[breakage[0]]}; it then broke with torch {_torch_between(good, bad)}"
            facts.append(("last passed", words))
        if example.kind is EpisodeKind.FAILURE:
            facts += self._endings()
        if example.kind is EpisodeKind.FLAKY:
            facts.append(("last failed", str(nights[max(e.last for e in self.episodes)])))
        return facts + [("expected", "yes, by its expected row")] * self.is_expected

    def commands(self) -> list[tuple[str, str]]:
        example = self.episodes[0]
        timeline = example.timeline
        latest = timeline.sightings[example.last] or timeline.sightings[example.before or 0]
        commands = [("show it again", latest.repro if latest else None)]
        breakage = _breakage(example)
        # An `unchecked` cell shows no fault in torch, so there is nothing to bisect.
        if breakage and timeline.verdicts[breakage[1]].status is Status.UNCHECKED:
            breakage = None
        if (sides := _sides(example)) and breakage != (example.before, example.first):
            commands.append(("list the commits of that night", commits.log_command(*sides)))
        if breakage:
            good, bad = (timeline.verdicts[night] for night in breakage)
            is_flaky = example.kind is EpisodeKind.FLAKY
            bisect = commits.bisect_commands(timeline.cell_id, good, bad, is_flaky)
            commands.append(("find the commit that broke it, in a checkout of torch", bisect))
        return [(words, command) for words, command in commands if command]

    def cell_by_cell(self) -> list["Entry"]:
        """What each of its cells would say as an entry of its own."""
        return [Entry([episode], self._nights) for episode in self.episodes]

    def _states_on(self, night: int) -> str:
        verdicts = [episode.timeline.verdicts.get(night) for episode in self.episodes]
        if len(verdicts) == 1 and (only := verdicts[0]):
            return f"it failed with {only.trouble.words}" if only.trouble else "it passed"
        states = Counter(
            "had no verdict" if not seen else "failed in another way" if seen.trouble else "passed"
            for seen in verdicts
        )
        return ", ".join(f"{plural(n, 'cell')} {state}" for state, n in states.most_common())

    def _other_changes(self) -> str:
        pairs = {
            (sides[0].conditions, sides[0].sources, sides[1].conditions, sides[1].sources): sides
            for episode in self.episodes
            if (episode.before, episode.first) == (self._example.before, self._example.first)
            and (sides := _sides(episode))
        }
        lines = list(dict.fromkeys(x for s in pairs.values() for x in commits.other_changes(*s)))
        if len(lines) > _MOST_CHANGES:
            lines[_MOST_CHANGES:] = [f"and {len(lines) - _MOST_CHANGES} more"]
        return "; ".join(lines) or "nothing that the results record"

    def _endings(self) -> Iterator[tuple[str, str]]:
        endings: Counter[tuple[int, str]] = Counter()
        for episode in self.episodes:
            if episode.after is not None:
                last, after = (episode.timeline.verdicts[n] for n in (episode.last, episode.after))
                how = "failed in another way" if after.trouble else "passed"
                words = f"{how} on {self._nights[episode.after]}"
                endings[episode.after, f"{words}, with torch {_torch_between(last, after)}"] += 1
        for (_, words), count in sorted(endings.items())[:_MOST_ENDINGS]:
            yield "ended", f"{plural(count, 'cell')} {words}"
        if len(endings) > _MOST_ENDINGS:
            yield "ended", f"others, on {len(endings) - _MOST_ENDINGS} later nights"


def find_entries(nights: Sequence[Night]) -> list[Entry]:
    """By section. Within one, what is unexpected comes first, and then the newest."""
    cell_ids = sorted({cell_id for night in nights for cell_id in night.cells})
    episodes = (each for cell_id in cell_ids for each in Timeline(cell_id, nights).episodes())
    entries = [Entry(group, nights) for group in _grouped(episodes)]
    return sorted(
        entries,
        key=lambda e: (SECTIONS.index(e.section), e.is_expected, -e.first, -len(e.episodes)),
    )


def _grouped(episodes: Iterable[Episode]) -> Iterator[list[Episode]]:
    for members in group_by(episodes, lambda episode: episode.subject).values():
        by_night: dict[int, list[Episode]] = defaultdict(list)
        for each in sorted(members, key=lambda episode: episode.first):
            # A cell that had no verdict on the night when others broke belongs with them, if
            # they are still failing.
            unseen = range(each.first if each.before is None else each.before + 1, each.first)
            shared = (n for n in unseen if _goes_on(by_night.get(n, []), each.first))
            by_night[next(shared, each.first)].append(each)
        yield from by_night.values()


def _breakage(episode: Episode) -> tuple[int, int] | None:
    """A bisection starts from a pass, which is older if this failure replaced another."""
    is_failure = episode.kind in (EpisodeKind.FAILURE, EpisodeKind.FLAKY)
    return episode.timeline.last_breakage(episode.first) if is_failure else None


def _goes_on(episodes: Iterable[Episode], night: int) -> bool:
    return any(episode.after is None or episode.after > night for episode in episodes)


def _sides(episode: Episode) -> tuple[Sighting, Sighting] | None:
    """The verdicts on either side of its beginning."""
    verdicts = episode.timeline.verdicts
    if episode.before is None or episode.first not in verdicts:
        return None
    return verdicts[episode.before], verdicts[episode.first]


def _torch_between(before: Sighting, after: Sighting) -> str:
    old, new = commits.describe_torch(before), commits.describe_torch(after)
    if old == new:
        return f"{old} on both nights"
    return f"{old} -> {new}"
