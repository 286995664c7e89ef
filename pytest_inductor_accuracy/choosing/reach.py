"""Tells which cells reach which parts of a change."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.plumbing.grouping import group_by
from ..footprints.compiler_sources import CompilerSources, Lines
from ..footprints.footprint import Footprint
from ..footprints.kernel_helpers import words_in
from .diff_file import FileDiff
from .edits import Edit, find_edits
from .hunk_placing import apply_diff
from .past_runs import PastRuns


@dataclass
class ChangeReach:
    """An edit goes by a label such as `torch/_inductor/ir.py:12: return x`."""

    # The edits that footprints can speak for, each with the ids of the cells that run it.
    cells_by_edit: dict[str, set[str]] = field(default_factory=dict)
    # The files and edits that may affect any cell, each with the reason.
    unplaced: dict[str, str] = field(default_factory=dict)
    # The cells that those may affect, and the ones among them whose operators the diff names.
    broadly: set[str] = field(default_factory=set)
    by_name: set[str] = field(default_factory=set)

    # For each cell, a bit for each line that it ran in the changed files.
    lines_nearby: dict[str, int] = field(default_factory=dict)

    def add_unplaced(self, what: str, why: str, cells: Iterable[str]) -> None:
        self.unplaced.setdefault(what, why)
        self.broadly.update(cells)


def find_reach(
    diffs: Sequence[FileDiff], footprints: Mapping[str, Footprint], past: PastRuns
) -> ChangeReach:
    """The footprints may be of several versions of torch. The diff is placed in each."""
    reach, width = ChangeReach(), 0
    files = group_by((diff for diff in diffs if diff.may_run), lambda diff: diff.path)
    edits_in = functools.cache(lambda name, path, text: _edits_in(files[name], path, text))
    for version, ids in group_by(footprints, lambda cell: footprints[cell].sources).items():
        sources, placed = past.sources(version), []
        for name, (first, *_) in files.items():
            path = first.among(sources.texts)
            if path is None:
                reach.add_unplaced(name, "footprints do not cover this file", ids)
            elif isinstance(edits := edits_in(name, path, sources.texts[path]), str):
                reach.add_unplaced(name, edits, ids)
            else:
                placed.append((path, [(f"{name}:{e.number}: {e.text}", e) for e in edits]))
        for start, alike in group_by(ids, lambda cell: footprints[cell].at_start).items():
            cells = {cell: footprints[cell] for cell in alike}
            _note_cells(reach, placed, cells, sources, past.lines_at_start(start), width)
        width += sum(sources.texts[path].count("\n") + 2 for path, _ in placed)
    words = words_in("\n".join(diff.changed_text for each in files.values() for diff in each))
    reach.by_name = {
        cell
        for cell in reach.broadly
        if any(operator.partition(".")[2] in words for operator in footprints[cell].operators)
    }
    return reach


def _edits_in(diffs: Sequence[FileDiff], path: str, old: str) -> list[Edit] | str:
    """The edits, or why they cannot be found. A series of commits may change a file many times."""
    new, patched = old, None
    for diff in diffs:
        if not diff.hunks:
            return "the diff adds, removes or renames the file, or has no lines of it"
        if (patched := apply_diff(diff, new)) is None:
            return "the changed lines have no certain place in the baseline's version"
        new = patched.text
    assert patched
    try:
        edits = find_edits(path, old, new)
    except SyntaxError:
        return "with the change, the baseline's version is not valid Python"
    return [Edit(patched.number_in_diff(e.number), e.text, e.lines, e.helper) for e in edits]


def _note_cells(
    reach: ChangeReach,
    placed: Sequence[tuple[str, Sequence[tuple[str, Edit]]]],
    cells: Mapping[str, Footprint],
    sources: CompilerSources,
    at_start: Lines,
    first_bit: int,
) -> None:
    """In `lines_nearby`, the files of these sources start at `first_bit`."""
    # Cells that ran the same lines of a file reach the same edits in it.
    by_lines: dict[str, dict[int, list[str]]] = {path: {} for path, _ in placed}
    for cell, footprint in cells.items() if placed else ():
        lines = footprint.lines
        for path, alike in by_lines.items():
            alike.setdefault(sources.in_file(lines, path), []).append(cell)
    for path, edits in placed:
        for ran, ids in by_lines[path].items() if edits else ():
            for cell in ids:
                reach.lines_nearby[cell] = reach.lines_nearby.get(cell, 0) | ran << first_bit
        first_bit += sources.texts[path].count("\n") + 2
        for label, edit in edits:
            mask = (1 << edit.lines.stop) - (1 << edit.lines.start)
            running = {cell for ran, ids in by_lines[path].items() if ran & mask for cell in ids}
            if edit.helper:
                running = {cell for cell in cells if edit.helper in cells[cell].functions}
            elif not mask:
                reach.add_unplaced(label, "it is in no function that footprints name", cells)
                continue
            if sources.in_file(at_start, path) & mask:
                reach.add_unplaced(label, "it runs as torch is imported", cells)
                if not running:
                    continue
            reach.cells_by_edit.setdefault(label, set()).update(running)
