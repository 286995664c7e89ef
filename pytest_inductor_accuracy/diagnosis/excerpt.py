"""Extracts one model's code from a user's test file, for a script that runs without pytest."""

import ast
import importlib.util
import tokenize
from dataclasses import dataclass
from pathlib import Path

_LEFT_BEHIND = ("pytest", "pytest_inductor_accuracy")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_PRELUDE = """\
def Workload(model, inputs, more_inputs=(), loss=None, compile=None, program=None):
    return model, loss, compile, program"""


@dataclass(frozen=True)
class Excerpt:
    text: str
    # `from __future__` lines, which must come first in a file.
    futures: list[str]
    packages: set[str]


def excerpt(file: Path, module: str, builder: str) -> Excerpt:
    """Keep the function `builder`, all that it depends on, and statements with side effects."""
    with tokenize.open(file) as opened:
        tree = ast.parse(opened.read())
    tree = ast.fix_missing_locations(_Detach(module).visit(tree))
    unavailable = {"accuracy_model", "pytest"}
    body = []
    for statement in tree.body:
        if isinstance(statement, _DEFINITIONS):
            decorators = statement.decorator_list
            statement.decorator_list = [d for d in decorators if not _reads(d) & unavailable]
        elif _reads(statement) & unavailable:
            unavailable |= _binds(statement)
            continue
        if not _is_inert(statement):
            body.append(statement)
    kept = _needed(body, builder)
    futures = [s for s in body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
    texts = [
        f"\n{ast.unparse(s)}\n" if isinstance(s, _DEFINITIONS) else ast.unparse(s)
        for s in body
        if s in kept and s not in futures
    ]
    packages = {
        (getattr(node, "module", None) or alias.name).partition(".")[0]
        for statement in kept
        for node in ast.walk(statement)
        if isinstance(node, _IMPORTS)
        for alias in node.names
    }
    return Excerpt("\n".join([_PRELUDE, "", *texts]), list(map(ast.unparse, futures)), packages)


class _Detach(ast.NodeTransformer):
    """Removes the imports of pytest and of this plugin, and makes relative imports absolute."""

    def __init__(self, module: str) -> None:
        self._package = module.rpartition(".")[0]

    def visit_Import(self, node: ast.Import) -> ast.stmt:
        node.names = [a for a in node.names if a.name.partition(".")[0] not in _LEFT_BEHIND]
        return node if node.names else ast.Pass()

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        name = importlib.util.resolve_name("." * node.level + (node.module or ""), self._package)
        left_behind = name.partition(".")[0] in _LEFT_BEHIND
        return ast.Pass() if left_behind else ast.ImportFrom(name, node.names, 0)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) == "pytest.importorskip":
            return ast.parse(
                f"__import__({ast.unparse(node.args[0])}, fromlist='_')", mode="eval"
            ).body
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if ast.unparse(node.value) == "pytest_inductor_accuracy":
            return ast.Name(node.attr, ast.Load())
        return self.generic_visit(node)


def _needed(body: list[ast.stmt], builder: str) -> list[ast.stmt]:
    kept: list[ast.stmt] = []
    wanted = {builder, "*"}
    while more := [s for s in body if s not in kept and (_has_effects(s) or _binds(s) & wanted)]:
        kept += more
        wanted.update(*map(_reads, more))
    return kept


def _has_effects(statement: ast.stmt) -> bool:
    """Whether it may have a side effect, such as changing a setting or registering a lowering."""
    if isinstance(statement, _DEFINITIONS):
        return any("register" in ast.unparse(d) for d in statement.decorator_list)
    if isinstance(statement, ast.Assign):
        return any(isinstance(t, ast.Attribute | ast.Subscript) for t in statement.targets)
    return not isinstance(statement, (*_IMPORTS, ast.AnnAssign))


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return "__main__" in ast.unparse(statement.test)
    docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return docstring or isinstance(statement, ast.Pass)


def _reads(node: ast.AST) -> set[str]:
    names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _binds(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, _IMPORTS):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    names = (n for n in ast.walk(statement) if isinstance(n, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}
