"""Turns a file that a person saved into text."""

import math
from pathlib import Path

import charset_normalizer

from ..errors import InputError

# Nearly any bytes are valid Windows-1252, so it comes last.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode(content: bytes, path: Path) -> tuple[str, str]:
    """Return the encoding and the text.

    The detector's test for garbled text is turned off, because a file may quote any error message.
    """
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise InputError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index)
    return encoding, content.decode(encoding)
