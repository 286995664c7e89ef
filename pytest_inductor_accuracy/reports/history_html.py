"""The data of the page that `inductor-accuracy history --output` writes."""

from collections.abc import Sequence
from typing import Any

from ..results.history.commits import describe_torch
from ..results.history.entries import SECTIONS, Entry
from ..results.history.nights import Night
from ..results.history.timeline import Timeline
from .history_text import SIGNS, describe_span, strip
from .single_file import link_key, number, render_page


def render_history(nights: Sequence[Night], entries: Sequence[Entry]) -> str:
    cell_ids = sorted({cell_id for night in nights for cell_id in night.cells})
    place = {cell_id: index for index, cell_id in enumerate(cell_ids)}
    # The cells of an entry say much the same, so each text is stored once and goes by its place.
    texts: dict[str, int] = {}

    def pairs(named: Sequence[tuple[str, str]]) -> list[list[int]]:
        return [[texts.setdefault(text, len(texts)) for text in pair] for pair in named]

    def account(entry: Entry) -> dict[str, Any]:
        return {
            "section": entry.section,
            "title": entry.title,
            "first": entry.first,
            "facts": pairs(entry.facts()),
            "commands": pairs(entry.commands()),
        }

    def member(alone: Entry) -> dict[str, Any]:
        return account(alone) | {"cell": place[alone.episodes[0].timeline.cell_id]}

    data = {
        "span": describe_span(nights),
        "signs": SIGNS,
        "sections": SECTIONS,
        "nights": list(map(_night, nights)),
        "cells": [_cell(Timeline(cell_id, nights)) for cell_id in cell_ids],
        "entries": [
            account(entry)
            | {"key": _key(entry, nights), "members": list(map(member, entry.cell_by_cell()))}
            for entry in entries
        ],
    }
    return render_page("history", data | {"texts": list(texts)})


def _key(entry: Entry, nights: Sequence[Night]) -> str:
    """An id for links, which stays valid if a folder is renamed or the cell turns flaky."""
    night = nights[entry.first]
    return link_key(night.started.isoformat() if night.started else night.name, *entry.identity)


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
        "errors": [seen and number(seen.error, digits=3) for seen in timeline.sightings],
        "flips": timeline.flips,
        "trend": timeline.trend,
    }
