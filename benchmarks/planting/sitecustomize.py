"""Compiles faults into Inductor, each behind a switch, in a process with this folder on its path.

One fork server can then serve every fault. `benchmarks/line_faults.py` writes the two files.
"""

import builtins
import functools
import importlib.abc
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

_FOLDER = Path(os.environ["PLANTED_FAULTS"])
# The faulty source of each module, by its name.
_SOURCES: dict[str, str] = json.loads((_FOLDER / "sources.json").read_bytes())


@functools.cache
def _switched_on(process: int) -> frozenset[int]:
    return frozenset(json.loads((_FOLDER / "switched-on.json").read_bytes()))


class _FaultyLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_SOURCES[fullname], self.path, "exec", dont_inherit=True)


class _FaultyFinder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _SOURCES else None
        if spec and spec.origin:
            spec.loader = _FaultyLoader(name, spec.origin)
        return spec


vars(builtins)["__is_planted__"] = lambda number: number in _switched_on(os.getpid())
sys.meta_path.insert(0, _FaultyFinder())
