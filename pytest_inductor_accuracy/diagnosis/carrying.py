"""Copies modules of the check into a script, so that it runs the very same code."""

import ast
import inspect
import textwrap
from types import ModuleType


def carried(name: str, *modules: ModuleType) -> str:
    """Code that gives the modules' names as attributes of `name`, apart from the model's names."""
    # A script blames nobody, so the mark of the boundary does nothing there.
    code = "def hands_over(function):\n    return function\n\n"
    code += "".join(map(standalone_source, modules))
    code += "import types\n\nreturn types.SimpleNamespace(**locals())"
    body = textwrap.indent(code, "    ")
    return f"\n\ndef _the_checks_code():\n{body}\n\n\n{name} = _the_checks_code()\n"


def standalone_source(module: ModuleType) -> str:
    """Without its docstring, and without its imports from this package."""
    source = inspect.getsource(module)
    docstring, *statements = ast.parse(source).body
    own_imports = [each for each in statements if isinstance(each, ast.ImportFrom) and each.level]
    lines = source.splitlines()
    for statement in reversed([docstring, *own_imports]):
        del lines[statement.lineno - 1 : statement.end_lineno]
    return "\n".join(lines).strip() + "\n\n"
