"""Keeps eager and fp64 runs on disk, for the other cells that would make exactly the same runs."""

import contextlib
import dataclasses
import logging
import shutil
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock

from ..check.runs.observation import LeafKind, Observation, leaves_of
from ..check.runs.sharing import SharedRuns
from ..check.subject import Subject
from ..core.job import Job
from ..core.plumbing.files import evict_oldest
from ..core.plumbing.variables import inherited_variables
from ..kernels.report import KernelReport
from ..tensors.devices import Device
from ..tensors.leaves import tensors_in
from .fingerprint import digest, model_fingerprint

log = logging.getLogger(__name__)
T = TypeVar("T")

RUNS_LIMIT = 10 << 30
_ENTRY_LIMIT = RUNS_LIMIT // 3
_DISK_RESERVE = 5 << 30
_KEY_LENGTH = 40


class DiskRuns(SharedRuns):
    """The runs in one folder, each in a file that is named by a digest of all that decides it.

    A cell locks the file, and then either reads it or makes the run and writes it. So a cell that
    needs the same run meanwhile waits for it. After any error, the run is made without a cache.
    """

    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__()
        self._job = job
        self._folder = folder
        self._fingerprint: str | None = None

    def eager(self, subject: Subject, make: Callable[[], T]) -> T:
        # Only our own recipes are known not to read state that the key leaves out, like a global.
        if not subject.loaded.read_only_weights:
            return make()
        # Under the strict protocol, dynamic shapes and cudagraphs may add calls.
        shape = subject.config.shape if subject.config.protocol == "strict" else None
        return self._share(
            "eager", subject, [subject.precision.autocast, shape, subject.config.cudagraphs], make
        )

    def reference(
        self,
        subject: Subject,
        eager: Any,
        conditions: Any,
        make: Callable[[], T],
        worth_keeping: Callable[[T], bool],
    ) -> T:
        # If such hidden state has changed, so has eager's result. It therefore goes into the key.
        witness = None if subject.loaded.read_only_weights else eager
        return self._share("reference", subject, [witness, conditions], make, worth_keeping)

    def keep_for_twins(self, subject: Subject, run: Observation, report: KernelReport) -> None:
        with contextlib.suppress(Exception):
            _write(self._twins_path(subject), (_bits(run), report))

    def from_twin(self, subject: Subject, run: Observation) -> KernelReport | None:
        with contextlib.suppress(Exception):
            path = self._twins_path(subject)
            if _is_whole(path):
                theirs, report = _read(path, subject.device)[0]
                ours = _bits(run)
                # An AOTInductor package does not show the model's state.
                hidden = LeafKind.STATE if subject.config.wrapper == "aoti" else None
                if all(ours[kind] == theirs[kind] for kind in LeafKind if kind is not hidden):
                    return report  # type: ignore[no-any-return]
        return None

    def _twins_path(self, subject: Subject) -> Path:
        twin = dataclasses.replace(subject.config, wrapper="default", cudagraphs=False)
        # A user's model or backend may patch the compiler, in a way that no key could show.
        run = None if subject.options.graph_cache_key else self._job.run_id
        variables = inherited_variables()
        return self._path(
            "kernels", subject, [twin.name, self._job.inductor_config, variables, run]
        )

    def _path(self, name: str, subject: Subject, conditions: Any) -> Path:
        self._fingerprint = self._fingerprint or model_fingerprint(self._job, subject)
        key = digest(name, self._fingerprint, subject.calls, conditions)[:_KEY_LENGTH]
        return self._folder / f"{key}.pt"

    def _share(
        self,
        name: str,
        subject: Subject,
        conditions: Any,
        make: Callable[[], T],
        worth_keeping: Callable[[T], bool] = lambda made: True,
    ) -> T:
        path: Path | None
        with contextlib.ExitStack() as held:
            try:
                path = self._path(name, subject, conditions)
                held.enter_context(FileLock(path.with_suffix(".lock")))
            except Exception:
                log.debug("the %s run cannot be shared", name, exc_info=True)
                path = None
            if path and _is_whole(path) and (found := _read(path, subject.device)):
                self.reused.append(name)
                return found[0]  # type: ignore[no-any-return]
            made = make()
            stored = path and worth_keeping(made) and _write(path, made)
            # Mapped from its file, the run takes none of the host's memory until it is compared.
            if path and stored and not subject.device.type.is_accelerator:
                (made,) = _read(path, subject.device) or [made]
            return made


def _bits(run: Observation) -> dict[LeafKind, str]:
    leaves = leaves_of(run).items()
    return {
        kind: digest([(key, leaf.form, leaf.numbers) for key, leaf in leaves if leaf.kind is kind])
        for kind in LeafKind
    }


def _is_whole(path: Path) -> bool:
    """torch.save writes a zip file with checksums, but torch.load does not verify them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A missing file, or damage, which zipfile reports in many ways.
        return False


def _read(path: Path, device: Device) -> list[Any]:
    """A list with the run, or [] if it is unreadable. Its tensors move to this cell's GPU."""
    cards = {f"{device.kind}:{card}": str(device.target) for card in range(device.count())}
    try:
        run = torch.load(path, cards, weights_only=False, mmap=True)
        path.touch()  # The entries that were used longest ago are evicted first.
    except Exception:
        log.debug("cannot read %s", path, exc_info=True)
        return []
    return [run]


def _write(path: Path, run: Any) -> bool:
    """Whether it was stored."""
    folder, temporary = path.parent, path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        size = sum({id(tensor): tensor.nbytes for _, tensor in tensors_in(run)}.values())
        if size > min(_ENTRY_LIMIT, shutil.disk_usage(folder).free - _DISK_RESERVE):
            return False
        evict_oldest({entry: entry.stat() for entry in folder.glob("*.pt")}, RUNS_LIMIT - size)
        torch.save(run, temporary)
        temporary.replace(path)
    except Exception:
        log.debug("cannot keep a run in %s", folder, exc_info=True)
        return False
    finally:
        temporary.unlink(missing_ok=True)
    return True
