"""The parent of one child. It ends the child and its compilers when pytest lets go of a pipe.

The child cannot watch that pipe itself: it may be stuck in a kernel that holds the GIL.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

import psutil

from pytest_inductor_accuracy.execution import child
from pytest_inductor_accuracy.files import write_json

# Like `python -P -m`, which Python 3.10 lacks. It keeps a stray torch/ or timm.py in the working
# directory from being imported.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_command(module: str, *arguments: object) -> list[str]:
    command = [sys.executable, "-u", "-c", _RUN_MODULE, f"{__package__}.{module}"]
    return [*command, *map(str, arguments)]


def keep(folder: Path, lifeline: int, fork: bool) -> NoReturn:
    """Start the child, and write its `pid` and then its `exit` code into the folder."""
    with (folder / "log").open("ab") as log:
        if fork:
            pid = _fork_child(folder, log.fileno(), lifeline)
        else:
            spawned = subprocess.Popen(
                python_command("child", folder),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            pid = spawned.pid

    def kill_once_abandoned() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        kill_tree(pid)

    threading.Thread(target=kill_once_abandoned, daemon=True).start()
    with contextlib.suppress(OSError):
        write_json(folder / "pid", pid)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if fork else spawned.wait()
    _kill_group(pid)
    with contextlib.suppress(OSError):
        write_json(folder / "exit", code)
    os._exit(0)


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.Error):
                process.kill()
    _kill_group(pid)


def _kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _fork_child(folder: Path, log: int, lifeline: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        os.close(lifeline)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        child.main(folder)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    keep(Path(sys.argv[1]), sys.stdin.fileno(), fork=False)
