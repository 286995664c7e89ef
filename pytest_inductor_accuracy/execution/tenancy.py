"""Tracks which processes use a shared folder, so that the first and the last can tidy it."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

_TENANTS = "tenants"


class Tenancy:
    """One process's registration as a user (a tenant) of a shared folder.

    `if_first` and `if_last` run under a lock, and only if no other tenant is alive. A killed
    process leaves its entry file behind, which is how `is_abandoned` detects the kill.
    """

    def __init__(self, folder: Path, if_first: Callable[[], None]) -> None:
        self._folder = folder
        (folder / _TENANTS).mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "tenants.lock")
        self._entry = _new_entry(folder, os.getpid())
        self._presence = _presence(self._entry)
        with self._lock:
            if not is_occupied(folder):
                if_first()
                self._forget_the_dead()
            self._presence.acquire()
            self._entry.touch()

    def leave(self, if_last: Callable[[], None]) -> None:
        """While `if_last` runs, `is_abandoned` tells whether another tenant was killed."""
        self._presence.release()
        if self._entry.exists():
            with self._lock:
                self._entry.unlink(missing_ok=True)
                Path(self._presence.lock_file).unlink(missing_ok=True)
                if not is_occupied(self._folder):
                    if_last()
                    self._forget_the_dead()

    def _forget_the_dead(self) -> None:
        for leftover in (self._folder / _TENANTS).glob("*"):
            leftover.unlink(missing_ok=True)


def add_tenant(folder: Path, pid: int) -> None:
    """Register a helper process, which then counts as a tenant until it exits."""
    _new_entry(folder, pid).touch()


def is_occupied(folder: Path) -> bool:
    return any(map(_is_present, _entries(folder)))


def is_abandoned(folder: Path) -> bool:
    """Whether the folder has tenants, and all of them are dead."""
    return bool(_entries(folder)) and not is_occupied(folder)


def _new_entry(folder: Path, pid: int) -> Path:
    return folder / _TENANTS / f"{pid}-{uuid.uuid4().hex}"


def _entries(folder: Path) -> list[Path]:
    return list((folder / _TENANTS).glob("[0-9]*-*"))


def _presence(entry: Path) -> FileLock:
    return FileLock(entry.with_name(f"held-{entry.name}"), timeout=0, thread_local=False)


def _is_present(entry: Path) -> bool:
    if is_alive(int(entry.name.partition("-")[0])):
        return True
    # Try the tenant's lock too, because the id of a process in another container is invalid here.
    try:
        with _presence(entry):
            return False
    except Timeout:
        return True


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
