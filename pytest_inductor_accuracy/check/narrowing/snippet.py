"""A function as lines of Python, with its inputs. What is tried is the very text that is shown."""

import ast
import dataclasses
import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...compiler.seeding import borrowed_generators
from ...tensors.calls import invoke
from ...tensors.copies.copier import Copier
from .arguments import SAVED, Argument

FUNCTION = "f"
SEEDING = "torch.manual_seed(0)"
_LONGEST_LINE = 92
# Small whole numbers, which every dtype holds exactly. A plain sum would hide many a fault.
_WEIGHTED = "(y * (torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 2)).sum()"


@dataclass(frozen=True)
class Statement:
    """One call, whose result is assigned to `name`."""

    name: str
    code: str
    reads: tuple[str, ...]
    # Such as "aten.erf". Empty if it does no work on tensors.
    operator: str = ""
    # The context managers that it runs within, outermost first.
    regions: tuple[str, ...] = ()
    # Those dimensions of its result that were symbolic.
    dynamic: tuple[int, ...] = ()

    def renamed(self, names: Mapping[str, str]) -> "Statement":
        reads = tuple(dict.fromkeys(names.get(name, name) for name in self.reads))
        return dataclasses.replace(self, code=with_names(self.code, names), reads=reads)


@dataclass(frozen=True)
class Output:
    name: str
    # Its place, if the value is a tuple.
    index: int | None = None

    def __str__(self) -> str:
        return self.name + f"[{self.index}]" * (self.index is not None)


@dataclass(frozen=True, eq=False)
class Snippet:
    statements: tuple[Statement, ...]
    outputs: tuple[Output, ...]
    # For each call, its arguments by name.
    calls: tuple[Mapping[str, Argument], ...]
    # What the statements use besides their values, such as the module torch or a subgraph.
    namespace: Mapping[str, Any] = field(default_factory=dict)
    # By input, the dimensions to compile as symbolic.
    dynamic: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # By dotted paths below `torch`, the compiler's settings that are not as usual.
    settings: Mapping[str, Any] = field(default_factory=dict)
    autocast: tuple[str, torch.dtype] | None = None
    trains: bool = False
    has_plain_loss: bool = False

    @property
    def inputs(self) -> list[str]:
        return list(self.calls[0])

    @property
    def operators(self) -> list[str]:
        return list(dict.fromkeys(each.operator for each in self.statements if each.operator))

    @property
    def loss(self) -> str:
        """An expression of one output, `y`."""
        return "y.sum()" if self.has_plain_loss else _WEIGHTED

    @property
    def shown_names(self) -> dict[str, str]:
        return {name: f"x{number}" for number, name in enumerate(self.inputs)}

    def source(self, name: str = FUNCTION, as_tuple: bool = False) -> str:
        """The function's definition."""
        names = self.shown_names
        returned = ", ".join(map(str, self.outputs)) + "," * as_tuple or "None"
        last = Statement("", f"return {returned}", tuple(each.name for each in self.outputs))
        statements = _joined([each.renamed(names) for each in (*self.statements, last)])
        return f"def {name}({', '.join(names.values())}):\n{_indented(statements)}"

    def function(self) -> Callable[..., Any]:
        return self._defined(self.source())

    def expressions(self) -> tuple[list[list[str]], dict[str, Any]]:
        """For each call those of its arguments, and the values that they take from `saved`."""
        saved: dict[str, Any] = {}
        calls = [[a.expression(saved, self.trains) for a in call.values()] for call in self.calls]
        return calls, saved

    def arguments(self) -> list[tuple[Any, ...]]:
        calls, saved = self.expressions()
        scope = {"torch": torch, SAVED: Copier().copy(saved)}
        with borrowed_generators():
            eval(SEEDING, scope)
            return [tuple(eval(text, scope) for text in call) for call in calls]

    def values_of(self, wanted: Collection[str]) -> list[dict[str, Argument]]:
        """For each call, copies of these values as eager first gives them."""
        found: list[dict[str, Argument]] = []
        statements = []
        for each in self.statements:
            note = dataclasses.replace(each, code=f"_note({each.name!r}, {each.name})")
            statements += [each, note] if each.name in wanted else [each]

        def note_value(name: str, value: Any) -> None:
            found[-1][name] = Argument.copy_of(value)

        source = f"def {FUNCTION}({', '.join(self.inputs)}):\n{_indented(statements)}"
        function = self._defined(source, _note=note_value)
        kind, dtype = self.autocast or ("cpu", None)
        for call in self.arguments():
            found.append({})
            with (
                borrowed_generators(),
                torch.set_grad_enabled(self.trains),
                torch.autocast(kind, dtype, enabled=dtype is not None),
            ):
                invoke(function, call)
        return found

    def with_arguments(self, change: Callable[[str, Argument], Argument]) -> "Snippet":
        calls = tuple({name: change(name, a) for name, a in call.items()} for call in self.calls)
        return dataclasses.replace(self, calls=calls)

    def without_unused_inputs(self) -> "Snippet":
        used = {name for each in self.statements for name in each.reads}
        used |= {each.name for each in self.outputs}
        calls = tuple({name: a for name, a in call.items() if name in used} for call in self.calls)
        dynamic = {name: dims for name, dims in self.dynamic.items() if name in calls[0] and dims}
        return dataclasses.replace(self, calls=calls, dynamic=dynamic)

    def _defined(self, source: str, **more: Any) -> Callable[..., Any]:
        scope = {"torch": torch, **self.namespace, **more}
        for name, value in self.namespace.items():
            if isinstance(value, Snippet):
                scope[name] = value._defined(value.source(as_tuple=True))
        exec(compile(source, "<snippet>", "exec"), scope)
        function: Callable[..., Any] = scope[FUNCTION]
        return function


def with_names(code: str, expressions: Mapping[str, str]) -> str:
    """Puts an expression in the place of each of these names."""

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            is_given = node.id in expressions
            return ast.parse(expressions[node.id], mode="eval").body if is_given else node

    return ast.unparse(Substitution().visit(ast.parse(code)))


def names_read(code: str) -> list[str]:
    names = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Load)]


def _joined(statements: list[Statement]) -> list[Statement]:
    """A value that only the next statement uses moves into that. An unused one gets no name."""
    uses = Counter(name for each in statements for name in names_read(each.code))
    joined: list[Statement] = []
    for each in statements:
        while joined and (earlier := joined[-1]).regions == each.regions:
            start, _, expression = earlier.code.partition(f"{earlier.name} = ")
            if start or uses[earlier.name] != 1 or earlier.name not in names_read(each.code):
                break
            code = with_names(each.code, {earlier.name: expression})
            # The calls must keep their order, which matters to writes and to random numbers.
            if len(code) > _LONGEST_LINE or not _comes_first(earlier.name, each.code):
                break
            each = dataclasses.replace(each, code=code)
            joined.pop()
        if not uses[each.name]:
            *lines, last = each.code.split("\n")
            lines = lines or [last.removeprefix(f"{each.name} = ")]
            each = dataclasses.replace(each, code="\n".join(lines))
        joined.append(each)
    return joined


def _comes_first(name: str, code: str) -> bool:
    """Whether no call or index of this code ends before that name is read."""
    nodes = list(ast.walk(ast.parse(code)))
    place = next(n.col_offset for n in nodes if isinstance(n, ast.Name) and n.id == name)
    work = (n for n in nodes if isinstance(n, ast.Call | ast.BinOp | ast.Compare))
    return "\n" not in code and all((n.end_col_offset or 0) > place for n in work)


def _indented(statements: Iterable[Statement]) -> str:
    blocks = []
    for regions, members in itertools.groupby(statements, lambda each: each.regions):
        block = "\n".join(each.code for each in members)
        if regions:
            block = f"with {', '.join(regions)}:\n{textwrap.indent(block, '    ')}"
        blocks.append(block)
    return textwrap.indent("\n".join(blocks), "    ")
