"""The keeper, a small process that starts one child and records its output and exit code.

It kills the child and its compilers when the lifeline, a pipe or socket from pytest, closes. The
child cannot watch the lifeline itself, because it may be stuck in a kernel that holds the GIL.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from ..core.job import Job
from ..core.plumbing import handoff
from ..core.plumbing.credentials import hide_in_bytes
from ..core.plumbing.files import read_json, write_atomically, write_json
from ..core.plumbing.handoff import LOG_LIMIT
from ..core.plumbing.processes import ENDING_SIGNALS, kill_group, kill_tree, python_command
from .main import main as run_child

# Linux's PR_SET_PDEATHSIG and PR_SET_CHILD_SUBREAPER.
_SIGNAL_ON_PARENTS_DEATH = 1
_ADOPT_ORPHANS = 36
_SECONDS_FOR_ORPHANS_TO_DIE = 5
_SECONDS_FOR_LAST_OUTPUT = 2


def keep(
    folder: Path, lifeline: int, fork: bool, stdin: int | None = None, echo: int | None = None
) -> NoReturn:
    """Start the child, and write its `pid` and then its `exit` code into the folder.

    Under `pytest -s`, the child reads from `stdin`, and its output is also copied to `echo`.
    """
    _set_process_option(_ADOPT_ORPHANS, 1)
    if job := read_json(folder / handoff.REQUEST)["arguments"].get("job"):
        Job.from_dict(job).learn_credentials()
    output, output_of_child = os.pipe()
    if fork:
        pid = _fork_child(folder, stdin, output_of_child, unused=(lifeline, output))
    else:
        spawned = subprocess.Popen(
            python_command("child.main", folder),
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=output_of_child,
            stderr=output_of_child,
            start_new_session=True,
            preexec_fn=_die_with_keeper if sys.platform == "linux" else None,
        )
        pid = spawned.pid
    os.close(output_of_child)
    received: list[int] = []

    def end_child(number: int, frame: object) -> None:
        received.append(number)
        kill_tree(pid)

    # The child has its own process group, so it would miss a signal that ends our whole group.
    for name in ENDING_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), end_child)

    def kill_once_abandoned() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        kill_tree(pid)

    threading.Thread(target=kill_once_abandoned, daemon=True).start()
    logger = threading.Thread(
        target=_keep_end_of_log, args=(output, folder / handoff.LOG, echo), daemon=True
    )
    logger.start()
    with contextlib.suppress(OSError):
        write_json(folder / handoff.PID, pid)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if fork else spawned.wait()
    kill_group(pid)
    _kill_adopted()
    logger.join(_SECONDS_FOR_LAST_OUTPUT)
    with contextlib.suppress(OSError):
        write_json(folder / handoff.EXIT_CODE, -received[0] if received else code)
    os._exit(0)


def _keep_end_of_log(output: int, log: Path, echo: int | None) -> None:
    """Log only the end of the child's output, so that endless printing cannot fill the disk."""
    while chunk := hide_in_bytes(os.read(output, LOG_LIMIT)):
        if echo is not None:
            with contextlib.suppress(OSError), open(echo, "wb", closefd=False) as terminal:
                terminal.write(chunk)
        # On a full disk the output is dropped, since the child would otherwise block.
        with contextlib.suppress(OSError):
            with log.open("ab") as file:
                file.write(chunk)
            if log.stat().st_size > 2 * LOG_LIMIT:
                write_atomically(log, log.read_bytes()[-LOG_LIMIT:])


def _kill_adopted() -> None:
    """Kill the processes that left the child's process group, and that Linux has reparented to us.

    This loops because the children of each killed process are reparented to us in turn.
    """
    deadline = time.monotonic() + _SECONDS_FOR_ORPHANS_TO_DIE
    while (orphans := psutil.Process().children()) and time.monotonic() < deadline:
        for orphan in orphans:
            with contextlib.suppress(psutil.Error):
                orphan.kill()
        psutil.wait_procs(orphans, timeout=1)


def _die_with_keeper() -> None:
    _set_process_option(_SIGNAL_ON_PARENTS_DEATH, signal.SIGKILL)


def _set_process_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _fork_child(folder: Path, stdin: int | None, log: int, unused: tuple[int, ...]) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        _die_with_keeper()
        for descriptor in unused:
            os.close(descriptor)
        os.dup2(os.open(os.devnull, os.O_RDONLY) if stdin is None else stdin, 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        run_child(folder)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    keep(Path(sys.argv[1]), sys.stdin.fileno(), False, *map(int, sys.argv[2:]))
