"""Compiles the compiler's modules with a probe before each statement, for Python 3.10 and 3.11.

Tracing with `sys.settrace` slows down all of Python. Probes cost only where they stand, and their
bytecode is cached. `compiler/traced_code.py` hides them from Dynamo, which reads bytecode.
"""

import ast
import builtins
import contextlib
import importlib.abc
import importlib.util
import marshal
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from ...core.plumbing.files import write_atomically
from ...footprints.compiler_sources import digest_of

# A probe reads `__footprint__["FILE:LINE"] = None`. The name is a builtin, so that it is also found
# by a function that is copied to other globals.
PROBE_NAME = "__footprint__"


def install_probes(folders: tuple[str, ...], seen: dict[str, None], cache: Path) -> None:
    setattr(builtins, PROBE_NAME, seen)
    sys.meta_path.insert(0, _ProbingFinder(folders, cache))


class _ProbingFinder(importlib.abc.MetaPathFinder):
    def __init__(self, folders: tuple[str, ...], cache: Path) -> None:
        self._folders, self._cache = folders, cache

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("torch._") else None
        if not (spec and spec.origin and spec.origin.startswith(self._folders)):
            return None
        spec.loader = _ProbingLoader(name, spec.origin, self._cache)
        return spec


class _ProbingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, cache: Path) -> None:
        super().__init__(name, path)
        self._cached = cache / f"{digest_of(os.fsencode(path))}.{sys.implementation.cache_tag}"

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        stamp = digest_of(source + self.get_data(__file__) + bytes([sys.flags.optimize])).encode()
        with contextlib.suppress(OSError, EOFError, ValueError):
            if (stored := self._cached.read_bytes()).startswith(stamp):
                cached: CodeType = marshal.loads(stored.removeprefix(stamp))
                return cached
        tree = ast.parse(source, self.path)
        _add_probes(tree, self.path)
        code = compile(tree, self.path, "exec", dont_inherit=True)
        with contextlib.suppress(OSError):  # The home folder may be read-only.
            self._cached.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._cached, stamp + marshal.dumps(code))
        return code


def _add_probes(node: ast.AST, file: str) -> None:
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        block = []
        for child in getattr(node, field, ()):
            _add_probes(child, file)
            if isinstance(child, ast.stmt) and not _must_come_first(child):
                block.append(_probe(file, child))
            block.append(child)
        if block:
            setattr(node, field, block)


def _must_come_first(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return isinstance(statement.value.value, str)
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _probe(file: str, statement: ast.stmt) -> ast.stmt:
    key = ast.Constant(f"{file}:{statement.lineno}")
    target = ast.Subscript(ast.Name(PROBE_NAME, ast.Load()), key, ast.Store())
    probe = ast.Assign([target], ast.Constant(None))
    probe.lineno = probe.end_lineno = statement.lineno
    probe.col_offset = probe.end_col_offset = statement.col_offset
    return ast.fix_missing_locations(probe)
