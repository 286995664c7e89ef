"""Gives all ranks of a check the same exception, with the same text."""

import sys
import unittest
from typing import NamedTuple

from ..check.ranks.agreement import Precedence
from ..check.ranks.team import Team
from ..core.errors import BadWorkload, CannotRunHere, InputError
from ..core.plumbing.credentials import hide


class _RanksVerdict(NamedTuple):
    precedence: int
    rank: int
    # The name of the exception's class.
    kind: str
    text: str


def shared_verdict(
    team: Team, own: BaseException | None, precedence: Precedence
) -> BaseException | None:
    """What to raise: the error that has precedence, and among equals that of the first rank."""
    if team.was_stopped:
        precedence = Precedence.SECOND_HAND
    mine = None if own is None else _for_others(own, precedence, team.rank)
    verdicts = [_RanksVerdict(*each) for each in team.conclude(mine) if each]
    if not verdicts:
        return RuntimeError(f"rank {team.lost[0]} gave no verdict in time") if team.lost else None
    first = min(verdicts)
    failed = sorted({each.rank for each in verdicts if each.precedence <= Precedence.FAILURE})
    if len(failed) > 1:
        note = f"note: ranks {failed} failed. A collective may have carried one fault to all"
        first = first._replace(text=f"{first.text}\n{note}")
    team.leave(first)
    # Only pytest's skip can be unknown to this process.
    return _kinds().get(first.kind, unittest.SkipTest)(first.text)


def _for_others(error: BaseException, precedence: Precedence, rank: int) -> _RanksVerdict:
    name = next((n for n, kind in _kinds().items() if isinstance(error, kind)), "RuntimeError")
    words = hide(str(error))
    # The status stays at the start, where a test may look for it.
    status, colon, rest = words.partition(": ") if name == "AssertionError" else ("", "", words)
    return _RanksVerdict(precedence, rank, name, f"{status}{colon}on rank {rank}, {rest}")


def _kinds() -> dict[str, type[BaseException]]:
    """pytest is looked up rather than imported: only a user's file brings it into this process."""
    pytest = sys.modules.get("pytest")
    skips = [CannotRunHere, unittest.SkipTest, *([pytest.skip.Exception] if pytest else [])]
    kinds = [*skips, AssertionError, BadWorkload, InputError, TypeError, ValueError, RuntimeError]
    return {kind.__name__: kind for kind in kinds}
