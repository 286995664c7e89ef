"""Makes a generated Python wrapper report its allocations and its kernel calls.

Only calls to an observer are added to the wrapper's function. Its own statements stay, with their
line numbers, and it calls the very same kernels.
"""

import ast
import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Protocol

import torch

from .graph_plan import Step

# The wrapper's local variables.
Scope = dict[str, Any]

# These allocate memory of a special kind, which an ordinary buffer cannot stand in for.
_SPECIAL_ALLOCATOR = re.compile("p2p|pinned")
_CALL = re.compile(r"^ +((?:\w+ = )?(\w+)(?:\.run)?\(.*)", re.MULTILINE)
_PROLOGUE = """\
_observer = _start_observer({!r}, args)
if _observer.replaces_call:
    return _observer.outputs
"""


class Observer(Protocol):
    """Follows one call of a wrapper. A step goes by its index in the plan."""

    # If so, no kernel runs, and the wrapper returns `outputs`.
    replaces_call: bool
    outputs: Any

    def allocated(self, buffer: torch.Tensor) -> torch.Tensor: ...

    def before(self, step: int, scope: Scope) -> None: ...

    def after(self, step: int, scope: Scope) -> None: ...

    def returning(self, outputs: Any, scope: Scope) -> Any: ...


class Bystander:
    """An `Observer` that does nothing."""

    replaces_call = False
    outputs = None

    def allocated(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer

    def before(self, step: int, scope: Scope) -> None:
        pass

    def after(self, step: int, scope: Scope) -> None:
        pass

    def returning(self, outputs: Any, scope: Scope) -> Any:
        return outputs


def sizes_in(scope: Scope) -> dict[str, int]:
    return {name: value for name, value in scope.items() if type(value) is int}


def source_of(module: ModuleType) -> str:
    return Path(str(module.__file__)).read_text(encoding="utf-8")


@functools.lru_cache(maxsize=1)
def kernel_definitions(source: str) -> Mapping[str, str]:
    """The text of each generated kernel, by its name."""
    lines, definitions = source.split("\n"), {}
    for node in ast.parse(source).body:
        match node:
            # Newer releases define a Triton kernel in the module itself, under its heuristics.
            case (
                ast.FunctionDef(name=name, decorator_list=[ast.Call(), *_])
                | ast.Assign(
                    targets=[ast.Name(id=name)],
                    value=ast.Call(func=ast.Attribute(value=ast.Name(id="async_compile"))),
                )
            ):
                definitions[name] = "\n".join(lines[node.lineno - 1 : node.end_lineno])
    return definitions


def unplanned_steps(source: str, known: Container[str] = ()) -> list[Step]:
    """The calls of generated kernels besides the `known` statements.

    Nothing watches these steps, so they count against the coverage whenever the wrapper runs.
    """
    kernels = kernel_definitions(source)
    calls = _CALL.findall(source)
    return [Step(name, True) for line, name in calls if name in kernels and line not in known]


class Observable:
    """A wrapper, with a second version of each of its functions that reports to an observer."""

    def __init__(self, module: ModuleType, steps: Mapping[str, Sequence[Step]]) -> None:
        """`steps` are by function."""
        self._module = module
        self._versions: list[tuple[Any, CodeType]] = []
        source = source_of(module)
        nodes, lines = ast.walk(ast.parse(source)), source.split("\n")
        definitions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        for name, own_steps in steps.items():
            definition = definitions[name]
            _add_reports(definition, lines, own_steps)
            definition.body[:0] = _statements(_PROLOGUE.format(name), definition.body[0])
            compiled = compile(ast.Module([definition], []), str(module.__file__), "exec")
            function = getattr(getattr(module, "Runner", None), name, None) or getattr(module, name)
            code = next(c for c in compiled.co_consts if isinstance(c, CodeType))
            self._versions.append((function, code))

    @contextlib.contextmanager
    def observed(self, start: Callable[[str, list[Any]], Observer]) -> Iterator[None]:
        """On each call of one of the functions, `start` gets its name and its arguments."""
        with contextlib.ExitStack() as undo:
            # Another thread may have entered a function just before the exit, so the name stays.
            vars(self._module)["_start_observer"] = start
            undo.callback(setattr, self._module, "_start_observer", lambda *_: Bystander())
            for function, code in self._versions:
                undo.callback(setattr, function, "__code__", function.__code__)
                # Inductor holds the function in several places by now, so its code is exchanged.
                function.__code__ = code
            yield


def _add_reports(definition: ast.FunctionDef, lines: Sequence[str], steps: Sequence[Step]) -> None:
    waiting = defaultdict(list)
    for index, step in enumerate(steps):
        if step.statements:
            waiting[step.statements[0]].append(index)

    def rewrite(body: list[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        by_line = defaultdict(list)
        for statement in body:
            by_line[statement.lineno].append(statement)
        endings = {}
        for number, group in by_line.items():
            candidates = waiting.get(lines[number - 1].strip(), [])
            for index in candidates:
                if last := _last_line(steps[index].statements, lines, number):
                    candidates.remove(index)
                    rewritten += _statements(f"_observer.before({index}, locals())", group[0])
                    ending = max(each for each in by_line if each <= last)
                    endings[ending] = f"_observer.after({index}, locals())"
                    break
            for statement in group:
                if isinstance(statement, ast.With):  # Such as the choice of a GPU.
                    statement.body = rewrite(statement.body)
                rewritten.append(_reporting(statement))
            rewritten += _statements(endings.get(number, ""), group[-1])
        return rewritten

    definition.body = rewrite(definition.body)


def is_code(line: str) -> bool:
    return line.strip()[:1] not in ("", "#")


def _last_line(statements: Sequence[str], lines: Sequence[str], first: int) -> int | None:
    """The number of the line on which these statements end, if they start on the `first`."""
    numbers = (number for number in range(first, len(lines) + 1) if is_code(lines[number - 1]))
    found = list(itertools.islice(numbers, len(statements)))
    return found[-1] if [lines[n - 1].strip() for n in found] == list(statements) else None


def _reporting(statement: ast.stmt) -> ast.stmt:
    value = getattr(statement, "value", None)
    if isinstance(statement, ast.Return):
        report = "_observer.returning(..., locals())"
    elif isinstance(statement, ast.Assign) and _allocates(statement.value):
        report = "_observer.allocated(...)"
    else:
        return statement
    call: Any = _statements(report, statement)[0]
    call.value.args[0] = value
    statement.value = call.value
    return statement


def _allocates(value: ast.expr) -> bool:
    """Whatever its name, an allocator is the one kind of function that takes sizes and strides."""
    match value:
        case ast.Call(func=ast.Name(id=name), args=[ast.Tuple(), ast.Tuple(), *_]):
            return not _SPECIAL_ALLOCATOR.search(name)
    return False


def _statements(code: str, place: ast.stmt) -> list[ast.stmt]:
    statements = ast.parse(code).body
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, place)
    return statements
