"""Watches one process of a job, from its first compilation to its end."""

import atexit
import contextlib
import json
import multiprocessing.util
import os
from pathlib import Path

from ..core.errors import describe_error
from ..core.pausing import is_paused
from ..kernels.live.watcher import the_watcher
from .orders import PROBLEM, Orders
from .stint import Stint


def start_watching(given: str) -> bool:
    """Returns whether it has started."""
    if is_paused():
        return False
    orders = Orders.from_dict(json.loads(given))

    def complain(error: Exception) -> None:
        problem = f"a result could not be stored: {describe_error(error)}"
        with contextlib.suppress(OSError):
            path = Path(orders.scratch, f"{os.getpid()}{PROBLEM}")
            path.write_bytes(problem.encode(errors="replace"))

    the_watcher().scratch = Path(orders.scratch)
    stint = Stint(
        orders.sampling,
        lambda: Path(orders.results),
        orders.repro,
        complain=complain,
        diagnose_seconds=orders.diagnose_seconds,
    )
    stint.begin(is_outermost=True)
    atexit.register(stint.end)
    # A worker that multiprocessing has forked ends without atexit.
    _end_with_worker(stint)
    multiprocessing.util.register_after_fork(stint, _end_with_worker)
    return True


def _end_with_worker(stint: Stint) -> None:
    multiprocessing.util.Finalize(None, stint.end, exitpriority=0)
