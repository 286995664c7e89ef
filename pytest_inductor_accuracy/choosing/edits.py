"""Finds what a cell must have run, to be affected by the change of a file."""

import ast
import copy
import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..footprints.compiler_sources import KERNEL_HEADER
from ..footprints.kernel_helpers import TRITON_HELPERS, helpers_in, is_triton_function, words_in

_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Edit:
    """A cell reaches it by running one of `lines` of the old file, or by using `helper`.

    With neither, nothing tells which cells it affects.
    """

    # Where it is in the new file, and that line's text, or the text of what was removed.
    number: int
    text: str
    lines: range = range(0)
    helper: str | None = None


def find_edits(path: str, old: str, new: str) -> list[Edit]:
    """Raises SyntaxError if this Python cannot read one of the versions."""
    if path == KERNEL_HEADER:
        return list(_in_header(old, new))
    return list(_PythonFile(path, old, new).edits())


def _in_header(old: str, new: str) -> Iterator[Edit]:
    versions = [(text.split("\n"), helpers_in(KERNEL_HEADER, text)) for text in (old, new)]
    known = words_in(old)
    matcher = difflib.SequenceMatcher(None, versions[0][0], versions[1][0], autojunk=False)
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        sides = (range(new_start, new_end), range(old_start, old_end)) if kind != "equal" else ()
        edits: dict[str | None, Edit] = {}
        for (lines, helpers), indexes in zip(reversed(versions), sides, strict=False):
            for index in indexes:
                if not (text := lines[index].strip()) or text.startswith("//"):
                    continue
                name = next((each.name for each in helpers if index + 1 in each.lines), None)
                if name is None or name in known:
                    number = new_start + 1 + index - indexes.start
                    edits.setdefault(name, Edit(number, text, helper=name))
        yield from edits.values()


class _PythonFile:
    """Compares statements, so that comments, docstrings and line breaks count for nothing."""

    def __init__(self, path: str, old: str, new: str) -> None:
        self._path = path
        self._old_lines, self._new_lines = old.split("\n"), new.split("\n")
        self._old, self._new = ast.parse(old), ast.parse(new)
        self._known = words_in(old)

    def edits(self) -> Iterator[Edit]:
        return self._in_block(self._old, self._new, "body")

    def _in_block(self, old_parent: Any, new_parent: Any, field: str) -> Iterator[Edit]:
        olds, news = _block(old_parent, field), _block(new_parent, field)
        if isinstance(new_parent, ast.Module):
            news = [statement for statement in news if not self._only_adds_a_name(statement)]
        before, after = (list(map(_identity, block)) for block in (olds, news))
        matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
        for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            pairs = itertools.zip_longest(olds[old_start:old_end], news[new_start:new_end])
            for old, new in pairs:
                if old is None:
                    # A run gets here if it got to the next statement, or else to the last one.
                    near = olds[min(old_end, len(olds) - 1)] if olds else None
                    yield self._at(new, self._run_by(near, old_parent))
                elif new is None:
                    near = news[min(new_end, len(news) - 1)] if news else new_parent
                    text = self._old_lines[_first_line(old) - 1].strip()
                    yield Edit(_first_line(near), f"- {text}", self._run_by(old, old_parent))
                else:
                    if kind != "equal":
                        yield self._at(new, self._run_by(old, old_parent))
                    if type(old) is type(new) and self._differs_in_text(old, new):
                        yield from self._within(old, new)

    def _within(self, old: Any, new: Any) -> Iterator[Edit]:
        inner = [
            edit
            for field in _BLOCKS
            if hasattr(old, field)
            for edit in self._in_block(old, new, field)
        ]
        if isinstance(old, _FUNCTIONS) and _without_blocks(old) != _without_blocks(new):
            # Its name and decorators are as they were, so only its callers are affected.
            inner.insert(0, self._at(new, _inside(old)))
        if is_triton_function(old):
            helper = old.name if self._path == TRITON_HELPERS else None
            inner = [Edit(edit.number, edit.text, helper=helper) for edit in inner]
        yield from inner

    def _at(self, new: Any, lines: range) -> Edit:
        number = _first_line(new)
        return Edit(number, self._new_lines[number - 1].strip(), lines)

    def _run_by(self, statement: Any, parent: Any) -> range:
        """The lines of which one runs whenever a run gets to this statement of `parent`."""
        is_declaration = isinstance(statement, ast.Global | ast.Nonlocal) or (
            isinstance(statement, ast.AnnAssign) and statement.value is None
        )
        if isinstance(statement, ast.stmt) and not is_declaration:
            return _span(statement)
        if isinstance(parent, ast.Module):
            return range(1, len(self._old_lines) + 1)
        return _inside(parent) if isinstance(parent, _FUNCTIONS) else _span(parent)

    def _differs_in_text(self, old: Any, new: Any) -> bool:
        before, after = _span(old), _span(new)
        return (
            self._old_lines[before.start - 1 : before.stop - 1]
            != self._new_lines[after.start - 1 : after.stop - 1]
        )

    def _only_adds_a_name(self, statement: ast.stmt) -> bool:
        """A new import, plain function or constant matters only where another edit uses it."""
        match statement:
            case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
                is_directive = getattr(statement, "module", None) == "__future__"
                name = "*" if is_directive else alias.asname or alias.name.partition(".")[0]
            case ast.FunctionDef(name=name, decorator_list=[]):
                pass
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant())
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant())
            ):
                pass
            case _:
                return False
        return name.isidentifier() and not name.startswith("__") and name not in self._known


def _block(parent: Any, field: str) -> list[Any]:
    """Without docstrings, and with an import of several names as that many imports."""
    block = []
    for statement in getattr(parent, field):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                block.append(single := copy.copy(statement))
                single.names = [alias]
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            block.append(statement)
    return block


def _identity(statement: Any) -> str:
    if isinstance(statement, _FUNCTIONS):
        return repr([statement.name, *map(ast.dump, statement.decorator_list)])
    return _without_blocks(statement)


def _without_blocks(statement: Any) -> str:
    bare = copy.copy(statement)
    vars(bare).update({field: [] for field in _BLOCKS if hasattr(bare, field)})
    return ast.dump(bare)


def _first_line(node: Any) -> int:
    return int(getattr(getattr(node, "pattern", node), "lineno", 1))


def _span(node: Any) -> range:
    decorators: Sequence[Any] = getattr(node, "decorator_list", ())
    last: Any = node.body[-1] if isinstance(node, ast.match_case) else node
    return range(min(map(_first_line, [node, *decorators])), last.end_lineno + 1)


def _inside(function: Any) -> range:
    return range(_span(function.body[0]).start, function.end_lineno + 1)
