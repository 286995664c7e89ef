"""The ranks that make one check together: those that the model has been seen to communicate with.

They meet before each collective, and at each `exchange`. So no rank enters a collective unless all
of its ranks do, and a rank that has raised can always tell the others.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...compiler.collectives import Communication
from ...core.errors import BrokenEnvironment
from .mailbox import Mailbox, Message

_COLLECTIVE, _VERDICT = "a collective", "the verdict"
_SAME_KEYWORDS = "Give all ranks the same keywords"


class RankHasEnded(BrokenEnvironment):
    """Another rank has its verdict, so this one makes no further run."""

    def __init__(self, rank: int) -> None:
        # This is shown only if that verdict is a pass.
        super().__init__(f"rank {rank} has ended its check earlier. {_SAME_KEYWORDS}")


class Team:
    def __init__(self, mailbox: Mailbox, call: str) -> None:
        """`call` names this call of the check, alike on all ranks that make it from one place."""
        self.rank = mailbox.rank
        self._mailbox, self._call = mailbox, call
        self._members = {self.rank}
        # Why this run's collectives are refused. Whoever starts a run clears it.
        self.refusal: Exception | None = None
        # Why the ranks can no longer meet, but for the verdict.
        self._ending: Exception | None = None

    @property
    def was_stopped(self) -> bool:
        """Whether this rank's verdict only follows from that of another."""
        return isinstance(self._ending, RankHasEnded)

    def admit(self, communication: Communication) -> Exception | None:
        """Waits for the other ranks of a collective. If they do not all make it, gives an error."""
        self._members.update(communication.ranks)
        if communication.is_collective and not (self._ending or self.refusal):
            # The model may catch what it is given, so an ending is kept for the next exchange.
            with contextlib.suppress(Exception), self._keeping_the_ending():
                self.refusal = self._meet_at(communication)
        return self._ending or self.refusal

    def exchange(self, topic: str, value: Any) -> dict[int, Any]:
        """Each member's value, in the order of the ranks. It must be fit for JSON."""
        if self._ending:
            raise self._ending
        values = {self.rank: value}
        with self._keeping_the_ending():
            for rank in self._telling_all(topic, value):
                while (message := self._peek(rank)).topic == _COLLECTIVE:
                    self._mailbox.drop(rank, message)
                if message.topic == _VERDICT:
                    raise RankHasEnded(rank)
                if message.topic != topic:
                    raise BrokenEnvironment(
                        f"the ranks are out of step: rank {self.rank} is at '{topic}', and rank "
                        f"{rank} at '{message.topic}'. {_SAME_KEYWORDS}"
                    )
                self._mailbox.drop(rank, message)
                values[rank] = message.value
        return dict(sorted(values.items()))

    def conclude(self, verdict: Any) -> list[Any]:
        """The last exchange, which can be made from anywhere. It leaves out ranks that are lost."""
        verdicts, readers = {self.rank: verdict}, []
        for rank in self._telling_all(_VERDICT, verdict):
            with contextlib.suppress(BrokenEnvironment):
                while rank not in verdicts:
                    self._mailbox.drop(rank, message := self._peek(rank))
                    if message.topic == _VERDICT:
                        verdicts[rank] = message.value
                        readers += [rank] * (self.rank in message.members)
        for rank in readers:
            with contextlib.suppress(BrokenEnvironment):
                self._mailbox.wait_until_read(rank)
        return list(verdicts.values())

    @property
    def lost(self) -> list[int]:
        return sorted(self._members & self._mailbox.lost)

    def leave(self, verdict: Any) -> None:
        """A rank that fails before its first collective cannot know who is waiting for it."""
        self._mailbox.leave(self._message(_VERDICT, verdict))

    def _meet_at(self, collective: Communication) -> Exception | None:
        others = [rank for rank in collective.ranks if rank != self.rank]
        for rank in others:
            self._mailbox.send(rank, self._message(_COLLECTIVE, collective.description))
        for rank in others:
            message = self._peek(rank)
            if message.topic == _VERDICT:
                raise RankHasEnded(rank)
            theirs = "none"
            if message.topic == _COLLECTIVE:
                self._mailbox.drop(rank, message)
                theirs = message.value
            if theirs != collective.description:
                return RuntimeError(
                    f"the ranks make different collectives: rank {self.rank} makes "
                    f"{collective.description}, and rank {rank} makes {theirs}"
                )
        return None

    def _telling_all(self, topic: str, value: Any) -> Iterator[int]:
        """Yields each other member once it is told. Its answer may name further members."""
        told, heard = {self.rank}, {self.rank}
        while heard != self._members:
            for rank in self._members - told:
                self._mailbox.send(rank, self._message(topic, value))
            told |= self._members
            heard.add(rank := min(self._members - heard))
            yield rank

    def _peek(self, rank: int) -> Message:
        message = self._mailbox.peek(rank, self._call)
        if self.rank in message.members:
            self._members.update(message.members)
        return message

    def _message(self, topic: str, value: Any) -> Message:
        return Message(self._call, topic, value, sorted(self._members))

    @contextlib.contextmanager
    def _keeping_the_ending(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._ending = error
            raise
