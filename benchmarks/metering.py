"""Measures the wall time, CPU time and peak memory of commands. It needs Linux."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.5

# A command's words, and the variables to set for it.
Command = tuple[list[str], dict[str, str]]


@dataclass
class Cost:
    wall: float
    cpu: float
    memory: int


def measure(run: Sequence[Command], folder: Path, caches: Path, cores: list[int]) -> Cost:
    """CPU time is what those cores spent, since killed and detached processes report none."""
    psutil.Process().cpu_affinity(cores)
    environment = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TMPDIR": str(caches),  # Precompiled headers go here.
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    started, busy, peak = time.monotonic(), busy_seconds(cores), 0
    for command, variables in run:
        process = subprocess.Popen(
            command, cwd=folder, env=environment | variables, stdout=sys.stderr
        )
        while process.poll() is None:
            peak = max(peak, memory_of_descendants())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
    return Cost(time.monotonic() - started, busy_seconds(cores) - busy, peak)


def busy_seconds(cores: list[int]) -> float:
    times = psutil.cpu_times(percpu=True)
    return sum(times[core].user + times[core].nice + times[core].system for core in cores)


def memory_of_descendants() -> int:
    """A page that forked processes share counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
