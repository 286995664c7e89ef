"""Remembers on disk which self-tests passed, so that each install of torch runs them only once."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path

from ..check.proof import Proofs
from ..compiler import internals
from ..core.plumbing.files import own_sources
from ..core.plumbing.variables import inherited_variables
from .fingerprint import digest


class DiskProofs(Proofs):
    """A passed self-test is an empty file, named by a digest of everything that affects it."""

    def __init__(self, folder: Path, platform: Mapping[str, str]) -> None:
        super().__init__()
        self._folder = folder
        variables = inherited_variables()
        variables.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
        sources = [path.read_bytes() for path in own_sources()]
        self._install = digest(
            sys.version, internals.build_identity(), platform, variables, sources
        )

    def has(self, key: str) -> bool:
        return super().has(key) or self._path(key).exists()

    def keep(self, key: str) -> None:
        super().keep(key)
        with contextlib.suppress(OSError):
            self._path(key).touch()

    def _path(self, key: str) -> Path:
        return self._folder / digest(self._install, key)
