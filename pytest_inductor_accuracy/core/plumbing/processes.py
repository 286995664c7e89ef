"""Starts this package's modules as programs, and kills whole process trees."""

import contextlib
import os
import signal
import sys

import psutil

from .files import PACKAGE_FOLDER

ENDING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGINT")

# Like `python -P -m`, which Python 3.10 lacks. It keeps a stray torch/ or timm.py in the working
# directory from being imported.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_command(module: str, *arguments: object) -> list[str]:
    """`module` is a dotted name within this package, such as "child.keeper"."""
    command = [sys.executable, "-u", "-c", _RUN_MODULE, f"{PACKAGE_FOLDER.name}.{module}"]
    return [*command, *map(str, arguments)]


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.Error):
                process.kill()
    kill_group(pid)


def kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
