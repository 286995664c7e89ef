"""A folder that several processes use, which the first to come and the last to go may tidy."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path

import psutil
from filelock import FileLock


class Tenancy:
    def __init__(self, folder: Path, if_first: Callable[[], None] = lambda: None) -> None:
        self._tenants = folder / "tenants"
        self._tenants.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "tenants.lock")
        self._entry = self._tenants / f"{os.getpid()}-{uuid.uuid4().hex}"
        with self._lock:
            if self._vacant():
                if_first()
            self._entry.touch()

    def leave(self, if_last: Callable[[], None]) -> None:
        if self._entry.exists():
            with self._lock:
                self._entry.unlink(missing_ok=True)
                if self._vacant():
                    if_last()

    def _vacant(self) -> bool:
        for entry in self._tenants.glob("[0-9]*-*"):
            if is_alive(int(entry.name.partition("-")[0])):
                return False
            entry.unlink(missing_ok=True)
        return True


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
