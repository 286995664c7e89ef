"""Notes which lines of torch's compiler this process runs, from before torch is imported."""

import functools
import importlib.util
import os
import sys
from pathlib import Path
from types import CodeType

from ...core.plumbing.variables import FOOTPRINTS_VARIABLE
from ...footprints.compiler_sources import COMPILER_FOLDERS, CompilerSources, Lines
from .line_probes import install_probes

# Python reserves 0 to 2 and 5 for a debugger, a coverage tool, a profiler and an optimizer.
_MONITORING_ID = 4


class LineLog:
    """Python 3.12 reports each line once. Older versions get probes compiled into the modules."""

    def __init__(self, torch_folder: Path, cache: Path) -> None:
        self.sources = CompilerSources.read(torch_folder)
        self.sources_digest = self.sources.digest
        self._root = f"{torch_folder}{os.sep}"
        self._folders = tuple(f"{self._root}{name}{os.sep}" for name in COMPILER_FOLDERS)
        # The keys read "FILE:LINE". A probe stores into a dict, as nothing else is that quick.
        self._seen: dict[str, None] = {}
        if sys.version_info >= (3, 12):
            self._monitor()
        else:
            install_probes(self._folders, self._seen, cache)

    def note_all_of(self, code: CodeType) -> None:
        if code.co_filename.startswith(self._folders):
            numbers = filter(None, (number for _, _, number in code.co_lines()))
            self._seen.update(dict.fromkeys(f"{code.co_filename}:{n}" for n in numbers))

    def take(self) -> Lines:
        """The lines that ran since the last call."""
        keys = list(self._seen)
        self._seen.clear()
        if sys.version_info >= (3, 12):
            sys.monitoring.restart_events()
        pairs = (key.removeprefix(self._root).replace(os.sep, "/").rpartition(":") for key in keys)
        return self.sources.set_of((path, int(number)) for path, _, number in pairs)

    def _monitor(self) -> None:
        if sys.version_info >= (3, 12):
            monitoring, folders, seen = sys.monitoring, self._folders, self._seen
            events = monitoring.events

            def on_start(code: CodeType, offset: int) -> object:
                if code.co_filename.startswith(folders):
                    monitoring.set_local_events(_MONITORING_ID, code, events.LINE)
                return monitoring.DISABLE

            def on_line(code: CodeType, number: int) -> object:
                seen[f"{code.co_filename}:{number}"] = None
                return monitoring.DISABLE

            monitoring.use_tool_id(_MONITORING_ID, "inductor-accuracy")
            monitoring.register_callback(_MONITORING_ID, events.PY_START, on_start)
            monitoring.register_callback(_MONITORING_ID, events.LINE, on_line)
            monitoring.set_events(_MONITORING_ID, events.PY_START)


@functools.cache
def line_log() -> LineLog | None:
    """This process's log, which the first call starts. None unless footprints are recorded."""
    cache, torch = os.environ.get(FOOTPRINTS_VARIABLE), importlib.util.find_spec("torch")
    if not (cache and torch and torch.origin):
        return None
    if any(f"torch.{name}" in sys.modules for name in COMPILER_FOLDERS):
        raise RuntimeError("torch was imported at Python's start, so its lines cannot be recorded")
    return LineLog(Path(torch.origin).parent, Path(cache))
