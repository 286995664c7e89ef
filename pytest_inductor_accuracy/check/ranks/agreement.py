"""Makes the ranks decide alike. Without other ranks, all of this changes nothing.

The rule is that every run of the model is made inside `one_run`, and that whatever decides whether
a run is made goes through `on_any_rank` or its like. An ending that no caller catches needs
neither, since the other ranks stop when they next meet.
"""

import contextlib
import enum
import hashlib
import inspect
import os
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

from ...compiler import collectives
from ...core.boundary import hands_over
from ...core.errors import NO_FIT, describe_error
from ...core.failure import Failure, FailureKind
from ...core.result import Result, Status
from .mailbox import Mailbox
from .team import Team

T = TypeVar("T")

# Among a failure's facts, it marks one that stands in for the failure of another rank.
_OTHER_RANK = "other_rank"

# The last is that of the check which is under way.
_teams: list[Team | None] = [None]
_mailboxes: "weakref.WeakKeyDictionary[Any, Mailbox]" = weakref.WeakKeyDictionary()
_calls_by_place: Counter[str] = Counter()


class Precedence(enum.IntEnum):
    """The least is reported. A collective spreads a wrong kernel's values to the other ranks."""

    KERNEL_FAULT = enum.auto()
    FAILURE = enum.auto()
    SKIP = enum.auto()
    SECOND_HAND = enum.auto()


class RaisedOnOtherRank(Exception):
    """The run is lost on this rank too."""

    def __init__(self, rank: int, description: str) -> None:
        super().__init__(f"rank {rank} raised {description}")
        self.rank = rank


@contextlib.contextmanager
def as_a_team() -> Iterator[Team | None]:
    """Put this around one call of the check. It gives None if there is no other rank."""
    if (world := collectives.world_of_several()) is None:
        yield None
        return
    with contextlib.ExitStack() as joined:
        try:
            if world not in _mailboxes:
                _mailboxes[world] = Mailbox(collectives.store_of_world(), world.rank())
            _mailboxes[world].timeout = collectives.timeout_of(world)
            team = Team(_mailboxes[world], _name_of_this_call())
            joined.enter_context(collectives.communicating_through(team.admit))
        except Exception as error:
            raise RuntimeError(f"{NO_FIT}: {describe_error(error)}") from error
        joined.enter_context(_using(team))
        yield team


def alone() -> contextlib.AbstractContextManager[None]:
    """For runs of a model that does not communicate, and that other ranks may not be making."""
    return _using(None)


def is_alone() -> bool:
    return _teams[-1] is None


def from_each_rank(topic: str, value: T) -> list[T]:
    """In the order of the ranks. The value must be fit for JSON."""
    team = _teams[-1]
    return list(team.exchange(topic, value).values()) if team else [value]


def on_any_rank(topic: str, holds: object) -> bool:
    return any(from_each_rank(topic, bool(holds)))


def on_every_rank(topic: str, holds: object) -> bool:
    return all(from_each_rank(topic, bool(holds)))


def first_failure(topic: str, failed: Result | None) -> Result | None:
    """The rank whose failure has precedence keeps it, and all others get a stand-in."""
    if (team := _teams[-1]) is None:
        return failed
    mine = failed and [precedence(failed), failed.status.value]
    failures = {rank: each for rank, each in team.exchange(topic, mine).items() if each}
    if not failures:
        return None
    rank = min(failures, key=lambda rank: failures[rank][0])
    return failed if rank == team.rank else stand_in_for(rank, Status(failures[rank][1]))


def stand_in_for(rank: int, status: Status) -> Result:
    reason = f"rank {rank} has failed"
    facts = {"error": reason, _OTHER_RANK: str(rank)}
    return Result(status, reason, failure=Failure(FailureKind.ERROR, facts=facts))


def precedence(result: Result) -> Precedence:
    failure = result.failure
    if failure and _OTHER_RANK in failure.facts:
        return Precedence.SECOND_HAND
    if result.status is Status.SKIPPED:
        return Precedence.SKIP
    return Precedence.KERNEL_FAULT if failure and failure.kernel_fault else Precedence.FAILURE


@contextlib.contextmanager
@hands_over
def one_run(name: str) -> Iterator[None]:
    """If the block raises on one rank, it raises on all. These blocks must not be nested."""
    if (team := _teams[-1]) is None:
        yield
        return
    team.exchange(f"the start of {name}", None)
    team.refusal = None
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if (others := _others_error(team, name, error)) is None:
            raise
        raise others from None
    # The model may have caught the refusal of a collective.
    if failed := _others_error(team, name, team.refusal) or team.refusal:
        raise failed


def _others_error(team: Team, name: str, error: BaseException | None) -> RaisedOnOtherRank | None:
    """A refused collective is the cause only if no rank has raised for another reason."""
    mine = None if error is None else [team.refusal is not None, describe_error(error)]
    errors = {rank: e for rank, e in team.exchange(f"the end of {name}", mine).items() if e}
    rank = min(errors, key=lambda rank: errors[rank][0], default=team.rank)
    if rank == team.rank or (mine and not mine[0]):
        return None
    return RaisedOnOtherRank(rank, errors[rank][1])


@contextlib.contextmanager
def _using(team: Team | None) -> Iterator[None]:
    _teams.append(team)
    try:
        yield
    finally:
        _teams.pop()


def _name_of_this_call() -> str:
    """By the test, the stack, and how often the check has been called from there."""
    frames = traceback.walk_stack(inspect.currentframe())
    stack = [(frame.f_code.co_name, line) for frame, line in frames]
    place = hashlib.sha256(repr([os.environ.get("PYTEST_CURRENT_TEST"), stack]).encode())
    _calls_by_place[key := place.hexdigest()[:16]] += 1
    return f"{key}-{_calls_by_place[key]}"
