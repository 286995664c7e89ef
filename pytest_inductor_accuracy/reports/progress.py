"""Says now and then what is running, in which phase, and how much is left."""

import contextlib
import os
import threading
import time

from pytest_inductor_accuracy.execution.admission import Queue

INTERVAL_SECONDS = 30


class Progress:
    """Create it while pytest is not capturing: it keeps a copy of the real stderr."""

    def __init__(self, queue: Queue, total: int) -> None:
        self._queue = queue
        self._total = total
        self._done = 0
        self._really_ran = 0
        self._started = time.monotonic()
        self._stopped = threading.Event()
        self._stream = os.fdopen(os.dup(2), "w", encoding="utf-8")
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def count(self, really_ran: bool) -> None:
        self._done += 1
        self._really_ran += really_ran

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._stream.close()

    def _repeat(self) -> None:
        while not self._stopped.wait(INTERVAL_SECONDS):
            with contextlib.suppress(OSError):
                if lines := self._lines():
                    print("", *lines, sep="\n", file=self._stream, flush=True)

    def _lines(self) -> list[str]:
        tickets = self._queue.tickets()
        running = [ticket for ticket in tickets if ticket.admitted]
        if not running:
            return []
        elapsed, left = time.monotonic() - self._started, max(0, self._total - self._done)
        summary = f"[{_duration(elapsed)}] {self._done} of {self._total} cells done, {left} left"
        if self._really_ran:
            summary += f" (about {_duration(left * elapsed / self._really_ran)})"
        if waiting := len(tickets) - len(running):
            summary += f"; {waiting} waiting for a core or for memory"
        now = time.time()
        return [
            summary,
            *(f"  {t.cell_id}: {t.phase()}, {_duration(now - t.since)}" for t in running),
        ]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
