"""Errors that cross module boundaries."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An option or a file is wrong. The message names it; pytest shows it as a usage error."""


class CannotRunHere(Exception):
    """The cell is known not to run on this installation, and is skipped."""


class BrokenEnvironment(Exception):
    """Something that the cell needs is missing or broken; no model or compiler is at fault."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing if none is near."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=3)
    nearest += [name for name in by_lower if word.lower() in name and name not in nearest]
    if not nearest:
        return ""
    return f" Did you mean {' or '.join(by_lower[name] for name in nearest[:3])}?"
