"""The data of the page that `inductor-accuracy history --output` writes."""

import hashlib
from collections.abc import Sequence
from typing import Any

from ..results.history.commits import describe_torch
from ..results.history.entries import Entry
from ..results.history.nights import Night
from ..results.history.timeline import Timeline
from .history_text import SIGNS, describe_span, strip
from .single_file import number, render_page

_KEY_LENGTH = 10


def render_history(nights: Sequence[Night], entries: Sequence[Entry]) -> str:
    timelines = {e.timeline.cell_id: e.timeline for entry in entries for e in entry.episodes}
    place = {cell_id: index for index, cell_id in enumerate(timelines)}
    data = {
        "span": describe_span(nights),
        "signs": SIGNS,
        "nights": list(map(_night, nights)),
        "cells": list(map(_cell, timelines.values())),
        "entries": [
            {
                "key": _key(entry, nights[entry.first]),
                "section": entry.section,
                "title": entry.title,
                "first": entry.first,
                "facts": entry.facts(),
                "commands": entry.commands(),
                "cells": [place[episode.timeline.cell_id] for episode in entry.episodes],
            }
            for entry in entries
        ],
    }
    return render_page("history", data)


def _key(entry: Entry, night: Night) -> str:
    """An id for links, which stays valid if a folder is renamed or the cell turns flaky."""
    began = night.started.isoformat() if night.started else night.name
    return hashlib.sha256(ascii((began, entry.cause)).encode()).hexdigest()[:_KEY_LENGTH]


def _night(night: Night) -> dict[str, Any]:
    builds = {seen.conditions: seen for seen in night.cells.values() if seen.conditions}
    return {
        "name": str(night),
        "torch": "; ".join(sorted(set(map(describe_torch, builds.values())))),
        "outcomes": ", ".join(f"{n} {outcome}" for outcome, n in sorted(night.outcomes.items())),
        "doubts": night.doubts,
    }


def _cell(timeline: Timeline) -> dict[str, Any]:
    return {
        "id": timeline.cell_id,
        "strip": strip(timeline),
        "errors": [seen and number(seen.error) for seen in timeline.sightings],
        "flips": timeline.flips,
        "trend": timeline.trend,
    }
