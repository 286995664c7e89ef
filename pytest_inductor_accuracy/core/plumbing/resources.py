"""The cores and memory that this process may use, within any container's limits."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The physical cores, within the affinity mask and the quota of every enclosing cgroup.

    loky.cpu_count() is not enough, because it reads only the root cgroup's quota. That misses the
    limit of a job that Slurm or systemd runs in a nested cgroup.
    """
    limits = [psutil.cpu_count(logical=False) or psutil.cpu_count() or 1]
    with contextlib.suppress(AttributeError):  # macOS has no affinity.
        limits.append(len(psutil.Process().cpu_affinity()))
    for group in _cgroups("cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    spare = [limit - used for limit, used in _memory_limits()]
    return min([psutil.virtual_memory().available, *spare])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each enclosing cgroup's (limit, use). Use excludes the page cache: Linux frees that."""
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            held = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
            yield int(limit[0]), sum(int(stat.get(name, 0)) for name in held)


def _cgroups(controller: str) -> Iterator[Path]:
    for line in _words(_OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
