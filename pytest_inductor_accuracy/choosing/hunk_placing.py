"""Applies a diff to the baseline's version of a file, whose lines may stand elsewhere."""

import bisect
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .diff_file import FileDiff, Hunk


@dataclass(frozen=True)
class Patched:
    text: str
    # For each hunk, the number of its first line in `text`, and that in the diff.
    starts: Sequence[tuple[int, int]]

    def number_in_diff(self, number: int) -> int:
        """The number that a line of `text` has in the user's changed file."""
        above = bisect.bisect_right(self.starts, number, key=lambda start: start[0])
        here, in_diff = self.starts[max(0, above - 1)]
        return max(1, number - here + in_diff)


def apply_diff(diff: FileDiff, text: str) -> Patched | None:
    """None if a hunk has no place. One that fits in several places is applied to each."""
    old = text.split("\n")
    is_same_file = bool(diff.old_blob) and _git_hash(text).startswith(diff.old_blob)
    placed: dict[int, Hunk] = {}
    shift = 0
    for whole in diff.hunks:
        expected = whole.old_start - 1 + shift
        places, hunk = ([expected], whole) if is_same_file else _find(whole, old, expected)
        if not places:
            return None
        nearest = min(places, key=lambda index: abs(index - expected))
        shift = nearest + 1 - hunk.old_start
        if any(placed.setdefault(index, hunk).lines != hunk.lines for index in places):
            return None
        placed[nearest] = hunk
    new, starts, done = list[str](), [], 0
    for index, hunk in sorted(placed.items()):
        if index < done:
            return None
        new += old[done:index]
        starts.append((len(new) + 1, hunk.new_start))
        new += hunk.after
        done = index + len(hunk.before)
    return Patched("\n".join(new + old[done:]), starts)


def _find(whole: Hunk, lines: Sequence[str], expected: int) -> tuple[list[int], Hunk]:
    """The indexes at which the hunk may start, and the hunk with as much of its context as fits."""
    for hunk in _with_less_context(whole):
        before = hunk.before
        places = [
            index
            for index, line in enumerate(lines)
            if line == before[0] and lines[index : index + len(before)] == before
        ]
        # Without context, a line such as `return x` may be at the expected place by chance.
        has_context = hunk is whole and hunk.lines[0][0] == hunk.lines[-1][0] == " "
        if has_context and expected in places:
            return [expected], hunk
        # Nor is a part of the hunk enough, if it lies in another function or class.
        if whole.section and (len(places) > 1 or hunk is not whole):
            cut = hunk.old_start - whole.old_start
            places = [at for at in places if _section(lines, at - cut).startswith(whole.section)]
        if places:
            return places if has_context or len(places) == 1 else [], hunk
    return [], whole


def _with_less_context(whole: Hunk) -> Iterator[Hunk]:
    """The hunk, and then its parts from the longest down. Each has a line to look for."""
    changed = [index for index, line in enumerate(whole.lines) if line[0] != " "] or [0]
    above, below = changed[0], len(whole.lines) - 1 - changed[-1]
    cuts = ((top, end) for top in _cuts_of(above) for end in _cuts_of(below))
    for top, end in sorted(cuts, key=sum):
        lines = whole.lines[top : len(whole.lines) - end]
        part = Hunk(whole.old_start + top, whole.new_start + top, whole.section, lines)
        if any(line.strip() for line in part.before):
            yield part if top or end else whole


def _cuts_of(context: int) -> set[int]:
    """All of the context is tried, and then the nearest two lines, the nearest one and none."""
    return {0, *(max(0, context - kept) for kept in (2, 1, 0))}


def _section(lines: Sequence[str], index: int) -> str:
    """As git finds it."""
    above = reversed(lines[: max(0, index)])
    return next((line for line in above if line[:1].isalpha() or line[:1] == "_"), "")


def _git_hash(text: str) -> str:
    content = text.encode()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()
