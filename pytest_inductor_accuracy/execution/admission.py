"""Lets a cell start only when a core, enough memory and enough of a GPU, if needed, are free."""

import contextlib
import dataclasses
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock

from ..core.device_types import device_type
from ..core.plumbing import handoff
from ..core.plumbing.files import read_json, write_json
from ..core.plumbing.plain_data import PlainData
from .tenancy import is_alive

_POLL_SECONDS = 0.1


@dataclass
class Ticket(PlainData):
    """One cell's place in the `Queue`.

    The cell needs `memory` bytes, and a `share` of one of the machine's `cards`. Admission picks
    its `card` and resets `since`. Once it runs, `folder` has its phase and process id.
    """

    cell_id: str
    memory: int
    device: str
    cards: int = 1
    share: float = 1.0
    owner: int = dataclasses.field(default_factory=os.getpid)
    since: float = dataclasses.field(default_factory=time.time)
    serial: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    admitted: bool = False
    card: int = 0
    folder: str | None = None

    def processes(self) -> list[psutil.Process]:
        """The cell's child and its subprocesses, such as compilers. It reads all of /proc."""
        with contextlib.suppress(psutil.Error):
            if self.folder and (pid := read_json(Path(self.folder, handoff.PID))):
                root = psutil.Process(pid)
                return [root, *root.children(recursive=True)]
        return []

    def memory_in_use(self) -> int:
        return resident_bytes(self.processes())

    def phase(self) -> str:
        return (self.folder and read_json(Path(self.folder, handoff.PHASE))) or "starting"


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    # A process that is still being started shares its parent's memory, and reports the same.
    distinct = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            distinct.add(process.memory_info())
    return sum(each.rss for each in distinct)


class Queue:
    """The waiting and running cells of all the workers on a machine, as one file per `Ticket`.

    There is no server: each worker polls the folder under a file lock.
    """

    def __init__(self, folder: Path, cores: int, memory: int) -> None:
        self._folder = folder
        self._cores = cores
        self._memory = memory
        folder.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def admit(self, ticket: Ticket, while_waiting: Callable[[], None]) -> Iterator[None]:
        try:
            self.post(ticket)
            while not self._try_to_admit(ticket):
                while_waiting()
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            with self._lock():
                self._path(ticket).unlink(missing_ok=True)
                self._sharing_mark(ticket).unlink(missing_ok=True)

    def has_shared_card(self, ticket: Ticket) -> bool:
        """Whether another cell has used the same GPU at any time since this one was admitted."""
        return self._sharing_mark(ticket).exists()

    def post(self, ticket: Ticket) -> None:
        with self._lock():
            self._write(ticket)

    def tickets(self) -> list[Ticket]:
        with self._lock():
            return self._read()

    def _try_to_admit(self, ticket: Ticket) -> bool:
        with self._lock():
            tickets = self._read()
            running = [other for other in tickets if other.admitted]
            # Admit in order of arrival, because otherwise small cells could starve a large one.
            first = next(t for t in tickets if not t.admitted and t.device == ticket.device)
            if first != ticket or len(running) >= self._cores:
                return False
            card, others = _emptiest_card(ticket, running)
            if others and _load([*others, ticket]) > 1:
                return False
            held = sum(max(other.memory, other.memory_in_use()) for other in running)
            if running and held + ticket.memory > self._memory:
                return False
            for each in (*others, ticket) if others else ():
                self._sharing_mark(each).touch()
            ticket.card = card
            ticket.admitted, ticket.since = True, time.time()
            self._write(ticket)
            return True

    def _read(self) -> list[Ticket]:
        tickets = [Ticket.from_dict(read_json(path)) for path in self._folder.glob("*.ticket")]
        alive = [ticket for ticket in tickets if is_alive(ticket.owner)]
        return sorted(alive, key=lambda ticket: (ticket.since, ticket.owner))

    def _write(self, ticket: Ticket) -> None:
        write_json(self._path(ticket), ticket.to_dict())

    def _path(self, ticket: Ticket) -> Path:
        return self._folder / f"{ticket.serial}.ticket"

    def _sharing_mark(self, ticket: Ticket) -> Path:
        """A separate file, because other processes set it, and only its owner writes a ticket."""
        return self._folder / f"{ticket.serial}.shared"

    def _lock(self) -> FileLock:
        return FileLock(self._folder / "lock")


def _emptiest_card(ticket: Ticket, running: list[Ticket]) -> tuple[int, list[Ticket]]:
    """The index of the least loaded GPU, and the cells that run on it."""
    if not device_type(ticket.device).is_accelerator:
        return 0, []
    on_card = [
        [other for other in running if (other.device, other.card) == (ticket.device, card)]
        for card in range(ticket.cards)
    ]
    return min(enumerate(on_card), key=lambda entry: _load(entry[1]))


def _load(tickets: list[Ticket]) -> float:
    return sum(ticket.share for ticket in tickets)
