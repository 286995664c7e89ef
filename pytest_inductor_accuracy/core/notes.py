"""What is worth knowing about a result, but is no failure."""

import enum
from collections.abc import Callable
from dataclasses import dataclass


class CautionKind(str, enum.Enum):
    """The values are stored in results, so they must not change."""

    WEAK = "weak"
    MOSTLY_EAGER = "mostly eager"
    RECOMPILED = "recompiled"
    # An option that was asked for had no effect.
    UNPROVEN = "unproven"
    # A failure did not come again when it was being confirmed.
    FLAKY = "flaky"


@dataclass(frozen=True)
class Caution:
    """A note that a result says less than it seems to. Reports and the history act on its kind."""

    kind: CautionKind
    text: str

    def __str__(self) -> str:
        """As it is shown, and stored in results.jsonl."""
        return f"{self.kind.value}: {self.text}"


# Plain text is only ever shown.
Note = str | Caution

_KINDS = {kind.value: kind for kind in CautionKind}


def read_note(stored: str) -> Note:
    kind, _, text = stored.partition(": ")
    return Caution(_KINDS[kind], text) if text and kind in _KINDS else stored


def reworded(note: Note, edit: Callable[[str], str]) -> Note:
    return edit(note) if isinstance(note, str) else Caution(note.kind, edit(note.text))


def is_caution(note: Note, *kinds: CautionKind) -> bool:
    return isinstance(note, Caution) and note.kind in kinds
