"""Removes the scratch folder of a run that was killed, which may hold gigabytes of cold caches."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..core.plumbing.processes import python_command
from .environment import python_path
from .launcher import DETACHED
from .tenancy import is_abandoned, is_occupied

_PREFIX = "inductor-accuracy-"
_POLL_SECONDS = 0.5
# When pytest dies, keepers kill their children at once, but a child may still write for a moment.
_SECONDS_FOR_CELLS_TO_END = 1


def scratch_folder(run_id: str) -> Path:
    return Path(tempfile.gettempdir(), f"{_PREFIX}{run_id}")


class Janitor:
    """The handle of a process that outlives pytest, to remove the scratch folder after a kill."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._process = subprocess.Popen(
            python_command("execution.janitor", self._scratch),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": python_path()},
            **DETACHED,
        )
        # Also remove the folders of earlier runs whose janitor was killed along with them.
        for folder in self._scratch.parent.glob(f"{_PREFIX}*"):
            if folder != self._scratch:
                _remove_if_abandoned(folder)

    def dismiss(self) -> None:
        """If other workers still use the folder, the janitor stays until they have gone."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            if not self._scratch.exists():
                self._process.kill()
                self._process.wait()


def _remove_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):  # The folder may belong to another user.
        if not folder.is_symlink() and is_abandoned(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _wait_and_remove(scratch: Path) -> None:
    sys.stdin.read()  # It is closed by `dismiss`, or by pytest's death.
    while is_occupied(scratch):
        time.sleep(_POLL_SECONDS)
    time.sleep(_SECONDS_FOR_CELLS_TO_END)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _wait_and_remove(Path(sys.argv[1]))
