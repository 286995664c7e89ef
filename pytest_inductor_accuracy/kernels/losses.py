"""Keeps account of what the kernel check had to leave out."""

import logging
import traceback
from types import ModuleType

from ..compiler.patching import misfit
from ..core.errors import Misfit, describe_error
from ..core.plumbing.text import clip

log = logging.getLogger(__name__)

REWRITES = "the rewrites of a graph"

_LONGEST_ERROR = 200


class Uncheckable(Exception):
    """A known limit of the check. Its message says why something cannot be checked."""


class Losses:
    """One graph may hold what we cannot evaluate, so an error here need not end the check.

    But it may also show that the check is broken, so the self-test is then run again.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.met_an_error = False
        # The first such error, in a line and with its traceback.
        self.first_error = self.first_traceback = ""

    def remark(self, note: str | None) -> None:
        if note and note not in self.notes:
            self.notes.append(note)

    def add(self, what: str, error: Exception) -> None:
        if isinstance(error, Misfit):
            raise error
        if isinstance(error, ImportError) or _is_missing_name(error):
            raise misfit(describe_error(error)) from error
        is_known = isinstance(error, Uncheckable)
        if not (is_known or self.met_an_error):
            self.met_an_error, self.first_error = True, describe_error(error)
            self.first_traceback = "".join(traceback.format_exception(error))
        why = clip(str(error) if is_known else describe_error(error), _LONGEST_ERROR)
        if (note := f"{what} were not checked: {why}") not in self.notes:
            self.notes.append(note)
            self._log(note, is_known)

    def _log(self, note: str, is_known: bool) -> None:
        log.info(note, exc_info=not is_known)


def _is_missing_name(error: Exception) -> bool:
    """A module or a class lacks a name whichever graph is being checked."""
    return isinstance(error, AttributeError) and isinstance(error.obj, ModuleType | type)
