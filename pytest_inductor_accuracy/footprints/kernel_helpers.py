"""The functions that generated kernels call: those of the C++ header, and Triton's helpers.

Python never runs their lines, so a footprint has their names.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .compiler_sources import KERNEL_HEADER

TRITON_HELPERS = "_inductor/runtime/triton_helpers.py"

_WORD = re.compile(r"[A-Za-z_]\w*")
_NO_CODE = re.compile(r'//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\\n])*"|^#(?:.*\\\n)*.*', re.MULTILINE)
_MACRO = re.compile(r"^#\s*define(?:.*\\\n)*.*", re.MULTILINE)
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
# A member that is defined outside its class goes by the name of the class.
_DECLARED_NAME = re.compile(r"\b(?:struct|class) (\w+)|(\w+)(?:::\w+)?\s*[(=]")


@dataclass(frozen=True)
class Helper:
    # None if a kernel can use it without naming it, as with an overloaded operator.
    name: str | None
    lines: range
    mentions: frozenset[str]


def words_in(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text))


def helpers_used_by(code: str, texts: Mapping[str, str]) -> list[str]:
    """The helpers that generated code names, and those that they name in turn."""
    in_code, used = words_in(code), set[str]()
    for path, marker in ((KERNEL_HEADER, "cpp_prefix"), (TRITON_HELPERS, "triton_helpers")):
        if marker not in in_code:
            continue
        text = texts.get(path, "")
        left = helpers_in(path, text)
        named = in_code | words_in("\n".join(_MACRO.findall(text) if path == KERNEL_HEADER else []))
        while found := [helper for helper in left if helper.name in named or not helper.name]:
            left = [helper for helper in left if helper not in found]
            named = named.union(*(helper.mentions for helper in found))
            used.update(helper.name for helper in found if helper.name)
    return sorted(used)


def helpers_in(path: str, text: str) -> list[Helper]:
    return list(_in_header(text) if path == KERNEL_HEADER else _in_python(text))


def is_triton_function(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef) and any(
        "jit" in words_in(ast.unparse(decorator)) for decorator in node.decorator_list
    )


def _in_python(text: str) -> Iterator[Helper]:
    for node in filter(is_triton_function, ast.walk(ast.parse(text))):
        assert isinstance(node, ast.FunctionDef) and node.end_lineno
        lines = range(node.lineno, node.end_lineno + 1)
        yield Helper(node.name, lines, words_in(ast.unparse(node)))


def _in_header(text: str) -> Iterator[Helper]:
    """A declaration ends with the line that closes its braces."""
    code = _NO_CODE.sub(lambda match: "\n" * match[0].count("\n"), text).split("\n")
    first, depth = None, 0
    for number, line in enumerate(code, 1):
        first = first or (number if line.strip() else None)
        depth += line.count("{") - line.count("}")
        if first and depth == 0 and line.rstrip().endswith(("}", ";")):
            body = "\n".join(code[first - 1 : number])
            yield Helper(_declared_name(body), range(first, number + 1), words_in(body))
            first = None


def _declared_name(declaration: str) -> str | None:
    head, removed = declaration.partition("{")[0], 1
    if "operator" in words_in(head):
        return None
    while removed:
        head, removed = _TEMPLATE_ARGUMENTS.subn("", head)
    found = _DECLARED_NAME.search(head)
    return found and (found[1] or found[2])
