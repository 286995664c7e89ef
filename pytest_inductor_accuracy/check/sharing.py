"""Keeps eager and fp64 runs on disk, for the other cells that would make the very same."""

import contextlib
import logging
import shutil
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock

from pytest_inductor_accuracy.check.fingerprint import digest, model_fingerprint
from pytest_inductor_accuracy.check.leaves import tensors_in
from pytest_inductor_accuracy.check.subject import Subject
from pytest_inductor_accuracy.files import evict_oldest

log = logging.getLogger(__name__)
T = TypeVar("T")

RUNS_LIMIT = 10 << 30
_ENTRY_LIMIT = RUNS_LIMIT // 3
_DISK_RESERVE = 5 << 30


class SharedRuns:
    """Whatever goes wrong here, the run is simply made again."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._fingerprint: str | None = None
        self.reused: list[str] = []

    def eager(self, run: Callable[[], T]) -> T:
        """Only recipes share these: other models may read state that no key can see."""
        subject = self._subject
        if not subject.loaded.read_only_weights:
            return run()
        # Under the strict protocol, a dynamic cell may add calls of its own.
        shape = subject.config.shape if subject.config.protocol == "strict" else None
        return self._share("eager", [subject.precision.autocast, shape], run, lambda _: True)

    def reference(
        self, eager: Any, draws: Any, run: Callable[[], T], keep: Callable[[T], bool]
    ) -> T:
        """For other models, what eager gave just now stands in for the state that is unseen."""
        witness = None if self._subject.loaded.read_only_weights else eager
        return self._share("reference", [witness, draws], run, keep)

    def _share(
        self, name: str, conditions: Any, run: Callable[[], T], keep: Callable[[T], bool]
    ) -> T:
        subject = self._subject
        if subject.job.shared_runs is None:
            return run()
        with contextlib.ExitStack() as held:
            try:
                self._fingerprint = self._fingerprint or model_fingerprint(subject)
                key = digest(name, self._fingerprint, subject.calls, conditions)[:40]
                stem = Path(subject.job.shared_runs, key)
                held.enter_context(FileLock(f"{stem}.lock"))
            except Exception:
                log.info("the %s run cannot be shared", name, exc_info=True)
                stem = None
            if stem and (found := self._load(stem)):
                self.reused.append(name)
                return found[0]  # type: ignore[no-any-return]
            made = run()
            path = _store(stem, made) if stem and keep(made) else None
            # Mapped from its file, it takes no memory until the comparison.
            if path and subject.device.is_cpu and (found := self._read(path)):
                made = found[0]
            return made

    def _load(self, stem: Path) -> list[Any]:
        for path in stem.parent.glob(f"{stem.name}-*.pt"):
            with contextlib.suppress(OSError):
                if path.stem.endswith(_checksum(path)) and (found := self._read(path)):
                    path.touch()
                    return found
                path.unlink()
        return []

    def _read(self, path: Path) -> list[Any]:
        device = self._subject.device
        cards = {f"{device.kind}:{card}": str(device.target) for card in range(device.count())}
        try:
            return [torch.load(path, cards, weights_only=False, mmap=True)]
        except Exception:
            log.info("cannot read %s", path, exc_info=True)
            return []


def _store(stem: Path, value: Any) -> Path | None:
    temporary = stem.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        size = sum({id(tensor): tensor.nbytes for _, tensor in tensors_in(value)}.values())
        if size > min(_ENTRY_LIMIT, shutil.disk_usage(stem.parent).free - _DISK_RESERVE):
            return None
        evict_oldest({path: path.stat() for path in stem.parent.glob("*.pt")}, RUNS_LIMIT - size)
        torch.save(value, temporary)
        return temporary.replace(f"{stem}-{_checksum(temporary)}.pt")
    except Exception:
        log.info("cannot keep a run in %s", stem.parent, exc_info=True)
        return None
    finally:
        temporary.unlink(missing_ok=True)


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
