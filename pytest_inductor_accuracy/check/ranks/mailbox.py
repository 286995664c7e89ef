"""Carries messages between ranks, in order, through the store of their process group.

No collective is used. One could be paired with a collective of the model, would need a device, and
would wait for ranks that are making no check.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ...core.errors import BrokenEnvironment

_PREFIX = "pytest_inductor_accuracy"
# In seconds. A wait begins with short pauses, since most are over at once.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02


class Message(NamedTuple):
    # Names the sender's call of the check.
    call: str
    topic: str
    value: Any
    # The ranks that the sender knows to take part.
    members: list[int]


class Mailbox:
    """One for each process group's life, since the messages are numbered across checks."""

    def __init__(self, store: Any, rank: int) -> None:
        self.rank = rank
        self._store = store
        # In seconds. Each check sets it, as that of the process group may have changed.
        self.timeout = 0.0
        self._sent: Counter[int] = Counter()
        self._read: Counter[int] = Counter()
        # The calls for which this rank has left a last word.
        self._left: set[str] = set()
        # The ranks that did not answer in time. Their later messages would be out of step.
        self.lost: set[int] = set()

    def send(self, rank: int, message: Message) -> None:
        self._sent[rank] += 1
        self._store.set(_key(self.rank, rank, self._sent[rank]), json.dumps(message))

    def leave(self, message: Message) -> None:
        """A last word, for ranks that wait in the same call though this one never met them."""
        self._left.add(message.call)
        self._store.set(_key(self.rank, "left", message.call), json.dumps(message))

    def peek(self, rank: int, call: str) -> Message:
        """Waits for that rank's next message, which stays there until `drop`."""

        def key() -> str:
            return _key(rank, self.rank, self._read[rank] + 1)

        while True:
            self._wait_until(rank, lambda: self._has(key()) or self._last_word(rank, call))
            # A numbered message that came after a last word belongs to a later check.
            if last_word := self._last_word(rank, call):
                return last_word
            message = self._get(key())
            if message.call not in self._left:
                return message
            self.drop(rank, message)  # Its sender has had the last word for an answer.

    def drop(self, rank: int, message: Message) -> None:
        if self.rank in message.members:  # A last word is not among the numbered messages.
            self._read[rank] += 1
            self._store.delete_key(_key(rank, self.rank, self._read[rank]))

    def wait_until_read(self, rank: int) -> None:
        """This process may hold the store, which ends with it."""
        self._wait_until(rank, lambda: not self._has(_key(self.rank, rank, self._sent[rank])))

    def _last_word(self, rank: int, call: str) -> Message | None:
        key = _key(rank, "left", call)
        message = self._get(key) if self._has(key) else None
        return message if message and self.rank not in message.members else None

    def _has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def _get(self, key: str) -> Message:
        return Message(*json.loads(self._store.get(key)))

    def _wait_until(self, rank: int, is_done: Callable[[], object]) -> None:
        deadline, pause = time.monotonic() + self.timeout, _SHORTEST_PAUSE
        while rank not in self.lost:
            if is_done():
                return
            if time.monotonic() > deadline:
                self.lost.add(rank)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise BrokenEnvironment(
            f"rank {rank} did not answer within the process group's timeout of "
            f"{self.timeout:g} s. Each rank that the model communicates with must make this call"
        )


def _key(*parts: object) -> str:
    return "/".join(map(str, (_PREFIX, *parts)))
