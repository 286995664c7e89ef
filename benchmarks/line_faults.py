"""Small slips in lines of Inductor, and a way to run cells with any of them."""

import ast
import copy
import difflib
import json
import os
import random
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.plumbing.grouping import group_by
from pytest_inductor_accuracy.execution.machine import Machine

_SLIPS: dict[type, type] = {
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult},
    **{ast.FloorDiv: ast.Mult, ast.Mod: ast.FloorDiv},
}


@dataclass(frozen=True)
class LineFault:
    # Within the folder `torch`.
    path: str
    # The lines of its statement, without those of any block within that.
    lines: range
    right: ast.expr
    wrong: str

    def __str__(self) -> str:
        return f"{self.path}:{self.right.lineno}: {ast.unparse(self.right)} -> {self.wrong}"

    def diff(self, text: str) -> str:
        versions = (text, _replaced(text, self.right, f"({self.wrong})"))
        before, after = (version.splitlines(keepends=True) for version in versions)
        name = f"torch/{self.path}"
        return "".join(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}"))


def draw_faults(
    texts: Mapping[str, str], live: Mapping[str, int], count: int, seed: int
) -> list[LineFault]:
    """Each live statement within a function is equally likely, if it admits a slip.

    `live` has a bit for each line. An assertion is left alone, since any cell would catch its slip.
    """
    by_statement = []
    for path in sorted(live):
        functions = (n for n in ast.walk(ast.parse(texts[path])) if isinstance(n, ast.FunctionDef))
        for node in dict.fromkeys(node for function in functions for node in ast.walk(function)):
            if not isinstance(node, ast.stmt) or isinstance(node, ast.Assert | ast.Raise):
                continue
            slips = list(_slips_in(node))
            last = max((right.end_lineno or 0 for right, _ in slips), default=0)
            lines = range(node.lineno, last + 1)
            if any(live[path] >> number & 1 for number in lines):
                by_statement.append([LineFault(path, lines, *slip) for slip in slips])
    draw = random.Random(seed)
    return [draw.choice(faults) for faults in draw.sample(by_statement, count)]


def _slips_in(node: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    if isinstance(node, ast.If | ast.While | ast.IfExp):
        yield node.test, f"not ({ast.unparse(node.test)})"
    if isinstance(node, ast.expr) and (wrong := _slipped(node)):
        yield node, ast.unparse(wrong)
    # These run at another time than their statement, or never.
    if not isinstance(node, ast.FunctionDef | ast.Lambda | ast.JoinedStr):
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.expr | ast.keyword) and field != "annotation":
                    yield from _slips_in(child)


def _slipped(node: ast.expr) -> ast.expr | None:
    wrong = copy.copy(node)
    match wrong:
        case ast.Constant(value=bool(truth)):
            wrong.value = not truth
        case ast.Constant(value=int(number) | float(number)):
            wrong.value = number + 1
        case ast.BinOp(op=op) | ast.BoolOp(op=op) if type(op) in _SLIPS:
            wrong.op = _SLIPS[type(op)]()
        case ast.Compare(ops=[comparison]) if type(comparison) in _SLIPS:
            wrong.ops = [_SLIPS[type(comparison)]()]
        case ast.Call(func=ast.Name(id="isinstance" | "hasattr" | "getattr" | "cast")):
            return None
        case ast.Call(args=[first, second]):
            wrong.args = [second, first]
        case _:
            return None
    return wrong


def _replaced(text: str, node: ast.expr, new: str) -> str:
    """A null character in `new` stands for the node's own text."""
    assert node.end_lineno and node.end_col_offset is not None
    lines = text.encode().splitlines(keepends=True)
    start = len(b"".join(lines[: node.lineno - 1])) + node.col_offset
    end = len(b"".join(lines[: node.end_lineno - 1])) + node.end_col_offset
    content = b"".join(lines)
    return (
        content[:start] + new.encode().replace(b"\0", content[start:end]) + content[end:]
    ).decode()


def with_switches(faults: Sequence[LineFault], texts: Mapping[str, str]) -> dict[str, str]:
    """The sources of the modules, in which each fault acts only if its number is switched on."""
    sources = {}
    for path, numbered in group_by(enumerate(faults), lambda each: each[1].path).items():
        text = texts[path]
        for number, fault in sorted(numbered, key=lambda each: -each[1].lines.start):
            switch = f"(({fault.wrong}) if __is_planted__({number}) else (\0))"
            text = _replaced(text, fault.right, switch)
        sources[f"torch/{path}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")] = (
            text
        )
    return sources


class Planter:
    """Runs cells as pytest would, one at a time. A process can have only one."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._files = tempfile.TemporaryDirectory()
        self._folder = Path(self._files.name)
        (self._folder / "sources.json").write_text(json.dumps(sources))
        (self._folder / "switched-on.json").write_text("[]")
        os.environ["PLANTED_FAULTS"] = str(self._folder)
        sys.path.insert(0, str(Path(__file__).with_name("planting")))
        self._machine = Machine(os.urandom(6).hex(), workers=2, cold=False, in_worker=False)

    def status_of(self, cell: Cell, faults: Collection[int], timeout: float) -> str:
        (self._folder / "switched-on.json").write_text(json.dumps(list(faults)))
        return self._machine.run_once(Job(cell), timeout)[0].status.value

    def close(self) -> None:
        self._machine.close()
        self._files.cleanup()
