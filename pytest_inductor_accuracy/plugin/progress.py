"""Prints at intervals which cells are running, in which phase, and how much work is left."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from ..catalog.estimates import estimate_seconds
from ..core.cell import Cell
from ..core.plumbing.durations import duration
from ..core.plumbing.text import for_terminal
from ..core.record import Record
from ..execution.admission import Ticket
from ..reports.terminal import status_line

INTERVAL_SECONDS = 30

# A run that is estimated to take at least this many seconds gets a warning.
_LONG_RUN_SECONDS = 2 * 3600


def long_run_warning(cells: Sequence[Cell], at_once: int) -> str | None:
    full = [cell for cell in cells if cell.built_in and cell.config.scale == "full"]
    seconds = sum(map(estimate_seconds, full)) / at_once
    if seconds < _LONG_RUN_SECONDS:
        return None
    return (
        f"With empty caches, these {len(full)} full-size cells take roughly {duration(seconds)}, "
        f"{at_once} at a time. --scale small is much faster, and keeps each kind of block."
    )


def time_estimate(seconds: Mapping[str, float], measured: Collection[str], at_once: int) -> str:
    """`seconds` has each cell's time by its id. Those in `measured` are from the baseline."""
    total, known = sum(seconds.values()), sum(cell in measured for cell in seconds)
    line = f"estimated time: {duration(total)}"
    if min(at_once, len(seconds)) > 1:
        together = max(total / at_once, *seconds.values())
        line += f" one at a time, or {duration(together)} with -n {at_once}"
    if known:
        return f"{line}; the baseline has the times of {known} of these {len(seconds)} cells"
    return f"{line}; this is a rough guess, for empty caches"


class Progress:
    """A thread that prints the state of the run every `INTERVAL_SECONDS`.

    Make it while pytest is not capturing output, because it duplicates the stderr of that moment.
    """

    def __init__(
        self,
        tickets: Callable[[], list[Ticket]],
        cells: Sequence[Cell],
        to_run: Sequence[Cell],
        quiet: bool = False,
    ) -> None:
        """The cells that are not in `to_run` are expected to be skipped or resumed."""
        self._tickets = tickets
        self._quiet = quiet
        self._total = len(cells)
        # Weigh cells by their estimated time. Under xdist the longest run first, so a plain count
        # would overstate the time left.
        self._costs_left = {cell.id: 0 for cell in cells}
        self._costs_left |= {cell.id: estimate_seconds(cell) for cell in to_run}
        self._cost_done = 0
        self._failed: set[str] = set()
        self._started = time.monotonic()
        self._stopped = threading.Event()
        self._stream = os.fdopen(os.dup(2), "w", encoding="utf-8")
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def count(self, record: Record) -> None:
        cell, really_ran = record.cell.id, bool(record.result.seconds) and not record.resumed
        self._cost_done += self._costs_left.pop(cell, 0) * really_ran
        (self._failed.add if record.outcome == "failed" else self._failed.discard)(cell)

    def tell_verdict(self, record: Record) -> None:
        """For a failure that pytest will report only after its reruns and its diagnosis."""
        self._failed.add(record.cell.id)
        self._print(
            [f"FAILED {record.cell.id}; it is being rerun or diagnosed", f"  {status_line(record)}"]
        )

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._stream.close()

    def _repeat(self) -> None:
        while not self._stopped.wait(INTERVAL_SECONDS):
            with contextlib.suppress(OSError):
                self._print(self._lines())

    def _print(self, lines: Sequence[str]) -> None:
        # After Ctrl-C, a worker's verdict may come when the stream is closed.
        with contextlib.suppress(OSError, ValueError):
            if lines:
                print(for_terminal("\n".join(["", *lines])), file=self._stream, flush=True)

    def _lines(self) -> list[str]:
        tickets = self._tickets()
        running = [ticket for ticket in tickets if ticket.admitted]
        costs = list(self._costs_left.values())
        if self._quiet or not costs:
            return []
        elapsed, done = time.monotonic() - self._started, self._total - len(costs)
        summary = f"[{duration(elapsed)}] {done} of {self._total} cells done, {len(costs)} left"
        if self._cost_done and any(costs):
            summary += f" (about {duration(sum(costs) * elapsed / self._cost_done)})"
        summary += f"; {len(self._failed)} failed so far"
        if waiting := len(tickets) - len(running):
            summary += f"; {waiting} waiting for a core or for memory"
        now = time.time()
        return [
            summary,
            *(f"  {t.cell_id}: {t.phase()}, {duration(now - t.since)}" for t in running),
        ]
