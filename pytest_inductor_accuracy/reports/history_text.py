"""What `inductor-accuracy history` prints."""

import itertools
from collections.abc import Iterator, Sequence

from ..core.plumbing.text import one_line
from ..core.result import Status
from ..results.findings import plural
from ..results.history.entries import Entry
from ..results.history.nights import Night, Sighting
from ..results.history.timeline import Timeline

SIGNS = {
    ".": "passed",
    "X": "failed",
    "x": "failed as expected",
    "!": "lost, or a fault of the environment",
    "-": "skipped",
    "_": "not in the run",
}
_CELLS_SHOWN = 10


def history_lines(nights: Sequence[Night], entries: Sequence[Entry]) -> Iterator[str]:
    yield one_line(describe_span(nights))
    yield from (one_line(f"{night}: {doubt}") for night in nights for doubt in night.doubts)
    if not entries:
        yield "no cell failed or changed"
        return
    legend = "  ".join(f"{sign} {words}" for sign, words in SIGNS.items())
    yield f"[the nights, oldest first]  {legend}"
    for section, members in itertools.groupby(entries, lambda entry: entry.section):
        yield f"\n{section}:"
        for number, entry in enumerate(members, 1):
            yield f"  {number}. {one_line(entry.title)}"
            yield from (f"     {one_line(line)}" for line in _describe(entry))


def describe_span(nights: Sequence[Night]) -> str:
    cells = plural(len({cell_id for night in nights for cell_id in night.cells}), "cell")
    span = f"from {nights[0]} to {nights[-1]}" if len(nights) > 1 else str(nights[0])
    return f"{plural(len(nights), 'night')} of {cells}: {span}"


def strip(timeline: Timeline) -> str:
    """One of `SIGNS` for each night."""
    return "".join(map(_sign, timeline.sightings))


def _describe(entry: Entry) -> Iterator[str]:
    yield from map(": ".join, entry.facts())
    yield f"{plural(len(entry.episodes), 'cell')}:"
    for timeline in (episode.timeline for episode in entry.episodes[:_CELLS_SHOWN]):
        figures = f"{plural(timeline.flips, 'flip')}, {timeline.trend}"
        yield f"  [{strip(timeline)}] {timeline.cell_id}: {figures}"
    if len(entry.episodes) > _CELLS_SHOWN:
        yield f"  and {len(entry.episodes) - _CELLS_SHOWN} more, on the page that --output writes"
    for words, command in entry.commands():
        yield f"{words}:"
        yield from (f"  {line}" for line in command.split("\n"))


def _sign(seen: Sighting | None) -> str:
    if seen is None:
        return "_"
    if seen.trouble is None:
        return "."
    if seen.status.recordable:
        return "x" if seen.trouble.is_expected else "X"
    return "-" if seen.status is Status.SKIPPED else "!"
