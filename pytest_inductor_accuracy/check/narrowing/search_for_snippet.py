"""Finds a snippet that fails as the cell did, and cuts it down."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...core.failure import name_of_group
from .allowance import OutOfTrials
from .cutting import Cutter
from .snippet import Snippet
from .symptoms import Symptom

# Gets a snippet, and the symptom of the one that it was cut from.
Examine = Callable[[Snippet, Symptom | None], Symptom | None]


@dataclass(frozen=True)
class Smallest:
    snippet: Snippet
    symptom: Symptom
    # If not, the allowance ran out, and a smaller one may fail too.
    is_final: bool = False

    @property
    def operator(self) -> str | None:
        return name_of_group(self.snippet.operators)


def find_smallest(
    candidates: Iterable[Snippet],
    examine: Examine,
    with_inputs: bool,
    on_progress: Callable[[Smallest], None] = lambda smallest: None,
) -> Smallest | None:
    """Raises OutOfTrials if that happens before any snippet has failed."""
    found: list[Smallest] = []

    def fails(snippet: Snippet) -> bool:
        if symptom := examine(snippet, found[0].symptom if found else None):
            found[:] = [Smallest(snippet, symptom)]
            on_progress(found[0])
        return symptom is not None

    if (failing := next(filter(fails, candidates), None)) is None:
        return None
    cutter = Cutter(failing, fails)
    try:
        cutter.cut_operators()
        if with_inputs:
            cutter.cut_the_rest()
    except OutOfTrials:
        return found[0]
    return Smallest(found[0].snippet, found[0].symptom, is_final=True)
