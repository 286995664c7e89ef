"""Runs a script of a diagnosis in a process of its own, as its reader would."""

import os
import subprocess
import sys
from pathlib import Path

from ..core.configuration import Configuration
from ..core.plumbing.variables import WATCH_VARIABLE

Ran = subprocess.CompletedProcess[str]

_LONGEST_QUOTE = 300
# Runs a script with pytest and this package blocked, to show that it needs neither.
_RUN_ALONE = (
    "import runpy, sys; sys.modules.update(pytest=None, pytest_inductor_accuracy=None); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


def run_alone(script: Path, config: Configuration) -> Ran:
    # Emulation needs this package, and a backend of the user's own may import it.
    alone = () if config.emulate or ":" in config.backend else ("-c", _RUN_ALONE)
    return subprocess.run(
        [sys.executable, "-u", *alone, script.name],
        cwd=script.parent,
        env={name: value for name, value in os.environ.items() if name != WATCH_VARIABLE},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )


def ending_of(ran: Ran) -> str:
    if not ran.returncode:
        return "it passes in a process of its own"
    last = (ran.stderr.splitlines() or ran.stdout.splitlines() or [""])[-1]
    return f"it ended with: {last[:_LONGEST_QUOTE]}"
